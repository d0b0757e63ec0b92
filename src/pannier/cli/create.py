"""`pannier create`."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import click

from pannier.cli.client import Client
from pannier.cli.command import Command
from pannier.cli.connect import connect
from pannier.cli.display.progress import Report, follow, reporting
from pannier.cli.display.terminal import note
from pannier.store.create.recipe import Recipe, parse_recipe, read_recipe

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
