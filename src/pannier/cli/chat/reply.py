"""Printing a model's reply as it arrives."""

import os
import shutil
import sys
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass

from pannier.cli.client import Json
from pannier.cli.display import human
from pannier.cli.display.progress import spinner
from pannier.cli.display.terminal import note, printable_text, takes_escapes
from pannier.cli.display.wrap import Wrapper

_GREY, _PLAIN = "\x1b[90m", "\x1b[0m"


@dataclass
class Display:
    """How the user wants replies shown."""

    word_wrap: bool = True
    hide_thinking: bool = False
    verbose: bool = False


class Printer:
    """Writes one reply to stdout. A pipe gets the text exactly, with no wrapping and no colour."""

    def __init__(self, display: Display) -> None:
        self._terminal = sys.stdout.isatty()
        self._colour = takes_escapes(sys.stdout) and not os.environ.get("NO_COLOR")
        columns = shutil.get_terminal_size().columns - 1
        self._wrapper = Wrapper(columns) if self._terminal and display.word_wrap and columns >= 10 else None
        self._thinking = False
        self._last = ""

    def think(self, text: str) -> None:
        if text and not self._thinking:
            self._thinking = True
            self._style(_GREY)
            self._write("Thinking...\n")
        self._write(text)

    def say(self, text: str) -> None:
        if text:
            self._end_thinking("\n\n")
        self._write(text)

    def finish(self, cut_off: bool = False) -> None:
        if not cut_off:
            self._end_thinking("")
        if self._last:
            self._write("\n\n")
        if self._thinking:
            self._style(_PLAIN)

    def _end_thinking(self, gap: str) -> None:
        if self._thinking:
            self._thinking = False
            self._write(("" if self._last == "\n" else "\n") + "...done thinking." + gap)
            self._style(_PLAIN)

    def _style(self, code: str) -> None:
        if self._colour:
            print((self._wrapper.flush() if self._wrapper else "") + code, end="", flush=True)

    def _write(self, text: str) -> None:
        if text:
            self._last = text[-1]
            text = printable_text(text) if self._terminal else text
            print(self._wrapper.feed(text) if self._wrapper else text, end="", flush=True)


def print_reply(chunks: Generator[Json], display: Display) -> Json:
    """Print a stream from generate or chat, and return it as the assistant's message."""
    printer = Printer(display)
    thoughts, words = [], []
    chunk: Json = {}
    try:
        with closing(chunks), spinner() as stop_spinning:
            for chunk in chunks:
                message = chunk.get("message", chunk)
                thoughts.append(message.get("thinking", ""))
                words.append(message.get("content") or message.get("response", ""))
                shown_thought = "" if display.hide_thinking else thoughts[-1]
                if shown_thought or words[-1]:
                    stop_spinning()
                printer.think(shown_thought)
                printer.say(words[-1])
    finally:
        printer.finish(cut_off=not chunk.get("done"))
    _report(chunk, display.verbose)
    return {"role": "assistant", "content": "".join(words), "thinking": "".join(thoughts)}


def _report(last: Json, verbose: bool) -> None:
    if dropped := last.get("truncated_messages"):
        note(f"The context is full, so the model did not see the {dropped} oldest messages.")
    if last.get("done_reason") == "length":
        note("The reply was cut off at its token limit (num_predict, or else num_ctx).")
    if verbose:
        note(statistics(last))


def statistics(last: Json) -> str:
    rows = [(f"{name} duration:", human.duration(last.get(f"{name}_duration", 0))) for name in ("total", "load")]
    for key in ("prompt_eval", "eval"):
        label, count, spent = key.replace("_", " "), last.get(f"{key}_count", 0), last.get(f"{key}_duration", 0)
        cached = last.get("prompt_cached_count", 0) if key == "prompt_eval" else 0
        rows.append((f"{label} count:", f"{count} token(s)"))
        if cached:
            rows.append(("prompt cached count:", f"{cached} token(s)"))
        if spent:
            rows.append((f"{label} duration:", human.duration(spent)))
            rows.append((f"{label} rate:", f"{(count - cached) / spent * 1e9:.2f} tokens/s"))
    return "\n".join(f"{label:<22}{value}" for label, value in rows)
