import anthropic
import ollama
import openai
import pytest

from tests.support import scripted

TEMPLATE = """\
{%- if tools %}<|im_start|>system
<tools>{% for tool in tools %}{{ tool | tojson }}{% endfor %}</tools>
Call a tool with <tool_call>
{"name": <function-name>, "arguments": <args-json-object>}
</tool_call><|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{%- if message.role == "tool" %}<tool_response>{{ message.content }}</tool_response>
{%- else %}{{ message.content }}{% endif %}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""


@pytest.fixture(scope="session")
def agent_file(tmp_path_factory):
    """A model that greets, and on other words in its prompt thinks, calls a tool, reads its result or writes JSON."""
    call = ["<tool_call>", '\n{"name": "weather", ', '"arguments": {"city": "Tromsø"}}\n', "</tool_call>"]
    return scripted.write(
        tmp_path_factory.mktemp("agent"),
        ["Hello", " there", ", wor", "ld ", b"\xf0\x9f", b"\x8c\x8d"],
        cues={
            "Ponder": ["<think>", "Let me", " see.", "</think>", "Forty", "-two."],
            "Forecast": ["Checking.", *call],
            "sleet": ["Take", " a coat."],
            "Describe": ['Oslo"', "700000}"],  # the grammar supplies the rest
        },
        special=["<think>", "</think>", "<tool_call>", "</tool_call>"],
        template=TEMPLATE,
        context=2048,
    )


@pytest.fixture(scope="session")
def agent(server, agent_file):
    return server.add("team/agent", agent_file)


@pytest.fixture(scope="session")
def ollama_client(server):
    return ollama.Client(server.url)


@pytest.fixture(scope="session")
def openai_client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0, _strict_response_validation=True)


@pytest.fixture(scope="session")
def anthropic_client(server):
    return anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0, _strict_response_validation=True)
