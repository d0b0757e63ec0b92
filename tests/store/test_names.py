import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from pannier.errors import InvalidRequestError
from pannier.store.names import parse_name


@pytest.mark.parametrize(
    ("text", "full", "short"),
    [
        ("llama3.2", "registry.ollama.ai/library/llama3.2:latest", "llama3.2:latest"),
        ("me/Model:Q4_K_M", "registry.ollama.ai/me/Model:Q4_K_M", "me/Model:Q4_K_M"),
        ("library/a:b:local", "registry.ollama.ai/library/a:b", "a:b"),
        ("https://hf.co/u/r", "hf.co/u/r:latest", "hf.co/u/r:latest"),
        ("host:5000/library/a", "host:5000/library/a:latest", "host:5000/library/a:latest"),
    ],
)
def test_missing_parts_take_their_defaults(text, full, short):
    assert (parse_name(text).full, str(parse_name(text))) == (full, short)


@pytest.mark.parametrize(
    "text", ["a:", ":a", "/a", "a//b", "a/b/c/d", "../a", "a.b/c", "a:..", "a b", "a\n", "é", "a@sha256:0", "a" * 81]
)
def test_malformed_name_is_refused(text):
    with pytest.raises(InvalidRequestError, match="invalid model name"):
        parse_name(text)


@given(st.text("a.:/\\-\0", max_size=12))
@example("a/a/a:a")
def test_no_name_leaves_the_folder_of_manifests(text):
    try:
        name = parse_name(text)
    except InvalidRequestError:
        return
    assert all(part and part[0] != "." and not set(part) & set("/\\\0") for part in name)
    assert parse_name(str(name)) == name
