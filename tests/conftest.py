import os
import signal

import pytest

from pannier import llama_build
from pannier.cli.first_use import showing_steps
from pannier.installer import engines, installing, source
from tests.support.mirror import NOWHERE
from tests.support.server import Server

# A shell starts background jobs with Ctrl+C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_sessionstart():
    """Test PANNIER_ENGINE, or the selected engine if it is the pinned one, or else a build of the pinned source."""
    os.environ["PANNIER_ENGINE_MIRROR"] = NOWHERE
    with showing_steps() as report:
        source.fetch(report)  # for its headers
        if not os.environ.get("PANNIER_ENGINE"):
            name = llama_build.selected()
            if not (name and name.startswith(f"{llama_build.pin().tag}-")):
                name = installing.install(installing.Order("cpu", from_source=True), report, select=False)
            os.environ["PANNIER_ENGINE"] = str(engines.folder(name))


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One real server for the whole run. `server.model("tiny-llama")` or `server.model("smollm2")` adds a model."""
    with Server(tmp_path_factory.mktemp("server")) as running:
        yield running
