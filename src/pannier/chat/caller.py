"""Whose request it is, and what is counted against them."""

from msgspec import Struct


class Caller(Struct, frozen=True):
    """Who asks, and on what terms."""

    owner: str = ""  # stands for the API key: prefixes are not shared between owners
    client: str = ""  # the key or, with none, the address: the server is shared fairly between clients
    is_admin: bool = True
    yields: bool = False  # it has batch priority
    answer_tokens: int | None = None  # the longest answer that it may have


OPERATOR = Caller()


class Tally(Struct):
    """An answer's tokens so far. It is kept current, so it also holds for an answer that is cancelled."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
