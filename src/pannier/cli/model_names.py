"""What a user may have meant by a model's name: a file, or a stored model with a near name."""

import os
import re
from collections.abc import Iterable

_PATH_START = re.compile(r"\.\.?([/\\]|$)|[/\\]|~[/\\]|[A-Za-z]:[/\\]")
_MOST_SUGGESTED = 3


def is_written_as_path(name: str) -> bool:
    return _PATH_START.match(name) is not None


def is_path(name: str) -> bool:
    """Whether it names a file or a folder. A bare word is a model's name, even beside a folder that is called so."""
    is_weights = name.lower().endswith((".gguf", ".safetensors")) and os.path.isfile(name)  # noqa: PTH113 (never raises)
    return is_weights or is_written_as_path(name)


def suggestion(asked: str, stored: Iterable[str]) -> str:
    """Words to add to "not found". Empty if no stored name is near."""
    import difflib  # most commands never need it

    wanted = _core(asked)

    def nearness(name: str) -> float:
        core = _core(name)
        return difflib.SequenceMatcher(None, wanted, core).ratio() + (len(wanted) > 2 and wanted in core)

    scores = {name: nearness(name) for name in stored}
    if asked.lower() in (each.lower().removesuffix(tag) for each in scores for tag in ("", ":latest")):
        return ""  # it is stored, so something else was not found
    near = sorted((name for name in scores if scores[name] >= 0.75), key=lambda name: -scores[name])
    return f"; did you mean {' or '.join(map(repr, near[:_MOST_SUGGESTED]))}?" if near else ""


def _core(name: str) -> str:
    """The model's own part, without host, namespace, tag, case or punctuation."""
    return re.sub(r"[^a-z0-9]", "", name.lower().rpartition("/")[2].partition(":")[0])[:80]
