"""Thinking levels: which ones a template takes, and which of those a request means."""

from collections.abc import Callable
from dataclasses import dataclass

SCALE = ("minimal", "low", "medium", "high", "xhigh", "max")
COMMON = ("low", "medium", "high")


@dataclass(frozen=True, slots=True)
class Levels:
    values: tuple[str, ...] = ()  # in the order of the scale; empty where thinking is only on or off
    default: str | None = None

    def nearest(self, level: str) -> str | None:
        """Of two that are as near, the higher. None, which means the default, for a word that is no level."""
        if level not in SCALE:
            return None
        return min(reversed(self.values), key=lambda ours: abs(SCALE.index(ours) - SCALE.index(level)), default=None)


def learn(source: str, render: Callable[[str | None], str]) -> Levels:
    """`render` gives the prompt at a level or with none, and "" where the template refuses."""
    named = (level for level in SCALE if level in COMMON or f"'{level}'" in source or f'"{level}"' in source)
    prompts = {level: prompt for level in named if (prompt := render(level))}
    unset = render(None)
    if set(prompts.values()) <= {unset}:
        return Levels()
    defaults = [level for level, prompt in prompts.items() if prompt == unset]
    return Levels(tuple(prompts), "medium" if "medium" in defaults else next(reversed(defaults), None))
