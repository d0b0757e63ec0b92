import pytest

from pannier.store.importers import convert


@pytest.fixture
def imported(tmp_path_factory):
    """Import a folder, and return the files."""

    def run(folder, quantization=None):
        return convert(folder, tmp_path_factory.mktemp("imported"), quantization, lambda done, total: None)

    return run
