import pytest

from pannier.store.store import Store


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))  # where the registry key is made
    return Store(tmp_path / "models", tmp_path / "cache")
