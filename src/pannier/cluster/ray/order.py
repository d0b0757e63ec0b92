"""What a machine's command and the program that runs Ray for it say to each other."""

from typing import Literal

from msgspec import Struct

NAME_LABEL, VERSION_LABEL = "pannier/name", "pannier/version"


class Order(Struct, frozen=True):
    head_ip: str
    head_port: int
    own_ip: str
    is_head: bool
    name: str  # empty for a head that runs no models
    folder: str

    @property
    def head_address(self) -> str:
        return f"{self.head_ip}:{self.head_port}"


class Outcome(Struct, frozen=True):
    kind: Literal["started", "refused", "failed"]  # only what failed is worth another try
    reason: str = ""
