"""`pannier create`."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path

import click

from pannier.cli.client import Client
from pannier.cli.command import Command
from pannier.cli.connect import connect
from pannier.cli.display.progress import Report, follow, reporting
from pannier.cli.display.terminal import note
from pannier.errors import NotFoundError
from pannier.store.create.recipe import Recipe, add_files, parse_recipe, read_recipe

_BLOCK_BYTES = 4 << 20


@click.command(cls=Command)
@click.argument("model")
@click.option("--file", "-f", type=click.Path(dir_okay=False, path_type=Path), help="The Modelfile (./Modelfile).")
@click.option("--quantize", "-q", metavar="TYPE", help="Quantize the weights, such as to q4_K_M or q8_0.")
@click.option("--draft-quantize", metavar="TYPE", help="Quantize the draft model.")
def create(model: str, file: Path | None, quantize: str | None, draft_quantize: str | None) -> None:
    """Make a model from a Modelfile.

    With no Modelfile, the current folder's GGUF or safetensors files are the model.
    """
    recipe = _recipe(file)
    for warning in recipe.warnings:
        note(f"Warning: {warning}")
    flags = {key: value for key, value in (("quantize", quantize), ("draft_quantize", draft_quantize)) if value}
    with connect(needs_engine=bool(flags)) as client:
        with reporting() as report:
            uploads = {
                field: {name: _upload(client, path, name, report) for name, path in files.items()}
                for field, files in recipe.uploads.items()
            }
        follow(client.stream("/api/create", {"model": model, **recipe.fields, **uploads, **flags}))


def store_weights(client: Client, path: str) -> str:
    """Make a model of a GGUF or a folder, and return its name. Its tag comes from the contents, so it replaces none."""
    if not Path(path).expanduser().exists():
        raise NotFoundError(f"there is no file or folder {path!r}; check the path, or give a model's name")
    files: dict[str, Path] = {}
    add_files(files, path, Path())
    with reporting() as report:
        digests = {name: _upload(client, file, name, report) for name, file in files.items()}
    stem = re.sub(r"(-\d{5}-of-\d{5})?\.(gguf|safetensors)$", "", Path(path).resolve().name, flags=re.IGNORECASE)
    tag = hashlib.sha256(" ".join(sorted(digests.values())).encode()).hexdigest()[:12]
    model = f"{re.sub(r'[^A-Za-z0-9_.-]+', '-', stem).strip('.-')[:80] or 'model'}:{tag}"
    try:
        client.call("POST", "/api/show", {"model": model})
    except NotFoundError:
        follow(client.stream("/api/create", {"model": model, "files": digests}))
    note(f"Stored as {model}. That name starts sooner than the path, and `pannier rm {model}` frees the copy.")
    return model


def _recipe(file: Path | None) -> Recipe:
    # The name may have been saved in another case, or with the `.txt` that Notepad adds.
    usual = (path for path in sorted(Path().iterdir()) if path.name.lower() in ("modelfile", "modelfile.txt"))
    if file := file or next(usual, None):
        return read_recipe(file)
    note("There is no Modelfile here, so the files in this folder are taken as the model (FROM .).")
    return parse_recipe("FROM .", Path())


def _upload(client: Client, path: Path, name: str, report: Report) -> str:
    """Return the file's digest, once the server has it."""
    checksum = hashlib.sha256()
    for block in _blocks(path, f"reading {name}", report):
        checksum.update(block)
    digest = f"sha256:{checksum.hexdigest()}"
    if not client.has_blob(digest):
        client.upload_blob(digest, path.stat().st_size, _blocks(path, f"copying {name}", report))
    return digest


def _blocks(path: Path, status: str, report: Report) -> Iterator[bytes]:
    total = path.stat().st_size
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            yield block
            report({"status": status, "total": total, "completed": file.tell()})
