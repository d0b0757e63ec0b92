"""The messages between the server and a runner: MessagePack, each behind its length."""

from typing import Any

from msgspec import Struct, msgpack

from pannier import errors
from pannier.engine.ipc.work import Facts, Job, Media, Output, Passages, Prompt, Vectors
from pannier.planner.plan import ContextShape, Draft, Files, Placement

LENGTH_BYTES = 4


class Snapshot(Struct, frozen=True):
    """Describes a sequence whose state the server holds."""

    id: str
    owner: str
    tokens: list[int]
    prompt_length: int
    checkpoints: list[int]


class Address(Struct, frozen=True, tag=True):
    """Where another process of this user finds a segment of shared memory, for as long as the sender holds it."""

    name: str
    size: int
    descriptor: str = ""  # on Linux: the holder's, in /proc


class FileRange(Struct, frozen=True, tag=True):
    """The end of a file, from an offset on."""

    path: str
    offset: int


class Message(Struct, tag=True, array_like=True):
    pass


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
    largest_snapshot_bytes: int  # that the server would keep
    workspace_bytes: int = 0
    draft: Draft | None = None
    device_sampling: bool | None = None  # None leaves it to the kind of device


class KeepMedia(Message):
    """An image or a clip for the jobs that follow, which name it without its data. It is sent once for them all."""

    media: Media


class DropMedia(Message):
    digest: bytes


class Generate(Message):
    id: int
    job: Job
    generated: list[int]  # by an earlier runner


class Tokenize(Message):
    id: int
    parts: list[str | Media]  # media without their data
    marks: list[int]
    add_special: bool
    most_tokens: int | None = None  # a long text that has far more is refused before its end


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
    keep_draft: bool = True


class KeepPool(Message):
    """The pool stays as it is, for now."""


class RefuseLonger(Message):
    """No pool can be had for the requests with this many tokens, or more."""

    tokens: int
    reason: str


class Lend(Message):
    """The host memory that checkpoints and outgoing snapshots may take from now on. Less than before needs a Repaid."""

    bytes: int


class Threads(Message):
    count: int


class Kept(Message):
    """The server is done with a Saved, and the runner may let go of its segment."""

    snapshot_id: str


class Delivered(Message):
    """Answers a Wanted. With no place, the snapshot is gone."""

    snapshot_id: str
    place: Address | FileRange | None


class Forget(Message):
    """These snapshots are no more, in either direction."""

    snapshot_ids: list[str]


class Quit(Message):
    """Save what is worth keeping, the progress of open requests included, then exit."""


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


class Running(Message):
    """The requests that now have a slot. It is sent before the step, and only if they have changed."""

    ids: list[int]


class Stepped(Message):
    outputs: list[tuple[int, Output]]
    held_tokens: int = 0  # of the pool, by the requests that run


class Tokenized(Message):
    id: int
    prompt: Prompt


class Detokenized(Message):
    id: int
    text: bytes


class Counted(Message):
    """The tokens of passages, before they are read."""

    id: int
    tokens: int


class Embedded(Message):
    id: int
    vectors: Vectors


class Refused(Message):
    id: int
    error: str  # the name of a class in pannier.errors
    reason: str

    @classmethod
    def of(cls, request_id: int, error: errors.PannierError) -> Refused:
        return cls(request_id, type(error).__name__, str(error))

    def exception(self) -> errors.PannierError:
        kind: type[errors.PannierError] = getattr(errors, self.error, errors.RunnerError)
        return kind(self.reason)


class PoolShort(Message):
    """The pool that all requests would like, and the least that one of them cannot go on without. Zero is no need."""

    wanted_tokens: int
    required_tokens: int


class Repaid(Message):
    """The runner is within its latest loan."""


class Saved(Message):
    snapshot: Snapshot
    address: Address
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
    | KeepPool
    | RefuseLonger
    | Lend
    | Threads
    | KeepMedia
    | DropMedia
    | Kept
    | Delivered
    | Forget
    | Quit
)
Reply = Tokenized | Detokenized | Counted | Embedded | Refused
Report = Reply | Progress | Ready | Failed | Running | Stepped | PoolShort | Repaid | Saved | Wanted | Forget

COMMANDS: msgpack.Decoder[Any] = msgpack.Decoder(Command)
REPORTS: msgpack.Decoder[Any] = msgpack.Decoder(Report)


def frame(message: Message) -> bytes:
    body = msgpack.encode(message)
    return len(body).to_bytes(LENGTH_BYTES) + body
