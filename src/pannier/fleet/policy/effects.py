"""What the fleet asks to be done, in order."""

from msgspec import Struct

from pannier.errors import PannierError
from pannier.fleet.policy.backoff import Backoff
from pannier.fleet.policy.room import Question
from pannier.fleet.policy.state import Key
from pannier.planner.plan import LoadOptions, Plan


class Effect(Struct, frozen=True):
    pass


class Admit(Effect, frozen=True):
    request_id: int
    key: Key
    context_tokens: int


class Fail(Effect, frozen=True):
    """The fleet has forgotten the request."""

    request_id: int
    error: PannierError


class OpenFiles(Effect, frozen=True):
    """Hold the model's files, whatever happens to them in the store. Ends in FilesOpened."""

    key: Key


class CloseFiles(Effect, frozen=True):
    """The fleet has forgotten the model."""

    key: Key


class Search(Effect, frozen=True):
    """Probe the devices and find room. Ends in Searched."""

    question: Question


class Start(Effect, frozen=True):
    """Ends in Exited, with Ready before it if all goes well."""

    key: Key
    plan: Plan
    options: LoadOptions
    backoff: Backoff


class ToRunner(Effect, frozen=True):
    key: Key


class Stop(ToRunner, frozen=True):
    """A runner that is ready saves its snapshots first."""


class Resize(ToRunner, frozen=True):
    plan: Plan


class KeepPool(ToRunner, frozen=True):
    pass


class RefuseLonger(ToRunner, frozen=True):
    tokens: int
    reason: str


class Lend(ToRunner, frozen=True):
    loan_bytes: int


class ShareCores(ToRunner, frozen=True):
    between: int


class DropSnapshots(Effect, frozen=True):
    snapshot_ids: list[str]


class WakeAt(Effect, frozen=True):
    """Replaces the one before."""

    time: float


class Log(Effect, frozen=True):
    text: str
    alarming: bool = False
