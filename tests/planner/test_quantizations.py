import pytest

from pannier.planner.plan import HOST, ContextShape, Placement, Plan, Share
from pannier.planner.quantizations import Candidate, recommend
from pannier.store.remote.choosing import tags

BY_SIZE = ["Q2_K", "IQ3_M", "IQ4_XS", "Q4_K_M", "Q6_K", "Q8_0", "BF16"]


@pytest.mark.parametrize(
    ("outcomes", "expected"),
    [
        ("GGGGGGG", "Q8_0"),
        ("GGGGGcc", "Q6_K"),
        ("GGccccc", "Q4_K_M"),
        ("ccccccc", "Q4_K_M"),
        ("cccs---", "IQ4_XS"),
        ("ccs----", "IQ3_M"),
        ("s------", "Q2_K"),
        ("-------", None),
    ],
)
def test_recommendation(outcomes, expected):
    """Each letter is one quantisation: on a GPU, on the CPU, with a short context, or not fitting."""

    def candidate(size, outcome):
        host = Share(HOST, HOST, 0, layers=outcome != "G")
        plan = Plan(outcome != "-", 0, ContextShape(1, 1, 1, 1), Placement(), (host,), trained_tokens=32768)
        return Candidate(BY_SIZE[size], size, plan, 2048 if outcome == "s" else 8192)

    best = recommend([candidate(*each) for each in enumerate(outcomes)])

    assert (best and best[0].tag) == expected


def test_each_model_of_a_repository_gets_a_tag_that_pulls_it():
    split = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
    names = ["m-Q4_K_M.gguf", "m-i1-Q4_K_M.gguf", *split, "mmproj-F16.gguf", "imatrix.gguf", "README.md"]

    assert sorted(tags(names)) == ["Q4_K_M", "Q8_0", "m-i1-Q4_K_M"]
