"""`pannier run`."""

import json
import os
import sys

import click

from pannier.cli.chat.conversation import Conversation, parse_think
from pannier.cli.chat.reply import Display
from pannier.cli.client import Json
from pannier.cli.command import Command, OptionalValue, insecure_option, model_argument
from pannier.cli.connect import connect
from pannier.cli.manage import show_or_pull
from pannier.cli.model_names import is_path
from pannier.errors import PannierError
from pannier.units import parse_duration


def _format(text: str) -> str | Json | None:
    if text in ("json", ""):
        return text or None
    try:
        schema = json.loads(text)
    except ValueError as error:
        raise ValueError(f"it is neither `json` nor a JSON schema ({error})") from None
    if not isinstance(schema, dict):
        raise ValueError("a JSON schema is an object")
    return schema


@click.command(cls=Command)
@model_argument(or_path=True)
@click.argument("prompt", nargs=-1, type=click.Path(readable=False))  # the type makes shells complete paths
@click.option("--format", type=_format, metavar="json|SCHEMA", help="Answer in JSON, or to a JSON schema.")
@click.option(
    "--think", cls=OptionalValue, type=parse_think, metavar="LEVEL", help="true, false, low, medium, high or max."
)
@click.option("--hidethinking", is_flag=True, help="Print only the answer.")
@click.option("--keepalive", type=parse_duration, metavar="DURATION", help="How long the model stays loaded, like 10m.")
@click.option("--verbose", is_flag=True, help="Print token counts and rates after each reply.")
@click.option("--nowordwrap", is_flag=True, help="Leave long lines to the terminal.")
@insecure_option
@click.option(
    "--truncate", cls=OptionalValue, type=bool, metavar="false", help="Embeddings: cut an input that is too long."
)
@click.option("--dimensions", type=click.IntRange(min=1), metavar="N", help="Embeddings: keep the first N numbers.")
def run(
    model: str,
    prompt: tuple[str, ...],
    format: str | Json | None,
    think: bool | str | None,
    hidethinking: bool,
    keepalive: float | None,
    verbose: bool,
    nowordwrap: bool,
    insecure: bool,
    truncate: bool | None,
    dimensions: int | None,
) -> None:
    """Ask a model, or chat with it.

    A model that is not in the store is pulled first, and a path to weights is stored first.
    Piped input goes before PROMPT. With neither, a chat opens.
    """
    text = _whole_prompt(prompt)
    display = Display(word_wrap=not nowordwrap, hide_thinking=hidethinking, verbose=verbose)
    with connect(needs_engine=True) as client:
        if is_path(model):
            from pannier.cli.create import store_weights

            model = store_weights(client, model)
        shown = show_or_pull(client, model, insecure)
        conversation = Conversation(client, model, shown, display, think, format, keepalive)
        if conversation.can("embedding"):
            if not text:
                raise PannierError(f'an embedding model needs text; try: pannier run {model} "your text"')
            print(json.dumps(conversation.embed(text, truncate, dimensions), separators=(",", ":")))
        elif not prompt and os.isatty(0) and os.isatty(1):
            from pannier.cli.chat.prompt import chat  # prompt_toolkit is slow to import

            chat(conversation)
        else:
            conversation.ask_once(text)


def _whole_prompt(words: tuple[str, ...]) -> str:
    piped = sys.stdin.buffer.read() if sys.stdin and not os.isatty(0) else b""
    try:
        return b" ".join(filter(None, [piped, *map(os.fsencode, words)])).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise PannierError(
            f"the prompt is not UTF-8 text (byte {error.start}); convert it, or name an image or audio file by its path"
        ) from None
