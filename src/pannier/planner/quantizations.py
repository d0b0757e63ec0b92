"""Which quantisation of a model to recommend."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from pannier.planner.plan import Plan
from pannier.planner.shapes import USEFUL_POOL

_USUAL = "Q4_K_M"
_FEWEST_GOOD_BITS, _MOST_USEFUL_BITS = 4, 8


class Candidate(NamedTuple):
    tag: str
    size: int  # of its files
    plan: Plan
    longest_tokens: int  # under any placement

    @property
    def bits(self) -> int:
        """Per weight, going by its name. A name that does not say is taken for unquantised."""
        found = re.findall(r"(?:Q|FP?)(\d{1,2})(?!\d)", self.tag.upper())
        return int(found[-1]) if found else 16

    @property
    def is_off_host(self) -> bool:
        return not self.plan.host_share.layers and not self.plan.placement.host_experts


def recommend(candidates: Sequence[Candidate]) -> tuple[Candidate, str] | None:
    """The choice and its reason. None if nothing fits."""
    fitting = [each for each in candidates if each.plan.fits]
    roomy = [each for each in fitting if each.longest_tokens >= min(USEFUL_POOL, each.plan.trained_tokens)]
    good = [each for each in roomy if each.bits >= _FEWEST_GOOD_BITS]
    if quick := [each for each in good if each.is_off_host and each.bits <= _MOST_USEFUL_BITS]:
        return max(quick, key=lambda each: each.size), "the largest of up to 8 bits with every layer on a GPU"
    if good:
        leanest = min(good, key=lambda each: (each.bits, each.tag != _USUAL, each.size))
        return leanest, "the fewest bits from 4 up, since more are slower and fewer give worse answers"
    if roomy:
        return max(roomy, key=lambda each: each.size), "the largest with a useful context, though it has under 4 bits"
    if fitting:
        return max(fitting, key=lambda each: (each.longest_tokens, each.size)), "the one with the longest context"
    return None
