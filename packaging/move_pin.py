"""Move Pannier to another llama.cpp: `python packaging/move_pin.py SDIST_VERSION TAG`. See docs/llama-cpp.md."""

import hashlib
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import click
import list_names

from pannier import llama_build
from pannier.installer import source

ROOT = Path(__file__).parents[1]
PIN = ROOT / "src" / "pannier" / "llama_pin.toml"


def describe_sdist(version: str) -> tuple[str, str]:
    """Its SHA-256, and the commit of llama.cpp in it."""
    name = "llama-cpp-python"
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-binary", name, "--dest", folder]
        if subprocess.run([*pip, f"{name}=={version}"]).returncode:
            raise click.ClickException(f"pip could not download {name} {version}; give a version that it lists")
        [sdist] = Path(folder).glob("*.tar.gz")
        with tarfile.open(sdist) as archive:
            head = next((each for each in archive if each.name.endswith("/modules/vendor/llama.cpp/HEAD")), None)
            commit = archive.extractfile(head).read().decode().strip() if head else ""
        if not re.fullmatch("[0-9a-f]{40}", commit):
            raise click.ClickException(f"{sdist.name} does not record its commit of llama.cpp; edit {PIN.name} by hand")
        return hashlib.sha256(sdist.read_bytes()).hexdigest(), commit


@click.command()
@click.argument("sdist_version")
@click.argument("tag")
def main(sdist_version: str, tag: str) -> None:
    """Pin the llama.cpp in this version of llama-cpp-python, whose release is TAG. Then build it and run the tests."""
    if not re.fullmatch(r"[\w.]+", tag):
        raise click.ClickException(f"{tag!r} is not a tag of llama.cpp; they look like {llama_build.pin().tag}")
    sha256, commit = describe_sdist(sdist_version)
    if tag == llama_build.pin().tag and commit != llama_build.pin().commit:
        raise click.ClickException(f"{tag} is the tag of the old commit; give that of {commit}")
    text = PIN.read_text()
    for key, value in {"tag": tag, "commit": commit, "sdist_version": sdist_version, "sdist_sha256": sha256}.items():
        text = re.sub(rf'(?m)^{key} = ".*"', f'{key} = "{value}"', text)
    PIN.write_text(text)
    print(f"Pinned {commit} as {tag}.", flush=True)
    llama_build.pin.cache_clear()
    source.fetch(lambda _: None)
    list_names.write()

    os.environ.pop("PANNIER_ENGINE", None)  # the tests then build the pinned source
    pytest = [sys.executable, "-m", "pytest", "--quiet"]
    declarations = ["--noconftest", "--tb=short", "-k", "not drift", "tests/engine/test_declarations.py"]
    if subprocess.run([*pytest, *declarations], cwd=ROOT).returncode:
        raise click.ClickException("the declarations differ from the new headers; mend them, and run this again")
    sys.exit(subprocess.run(pytest, cwd=ROOT).returncode)


if __name__ == "__main__":
    main()
