import os
import subprocess
import sys
import textwrap
import time
from contextlib import closing

import psutil
import pytest

from pannier.child import Child, ChildFailedError
from pannier.errors import RunnerError

ANSWERING = """
import json, os, sys, time
from pannier import child, errors

def answer(line):
    print("a library's chatter", flush=True)
    match json.loads(line):
        case "refuse":
            raise errors.PannierError("no")
        case "die":
            sys.exit("last words")
        case "hang":
            time.sleep(60)
        case ["wait", path]:
            open(path).read()
    return "yes"

child.serve(answer)
"""


@pytest.fixture
def child(tmp_path, monkeypatch):
    (tmp_path / "answering.py").write_text(ANSWERING)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with closing(Child("answering")) as started:
        yield started


def test_refusal_is_raised_and_the_next_question_is_answered(child):
    with pytest.raises(RunnerError, match=r"^no$"):
        child.ask("refuse", 30)

    assert child.ask("anything", 30) == b'"yes"'


@pytest.mark.parametrize(("question", "deadline_s", "late"), [("die", 30, False), ("hang", 0.05, True)])
def test_death_is_told_from_lateness(child, question, deadline_s, late):
    with pytest.raises(ChildFailedError) as failure:
        child.ask(question, deadline_s)

    assert (failure.value.late, "last words" in failure.value.last_words) == (late, not late)


def test_time_for_which_the_asker_was_paused_does_not_count(child, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    asking = f"""
        from pannier.child import Child
        child = Child("answering")
        child.ask("anything", 30)
        print(child.ask(["wait", {str(gate)!r}], 0.6).decode())
    """
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(asking)], stdout=subprocess.PIPE) as asker:
        with gate.open("w"):  # the child answers when this closes
            psutil.Process(asker.pid).suspend()
            time.sleep(0.7)
            psutil.Process(asker.pid).resume()
            time.sleep(0.05)

        assert asker.stdout.read() == b'"yes"\n'
