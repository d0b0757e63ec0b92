"""The names that a Modelfile's PARSER may give."""

from pannier.chat.output.families import COHERE_THINKING, GEMMA_THINKING, THINK
from pannier.chat.output.syntax import Thinking

# A family, and how it thinks if it does.
PARSERS: dict[str, tuple[str | None, Thinking | None]] = {
    "passthrough": (None, None),
    "harmony": ("harmony", None),
    "qwen3": ("hermes", None),
    "qwen3-thinking": ("hermes", THINK),
    "qwen3-vl-instruct": ("hermes", None),
    "qwen3-vl-thinking": ("hermes", THINK),
    "qwen3-coder": ("qwen-xml", None),
    "qwen3.5": ("qwen-xml", THINK),
    "ornith": ("qwen-xml", THINK),
    "nemotron-3-nano": ("qwen-xml", THINK),
    "nemotron-3.5-nano": ("qwen-xml", THINK),
    "gemma4": ("gemma4", GEMMA_THINKING),
    "gemma4-no-thinking": ("gemma4", None),
    "deepseek3": ("deepseek-v3.1", THINK),
    "cogito": ("deepseek-v3", THINK),
    "glm-4.7": ("glm-4.7", THINK),
    "glm-ocr": ("glm-4.7", None),
    "ministral": ("mistral", None),
    "lfm2": ("lfm2", None),
    "lfm2-thinking": ("lfm2", THINK),
    "cohere": ("cohere", COHERE_THINKING),
    "functiongemma": ("functiongemma", None),
    "laguna": ("glm-4.5", THINK),
    "poolside-v1": ("glm-4.7", THINK),
    "glimmer": ("muse", None),
    "olmo3": ("olmo3", None),
    "olmo3-think": (None, THINK),
}
