"""`pannier plan`."""

import click

from pannier.units import parse_size


def _sizes(text: str) -> list[int]:
    return [parse_size(part) for part in text.split(",") if part.strip()]


@click.command()
@click.argument("model", metavar="MODEL|FILE.gguf")
@click.option("--projector", type=click.Path(exists=True, dir_okay=False), help="A projector's GGUF file.")
@click.option("--num-ctx", type=click.IntRange(1), metavar="N", help="Plan for exactly this many tokens.")
@click.option(
    "--devices", type=_sizes, metavar="SIZE,...", help="Free memory of cards to use in place of the real ones."
)
@click.option("--ram", type=parse_size, metavar="SIZE", help="Free memory of the host, in place of the real figure.")
@click.option("--all", "every", is_flag=True, help="Compare every quantisation of hf.co/USER/REPOSITORY.")
@click.option("--json", "as_json", is_flag=True, help="Print the plan as JSON, in bytes.")
@click.option("--probed", hidden=True)  # the server's page gives its own reading of the devices
def plan(
    model: str,
    projector: str | None,
    num_ctx: int | None,
    devices: list[int] | None,
    ram: int | None,
    every: bool,
    as_json: bool,
    probed: str | None,
) -> None:
    """Show where a model would go, without a server."""
    from pannier.cli import first_use, planning

    first_use.prepare_engine()
    overrides = planning.Overrides(projector, num_ctx, devices, ram, probed)
    if every:
        from pannier.cli import comparing  # with the HTTP client, slow to import

        comparing.show(model, overrides, as_json=as_json)
    else:
        planning.show(model, overrides, as_json=as_json)
