"""The messages between the server and a runner: MessagePack, each behind its length."""

import mmap
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct, msgpack

from pannier import errors
from pannier.engine.ipc.work import Facts, Image, Job, Output, Passages, Prompt, Vectors
from pannier.planner.plan import ContextShape, Files, Placement

LENGTH_BYTES = 4
_PIECE_BYTES = 256 << 10  # a snapshot travels in pieces, so that tokens never wait behind a whole one


class Snapshot(Struct, frozen=True):
    """Describes a sequence whose state the server holds."""

    id: str
    owner: str
    tokens: list[int]
    prompt_length: int
    checkpoints: list[int]


class Message(Struct, tag=True, array_like=True):
    pass


class Piece(Message):
    """More of a snapshot's state, in either direction."""

    total_bytes: int
    data: bytes


class Assembly:
    """Joins pieces in a mapping of their own, which goes straight back to the system when it is dropped."""

    def __init__(self) -> None:
        self._mapping: mmap.mmap | None = None

    def add(self, piece: Piece) -> None:
        if self._mapping is None:
            self._mapping = mmap.mmap(-1, piece.total_bytes, access=mmap.ACCESS_COPY)
        self._mapping.write(piece.data)

    def take(self) -> memoryview:
        whole, self._mapping = memoryview(self._mapping or b""), None
        return whole


def pieces(parts: Sequence[bytes | memoryview]) -> Iterator[Piece]:
    total = sum(map(len, parts))
    for part in parts:
        for start in range(0, len(part), _PIECE_BYTES):
            yield Piece(total, part[start : start + _PIECE_BYTES])  # type: ignore[arg-type]


class Load(Message):
    files: Files
    placement: Placement
    shape: ContextShape
    environment: dict[str, str]
    threads: int
    use_mmap: bool | None
    rehearse: bool
    speculate: bool
    snapshots: list[Snapshot]
    coming: str | None  # the one of those that is sent unasked, while the model loads
    snapshot_bytes: int  # the largest snapshot that the server would keep
    checkpoint_bytes: int
    workspace_bytes: int = 0


class Generate(Message):
    id: int
    job: Job
    generated: list[int]  # by an earlier runner


class Tokenize(Message):
    id: int
    parts: list[str | Image]  # images without their pixels
    marks: list[int]
    add_special: bool


class Detokenize(Message):
    id: int
    tokens: list[int]


class Embed(Message):
    id: int
    passages: Passages


class Cancel(Message):
    id: int


class Resize(Message):
    shape: ContextShape
    workspace_bytes: int


class Full(Message):
    """The pool stays as it is."""


class Threads(Message):
    count: int


class Delivered(Message):
    """The pieces since the last such message were the snapshot asked for. With no pieces, it is gone."""

    snapshot_id: str


class Forget(Message):
    """These snapshots are no more, in either direction."""

    snapshot_ids: list[str]


class Quit(Message):
    """Shelve what is worth keeping, then exit."""


class Progress(Message):
    """A sign of life. `slow` warns that the next may take long: nothing like that work has been timed."""

    slow: bool = False


class Ready(Message):
    """Follows a Load or a Resize."""

    facts: Facts
    allocated: dict[str, int]


class Failed(Message):
    """A runner's last words."""

    reason: str
    out_of_memory: bool = False
    device_id: str | None = None


class Stepped(Message):
    outputs: list[tuple[int, Output]]


class Tokenized(Message):
    id: int
    prompt: Prompt


class Detokenized(Message):
    id: int
    text: bytes


class Embedded(Message):
    id: int
    vectors: Vectors


class Refused(Message):
    id: int
    error: str  # the name of a class in pannier.errors
    reason: str

    @classmethod
    def of(cls, request_id: int, error: errors.PannierError) -> "Refused":
        return cls(request_id, type(error).__name__, str(error))

    def exception(self) -> errors.PannierError:
        kind: type[errors.PannierError] = getattr(errors, self.error, errors.RunnerError)
        return kind(self.reason)


class PoolShort(Message):
    """The pool is too small for all the requests. The first that waits needs `required` even when alone."""

    wanted_tokens: int
    required_tokens: int


class Saved(Message):
    """The pieces since the last such message were this snapshot."""

    snapshot: Snapshot
    replaces: list[str]


class Wanted(Message):
    snapshot_id: str


Command = (
    Load
    | Generate
    | Tokenize
    | Detokenize
    | Embed
    | Cancel
    | Resize
    | Full
    | Threads
    | Piece
    | Delivered
    | Forget
    | Quit
)
Reply = Tokenized | Detokenized | Embedded | Refused
Report = Reply | Progress | Ready | Failed | Stepped | PoolShort | Piece | Saved | Wanted | Forget

COMMANDS: msgpack.Decoder[Any] = msgpack.Decoder(Command)
REPORTS: msgpack.Decoder[Any] = msgpack.Decoder(Report)


def frame(message: Message) -> bytes:
    body = msgpack.encode(message)
    return len(body).to_bytes(LENGTH_BYTES) + body
