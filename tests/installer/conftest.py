import os

import pytest

from tests.support.mirror import Mirror


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """An empty mirror, and an environment that has it and no engine."""
    with Mirror(tmp_path / "mirror") as server:
        for name in ("PANNIER_ENGINE", "CMAKE_ARGS", "PIP_FIND_LINKS", "PIP_EXTRA_INDEX_URL"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("PANNIER_ENGINE_MIRROR", server.url)
        monkeypatch.setenv("PANNIER_DATA", str(tmp_path / "data"))
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("PIP_INDEX_URL", f"{server.url}/simple")
        monkeypatch.setenv("UV_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"{server.url}/simple")
        yield server
