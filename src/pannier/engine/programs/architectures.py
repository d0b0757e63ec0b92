"""The child that says whether llama.cpp knows an architecture."""

import struct
import tempfile
from pathlib import Path

import msgspec

from pannier import child
from pannier.engine.llama import loading
from pannier.errors import RunnerError
from pannier.planner.plan import Files, Placement

_STRING = 8  # a GGUF value type


def complaint(architecture: str) -> str:
    """Empty if it is known. llama.cpp offers no list, so it is shown a file that has nothing but the name."""
    key, value = (struct.pack("<Q", len(data)) + data for data in (b"general.architecture", architecture.encode()))
    with tempfile.TemporaryDirectory(prefix="pannier-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "empty.gguf")
        path.write_bytes(struct.pack("<4sIQQ", b"GGUF", 3, 0, 1) + key + struct.pack("<I", _STRING) + value)
        try:
            loading.load_model(Files(str(path)), Placement(), dry=True).close()
        except RunnerError as error:
            if "does not know the architecture" in str(error):
                return str(error)
    return ""


if __name__ == "__main__":
    child.serve(lambda line: complaint(msgspec.json.decode(line, type=str)))
