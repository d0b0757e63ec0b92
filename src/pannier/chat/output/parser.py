"""Turns a model's text, as it arrives, into thinking, content and tool calls."""

from collections.abc import Sequence

from pannier.chat.output.calls import read_calls
from pannier.chat.output.stream import MalformedError, Reader, Stream
from pannier.chat.output.syntax import Calls, Format, Thinking
from pannier.chat.request import Delta, Tool, ToolCall


class Parser:
    """Parses one answer. What looks like a call but is malformed, cut or for no known tool is content.

    Only the end of `prompt` is read, to see whether it opened the thinking. With `structured`, the
    answer is either calls or a JSON document, so markers inside the document are left alone.
    """

    def __init__(self, format: Format, tools: Sequence[Tool] = (), prompt: str = "", structured: bool = False) -> None:
        self._tags = format.thinking
        self._syntax = format.calls if tools else None
        address = self._syntax.address.strip() if self._syntax else ""
        self._framing = format.framing + tuple(address.format(tool.name) for tool in tools if address)
        self._structured = structured
        self._tools = {tool.name: tool.parameters for tool in sorted(tools, key=lambda tool: -len(tool.name))}
        self._triggers = self._syntax.triggers if self._syntax else ()
        self._stream = Stream()
        self._deltas: list[Delta] = []
        self._space: list[str] = []  # held back: it is dropped if it only sets off markup
        self._answering = False  # there has been content
        self._after_markup = self._tags is not None and self._tags.is_closed(prompt)
        self.thinking = self._tags is not None and self._tags.is_open(prompt)
        self._reader = self._read()

    def feed(self, text: str) -> list[Delta]:
        self._stream.add(text)
        next(self._reader, None)
        deltas, self._deltas = self._deltas, []
        return deltas

    def finish(self) -> list[Delta]:
        """Return all that was held back."""
        self._stream.ended = True
        return self.feed("")

    def _read(self) -> Reader[None]:
        tags, stream = self._tags, self._stream
        if tags and ((yield from stream.take(tags.open)) or self.thinking):
            yield from self._read_thinking(tags)
        markers = self._triggers + self._framing + ((tags.open,) if tags and tags.recurs else ())
        while True:
            if not self._answering and (self._syntax or self._structured):
                self._add_content((yield from stream.span()))
                if self._syntax and (yield from stream.peek()) in self._syntax.brackets:
                    yield from self._read_calls(self._syntax)
                    continue
            if self._structured and not (yield from self._sees_markup(markers)):
                markers = ()
            marker = yield from stream.until(markers, self._add_content)
            if not marker:
                break
            if self._syntax and marker in self._triggers:
                yield from self._read_calls(self._syntax)
                continue
            stream.skip(len(marker))
            self._after_markup = True
            if tags and marker == tags.open:
                yield from self._read_thinking(tags)
        if not self._after_markup and (space := "".join(self._space)):
            self._deltas.append(Delta(content=space))

    def _sees_markup(self, markers: tuple[str, ...]) -> Reader[bool]:
        for marker in markers:
            if not self._answering and (yield from self._stream.sees(marker)):
                return True
        return False

    def _read_thinking(self, tags: Thinking) -> Reader[None]:
        self.thinking = self._after_markup = True
        self._space.clear()
        yield from self._stream.span()
        marker = yield from self._stream.until((tags.close, *self._triggers), self._add_thinking)
        if marker in self._triggers:
            # A call is only a thought, unless the model ends on it and has forgotten to close its thinking.
            pieces: list[str] = []
            marker = yield from self._stream.until((tags.close,), pieces.append)
            if not marker and (calls := self._only_calls("".join(pieces))):
                self._deltas.append(Delta(tool_calls=calls))
            else:
                self._add_thinking("".join(pieces))
        self._stream.skip(len(marker))
        self._space.clear()
        self.thinking = False

    def _only_calls(self, text: str) -> tuple[ToolCall, ...]:
        tools = [Tool(name, parameters=parameters) for name, parameters in self._tools.items()]
        parser = Parser(Format(calls=self._syntax, framing=self._framing), tools)
        deltas = parser.feed(text) + parser.finish()
        if any(delta.content for delta in deltas):
            return ()
        return tuple(call for delta in deltas for call in delta.tool_calls)

    def _read_calls(self, syntax: Calls) -> Reader[None]:
        self._stream.record()
        try:
            calls = yield from read_calls(self._stream, syntax, self._tools)
        except MalformedError:
            self._add_content(self._stream.recording())
        else:
            self._stream.recording()
            self._deltas += [Delta(tool_calls=tuple(calls))] if calls else []
            self._after_markup = True

    def _add_thinking(self, text: str) -> None:
        if text := self._hold_space(text):
            self._deltas.append(Delta(thinking=text))

    def _add_content(self, text: str) -> None:
        if self._after_markup and not self._answering:
            self._space.clear()
            text = text.lstrip()
        if self._syntax or self._structured:
            text = self._hold_space(text)
        if text:
            self._answering, self._after_markup = True, False
            self._deltas.append(Delta(content=text))

    def _hold_space(self, text: str) -> str:
        """Return what can be sent now: the space held so far and the text, up to its last visible character."""
        visible = text.rstrip()
        if not visible:
            self._space.append(text)
            return ""
        ready = "".join(self._space) + visible
        self._space = [text[len(visible) :]]
        return ready
