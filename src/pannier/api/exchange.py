"""What is known about one request while it is served."""

import time
from dataclasses import dataclass, field

from pannier.api.failures import Failure
from pannier.api.keys.rules import Key
from pannier.chat.caller import Caller, Tally

CLIENT_LEFT = 499


@dataclass(slots=True, eq=False)
class Exchange:
    """Filled in along the way, and read by the log, the metrics and the live page. Holds nothing of a prompt."""

    method: str
    path: str
    address: str = ""  # the client's
    started_s: float = field(default_factory=time.monotonic)
    key: Key | None = None
    may_manage: bool = False
    model: str = ""
    status: int = 0  # 0 until the headers are sent
    finished: bool = False  # the whole reply was handed to the connection
    left: bool = False  # the client went away first
    failure: Failure | None = None
    unfinished: int = 0  # answers: a request may ask for several
    tallies: list[Tally] = field(default_factory=list)  # of those that the model has been given

    @property
    def owner(self) -> str:
        """Stands for the key. A new key with an old name is a new owner."""
        return self.key.sha256[:16] if self.key else ""

    @property
    def key_name(self) -> str:
        return self.key.name if self.key else ""

    @property
    def caller(self) -> Caller:
        if not (key := self.key):
            return Caller("", self.address, self.may_manage)
        return Caller(self.owner, self.owner, self.may_manage, key.priority == "batch", key.answer_tokens or None)

    @property
    def prompt_tokens(self) -> int | None:
        """None until the model has the request."""
        return sum(tally.prompt_tokens for tally in self.tallies) if self.tallies else None

    @property
    def cached_tokens(self) -> int:
        return sum(tally.cached_tokens for tally in self.tallies)

    @property
    def output_tokens(self) -> int:
        return sum(tally.output_tokens for tally in self.tallies)

    @property
    def computed_tokens(self) -> int:
        """Those that cost the model work."""
        return (self.prompt_tokens or 0) - self.cached_tokens + self.output_tokens

    @property
    def outcome(self) -> int:
        """The status that tells how it ended, even where a stream had already sent 200."""
        if self.left:
            return CLIENT_LEFT
        return self.failure.status if self.failure else self.status
