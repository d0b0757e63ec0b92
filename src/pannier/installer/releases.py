"""llama.cpp's releases, on GitHub or a mirror. A mirror has a folder per tag, with GitHub's listing as release.json."""

import os
import re
import shutil
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import msgspec

from pannier.errors import PannierError
from pannier.installer.steps import Report, Step
from pannier.store.remote.download import Remote, download
from pannier.store.remote.web import Policy, Site, document, refusal
from pannier.units import format_size

GITHUB_API = "https://api.github.com/repos/ggml-org/llama.cpp/releases"
GITHUB_FILES = "https://github.com/ggml-org/llama.cpp/releases/download"
LATEST = "latest"
NIGHTLY = re.compile(r"b\d+")

_VERSIONED = re.compile(r"v\d+\.\d+\.\d+")
_NIGHTLY_NOTE = "nightly-tag.txt"  # all that a versioned release holds
_LISTING = Policy(stall_s=15, tries=2)  # a closed network must not keep the first run waiting
_ROOM_PER_BYTE = 3  # for an archive and what it unpacks to


class Asset(msgspec.Struct, frozen=True):
    """A file of a release, as GitHub lists it."""

    name: str
    size: int
    digest: str | None = None


class Release(msgspec.Struct, frozen=True):
    tag: str = msgspec.field(name="tag_name")
    assets: list[Asset]


def is_version(text: str) -> bool:
    return text == LATEST or bool(NIGHTLY.fullmatch(text) or _VERSIONED.fullmatch(text))


class Releases:
    """GitHub's, or those of the mirror at a URL."""

    def __init__(self, mirror: str | None) -> None:
        self._mirror = mirror
        self._files = mirror or GITHUB_FILES

    def find(self, version: str) -> Release:
        """The nightly release that has the archives of a version: b12345, v1.2.3 or latest."""
        release = self._listing(version)
        if _VERSIONED.fullmatch(release.tag):
            note = self._read(f"{self._files}/{release.tag}/{_NIGHTLY_NOTE}", f"the nightly build of {release.tag}")
            version = note.decode(errors="replace").strip()
            if not NIGHTLY.fullmatch(version):
                raise PannierError(f"release {release.tag} names no nightly build; give a tag such as b12345")
            release = self._listing(version)
        if not NIGHTLY.fullmatch(release.tag) or version not in (release.tag, LATEST):
            raise PannierError(f"the listing of {version} is that of {release.tag[:40]!r}; copy the right one")
        return release

    def download(self, release: Release, names: Sequence[str], folder: Path, report: Report) -> list[Path]:
        """Fetch files and verify them. What `folder` holds of an interrupted download is not fetched again."""
        by_name = {asset.name: asset for asset in release.assets}
        assets = [by_name[name] for name in names]
        for asset in assets:
            if not re.fullmatch(r"sha256:[0-9a-f]{64}", asset.digest or ""):
                raise PannierError(f"release {release.tag} lists no SHA-256 for {asset.name}, so it cannot be verified")
        folder.mkdir(exist_ok=True)
        needed, free = _ROOM_PER_BYTE * sum(asset.size for asset in assets), shutil.disk_usage(folder).free
        if needed > free:
            raise PannierError(
                f"it needs {format_size(needed)} of disk, and {format_size(free)} are free; "
                "free some space or point PANNIER_DATA at a larger disk"
            )
        return [self._download(release.tag, asset, folder, report) for asset in assets]

    def _download(self, tag: str, asset: Asset, folder: Path, report: Report) -> Path:
        with closing(Site(self._files, Policy())) as site:
            remote = Remote(site, f"{self._files}/{tag}/{asset.name}", asset.size, asset.digest)
            return download(
                remote, folder, lambda now: report(Step(f"downloading {asset.name}", now.total, now.completed))
            )

    def _listing(self, version: str) -> Release:
        if self._mirror:
            url, token = f"{self._mirror}/{version}/release.json", None
        else:
            url = f"{GITHUB_API}/{version if version == LATEST else f'tags/{version}'}"
            token = os.environ.get("GITHUB_TOKEN")  # without one, an address may ask 60 times an hour
        try:
            return msgspec.json.decode(self._read(url, f"release {version}", token), type=Release)
        except msgspec.DecodeError as error:
            raise PannierError(f"the listing of release {version} is not in GitHub's format: {error}") from None

    def _read(self, url: str, what: str, token: str | None = None) -> bytes:
        def attempt() -> bytes:
            with site.request("GET", url) as response:
                if response.status_code != 200:
                    raise PannierError(f"{refusal(response)} when asked for {what}")
                return document(response)

        with closing(Site(url, _LISTING, f"Bearer {token}" if token else None)) as site:
            return _LISTING.retrying(attempt)
