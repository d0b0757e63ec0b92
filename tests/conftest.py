import signal

import pytest

from tests.support.server import Server

# A shell starts background jobs with Ctrl+C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One real server for the whole run. `server.model("tiny-llama")` or `server.model("smollm2")` adds a model."""
    with Server(tmp_path_factory.mktemp("server")) as running:
        yield running
