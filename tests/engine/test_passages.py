from dataclasses import replace

import pytest

from pannier.engine.embed.passages import Framing, share
from pannier.engine.ipc.work import Passages
from pannier.errors import InvalidRequestError, PromptTooLongError


def tokenize(text, *, parse_special):
    """A token per character; but "<>" spells the special token ◆, and "?!" is the one token ‽."""
    return list((text.replace("<>", "◆") if parse_special else text).replace("?!", "‽"))


BERT = Framing(tokenize, opening=["["], closing=["]"], separator=["|"], blank="_")
TEMPLATED = replace(BERT, template="<>Q: {query}!D: {document}<>")


def framed(framing, texts, limit, *, query=None, truncate=True):
    return ["".join(passage.tokens) for passage in framing.frame(Passages(texts, limit, truncate, query), limit)]


def test_cut_keeps_the_closing_token():
    assert framed(BERT, ["abcdefgh", "abc", ""], 5) == ["[abc]", "[abc]", "[]"]


def test_without_truncation_the_long_input_is_named():
    with pytest.raises(PromptTooLongError, match="input 1 has at least 6 tokens and 5 fit"):
        framed(BERT, ["abc", "abcd"], 5, truncate=False)


def test_empty_text_of_a_model_without_framing_still_has_a_token():
    assert framed(replace(BERT, opening=[], closing=[]), [""], 5) == ["_"]


def test_context_that_only_holds_the_framing_is_refused():
    with pytest.raises(InvalidRequestError, match="raise num_ctx"):
        framed(BERT, ["abc"], 2)


def test_huge_text_is_not_read_to_its_end():
    read = []

    def counting(text, *, parse_special):
        read.append(len(text))
        return text.split()

    assert framed(replace(BERT, tokenize=counting), [" " * 500 + "a " * 10**6], 5) == ["[aaa]"]
    assert sum(read) < 2000


def test_pair_knows_where_its_document_starts():
    (passage,) = BERT.frame(Passages(["doc"], 99, True, "qu"), 99)

    assert ("".join(passage.tokens), passage.document_start) == ("[qu|doc]", 4)


@pytest.mark.parametrize(
    ("lengths", "kept"),
    [((2, 3), (2, 3)), ((2, 30), (2, 7)), ((30, 2), (7, 2)), ((30, 20), (5, 4)), ((20, 20), (4, 5))],
)
def test_longer_half_of_a_pair_is_cut_first(lengths, kept):
    assert tuple(map(len, share(9, *([0] * length for length in lengths)))) == kept


def test_template_is_read_as_one_text():
    assert framed(TEMPLATED, ["{query}"], 99, query="why?") == ["◆Q: why‽D: {query}◆"]


def test_cut_document_keeps_the_end_of_the_template():
    assert framed(TEMPLATED, ["abcdefghijklmnop"], 15, query="why") == ["◆Q: why!D: abc◆"]


def test_document_cannot_pose_as_a_special_token():
    assert framed(TEMPLATED, ["a<>b"], 99, query="q") == ["◆Q: q!D: a<>b◆"]
    assert framed(BERT, ["a<>b"], 99, query="q") == ["[q|a<>b]"]
