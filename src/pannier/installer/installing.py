"""Tries the ways to an engine in turn, until one passes its self-test."""

import hashlib
import shutil
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path

from pannier import llama_build
from pannier.errors import PannierError
from pannier.installer import building, checking, choice, engines, folders, survey
from pannier.installer.choice import Attempt
from pannier.installer.releases import LATEST, NIGHTLY, Release, Releases, is_version
from pannier.installer.steps import Report, Step
from pannier.installer.unpacking import engine_files, unpack
from pannier.settings import EngineSettings


@dataclass(frozen=True, slots=True)
class Order:
    """The engine that is wanted."""

    backend: str | None = None  # None takes the best that works
    version: str | None = None  # None is the pinned one
    from_source: bool = False

    def __post_init__(self) -> None:
        if self.version and not is_version(self.version):
            raise PannierError(f"{self.version!r} is no release; write {llama_build.pin().tag}, v1.2.3 or {LATEST}")


def ensure(report: Report) -> Path:
    """Return the folder of the engine to use. The first call on a machine installs one."""
    if not llama_build.has_engine():
        with folders.locked(llama_build.engines_folder(), report) as scratch:
            if not llama_build.has_engine():  # or the process that was waited for has installed it
                engines.select(_Installation(Order(), scratch, report).run(), scratch)
    return llama_build.folder()


def install(order: Order, report: Report, *, select: bool = True) -> str:
    """Return the name of the engine. If this fails, nothing has changed."""
    with folders.locked(llama_build.engines_folder(), report) as scratch:
        name = _Installation(order, scratch, report).run()
        if select:
            engines.select(name, scratch)
        return name


def use(name: str, report: Report) -> None:
    with folders.locked(llama_build.engines_folder(), report) as scratch:
        checking.self_test(engines.folder(name))
        engines.select(name, scratch)


def remove(name: str, report: Report) -> None:
    with folders.locked(llama_build.engines_folder(), report) as scratch:
        engines.remove(name, scratch)


class _Installation:
    """One order's attempts. They share the listing of the release."""

    def __init__(self, order: Order, scratch: Path, report: Report) -> None:
        settings = EngineSettings.from_env()
        self._order, self._scratch, self._report = order, scratch, report
        self._cmake_args = settings.cmake_args
        self._releases = Releases(settings.mirror)
        self._version = order.version or llama_build.pin().tag
        self._host = survey.host()
        self._release: Release | None = None
        self._has_releases = True
        self._downloads = llama_build.engines_folder() / ".downloads"

    def run(self) -> str:
        failures: list[str] = []
        for attempt in self._attempts():
            if not (attempt.from_source or self._has_releases or self._is_installed(attempt)):
                continue
            if failures:
                self._report(Step(failures[-1]))
            try:
                name = self._try(attempt)
            except (PannierError, OSError) as error:
                verb = "build" if attempt.from_source else "download"
                failures.append(f"cannot {verb} the {self._kind(attempt)} engine: {error}")
            else:
                shutil.rmtree(self._downloads, ignore_errors=True)
                return name
        reasons = textwrap.indent("\n".join(failures), "  ")
        raise PannierError(f"no engine was installed:\n{reasons}\nMend one of these, or set PANNIER_ENGINE to a build.")

    def _attempts(self) -> list[Attempt]:
        attempts = choice.attempts(self._host, self._order.backend)
        wants_source, has_source = self._order.from_source or self._cmake_args, self._version == llama_build.pin().tag
        if wants_source and not has_source:
            raise PannierError(
                f"only {llama_build.pin().tag} can be built from source; leave out --source and unset CMAKE_ARGS, "
                f"or build {self._version} yourself and set PANNIER_ENGINE"
            )
        if self._cmake_args:
            return attempts[-1:]
        return [each for each in attempts if (has_source if each.from_source else not wants_source)]

    def _kind(self, attempt: Attempt) -> str:
        return "custom" if self._cmake_args and not self._order.backend else attempt.backend

    def _name(self, attempt: Attempt) -> str:
        name = f"{self._release.tag if self._release else self._version}-{self._kind(attempt)}"
        if self._cmake_args:
            return f"{name}-built-{hashlib.sha256(self._cmake_args.encode()).hexdigest()[:6]}"
        return f"{name}-built" if attempt.from_source else name

    def _is_installed(self, attempt: Attempt) -> bool:
        return self._name(attempt) in engines.names()

    def _try(self, attempt: Attempt) -> str:
        if not NIGHTLY.fullmatch(self._version):
            self._find_release()  # which tells the name
        name = self._name(attempt)
        if self._is_installed(attempt):
            try:
                checking.self_test(engines.folder(name))
            except PannierError as error:
                self._report(Step(f"{name} is damaged, and is installed again: {error}"))
            else:
                self._check_gpu(engines.folder(name), attempt)
                return name
        work = Path(tempfile.mkdtemp(dir=self._scratch))
        libraries = self._build(attempt, work) if attempt.from_source else self._download(attempt, work)
        self._report(Step(f"testing {name}"))
        warnings = checking.self_test(libraries)
        self._check_gpu(libraries, attempt)
        for warning in warnings:
            self._report(Step(f"Warning: {warning}"))
        engines.add(name, libraries, self._scratch)
        return name

    def _check_gpu(self, libraries: Path, attempt: Attempt) -> None:
        if choice.must_find_gpu(self._host, attempt.backend) and not checking.finds_gpu(libraries):
            raise PannierError("it finds no GPU; install the GPU's driver, or a newer one")

    def _find_release(self) -> Release:
        if self._release is None:
            self._report(Step(f"looking for llama.cpp {self._version}"))
            self._has_releases = False  # a failure here would only be repeated for each backend
            self._release = self._releases.find(self._version)
            self._has_releases = True
        return self._release

    def _download(self, attempt: Attempt, work: Path) -> Path:
        release = self._find_release()
        names = choice.archives((asset.name for asset in release.assets), release.tag, self._host, attempt.backend)
        archives = self._releases.download(release, names, self._downloads, self._report)
        libraries = work / "libraries"
        libraries.mkdir()
        for archive in archives:
            unpack(archive, libraries, engine_files)
        shutil.rmtree(self._downloads)
        return libraries

    def _build(self, attempt: Attempt, work: Path) -> Path:
        if self._cmake_args:
            self._report(Step("CMAKE_ARGS is set, so the engine is built from source"))
        backend = self._order.backend if self._cmake_args else attempt.backend
        log = llama_build.engines_folder() / "build.log"
        return building.build(building.options(backend, self._cmake_args), work, log, self._report)
