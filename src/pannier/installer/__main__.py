"""`python -m pannier.installer`: installs an engine if there is none, for a parent that must not import this package.

It prints each step as a line of JSON. If it fails, the last step is the reason.
"""

import sys

import msgspec

from pannier.errors import PannierError
from pannier.installer import installing
from pannier.installer.steps import Step
from pannier.lifeline import exit_when_input_closes


def _tell(step: Step) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(step) + b"\n")
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    exit_when_input_closes()
    try:
        installing.ensure(_tell)
    except PannierError as error:
        _tell(Step(str(error)))
        sys.exit(1)
