"""Every setting, defined once. The help of `serve` and docs/configuration.md are made from these fields."""

# ruff: noqa: RUF009 (the calls make dataclass fields)

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path

from pannier.address import Address, split_host
from pannier.model_settings import ModelSettings, model_key, parse_cache_type, read_model_settings
from pannier.units import parse_duration, parse_size
from pannier.variables import FromEnvironment, SettingError, computed, setting


def _switch(text: str) -> bool:
    if text.lower() in ("1", "t", "true", "yes", "on"):
        return True
    if text.lower() in ("0", "f", "false", "no", "off"):
        return False
    raise ValueError(f"{text!r} is neither on nor off; write 1 or 0")


def _debug_level(text: str) -> bool:
    return int(text) > 0 if text.isdecimal() else _switch(text)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**31:
        raise ValueError(f"{text!r} is not a whole number from 0 to {2**31 - 1}")
    return int(text)


def _count_or_automatic(text: str) -> int | None:
    return _count(text) or None


def _seconds(text: str) -> float:
    """A duration, or whole seconds. A negative one never ends."""
    seconds = parse_duration(f"{text}s" if re.fullmatch(r"[+-]?[0-9]+", text) else text)
    return math.inf if seconds < 0 else seconds


def _time_limit(text: str) -> float:
    return _seconds(text) or math.inf


def _items(text: str) -> tuple[str, ...]:
    if not (items := tuple(item for part in text.split(",") if (item := part.strip()))):
        raise ValueError("it holds only commas; list the values, or unset it")
    return items


def _hosts(text: str) -> tuple[str, ...]:
    for item in _items(text):
        if "/" in item or not split_host(item)[0]:
            raise ValueError(f"{item!r} is not a bare host, such as hf.co or models.lan:5000")
    return _items(text.lower())


def _workers(text: str) -> tuple[str, ...]:
    for item in _items(text):
        if not all(split_host(item)):
            raise ValueError(f"{item!r} is not host:port")
    return tuple(dict.fromkeys(_items(text)))


def _key(text: str) -> str:
    if not re.fullmatch(r"[!-~]+", text):
        raise ValueError("a key travels in a header, so it may hold only printable ASCII and no spaces")
    return text


def _keys(text: str) -> tuple[str, ...]:
    return tuple(map(_key, _items(text)))


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111 (Path's version raises for an unknown user)


def _folder(text: str) -> Path:
    if (path := _path(text)).is_file():
        raise ValueError(f"{path} is a file, not a folder")
    return path


def _file(text: str) -> Path:
    if not (path := _path(text)).is_file():
        raise ValueError(f"there is no file {path}")
    return path


def _url(text: str) -> str:
    if not re.match(r"https?://[^/\s]", text):
        raise ValueError("it must start with http:// or https:// and a host")
    return text.rstrip("/")


def _cache_folder() -> Path:
    import platformdirs  # slow to import, and client commands never need it

    return platformdirs.user_cache_path("pannier", appauthor=False)


def _state_folder() -> Path:
    import platformdirs

    return platformdirs.user_state_path("pannier", appauthor=False)


# fmt: off
@dataclass(frozen=True)
class Settings(FromEnvironment):
    """What the operator asks of the server. None leaves a choice to Pannier."""

    address: Address = setting(
        Address(), "OLLAMA_HOST", Address.parse, "127.0.0.1:11434", "Address to listen on")
    models_dir: Path = computed(
        lambda: Path.home() / ".ollama" / "models", "OLLAMA_MODELS", _folder, "~/.ollama/models",
        "Folder of the model store")
    cache_dir: Path = computed(
        _cache_folder, "PANNIER_CACHE", _folder, "the user's cache folder",
        "Folder for what can be made again: plans, adapted models, snapshots")
    state_dir: Path = computed(
        _state_folder, "PANNIER_STATE", _folder, "the user's state folder", "Folder for named keys and their usage")
    no_prune: bool = setting(
        False, "OLLAMA_NOPRUNE", _switch, "off", "Keep blobs that no model uses")
    debug: bool = setting(
        False, "OLLAMA_DEBUG", _debug_level, "off", "Log more, with llama.cpp's own output")

    api_keys: tuple[str, ...] = setting(
        (), "PANNIER_API_KEYS", _keys, "none", "Keys that may run models, with commas between them", secret=True)
    admin_keys: tuple[str, ...] = setting(
        (), "PANNIER_ADMIN_KEYS", _keys, "none", "Keys that may also manage models and named keys",
        secret=True)
    allow_unauthenticated: bool = setting(
        False, "PANNIER_ALLOW_UNAUTHENTICATED", _switch, "off", "Listen beyond loopback although no key is set")
    origins: tuple[str, ...] = setting(
        (), "OLLAMA_ORIGINS", _items, "none", "Further web origins that may call the API, with commas between them")
    tls_cert: Path | None = setting(
        None, "PANNIER_TLS_CERT", _file, "none", "PEM certificate chain; with its key, the server speaks HTTPS")
    tls_key: Path | None = setting(
        None, "PANNIER_TLS_KEY", _file, "none", "PEM private key of that certificate")
    allowed_registries: tuple[str, ...] = setting(
        (), "PANNIER_ALLOWED_REGISTRIES", _hosts, "any", "The only hosts to pull from and push to")

    keep_alive_s: float = setting(
        300.0, "OLLAMA_KEEP_ALIVE", _seconds, "5m", "How long an idle model stays loaded; negative is for ever")
    context_length: int | None = setting(
        None, "OLLAMA_CONTEXT_LENGTH", _count_or_automatic, "the model's trained length",
        "Token limit of a request that gives no num_ctx")
    num_parallel: int | None = setting(
        None, "OLLAMA_NUM_PARALLEL", _count_or_automatic, "automatic", "Most requests that one model runs at once")
    max_loaded_models: int | None = setting(
        None, "OLLAMA_MAX_LOADED_MODELS", _count_or_automatic, "as many as fit", "Most models in memory at once")
    max_queue: int = setting(
        512, "OLLAMA_MAX_QUEUE", _count, "512", "Most requests that may wait; the next gets a 503")
    go_template: bool | None = setting(
        None, "OLLAMA_GO_TEMPLATE", _switch, "automatic",
        "On uses a model's Go template, off the Jinja template in its GGUF")
    model_settings: dict[str, ModelSettings] = computed(
        dict, "PANNIER_MODEL_SETTINGS", lambda text: read_model_settings(_file(text)), "none",
        "TOML file with settings for single models")
    preload: tuple[str, ...] = setting(
        (), "PANNIER_PRELOAD", _items, "none", "Models to load at start and keep, with commas between them")

    ram_bytes: int | None = setting(
        None, "PANNIER_RAM", parse_size, "what is free", "Most host memory for models and snapshots")
    gpu_overhead_bytes: int = setting(
        0, "OLLAMA_GPU_OVERHEAD", parse_size, "0", "Memory to leave free on each GPU")
    sched_spread: bool = setting(
        False, "OLLAMA_SCHED_SPREAD", _switch, "off", "Spread a model over all GPUs even where one would do")
    integrated_gpus: bool | None = setting(
        None, "OLLAMA_IGPU_ENABLE", _switch, "only the strong ones", "Use integrated GPUs where there is no card")
    flash_attention: bool | None = setting(
        None, "OLLAMA_FLASH_ATTENTION", _switch, "automatic", "Force flash attention on or off")
    kv_cache_type: str | None = setting(
        None, "OLLAMA_KV_CACHE_TYPE", parse_cache_type, "f16", "Type of the attention cache, such as q8_0 or q4_0")
    workers: tuple[str, ...] = setting(
        (), "PANNIER_WORKERS", _workers, "none", "Workers to use as devices: host:port, with commas between them")
    threads: int | None = setting(
        None, "PANNIER_THREADS", _count_or_automatic, "the usable performance cores", "CPU threads of each model")
    kernels: bool = setting(
        True, "PANNIER_KERNELS", _switch, "on", "Use Pannier's own CPU kernels where they are faster than llama.cpp's")
    speculation: bool = setting(
        True, "PANNIER_SPECULATION", _switch, "on",
        "Draft tokens, from the text or a draft model, where that is faster")
    device_sampling: bool | None = setting(
        None, "PANNIER_DEVICE_SAMPLING", _switch, "on workers",
        "Find the likeliest tokens on the device that has the output layer")
    snapshot_memory_bytes: int | None = setting(
        None, "PANNIER_SNAPSHOT_MEMORY", parse_size, "automatic",
        "Host memory for prompts that were read and then evicted; 0 keeps none")
    snapshot_disk_bytes: int = setting(
        0, "PANNIER_SNAPSHOT_DISK", parse_size, "0", "Disk space for those prompts, so that they outlive a restart")

    load_timeout_s: float = setting(
        300.0, "OLLAMA_LOAD_TIMEOUT", _time_limit, "5m", "Longest time that a load may make no progress; 0 is no limit")
    stall_timeout_s: float = setting(
        30.0, "PANNIER_STALL_TIMEOUT", _time_limit, "30s",
        "Time without progress after which a runner is replaced; 0 is no limit")
    eviction_wait_s: float = setting(
        120.0, "PANNIER_EVICTION_WAIT", _time_limit, "2m",
        "Time that a busy model may stay once another needs its memory; 0 is no limit")
    drain_timeout_s: float = setting(
        30.0, "PANNIER_DRAIN_TIMEOUT", _seconds, "30s", "Time that open requests get to finish after SIGTERM")
    # fmt: on

    def __post_init__(self) -> None:
        if (self.tls_cert is None) != (self.tls_key is None):
            raise SettingError("only one of PANNIER_TLS_CERT and PANNIER_TLS_KEY is set; set both or neither")

    @property
    def is_private(self) -> bool:
        """Whether this is the server of a single command, whose port and key are made up for it."""
        return not self.address.port

    def for_model(self, short_name: str) -> ModelSettings:
        return self.model_settings.get(model_key(short_name), ModelSettings())


# fmt: off
@dataclass(frozen=True)
class ClientSettings(FromEnvironment):
    """What the commands that call a server read."""

    address: Address = setting(
        Address(), "OLLAMA_HOST", Address.parse, "127.0.0.1:11434", "Address of the server")
    api_key: str | None = setting(
        None, "PANNIER_API_KEY", _key, "none", "Key to send to the server", secret=True)
    no_history: bool = setting(
        False, "OLLAMA_NOHISTORY", _switch, "off", "Keep no history of what is typed at the chat prompt")
    editor: str | None = setting(
        None, "OLLAMA_EDITOR", str, "VISUAL, then EDITOR", "Editor that Ctrl+G opens")


@dataclass(frozen=True)
class EngineSettings(FromEnvironment):
    """Where llama.cpp comes from."""

    engine_dir: Path | None = setting(
        None, "PANNIER_ENGINE", _folder, "the installed engine", "Folder with your own CMake build of llama.cpp")
    mirror: str | None = setting(
        None, "PANNIER_ENGINE_MIRROR", _url, "GitHub", "URL to download engines from", secret=True)
    data_dir: Path | None = setting(
        None, "PANNIER_DATA", _folder, "the user's data folder", "Folder for installed engines and their source")
    cmake_args: str = setting(
        "", "CMAKE_ARGS", str, "none", "Build the engine from source, with these options")
# fmt: on
