"""Hugging Face repositories.

`huggingface_hub` finds the files and holds the token. The bytes come through `download`, which, unlike the library,
resumes after a restart, verifies, and leaves no second copy in a cache.
"""

import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx2
from huggingface_hub import (
    HfApi,
    errors,
    get_hf_file_metadata,
    get_token,
    hf_hub_url,
    is_offline_mode,
    set_client_factory,
)
from socksio import SOCKSError

from pannier.errors import InvalidRequestError, NotFoundError, PannierError
from pannier.store.names import Name
from pannier.store.remote import HUB_HOSTS, proxies
from pannier.store.remote.choosing import TEXT_FILES, choose, tags
from pannier.store.remote.download import Remote
from pannier.store.remote.web import Policy, Site, parse_url

_SIGN_IN = "give the server a token that may read it: set HF_TOKEN, or run `hf auth login` as the server's user"


def hub_api() -> HfApi:
    """The library's client, made to take the same way to the hub as a download does."""
    if is_offline_mode():
        raise PannierError("Hugging Face is switched off by HF_HUB_OFFLINE; unset that variable for the server")
    api = HfApi(endpoint=os.environ.get("HF_ENDPOINT", "").rstrip("/") or None)
    proxy = proxies.proxy_for(str(parse_url(api.endpoint)))
    set_client_factory(
        lambda: httpx2.Client(proxy=proxy, verify=proxies.trust(), trust_env=False, follow_redirects=True, timeout=None)
    )
    return api


class Hub(Site):
    def __init__(self, name: Name, policy: Policy) -> None:
        policy.require_allowed(name.host, *HUB_HOSTS)
        self.name = name
        self._api = hub_api()
        token = get_token()
        super().__init__(self._api.endpoint, policy, f"Bearer {token}" if token else None)

    def files(self) -> dict[str, Remote]:
        """The files that the name's tag stands for, all of one revision."""
        with self._explained():
            info = self._api.model_info(self.name.repository, timeout=self.policy.stall_s)
            names = [file.rfilename for file in info.siblings or ()]
            chosen = [*choose(names, self.name.tag), *(name for name in TEXT_FILES if name in names)]
            with ThreadPoolExecutor(8) as pool:
                return dict(
                    zip(chosen, pool.map(lambda name: self._file(info.id, info.sha, name), chosen), strict=True)
                )

    def tags(self) -> list[str]:
        """One for each GGUF model in the repository."""
        with self._explained():
            info = self._api.model_info(self.name.repository, timeout=self.policy.stall_s)
        return tags([file.rfilename for file in info.siblings or ()])

    def _file(self, repository: str, revision: str | None, name: str) -> Remote:
        url = hf_hub_url(repository, name, revision=revision, endpoint=self._api.endpoint)
        found = get_hf_file_metadata(
            url, timeout=self.policy.stall_s, endpoint=self._api.endpoint, retry_on_errors=True
        )
        if found.size is None:
            raise PannierError(
                f"{self.url.host} did not give the size of {name}; try again, without a proxy if you can"
            )
        # The tag of a large file is its SHA-256; that of a small one is a git hash.
        return Remote(self, url, found.size, f"sha256:{found.etag}" if _is_sha256(found.etag) else None, found.etag)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        repository = self.name.repository
        try:
            yield
        except errors.GatedRepoError as error:
            raise InvalidRequestError(
                f"{repository} is gated; accept its terms at https://huggingface.co/{repository} and {_SIGN_IN}"
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise NotFoundError(f"Hugging Face has no model {repository}; if it is private, {_SIGN_IN}") from error
        except errors.HFValidationError as error:
            raise InvalidRequestError(f"{repository} cannot be the name of a Hugging Face repository") from error
        except errors.HfHubHTTPError as error:
            status = error.response.status_code
            remedy = _SIGN_IN if status in (401, 403) else "check the name, or try again later"
            raise PannierError(f"Hugging Face answered {status} for {repository}; {remedy}") from error
        except (httpx2.HTTPError, SOCKSError) as error:
            raise PannierError(f"cannot reach {proxies.described(str(self.url))}: {error}") from error


def _is_sha256(etag: str | None) -> bool:
    return re.fullmatch(r"[0-9a-f]{64}", etag or "") is not None
