"""The terms in which a family's output is described.

A call is a sequence of parts. A plain string is a literal: a grammar writes it exactly, and the
parser accepts any spacing between its words.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Maybe:
    """A literal that the parser does not insist on."""

    text: str
    forced: bool = True  # false: a grammar does not insist on it either


@dataclass(frozen=True)
class Filler:
    """A short stretch that carries nothing we need, such as a call's number, and the marker after it."""

    written: str  # a regular expression, for grammars
    end: str


@dataclass(frozen=True)
class Name:
    """The name of one of the request's tools."""


@dataclass(frozen=True)
class Object:
    """The arguments as one object: JSON or, with a `quote`, bare keys and raw strings between two of those."""

    quote: str = ""


@dataclass(frozen=True)
class Tagged:
    """The arguments one by one between tags. Strings are raw and other values are JSON."""

    key_open: str
    key_close: str
    value_open: str
    value_close: str
    end: str  # after the last argument
    gap: str = ""  # after each argument
    padding: str = ""  # on both sides of a value, and not part of it
    labels: tuple[tuple[str, str], ...] = ()  # before value_open, by JSON type; "" stands for the others
    slips: tuple[str, ...] = ()  # these show that the model forgot value_close


@dataclass(frozen=True)
class Envelope:
    """Whole calls as JSON objects that hold the name and the arguments."""

    name_key: str = "name"
    arguments_key: str = "arguments"
    listed: bool = False  # all calls stand in one array


@dataclass(frozen=True)
class PythonList:
    """Whole calls as `[name(key=value), ...]`."""

    bracketed: bool = True  # false: one call a line, with nothing around them


Part = str | Maybe | Filler | Name | Object | Tagged | Envelope | PythonList


@dataclass(frozen=True)
class Calls:
    """How a family writes tool calls."""

    parts: tuple[Part, ...]
    before: str = ""  # the first call
    after: str = ""  # the last call
    parallel: bool = True  # false: the model's turn ends with its first call
    address: str = ""  # may come before the calls, with a tool's name in place of "{}"

    @property
    def anchor(self) -> int:
        """The index of the first part that no call is without."""
        return next(index for index, part in enumerate(self.parts) if not isinstance(part, Maybe))

    @property
    def is_marked(self) -> bool:
        """No call is without a marker."""
        return isinstance(self.parts[self.anchor], str)

    @property
    def triggers(self) -> tuple[str, ...]:
        """The markers that may begin a call anywhere in an answer."""
        leading = (self.before, *self.parts[: self.anchor + 1])
        texts = (part.text if isinstance(part, Maybe) else part for part in leading)
        return tuple(text.strip() for text in texts if isinstance(text, str) and text)

    @property
    def brackets(self) -> tuple[str, ...]:
        """The characters that may begin a call without a marker, at the start of an answer only."""
        match self.parts[self.anchor]:
            case Envelope():
                return ("{", "[")
            case PythonList():
                return ("[",)
        return ()


@dataclass(frozen=True)
class Thinking:
    """How a family sets its thinking apart."""

    open: str
    close: str
    then: str = ""  # always follows `close`
    over: str = ""  # a prompt that ends with this leaves no room for thinking; by default `close`
    recurs: bool = False  # it may open again later in the answer
    switched: bool = False  # the template turns it off by itself when asked

    def is_open(self, prompt: str) -> bool:
        return _ends_with(prompt, self.open)

    def is_closed(self, prompt: str) -> bool:
        return _ends_with(prompt, self.over or self.close)


@dataclass(frozen=True)
class Format:
    """All that is known of a model's output. The default is plain text."""

    thinking: Thinking | None = None
    calls: Calls | None = None
    framing: tuple[str, ...] = ()  # markers around the answer, which are dropped
    answer_open: str = ""  # the framing that a grammar writes before an answer


def _ends_with(prompt: str, marker: str) -> bool:
    return prompt[-len(marker) - 16 :].rstrip().endswith(marker.strip())
