import json

import pytest

from pannier.api import body
from pannier.api.ollama.generation import ChatBody, GenerateBody
from pannier.errors import InvalidRequestError


def test_null_means_absent_and_names_match_in_any_case():
    text = b'{"Model": "m", "STREAM": false, "tools": null, "Messages": [{"Role": "user", "content": null}]}'

    parsed = body.parse(text, ChatBody)

    assert (parsed.model, parsed.stream, parsed.offered) == ("m", False, [])
    assert (parsed.messages[0].role, parsed.messages[0].content) == ("user", "")


def test_schemas_and_arguments_keep_their_nulls_case_and_order():
    own = {"Zebra": None, "Apple": {"const": None}}
    call = {"function": {"name": "f", "arguments": own}}
    text = json.dumps({"format": own, "messages": [{"role": "assistant", "tool_calls": [call]}]})

    request = body.parse(text.encode(), ChatBody).request()

    assert list(request.schema.items()) == list(request.input[0].tool_calls[0].arguments.items()) == list(own.items())


def test_file_saved_on_windows_is_read():
    assert body.parse(b'\xef\xbb\xbf{\r\n"prompt": "hi"\r\n}\r\n', GenerateBody).prompt == "hi"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"", "missing request body"),
        (b'{"prompt": ', "not valid JSON"),
        (b'{"keep_alive": 1e999}', "not valid JSON"),
        (b'{"prompt": 7}', "`prompt` is an integer"),
        (b"[]", "the request body is an array; give an object"),
        (b'{"x":' + b"[" * 100_000 + b"]" * 100_000 + b"}", "nested 100001 deep"),
        (b'{"x":[' + b"0," * 2_000_001 + b"0]}", "more than 2,000,000"),
        (b'{"x":[' + b'"",' * 2_000_001 + b"0]}", "more than 2,000,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_body_is_refused_with_its_cause(text, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        body.parse(text, GenerateBody)


def test_brackets_commas_and_quotes_inside_strings_count_for_no_limit():
    prompt = '\\"[{,' * 2_100_000 + "\\"

    assert body.parse(json.dumps({"prompt": prompt, "system": "[" * 200}).encode(), GenerateBody).prompt == prompt


def test_nesting_up_to_the_limit_is_accepted():
    inner = body.MAX_DEPTH - 2
    text = b'{"format":{"const":' + b"[" * inner + b"]" * inner + b"}}"

    assert "const" in body.parse(text, GenerateBody).format
