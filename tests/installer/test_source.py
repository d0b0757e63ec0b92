import hashlib
import io
import tarfile
import tomllib
from dataclasses import replace

import pytest

from pannier import llama_build
from pannier.errors import PannierError
from pannier.installer import source
from pannier.installer.index import pip_variables

BACKEND = """
import pathlib

def prepare_metadata_for_build_wheel(folder, config_settings=None):
    (info := pathlib.Path(folder, "llama_cpp_python-1.0.dist-info")).mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\\nName: llama-cpp-python\\nVersion: 1.0\\n")
    return info.name
"""
SDIST = {
    "pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]',
    "backend.py": BACKEND,
    "vendor/llama.cpp/include/llama.h": "",
    "vendor/llama.cpp/models/large.gguf": "",
}


def test_source_comes_from_the_users_index_and_only_with_the_pinned_hash(mirror, monkeypatch):
    sdist = mirror.folder / "simple/llama-cpp-python/llama_cpp_python-1.0.tar.gz"
    sdist.parent.mkdir(parents=True)
    with tarfile.open(sdist, "w:gz") as archive:
        for name, text in SDIST.items():
            member = tarfile.TarInfo(f"llama_cpp_python-1.0/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    pin = replace(llama_build.pin(), sdist_version="1.0")
    monkeypatch.setattr(llama_build, "pin", lambda: pin)

    with pytest.raises(PannierError, match="DO NOT MATCH THE HASHES"):
        source.fetch(print)
    assert not llama_build.source().exists()

    pin = replace(pin, sdist_sha256=hashlib.sha256(sdist.read_bytes()).hexdigest())
    assert [path.name for path in source.fetch(print).rglob("*")] == ["include", "llama.h"]
    assert (llama_build.headers()[0] / "llama.h").is_file()


def test_indexes_of_uv_reach_pip_in_the_order_that_uv_gives_them():
    user = tomllib.loads("""
        index = [
            {name = "our-own", url = "https://own.test/simple", default = true},
            {url = "https://torch.test/simple", explicit = true},
            {url = "https://files.test/", format = "flat"},
        ]
        extra-index-url = ["https://second.test/simple"]
    """)
    system = {"index-url": "https://system.test/simple"}
    variables = {"UV_INDEX": "first=https://first.test/simple?a=b", "UV_INDEX_OUR_OWN_PASSWORD": "p@ss"}

    assert pip_variables(variables, [user, system]) == {
        "PIP_INDEX_URL": "https://:p%40ss@own.test/simple",
        "PIP_EXTRA_INDEX_URL": "https://first.test/simple?a=b https://second.test/simple",
        "PIP_FIND_LINKS": "https://files.test/",
    }
    assert pip_variables({"UV_DEFAULT_INDEX": "https://a.test"}, [system]) == {"PIP_INDEX_URL": "https://a.test"}
    assert pip_variables({}, [{}]) == {}
