"""`pannier show`."""

import json
from collections.abc import Sequence

import click

from pannier.cli.client import Json
from pannier.cli.command import Command, model_argument
from pannier.cli.connect import connect
from pannier.cli.display.terminal import printable, table, write
from pannier.errors import PannierError

Rows = Sequence[Sequence[str]]

FIELDS = ("license", "modelfile", "parameters", "system", "template")
_LONGEST_CELL = 100


@click.command(cls=Command)
@model_argument()
@click.option("--license", is_flag=True, help="Print the licence.")
@click.option("--modelfile", is_flag=True, help="Print a Modelfile that makes the model.")
@click.option("--parameters", is_flag=True, help="Print the parameters.")
@click.option("--system", is_flag=True, help="Print the system text.")
@click.option("--template", is_flag=True, help="Print the template.")
@click.option("--verbose", "-v", is_flag=True, help="Add the metadata and the tensors to the summary.")
def show(model: str, verbose: bool, **flags: bool) -> None:
    """Describe a model."""
    chosen = [field for field in FIELDS if flags[field]]
    if len(chosen) > 1:
        raise PannierError(f"--{' and --'.join(chosen)} cannot be shown together; give one of them")
    with connect() as client:
        shown = client.call("POST", "/api/show", {"model": model, "verbose": verbose and not chosen})
        if chosen:
            write(shown.get(chosen[0], "") + ("" if chosen[0] in ("system", "template") else "\n"))
        else:
            print(summary(shown, verbose), end="")


def summary(shown: Json, verbose: bool = False) -> str:
    blocks = {
        "Model": _model_rows(shown),
        "Capabilities": [(name,) for name in shown.get("capabilities") or []],
        "Projector": _projector_rows(shown.get("projector_info") or {}),
        "Parameters": [_parameter_row(line) for line in shown.get("parameters", "").split("\n") if line.strip()],
        "Metadata": [(key, _cell(value)) for key, value in sorted(_metadata(shown).items())] if verbose else [],
        "Tensors": [_tensor_row(tensor) for tensor in shown.get("tensors") or []] if verbose else [],
        "System": _opening(shown.get("system", "")),
        "License": _opening(shown.get("license", "")),
    }
    return "".join(f"  {heading}\n{table(rows, indent=4)}\n\n" for heading, rows in blocks.items() if rows)


def _metadata(shown: Json) -> Json:
    return shown.get("model_info") or {}


def _model_rows(shown: Json) -> Rows:
    metadata, details = _metadata(shown), shown.get("details") or {}
    architecture = metadata.get("general.architecture") or details.get("family")
    return _known(
        ("architecture", architecture),
        ("parameters", details.get("parameter_size")),
        ("context length", metadata.get(f"{architecture}.context_length")),
        ("embedding length", metadata.get(f"{architecture}.embedding_length")),
        ("quantization", details.get("quantization_level")),
        ("requires", shown.get("requires")),
    )


def _projector_rows(metadata: Json) -> Rows:
    architecture, count = metadata.get("general.architecture"), metadata.get("general.parameter_count")
    return _known(
        ("architecture", architecture),
        ("parameters", count and (f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M")),
        ("embedding length", metadata.get(f"{architecture}.vision.embedding_length")),
        ("dimensions", metadata.get(f"{architecture}.vision.projection_dim")),
        ("audio embedding length", metadata.get(f"{architecture}.audio.embedding_length")),
    )


def _known(*rows: tuple[str, object]) -> Rows:
    return [(label, _cell(value)) for label, value in rows if value]


def _parameter_row(line: str) -> tuple[str, str]:
    key, _, value = line.partition(" ")
    return key, value.strip()


def _tensor_row(tensor: Json) -> tuple[str, str, str]:
    return tensor["name"], tensor["type"], f"[{' '.join(map(str, tensor['shape']))}]"


def _cell(value: object) -> str:
    if isinstance(value, list):
        more = f" ...+{len(value) - 3} more" if len(value) > 3 else ""
        return f"[{' '.join(map(_cell, value[:3]))}{more}]"
    text = printable(value if isinstance(value, str) else json.dumps(value))
    return text if len(text) <= _LONGEST_CELL else f"{text[:_LONGEST_CELL]}..."


def _opening(text: str) -> Rows:
    lines = [(line.strip(),) for line in text.splitlines() if line.strip()]
    return lines if len(lines) <= 2 else [*lines[:2], ("...",)]
