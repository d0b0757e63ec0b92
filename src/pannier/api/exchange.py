"""What is known about one request while it is served."""

import time
from dataclasses import dataclass, field

from pannier.api.failures import Failure

CLIENT_LEFT = 499


@dataclass(slots=True, eq=False)
class Exchange:
    """Filled in along the way, and read by the log, the metrics and the live page. Holds nothing of a prompt."""

    method: str
    path: str
    address: str = ""  # the client's
    started_s: float = field(default_factory=time.monotonic)
    owner: str = ""  # stands for the API key
    model: str = ""
    status: int = 0  # 0 until the headers are sent
    finished: bool = False  # the whole reply was handed to the connection
    left: bool = False  # the client went away first
    failure: Failure | None = None
    prompt_tokens: int | None = None  # None until the model has the request
    cached_tokens: int = 0
    output_tokens: int = 0

    @property
    def client(self) -> str:
        """Whose share of the server it uses: its key's or, with no key, its address's."""
        return self.owner or self.address

    @property
    def outcome(self) -> int:
        """The status that tells how it ended, even where a stream had already sent 200."""
        if self.left:
            return CLIENT_LEFT
        return self.failure.status if self.failure else self.status
