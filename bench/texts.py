"""Fresh English and code for every round, from Python's own documentation and standard library."""

import ast
import inspect
import random
import re
from functools import cache
from pydoc_data.topics import topics

SUBJECTS = (
    *("a lighthouse keeper", "a travelling baker", "a lost satellite", "an old clockmaker", "a desert caravan"),
    *("a young beekeeper", "a river pilot", "a mountain library", "a retired spy", "a village blacksmith"),
)
PLACES = ("Lisbon", "Kyoto", "Nairobi", "Oslo", "Lima", "Hanoi", "Quebec", "Tbilisi", "Perth", "Cairo")


@cache
def _sentences():
    text = " ".join(" ".join(topics.values()).split())
    return sorted(set(re.findall(r"[A-Z][a-z][A-Za-z ,;'-]{50,220}\.", text)))


@cache
def _functions():
    import argparse
    import calendar
    import difflib
    import ipaddress
    import shutil
    import statistics
    import tarfile

    found = []
    for module in argparse, calendar, difflib, ipaddress, shutil, statistics, tarfile:
        for node in ast.walk(ast.parse(inspect.getsource(module))):
            if isinstance(node, ast.FunctionDef) and not node.name.startswith("__"):
                node.body = node.body[1:] if ast.get_docstring(node) and len(node.body) > 1 else node.body
                if 600 < len(source := ast.unparse(node)) < 900:
                    found.append((node.name, source))
    return found


class Texts:
    def __init__(self, seed, characters_per_token=5.35):
        self._random = random.Random(seed)
        self._characters_per_token = characters_per_token

    def document(self, tokens):
        """Begins with a number, so that no cache has seen its start."""
        text = f"Notes {self._random.randrange(10**6)}."
        while len(text) < tokens * self._characters_per_token:
            text += " " + self._random.choice(_sentences())
        return text

    def story(self):
        subject, place = self._random.choice(SUBJECTS), self._random.choice(PLACES)
        return f"Write a long story about {subject} in {place} in the year {self._random.randrange(1500, 2100)}."

    def question(self):
        word = max(self._random.choice(_sentences()).strip(".").split(), key=len)
        return f"Explain at length what these notes say about '{word}'."

    def renaming(self):
        name, source = self._random.choice(_functions())
        task = f"Repeat the code above exactly, but name the function `{name}_v2`."
        return f"```python\n{source}\n```\n{task}"

    def passages(self, count):
        return [self.document(self._random.randrange(20, 118)) for _ in range(count)]


def loops(text):
    """Whether an answer keeps repeating itself, which makes it cheap to guess."""
    words = text.split()
    runs = list(zip(*(words[start:] for start in range(6)), strict=False))
    return len(set(runs)) < 0.8 * len(runs)
