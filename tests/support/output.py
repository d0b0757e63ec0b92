"""A call in each family's format, the output parser run over a whole text, and llguidance over single bytes."""

import functools
from typing import NamedTuple

import llguidance

from pannier.chat.output.families import FAMILIES, THINK
from pannier.chat.output.parser import Parser
from pannier.chat.output.syntax import Format
from pannier.chat.request import Tool

END = 256  # the token that ends an answer


WEATHER = Tool(
    "weather",
    parameters={
        "type": "object",
        "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
        "required": ["city"],
    },
)
CALL = ("weather", {"city": "Oslo", "days": 3})

_JSON = '{"city": "Oslo", "days": 3}'
_ENVELOPE = f'{{"name": "weather", "arguments": {_JSON}}}'


def _dsml(tag, section):
    return (
        f'<{tag}{section}>\n<{tag}invoke name="weather">\n'
        f'<{tag}parameter name="city" string="true">Oslo</{tag}parameter>\n'
        f'<{tag}parameter name="days" string="false">3</{tag}parameter>\n</{tag}invoke>\n</{tag}{section}>'
    )


# CALL as each family writes it, spelled out here so that a mistake in a row is not repeated in its test.
CALLS = {
    "harmony": f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{_JSON}",
    "kimi-k3": '<|close|>response<|sep|><|open|>tools<|sep|><|open|>call tool="weather" index="1"<|sep|>'
    '<|open|>argument key="city" type="string"<|sep|>Oslo<|close|>argument<|sep|>'
    '<|open|>argument key="days" type="number"<|sep|>3<|close|>argument<|sep|>'
    "<|close|>call<|sep|><|close|>tools<|sep|>",
    "kimi-k2": "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0"
    f"<|tool_call_argument_begin|>{_JSON}<|tool_call_end|><|tool_calls_section_end|>",
    "gemma4": '<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:3}<tool_call|>',
    "deepseek-v3.2": _dsml("｜DSML｜", "function_calls"),
    "deepseek-v4.1": _dsml("｜DSML｜ ", "calls"),
    "deepseek-v4": _dsml("｜DSML｜", "tool_calls"),
    "deepseek-v3": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n"
    f"```json\n{_JSON}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek-v3.1": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>"
    f"{_JSON}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "glm-4.7": "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value>"
    "<arg_key>days</arg_key><arg_value>3</arg_value></tool_call>",
    "glm-4.5": "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n"
    "<arg_key>days</arg_key>\n<arg_value>3</arg_value>\n</tool_call>",
    "seed": "<seed:tool_call>\n<function=weather>\n<parameter=city>Oslo</parameter>\n"
    "<parameter=days>3</parameter>\n</function>\n</seed:tool_call>",
    "qwen-xml": "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"
    "<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>",
    "minimax-m2": '<minimax:tool_call>\n<invoke name="weather">\n<parameter name="city">Oslo</parameter>\n'
    '<parameter name="days">3</parameter>\n</invoke>\n</minimax:tool_call>',
    "mistral": f"[TOOL_CALLS]weather[ARGS]{_JSON}",
    "mistral-v3": f"[TOOL_CALLS][{_ENVELOPE}]",
    "granite-3": f"<|tool_call|>[{_ENVELOPE}]",
    "nemotron-2": f"<TOOLCALL>[{_ENVELOPE}]</TOOLCALL>",
    "apriel": f"<tool_calls>[{_ENVELOPE}]</tool_calls>",
    "cohere": f'<|START_ACTION|>[{{"tool_name": "weather", "parameters": {_JSON}}}]<|END_ACTION|>',
    "lfm2": '<|tool_call_start|>[weather(city="Oslo", days=3)]<|tool_call_end|>',
    "muse": ' to=weather<|message|><atem:function_calls>\n<atem:invoke name="weather">\n'
    '<atem:parameter name="city">Oslo</atem:parameter>\n<atem:parameter name="days">3</atem:parameter>\n'
    "</atem:invoke>\n</atem:function_calls>",
    "functiongemma": "<start_function_call>call:weather{city:<escape>Oslo<escape>,days:3}<end_function_call>",
    "olmo3": '<function_calls>weather(city="Oslo", days=3)</function_calls>',
    "smollm2": f"<tool_call>[{_ENVELOPE}]</tool_call>",
    "hermes": f"<tool_call>\n{_ENVELOPE}\n</tool_call>",
    "functionary": f"<function=weather>{_JSON}</function>",
    "llama-4": '[weather(city="Oslo", days=3)]',
    "llama-3": f'{{"name": "weather", "parameters": {_JSON}}}',
}


class Parsed(NamedTuple):
    thinking: str = ""
    content: str = ""
    calls: tuple = ()  # of (name, arguments)


def family_format(name, thinking=THINK):
    family = FAMILIES[name]
    return Format(family.thinking or thinking, family.calls, family.framing, family.answer_open)


def parse(format, pieces, tools=(), prompt="", structured=False):
    """Parse a list of pieces, or a text in one piece."""
    parser = Parser(format, tools, prompt, structured)
    pieces = [pieces] if isinstance(pieces, str) else pieces
    deltas = [delta for piece in pieces for delta in parser.feed(piece)] + parser.finish()
    return Parsed(
        "".join(delta.thinking for delta in deltas),
        "".join(delta.content for delta in deltas),
        tuple((call.name, call.arguments) for delta in deltas for call in delta.tool_calls),
    )


class _Bytes:
    eos_token_id = END
    bos_token_id = None
    tokens = (*(bytes([value]) for value in range(256)), b"\xff<end>")
    special_token_ids = (END,)

    def __call__(self, text):
        return list(text)


@functools.cache
def _tokenizer():
    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Bytes()))


def accepts(grammar, text):
    matcher = llguidance.LLMatcher(_tokenizer(), grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.try_consume_tokens(list(text.encode())) == len(text.encode()) and matcher.is_accepting()


def walk(grammar, random, exits=(), most_bytes=3000):
    """Return a random text of the grammar, or None if it grew too long. `exits` are tried now and then."""
    matcher = llguidance.LLMatcher(_tokenizer(), grammar, log_level=0)
    written = []
    while len(written) < most_bytes:
        allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
        assert not matcher.is_error(), (matcher.get_error(), bytes(written))
        if allowed == [END] or (END in allowed and random.random() < 0.3):
            return bytes(written).decode()
        tokens = list(random.choice(exits).encode()) if exits and random.random() < 0.4 else []
        if not tokens or matcher.validate_tokens(tokens) < len(tokens):
            allowed = [token for token in allowed if token != END]
            ascii_only = [token for token in allowed if token < 128]
            tokens = [random.choice(ascii_only if ascii_only and random.random() < 0.9 else allowed)]
        assert matcher.consume_tokens(tokens), matcher.get_error()
        written += tokens
    return None
