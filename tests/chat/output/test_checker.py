import json
import signal

import pytest

from pannier.chat.output import checker
from pannier.chat.output.checker import Checker
from pannier.errors import InvalidRequestError

GOOD = 'start: "a"'


def test_schema_that_crashes_the_compiler_is_refused_and_the_next_is_checked():
    chain = {f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(50_000)}
    schema = {"$ref": "#/$defs/d0", "$defs": chain | {"d50000": {"type": "null"}}}
    checking = Checker()

    with pytest.raises(InvalidRequestError, match="crashed its compiler"):
        checking.complaint(f"start: %json {json.dumps(schema)}")

    assert checking.complaint(GOOD) == ""
    assert "missing" in checking.complaint("start: missing")


def test_compiler_that_hangs_is_ended(monkeypatch):
    checking = Checker()
    checking.complaint(GOOD)
    child = checking.child.process
    child.send_signal(signal.SIGSTOP)
    monkeypatch.setattr(checker, "DEADLINE_S", 0.05)

    with pytest.raises(InvalidRequestError, match=r"over 0\.05 s"):
        checking.complaint(GOOD)

    assert child.poll() == -signal.SIGKILL


def test_child_that_was_killed_while_idle_is_blamed_on_no_schema():
    checking = Checker()
    checking.complaint(GOOD)
    checking.child.process.kill()
    checking.child.process.wait()

    assert checking.complaint(GOOD) == ""
