"""The user's own package index. pip does the fetching, since it knows its own settings; uv's are translated for it."""

import importlib.metadata
import os
import re
import sys
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pannier.installer.steps import run

Table = Mapping[str, Any]


def download_sdist(name: str, version: str, sha256: str, folder: Path) -> Path:
    """pip checks the hash before it runs anything of the package's."""
    (folder / "wanted.txt").write_text(f"{name}=={version} --hash=sha256:{sha256}\n")
    _pip(folder, "download", "--no-deps", "--no-binary", name, "--requirement", "wanted.txt", "--dest", ".")
    return next(folder.glob("*.tar.gz"))


def install_wheels(names: Sequence[str], folder: Path) -> None:
    _pip(folder, "install", "--no-user", "--no-compile", "--only-binary", ":all:", "--target", ".", *names)


def _pip(folder: Path, *arguments: str) -> None:
    environment = os.environ | {"PIP_REQUIRE_VIRTUALENV": "0", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    if _installed_by_uv():
        environment |= pip_variables(os.environ, _uv_tables())
    run("pip", [sys.executable, "-P", "-m", "pip", "--no-input", "--quiet", *arguments], environment, folder)


def pip_variables(environment: Mapping[str, str], tables: Iterable[Table]) -> dict[str, str]:
    """uv's indexes as pip's variables. `tables` are uv's configuration files, the weightiest first."""
    defaults: list[str] = []
    extras: list[str] = []
    links: list[str] = []
    for table in (_as_table(environment), *tables):
        for index in table.get("index", ()):
            if not index.get("explicit"):
                kind = links if index.get("format") == "flat" else defaults if index.get("default") else extras
                kind.append(_with_credentials(index, environment))
        defaults += filter(None, [table.get("index-url")])
        extras += table.get("extra-index-url", ())
        links += table.get("find-links", ())
    variables = {"PIP_INDEX_URL": defaults[:1], "PIP_EXTRA_INDEX_URL": extras, "PIP_FIND_LINKS": links}
    return {name: " ".join(urls) for name, urls in variables.items() if urls}


def _as_table(environment: Mapping[str, str]) -> Table:
    indexes = []
    for variable in ("UV_DEFAULT_INDEX", "UV_INDEX"):
        for word in environment.get(variable, "").split():
            name, url = named.groups() if (named := re.fullmatch(r"([\w.-]+)=(.+)", word)) else ("", word)
            indexes.append({"name": name, "url": url, "default": variable == "UV_DEFAULT_INDEX"})
    return {
        "index": indexes,
        "index-url": environment.get("UV_INDEX_URL"),
        "extra-index-url": environment.get("UV_EXTRA_INDEX_URL", "").split(),
        "find-links": list(filter(None, environment.get("UV_FIND_LINKS", "").split(","))),
    }


def _with_credentials(index: Table, environment: Mapping[str, str]) -> str:
    prefix = "UV_INDEX_" + re.sub(r"\W", "_", index.get("name") or "").upper()
    user, password = (quote(environment.get(f"{prefix}_{part}", ""), safe="") for part in ("USERNAME", "PASSWORD"))
    url: str = index["url"]
    return url.replace("://", f"://{user}:{password}@", 1) if user or password else url


def _installed_by_uv() -> bool:
    with suppress(importlib.metadata.PackageNotFoundError):
        return (importlib.metadata.distribution("pannier").read_text("INSTALLER") or "").strip() == "uv"
    return False


def _uv_tables() -> Iterator[Table]:
    """The options that `uv tool install` was given, then the user's and the system's files."""
    yield _toml(Path(sys.prefix, "uv-receipt.toml")).get("tool", {}).get("options", {})
    if named := os.environ.get("UV_CONFIG_FILE"):
        paths = [Path(named)]
    elif sys.platform == "win32":
        paths = [Path(home, "uv/uv.toml") for name in ("APPDATA", "PROGRAMDATA") if (home := os.environ.get(name))]
    else:
        homes = [os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"]
        homes += (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")
        paths = [Path(home, "uv/uv.toml") for home in (*homes, "/etc")]
    for table in map(_toml, paths):
        yield from (table, table.get("pip", {}))


def _toml(path: Path) -> Table:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8"))
    except OSError, ValueError:
        return {}
