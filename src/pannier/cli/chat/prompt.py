"""The chat prompt."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.shortcuts import CompleteStyle

from pannier.cli.chat.attachments import mentions
from pannier.cli.chat.conversation import Conversation
from pannier.cli.chat.history import History
from pannier.cli.chat.slash import Commands, first_word, next_words
from pannier.cli.display.terminal import note
from pannier.errors import PannierError
from pannier.settings import ClientSettings

_QUOTES = '"""'
_OPENING = re.compile(rf"\s*(/set\s+system\s+)?{_QUOTES}")


def chat(conversation: Conversation) -> None:
    settings = ClientSettings.from_env()
    if settings.editor:
        os.environ["VISUAL"] = settings.editor  # where prompt_toolkit looks first
    commands = Commands(conversation, History(Path.home() / ".ollama" / "history", not settings.no_history))
    read_line = _line_reader(commands.history)
    conversation.load(conversation.model)
    commands.replay()
    while True:
        try:
            _act_on(*read_entry(read_line), commands)
        except KeyboardInterrupt:
            print("\rStopped. Use Ctrl+D or /bye to leave.")
        except (PannierError, OSError) as error:
            note(f"Error: {error}")
        except EOFError:
            return


def read_entry(read_line: Callable[[bool], str]) -> tuple[str, bool]:
    """Read a line, or the lines between triple quotes. Also say whether it may be a command."""
    line = read_line(False)
    if not (opening := _OPENING.match(line)):
        return line, True
    lines = [line[opening.end() :]]
    while not lines[-1].rstrip().endswith(_QUOTES):
        lines.append(read_line(True))
    text = "\n".join(lines).rstrip().removesuffix(_QUOTES).strip("\n")
    return (opening[1] or "") + text, bool(opening[1])


def _opens_with_file(entry: str) -> bool:
    return any(not entry[: mention.start].strip() for mention in mentions(entry))


def _act_on(entry: str, may_be_command: bool, commands: Commands) -> None:
    word, rest = first_word(entry)
    if may_be_command and (command := commands.find(word)):
        command(rest)
    elif may_be_command and word.startswith("/") and "\n" not in entry and not _opens_with_file(entry):
        raise PannierError(f"unknown command '{word}'; type /? for help, or put {_QUOTES} around a message")
    elif word:
        commands.conversation.ask(entry)


class _CommandCompleter(Completer):
    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterable[Completion]:
        line = document.text_before_cursor
        return [Completion(f"{word} ", -len(line.rpartition(" ")[2])) for word in next_words(line)]


def _line_reader(history: History) -> Callable[[bool], str]:
    keys = KeyBindings()

    @keys.add("c-g")
    def edit(event: KeyPressEvent) -> None:
        event.current_buffer.open_in_editor()

    @keys.add("c-c")
    def clear(event: KeyPressEvent) -> None:
        if event.current_buffer.text:
            event.current_buffer.reset()
        else:
            event.app.exit(exception=KeyboardInterrupt)

    session: PromptSession[str] = PromptSession(
        history=history,
        key_bindings=keys,
        completer=_CommandCompleter(),
        complete_style=CompleteStyle.READLINE_LIKE,
        prompt_continuation="... ",
        tempfile_suffix=".md",
        enable_suspend=True,
    )

    def read_line(continued: bool) -> str:
        hint = f"End with {_QUOTES}" if continued else "Send a message (/? for help)"
        return session.prompt(
            "... " if continued else ">>> ",
            placeholder=lambda: [("fg:ansibrightblack", "" if session.app.is_done else hint)],
        )

    return read_line
