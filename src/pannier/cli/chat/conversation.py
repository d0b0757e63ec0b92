"""What `run` asks of a model: the model, the user's choices and the messages so far."""

from dataclasses import dataclass, field
from typing import Any

from pannier.cli.chat.attachments import attach
from pannier.cli.chat.reply import Display, print_reply
from pannier.cli.client import Client, Json
from pannier.cli.display.progress import spinner
from pannier.errors import PannierError

THINK_LEVELS = ("low", "medium", "high", "max")


def parse_think(text: str) -> bool | str:
    if text.lower() not in ("true", "false", *THINK_LEVELS):
        raise PannierError(f"{text!r} is not a way to think; use true, false, {', '.join(THINK_LEVELS)}")
    return {"true": True, "false": False}.get(text.lower(), text.lower())


@dataclass
class Conversation:
    """Nothing here changes unless the server has accepted it, so an error leaves the chat as it was."""

    client: Client
    model: str
    shown: Json  # the model's reply to /api/show
    display: Display = field(default_factory=Display)
    think: bool | str | None = None
    format: str | Json | None = None
    keep_alive_s: float | None = None
    options: dict[str, Any] = field(default_factory=dict)
    messages: list[Json] = field(default_factory=list)

    def can(self, capability: str) -> bool:
        return capability in (self.shown.get("capabilities") or [])

    @property
    def system(self) -> str:
        """The last system text set here."""
        return next((each["content"] for each in reversed(self.messages) if each["role"] == "system"), "")

    def set_system(self, text: str) -> None:
        if self.messages and self.messages[-1]["role"] == "system":
            self.messages.pop()
        self.messages.append({"role": "system", "content": text})

    def clear(self) -> None:
        system, self.messages = self.system, []
        if system:
            self.set_system(system)

    def load(self, model: str) -> None:
        with spinner():
            self.client.call("POST", "/api/generate", self._body(model=model, stream=False))

    def switch_to(self, model: str) -> None:
        shown = self.client.call("POST", "/api/show", {"model": model})
        self.load(model)
        self.model, self.shown, self.messages = model, shown, []
        if not self.can("thinking"):
            self.think = None

    def ask_once(self, text: str) -> None:
        prompt, images = attach(text, self.can)
        body = self._body(prompt=prompt, images=images, think=self.think, format=self.format)
        print_reply(self.client.stream("/api/generate", body), self.display)

    def ask(self, text: str) -> None:
        content, images = attach(text, self.can)
        messages = [*self.messages, {"role": "user", "content": content, "images": images}]
        body = self._body(messages=messages, think=self.think, format=self.format)
        self.messages = [*messages, print_reply(self.client.stream("/api/chat", body), self.display)]

    def embed(self, text: str, truncate: bool | None, dimensions: int | None) -> list[float]:
        reply = self.client.call("POST", "/api/embed", self._body(input=text, truncate=truncate, dimensions=dimensions))
        return list(reply["embeddings"][0])

    def save(self, name: str) -> None:
        # A new list of messages replaces the model's own, so those go first.
        messages = [*(self.shown.get("messages") or []), *(each for each in self.messages if each["role"] != "system")]
        fields = {"from": self.model, "system": self.system, "parameters": self.options, "messages": messages}
        body = {"model": name, "stream": False} | {key: value for key, value in fields.items() if value}
        self.client.call("POST", "/api/create", body)

    def _body(self, **fields: Any) -> Json:
        body = {"model": self.model, "options": self.options, "keep_alive": self.keep_alive_s} | fields
        return {key: value for key, value in body.items() if value is not None}
