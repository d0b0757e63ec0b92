"""Turns the tokens of one answer into deltas."""

import codecs
import secrets
from collections.abc import Sequence

from msgspec.structs import replace

from pannier.chat.output.parser import Parser
from pannier.chat.request import Delta, Logprob
from pannier.chat.stops import Stops
from pannier.engine.ipc.work import Token


class Answer:
    """A model's stop strings mark the end of its turn, so they count anywhere. A client's count in content only."""

    def __init__(self, parser: Parser, model_stops: Sequence[str] = (), client_stops: Sequence[str] = ()) -> None:
        self._parser = parser
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._model_stops = Stops(model_stops) if model_stops else None
        self._client_stops = Stops(client_stops) if client_stops else None
        self._all_stops = [stops for stops in (self._model_stops, self._client_stops) if stops]
        self._logprobs: list[Logprob] = []  # not yet sent
        self.tokens: list[Token] = []
        self.thinking_tokens = 0
        self.stop_string: str | None = None

    def add(self, token: Token) -> list[Delta]:
        self.tokens.append(token)
        deltas = self._parse(self._decode(token.piece))
        self.thinking_tokens += self._parser.thinking
        if token.logprob is None:
            return deltas
        alternatives = tuple(Logprob(choice.piece, choice.logprob) for choice in token.alternatives)
        self._logprobs.append(Logprob(token.piece, token.logprob, alternatives))
        return self._with_logprobs(deltas)

    def finish(self) -> list[Delta]:
        """Return all that was held back. A character that the length limit cut in two is left out."""
        text = self._model_stops.flush() if self._model_stops else ""
        deltas = self._checked((self._parser.feed(text) if text else []) + self._parser.finish())
        if self._client_stops and (content := self._client_stops.flush()):
            deltas.append(Delta(content=content))
        return self._with_logprobs(deltas)

    def text(self) -> str:
        """All that the model wrote before any stop string, markup included."""
        text = b"".join(token.piece for token in self.tokens).decode(errors="ignore")
        return text.rsplit(self.stop_string, 1)[0] if self.stop_string else text

    def _parse(self, text: str) -> list[Delta]:
        if self._model_stops:
            text = self._model_stops.feed(text)
            self.stop_string = self._model_stops.found
        return self._checked(self._parser.feed(text)) if text else []

    def _checked(self, deltas: list[Delta]) -> list[Delta]:
        """Give calls their ids, and end the content at a client's stop string."""
        passed, stops = [], self._client_stops
        for delta in deltas:
            if stops and stops.found is not None:
                break
            if delta.tool_calls:
                calls = tuple(replace(call, id=f"call_{secrets.token_hex(4)}") for call in delta.tool_calls)
                if stops and (content := stops.flush()):
                    passed.append(Delta(content=content))
                passed.append(replace(delta, tool_calls=calls))
            elif stops and delta.content:
                if content := stops.feed(delta.content):
                    passed.append(Delta(content=content))
                self.stop_string = stops.found or self.stop_string
            else:
                passed.append(delta)
        return passed

    def _with_logprobs(self, deltas: list[Delta]) -> list[Delta]:
        """Send the logprobs of all tokens but those that are, or may yet be, wholly part of a stop string."""
        held_bytes = sum(len(stops.held.encode()) for stops in self._all_stops)
        ready = len(self._logprobs)
        while ready and held_bytes and (held_bytes := held_bytes - len(self._logprobs[ready - 1].piece)) >= 0:
            ready -= 1
        if not ready:
            return deltas
        logprobs, self._logprobs = tuple(self._logprobs[:ready]), self._logprobs[ready:]
        return [*deltas[:-1], replace(deltas[-1] if deltas else Delta(), logprobs=logprobs)]
