"""Finding GGUF repositories on Hugging Face."""

from collections.abc import Sequence
from contextlib import closing
from datetime import datetime

import msgspec

from pannier.errors import PannierError
from pannier.store.names import DEFAULT_NAMESPACE, DEFAULT_TAG, Name
from pannier.store.remote import HUB_HOSTS
from pannier.store.remote.hub import Hub
from pannier.store.remote.web import Policy, document, refusal

_FIELDS = ("downloads", "likes", "lastModified", "gated")


class Repository(msgspec.Struct, frozen=True, rename="camel"):
    id: str
    downloads: int = 0  # in the last 30 days
    likes: int = 0
    last_modified: datetime | None = None
    gated: bool | str = False


def search(words: Sequence[str], limit: int, policy: Policy) -> list[Repository]:
    """The most downloaded first. `huggingface_hub`'s own search has no timeout, and no bound on the reply."""
    query = {"search": " ".join(words), "filter": "gguf", "sort": "downloads", "limit": limit, "expand": _FIELDS}
    with closing(Hub(Name(HUB_HOSTS[0], DEFAULT_NAMESPACE, "", DEFAULT_TAG), policy)) as hub:
        url = hub.url.copy_with(path=f"{hub.url.path.rstrip('/')}/api/models", params=query)

        def ask() -> bytes:
            with hub.request("GET", url) as response:
                if not response.is_success:
                    raise PannierError(f"{refusal(response)}; check HF_TOKEN and HF_ENDPOINT, if they are set")
                return document(response)

        try:
            return msgspec.json.decode(policy.retrying(ask), type=list[Repository])[:limit]
        except msgspec.DecodeError:
            raise PannierError(f"{hub.url.host} did not send a list of models; check HF_ENDPOINT") from None
