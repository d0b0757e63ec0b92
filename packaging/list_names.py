"""Write the names that the pinned llama.cpp knows to llama_names.json: `python packaging/list_names.py`."""

import json
import re
from pathlib import Path

from pannier import llama_build

TARGET = Path(__file__).parents[1] / "src" / "pannier" / "llama_names.json"
# The file, and the pattern of a name in it.
PLACES = {
    "architecture": ("src/llama-arch.cpp", r'\{ *LLM_ARCH_\w+, *"([\w.-]+)" *\}'),
    "tokenizer": ("src/llama-vocab.cpp", r'tokenizer_model *== *"([^"]+)"'),
    "pre-tokenizer": ("src/llama-vocab.cpp", r'tokenizer_pre *== *"([^"]+)"'),
    "projector": ("tools/mtmd/mtmd-impl.h", r'\{ *PROJECTOR_TYPE_\w+, *"([^"]+)" *\}'),
}


def names() -> dict[str, list[str]]:
    return {
        kind: sorted(set(re.findall(pattern, (llama_build.source() / file).read_text(encoding="utf-8"))))
        for kind, (file, pattern) in PLACES.items()
    }


def write() -> None:
    rows = (f"  {json.dumps(kind)}: {json.dumps(known)}" for kind, known in names().items())
    TARGET.write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    write()
