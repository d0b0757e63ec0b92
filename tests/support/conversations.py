"""Sample conversations for the tests of templates."""

from pannier.chat.request import Message, Tool, ToolCall

WEATHER = Tool(
    "get_weather",
    "Weather <now> & later",
    {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "A city"},
            "days": {"type": "integer", "description": "How far ahead"},
            "hours": {"type": "array", "description": "Which hours", "items": {"type": "integer"}},
            "unit": {"type": "string", "description": "A scale", "enum": ["celsius", "kelvin"]},
        },
        "required": ["city"],
    },
)
SYSTEM = Message("system", "Be brief.")
QUESTION = Message("user", "Rain in Tromsø?")
CALL = ToolCall("get_weather", {"city": "Bergen", "days": 2, "hours": [6, 18]}, "call_abcd1234")
CALLING = Message("assistant", thinking="Look it up.", tool_calls=(CALL,))
RESULT = Message("tool", "Eleven degrees", tool_name="get_weather", tool_call_id=CALL.id)
ANSWER = Message("assistant", "It is mild.")
THANKS = Message("user", "Thanks a lot")
ROUND_TRIP = (SYSTEM, QUESTION, CALLING, RESULT, ANSWER, THANKS)
_TWO_CALLS = Message("assistant", tool_calls=(CALL, ToolCall("get_weather", {"city": "Bodø"}, "call_efgh5678")))
_SECOND_RESULT = Message("tool", "Two degrees", tool_name="get_weather", tool_call_id="call_efgh5678")
ODD_HISTORIES = (
    (SYSTEM,),
    (ANSWER, THANKS),
    (SYSTEM, ANSWER, THANKS),
    (SYSTEM, CALLING, RESULT),
    (QUESTION, CALLING, THANKS),
    (QUESTION, CALLING, RESULT, THANKS),
    (QUESTION, RESULT, THANKS),
    (QUESTION, _TWO_CALLS, _SECOND_RESULT, RESULT, ANSWER, THANKS),
    (QUESTION, _TWO_CALLS, RESULT, SYSTEM, THANKS),
)
