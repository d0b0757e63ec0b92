"""`pannier doctor`."""

import os
import platform
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import click

from pannier import __version__, llama_build
from pannier.cli.client import NoServerError
from pannier.cli.connect import configured_client
from pannier.cli.display.terminal import printable_text, table
from pannier.cli.first_use import unused_device_warnings
from pannier.errors import PannierError
from pannier.settings import Settings
from pannier.units import format_size


@dataclass(frozen=True, slots=True)
class Finding:
    """Something that needs attention. A fatal one keeps Pannier from serving."""

    text: str
    fatal: bool = False


Check = Iterator[tuple[str, str] | Finding]


@click.command()
def doctor() -> None:
    """Check the engine, the devices, the store, each model and the port."""
    settings = Settings.from_env()
    results = [result for check in (_engine, _devices, _store, _models, _port) for result in check(settings)]
    findings = [result for result in results if isinstance(result, Finding)]
    print(table([result for result in results if not isinstance(result, Finding)]))
    for finding in findings:
        print(f"\n{'Problem' if finding.fatal else 'Warning'}: {printable_text(finding.text)}")
    if not findings:
        print("\nNo problems found.")
    if any(finding.fatal for finding in findings):
        raise SystemExit(1)


def _engine(_: Settings) -> Check:
    from pannier.devices import support
    from pannier.engine.ipc import capabilities

    yield "Pannier", f"{__version__}, Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    yield "Tested with", f"llama.cpp {llama_build.pin().tag}"
    if not llama_build.has_engine():
        yield "Engine", "none yet; the first model that runs installs one, and so does `pannier engine install`"
        return
    name, tested = llama_build.installed_name(), llama_build.pin().tag
    yield "Engine", f"{name or 'your own build'}, in {llama_build.folder()}"
    try:
        yield "Backends", support.as_written(llama_build.backends())
        report = capabilities.self_test(llama_build.folder())
    except PannierError as error:
        yield Finding(str(error), fatal=True)
        return
    lacks = f"but lacks: {', '.join(report.missing)}" if report.missing else "with every capability"
    yield "Self-test", f"llama.cpp {report.version} passed, {lacks}"
    yield from map(Finding, report.warnings())
    yield from map(Finding, unused_device_warnings(needs_rpc=True))
    if name and not name.startswith(f"{tested}-"):
        yield Finding(f"this Pannier was tested with llama.cpp {tested}; `pannier engine install` selects that.")


def _devices(settings: Settings) -> Check:
    from pannier.devices import cores, host
    from pannier.fleet.placing import Placer

    yield "Threads", str(settings.threads or cores.thread_count())
    try:
        devices = Placer(settings).probe()
    except llama_build.NoEngineError:  # which has been reported
        devices = [host.probe(settings.ram_bytes)]
    for device in devices:
        name = device.name if device.name == device.id else f"{device.name} ({device.id})"
        if device.problem:
            yield "Device", f"{name}: not usable"
            yield Finding(f"{name} is not usable: {device.problem}.")
        else:
            yield "Device", f"{name}: {format_size(device.free_bytes)} free of {format_size(device.total_bytes)}"


def _store(settings: Settings) -> Check:
    from pannier.store.store import Store

    count = len(Store(settings.models_dir, settings.cache_dir).models())
    yield "Store", f"{settings.models_dir}: {count} model(s), {_free_space(settings.models_dir)}"
    yield "Cache", f"{settings.cache_dir}: {_free_space(settings.cache_dir)}"
    if not os.access(_nearest(settings.models_dir), os.R_OK | os.X_OK):
        yield Finding("this user cannot read the store; change its permissions or set OLLAMA_MODELS.", fatal=True)
    elif not os.access(_nearest(settings.models_dir), os.W_OK):
        yield Finding("this user cannot write to the store, so its models run but none can be added or removed.")
    if not os.access(_nearest(settings.cache_dir), os.W_OK):
        yield Finding("this user cannot write to the cache; set PANNIER_CACHE to a folder of your own.")


def _models(settings: Settings) -> Check:
    from pannier.store import verdicts
    from pannier.store.store import Store

    for model in sorted(Store(settings.models_dir, settings.cache_dir).models(), key=lambda model: model.name):
        try:
            model.require_whole()
            with model.reading("its weights"):
                copied_bytes = verdicts.require_runnable(model.name, model.header, model.projector_header)
        except PannierError as error:
            yield "Model", f"{model.name}: cannot run"
            yield Finding(f"{error}.")
        else:
            copy = f", from an adapted copy of {format_size(copied_bytes)}" if copied_bytes else ""
            yield "Model", f"{model.name}: can run{copy}"


def _nearest(folder: Path) -> Path:
    """The folder, or the ancestor in which it would be made."""
    return next(filter(os.path.exists, (folder, *folder.parents)))


def _free_space(folder: Path) -> str:
    return f"{format_size(shutil.disk_usage(_nearest(folder)).free)} free"


def _port(settings: Settings) -> Check:
    from pannier.api.access import check_binding
    from pannier.api.keys.file import KeyFile

    url = settings.address.url
    try:
        served = configured_client().pannier_version(timeout_s=3)
    except NoServerError:
        yield "Server", f"{url}: not running; `pannier serve` starts it"
        try:
            check_binding(settings, KeyFile(settings.state_dir).current())
        except PannierError as error:
            yield Finding(str(error), fatal=True)
    except PannierError as error:
        yield "Server", f"{url}: no usable answer"
        yield Finding(str(error), fatal=True)
    else:
        yield "Server", f"{url}: {f'Pannier {served} is running' if served else 'another program is running'}"
        if not served:
            yield Finding(
                "the port is taken. If that is Ollama, stop it; or set OLLAMA_HOST to a free port.", fatal=True
            )
