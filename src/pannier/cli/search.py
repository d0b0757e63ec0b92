"""`pannier search`."""

from datetime import UTC, datetime

import click

from pannier.cli.display import human
from pannier.cli.display.terminal import note, table


@click.command()
@click.argument("words", nargs=-1, required=True)
@click.option("--limit", type=click.IntRange(1, 100), default=20, metavar="N", help="List at most this many (20).")
def search(words: tuple[str, ...], limit: int) -> None:
    """List GGUF repositories on Hugging Face, the most downloaded first."""
    from pannier.settings import Settings
    from pannier.store.remote import searching  # with the HTTP client, slow to import
    from pannier.store.remote.web import Policy

    found = searching.search(words, limit, Policy(Settings.from_env().allowed_registries, tries=2))
    if not found:
        note("No GGUF repository has these words in its name. Try fewer or shorter words.")
        return
    now = datetime.now(UTC)
    rows = [
        (
            f"hf.co/{each.id}",
            f"{each.downloads:,}",
            f"{each.likes:,}",
            human.age(now.timestamp() - each.last_modified.timestamp()) if each.last_modified else "",
            "gated" if each.gated else "",
        )
        for each in found
    ]
    print(table([("NAME", "DOWNLOADS", "LIKES", "MODIFIED", ""), *rows]))
    note("To see which quantisation fits: pannier plan NAME --all")
