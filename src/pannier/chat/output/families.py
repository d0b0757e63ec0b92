"""The table of formats. A new family is a new row: parser and grammar both follow from it."""

from dataclasses import dataclass

from pannier.chat.output.syntax import Calls, Envelope, Filler, Maybe, Name, Object, PythonList, Tagged, Thinking

THINK = Thinking("<think>", "</think>")
COHERE_THINKING = Thinking("<|START_THINKING|>", "<|END_THINKING|>")
GEMMA_THINKING = Thinking("<|channel>thought\n", "<channel|>")

# For a family without thinking of its own, the first pair that the template mentions.
THINKING = (
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<seed:think>", "</seed:think>"),
    COHERE_THINKING,
    GEMMA_THINKING,
    THINK,
)


@dataclass(frozen=True)
class Family:
    signs: tuple[str, ...]  # a template that contains all of these is of this family
    calls: Calls
    thinking: Thinking | None = None
    framing: tuple[str, ...] = ()
    answer_open: str = ""


def _qwen_xml(tag: str, padding: str) -> Calls:
    slips = ("\n<parameter=", "\n</function>")
    arguments = Tagged("<parameter=", ">", "", "</parameter>", "</function>", gap="\n", padding=padding, slips=slips)
    return Calls((Maybe(f"<{tag}>\n"), "<function=", Name(), ">\n", arguments, Maybe(f"\n</{tag}>")))


def _glm(gap: str) -> Calls:
    labels = (("", gap),)
    arguments = Tagged("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "</tool_call>", gap, labels=labels)
    return Calls(("<tool_call>", Name(), gap, arguments))


def _deepseek(*parts: str | Maybe | Name | Object) -> Calls:
    call = ("<｜tool▁call▁begin｜>", *parts, Maybe("<｜tool▁call▁end｜>"))
    return Calls(call, before="<｜tool▁calls▁begin｜>", after="<｜tool▁calls▁end｜>")


def _dsml(section: str, space: str = "") -> Calls:
    tag = f"｜DSML｜{space}"
    labels = (("string", ' string="true"'), ("", ' string="false"'))
    arguments = Tagged(f'<{tag}parameter name="', '"', ">", f"</{tag}parameter>", f"</{tag}invoke>", "\n", "", labels)
    call = (f'<{tag}invoke name="', Name(), '">\n', arguments)
    return Calls(call, before=f"<{tag}{section}>", after=f"</{tag}{section}>")


def _json_list(before: str, after: str = "", keys: tuple[str, str] = ("name", "arguments")) -> Calls:
    return Calls((before, Envelope(*keys, listed=True), Maybe(after)))


_HARMONY = Family(
    ("<|channel|>", "<|message|>", "<|start|>"),
    Calls(
        (
            Maybe("<|channel|>commentary"),
            Maybe("<|channel|>analysis", forced=False),
            " to=functions.",
            Name(),
            Filler(r"( ?<\|constrain\|>json| json)?", "<|message|>"),
            Object(),
        ),
        parallel=False,
    ),
    Thinking(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        then="<|start|>assistant",
        over="analysis<|message|><|end|><|start|>assistant",
        recurs=True,
    ),
    framing=(
        *("<|start|>assistant", "<|channel|>final", "<|channel|>commentary<|message|>"),
        *("<|constrain|>json", "<|constrain|>JSON", "<|message|>", "<|end|>", "<|call|>"),
    ),
    answer_open="<|channel|>final<|message|>",
)

_KIMI_K2 = Calls(
    (
        "<|tool_call_begin|>",
        Maybe("functions."),
        Name(),
        Filler(":[0-9]{1,4}", "<|tool_call_argument_begin|>"),
        Object(),
        Maybe("<|tool_call_end|>"),
    ),
    before="<|tool_calls_section_begin|>",
    after="<|tool_calls_section_end|>",
)

_KIMI_K3 = Family(
    ("<|open|>", "<|close|>", "<|sep|>"),
    Calls(
        (
            '<|open|>call tool="',
            Name(),
            Filler('" index="[0-9]{1,4}"', "<|sep|>"),
            Tagged(
                key_open='<|open|>argument key="',
                key_close='"',
                value_open="<|sep|>",
                value_close="<|close|>argument<|sep|>",
                end="<|close|>call<|sep|>",
                labels=(
                    *((kind, f' type="{kind}"') for kind in ("string", "boolean", "null", "array", "object")),
                    ("", ' type="number"'),
                ),
            ),
        ),
        before="<|close|>response<|sep|><|open|>tools<|sep|>",
        after="<|close|>tools<|sep|>",
    ),
    Thinking(
        "<|open|>think<|sep|>", "<|close|>think<|sep|>", then="<|open|>response<|sep|>", over="<|open|>response<|sep|>"
    ),
    framing=("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>"),
)

_MINIMAX = Calls(
    ('<invoke name="', Name(), '">\n', Tagged('<parameter name="', '">', "", "</parameter>", "</invoke>", gap="\n")),
    before="<minimax:tool_call>",
    after="</minimax:tool_call>",
)

_MUSE = Family(
    ("<atem:invoke",),
    Calls(
        (
            '<atem:invoke name="',
            Name(),
            '">\n',
            Tagged('<atem:parameter name="', '">', "", "</atem:parameter>", "</atem:invoke>", gap="\n"),
        ),
        before="<atem:function_calls>",
        after="</atem:function_calls>",
        parallel=False,
        address=" to={}<|message|>",
    ),
    Thinking(
        " to=self<|message|>",
        "<|eom|>",
        then="<|start|>assistant",
        over="to=self<|message|><|eom|><|start|>assistant",
        recurs=True,
    ),
    framing=("<|start|>assistant", " to=user<|message|>", "to=user<|message|>", "<|message|>", "<|eom|>"),
    answer_open=" to=user<|message|>",
)

# The first row whose signs are all in the template wins.
FAMILIES = {
    "muse": _MUSE,
    "harmony": _HARMONY,
    "kimi-k3": _KIMI_K3,
    "kimi-k2": Family(("<|tool_call_argument_begin|>",), _KIMI_K2),
    "gemma4": Family(
        ("<|tool_call>",), Calls(("<|tool_call>", "call:", Name(), Object('<|"|>'), Maybe("<tool_call|>")))
    ),
    "functiongemma": Family(
        ("<start_function_call>",),
        Calls(("<start_function_call>", "call:", Name(), Object("<escape>"), Maybe("<end_function_call>"))),
        framing=("<start_function_response>",),
    ),
    "deepseek-v3.2": Family(("｜DSML｜", "function_calls>"), _dsml("function_calls")),
    "deepseek-v4.1": Family(("｜DSML｜", " calls>"), _dsml("calls", space=" ")),
    "deepseek-v4": Family(("｜DSML｜",), _dsml("tool_calls")),
    "deepseek-v3": Family(
        ("<｜tool▁sep｜>", "```json"),
        _deepseek("function<｜tool▁sep｜>", Name(), "\n```json\n", Object(), Maybe("\n```")),
    ),
    "deepseek-v3.1": Family(("<｜tool▁sep｜>",), _deepseek(Name(), "<｜tool▁sep｜>", Object())),
    "glm-4.7": Family(("</arg_key><arg_value>",), _glm(gap="")),
    "glm-4.5": Family(("<arg_key>",), _glm(gap="\n")),
    "seed": Family(("<seed:tool_call>",), _qwen_xml("seed:tool_call", padding="")),
    "qwen-xml": Family(("<function=", "<parameter="), _qwen_xml("tool_call", padding="\n")),
    "minimax-m2": Family(("<minimax:tool_call>",), _MINIMAX),
    "mistral": Family(
        ("[TOOL_CALLS]", "[ARGS]"),
        Calls(("[TOOL_CALLS]", Name(), Filler(r"(\[CALL_ID\][a-zA-Z0-9]{9})?", "[ARGS]"), Object())),
    ),
    "mistral-v3": Family(("[TOOL_CALLS]",), _json_list("[TOOL_CALLS]")),
    "granite-3": Family(("<|tool_call|>",), _json_list("<|tool_call|>"), framing=("<response>", "</response>")),
    "nemotron-2": Family(("<TOOLCALL>",), _json_list("<TOOLCALL>", "</TOOLCALL>")),
    "apriel": Family(("<tool_calls>[",), _json_list("<tool_calls>", "</tool_calls>")),
    "cohere": Family(
        ("<|START_ACTION|>",),
        _json_list("<|START_ACTION|>", "<|END_ACTION|>", ("tool_name", "parameters")),
        framing=("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>"),
    ),
    "lfm2": Family(("<|tool_call_start|>",), Calls(("<|tool_call_start|>", PythonList(), Maybe("<|tool_call_end|>")))),
    "olmo3": Family(
        ("<function_calls>", "<functions>"),
        Calls(("<function_calls>", PythonList(bracketed=False), "</function_calls>")),
    ),
    "smollm2": Family(("<tool_call>[", "]</tool_call>"), _json_list("<tool_call>", "</tool_call>")),
    "hermes": Family(("<tool_call>", '"arguments'), Calls(("<tool_call>\n", Envelope(), Maybe("\n</tool_call>")))),
    "functionary": Family(("<function=",), Calls(("<function=", Name(), ">", Object(), Maybe("</function>")))),
    "llama-4": Family(
        ("<|header_start|>", "ipython"),
        Calls((Maybe("<|python_start|>", forced=False), PythonList(), Maybe("<|python_end|>", forced=False))),
    ),
    "llama-3": Family(
        ("<|start_header_id|>", "ipython", '"parameters'),
        Calls((Maybe("<|python_tag|>", forced=False), Envelope(arguments_key="parameters")), parallel=False),
    ),
}
