"""llama.cpp's quantiser, logging to standard error. Its arguments are the source, the target and the file type."""

import sys

from pannier.devices.cores import thread_count
from pannier.engine.llama.quantizing import quantize
from pannier.errors import PannierError
from pannier.lifeline import exit_when_input_closes


def main(source: str, target: str, file_type: str) -> int | str:
    exit_when_input_closes()
    try:
        return 0 if quantize(source, target, int(file_type), thread_count()) else 1
    except PannierError as error:
        return f"the engine failed: {error}"


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
