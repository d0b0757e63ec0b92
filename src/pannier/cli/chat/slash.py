"""The commands of the chat prompt."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass

from pannier import options
from pannier.cli.chat.conversation import Conversation, parse_think
from pannier.cli.chat.history import History
from pannier.cli.display.terminal import table, write
from pannier.cli.listing import print_models
from pannier.cli.show import FIELDS, summary
from pannier.errors import PannierError

_NOUNS = {"system": "system message", "modelfile": "Modelfile"}
_HELP = {
    "": [
        ("/set", "Change a setting of this chat"),
        ("/show", "Describe the model"),
        ("/load MODEL", "Switch to another model, with an empty conversation"),
        ("/save MODEL", "Save the settings and the conversation as a model"),
        ("/list [PREFIX]", "List the models"),
        ("/clear", "Forget the conversation"),
        ("/bye", "Leave"),
        ("/? [set|show|shortcuts]", "Help"),
        ('"""', "Open or close a message of several lines"),
    ],
    "set": [
        ("/set parameter KEY VALUE", "Set an option; without KEY, list them"),
        ("/set system TEXT", "Set the system message"),
        ("/set think [LEVEL]", "Think before answering: low, medium, high or max"),
        ("/set nothink", "Answer at once"),
        ("/set format json", "Answer in JSON"),
        ("/set noformat", "Answer freely"),
        ("/set verbose", "Print token counts and rates"),
        ("/set quiet", "Do not print them"),
        ("/set wordwrap", "Break lines between words"),
        ("/set nowordwrap", "Leave long lines to the terminal"),
        ("/set history", "Keep what is typed"),
        ("/set nohistory", "Do not keep it"),
    ],
    "show": [
        ("/show info", "A summary of the model"),
        *((f"/show {name}", f"Its {_NOUNS.get(name, name)}") for name in FIELDS),
    ],
    "shortcuts": [
        ("Ctrl+C", "Stop the reply, or clear the line"),
        ("Ctrl+D", "Leave"),
        ("Ctrl+G", "Write the message in an editor"),
        ("Tab", "Complete a command"),
        ("Up, Down, Ctrl+R", "Walk or search the history"),
        ("Ctrl+A, Ctrl+E", "Go to the start or the end of the line"),
        ("Alt+B, Alt+F", "Go back or forward a word"),
        ("Ctrl+U, Ctrl+K", "Delete to the start or the end of the line"),
        ("Ctrl+W", "Delete the word before the cursor"),
        ("Ctrl+L", "Clear the screen"),
    ],
}


def next_words(line: str) -> list[str]:
    """The words of commands that the line's last word can become."""
    *typed, start = line.split(" ")
    usages = [usage for rows in _HELP.values() for usage, _ in rows if usage.startswith("/")]
    phrases = (usage.split() for usage in (*usages, *(f"/set parameter {name}" for name in options.RULES)))
    words = {phrase[len(typed)] for phrase in phrases if phrase[: len(typed)] == typed and len(phrase) > len(typed)}
    return sorted(word for word in words if word.startswith(start) and word.islower() and word[0] != "[")


def first_word(text: str) -> tuple[str, str]:
    word, *rest = text.split(maxsplit=1) or [""]
    return word, "".join(rest).strip()


@dataclass
class Commands:
    conversation: Conversation
    history: History

    def find(self, word: str) -> Callable[[str], None] | None:
        """Return the command that a line's first word names. It takes the rest of the line."""
        return {
            "/set": self._set,
            "/show": self._show,
            "/load": self._load,
            "/save": self._save,
            "/list": lambda prefix: print_models(self.conversation.client, prefix),
            "/clear": self._clear,
            "/?": _help,
            "/help": _help,
            "/bye": _leave,
            "/exit": _leave,
        }.get(word)

    def replay(self) -> None:
        """Print the messages that were saved with the model."""
        for message in self.conversation.shown.get("messages") or []:
            if message["role"] == "user":
                write(f">>> {message['content']}\n")
            elif message["role"] == "assistant":
                write(f"{message['content']}\n\n")

    def _load(self, model: str) -> None:
        self.conversation.switch_to(_required(model, "/load MODEL"))
        print(f"Loaded model '{model}'")
        self.replay()

    def _save(self, name: str) -> None:
        self.conversation.save(_required(name, "/save MODEL"))
        print(f"Created new model '{name}'")

    def _clear(self, _: str) -> None:
        self.conversation.clear()
        print("Cleared session context")

    def _set(self, line: str) -> None:
        conversation = self.conversation
        name, value = first_word(line)
        match name:
            case "":
                return _help("set")
            case "parameter":
                return self._set_parameter(*first_word(value))
            case "system":
                conversation.set_system(_required(value, "/set system TEXT"))
                return print("Set system message.")
            case "think" if not conversation.can("thinking"):
                raise PannierError(f"'{conversation.model}' does not support thinking")
            case "think" | "nothink":
                conversation.think = name == "think" and parse_think(value or "true")
            case "format" if value != "json":
                raise PannierError("write it as /set format json")
            case "format" | "noformat":
                conversation.format = "json" if name == "format" else None
            case "verbose" | "quiet":
                conversation.display.verbose = name == "verbose"
            case "wordwrap" | "nowordwrap":
                conversation.display.word_wrap = name == "wordwrap"
            case "history" | "nohistory":
                self.history.enabled = name == "history"
            case _:
                raise PannierError(f"unknown command '/set {name}'; type /? set for help")
        return print(f"Set '{line}' mode.")

    def _set_parameter(self, key: str, text: str) -> None:
        if not key:
            print(table([(name, rule.help) for name, rule in options.RULES.items()], indent=2), end="\n\n")
            return
        _required(text, f"/set parameter {key} VALUE")
        value = _stop_strings(text) if key == "stop" else options.parse(key, text)
        options.check({key: value})
        self.conversation.options[key] = value
        print(f"Set parameter '{key}' to '{', '.join(value) if isinstance(value, list) else text}'")

    def _show(self, field: str) -> None:
        if not field:
            return _help("show")
        if field not in ("info", *FIELDS):
            raise PannierError(f"unknown command '/show {field}'; type /? show for help")
        conversation = self.conversation
        body = {"model": conversation.model, "system": conversation.system, "options": conversation.options}
        shown = conversation.client.call("POST", "/api/show", body)
        text = (
            summary(shown) if field == "info" else shown.get(field) or f"The model has no {_NOUNS.get(field, field)}."
        )
        return write(text.rstrip("\n") + "\n\n")


def _stop_strings(text: str) -> list[str]:
    try:
        words = shlex.split(text, posix=False)
    except ValueError:
        raise PannierError("a quote is not closed") from None
    return [word[1:-1] if word[0] in "\"'" else word for word in words]


def _required(value: str, usage: str) -> str:
    if not value:
        raise PannierError(f"write it as {usage}")
    return value


def _help(topic: str) -> None:
    print(table(_HELP.get(topic.removeprefix("/"), _HELP[""]), indent=2), end="\n\n")


def _leave(_: str) -> None:
    raise EOFError
