"""The settings that the service was installed with.

They are kept in a file of the user's own rather than in the unit, the agent or the registry, which other programs show,
and which would each read `$`, `%` and quotes in their own way.
"""

import json
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path

import msgspec
import platformdirs

from pannier.errors import PannierError
from pannier.service.manager import written
from pannier.settings import ClientSettings, EngineSettings, Settings
from pannier.variables import unquoted

# Pannier's own, and what chooses GPUs, proxies, certificates and folders for the libraries that it uses.
_PREFIXES = ("OLLAMA_", "PANNIER_", "GGML_", "HF_", "HSA_", "SSL_CERT_")
_SUFFIXES = ("_VISIBLE_DEVICES",)
_NAMES = {
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "CUDA_DEVICE_ORDER", "LD_LIBRARY_PATH"),
    *("XDG_CACHE_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME"),
}
_PATHS = {
    *("OLLAMA_MODELS", "PANNIER_CACHE", "PANNIER_DATA", "PANNIER_ENGINE", "PANNIER_MODEL_SETTINGS"),
    *("PANNIER_STATE", "PANNIER_TLS_CERT", "PANNIER_TLS_KEY", "HF_HOME", "SSL_CERT_FILE", "SSL_CERT_DIR"),
}


def folder() -> Path:
    return platformdirs.user_config_path("pannier", appauthor=False)


def default_path() -> Path:
    return folder() / "service.json"


def carried(env: Mapping[str, str], cwd: Path) -> dict[str, str]:
    """What of an environment a server reads. Relative paths become absolute, since a service starts elsewhere."""
    server = {each.name for kind in (Settings, EngineSettings) for each in kind.variables().values()}
    client_only = {each.name for each in ClientSettings.variables().values()} - server
    return {
        name: _absolute(value, cwd) if name in _PATHS else value
        for name, value in sorted(env.items())
        if (name.startswith(_PREFIXES) or name.endswith(_SUFFIXES) or name.upper() in _NAMES | server)
        and name not in client_only
    }


def _absolute(value: str, cwd: Path) -> str:
    text = unquoted(value.strip())
    return text if not text or text.startswith("~") else str(cwd / text)


def saving(variables: Mapping[str, str], path: Path) -> AbstractContextManager[None]:
    """Save them, unless the block fails."""
    return written(path, json.dumps(variables, indent=2).encode())


def load(path: Path) -> dict[str, str]:
    try:
        return msgspec.convert(json.loads(path.read_bytes()), dict[str, str])
    except (OSError, ValueError, msgspec.ValidationError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not a JSON object of strings"
        raise PannierError(f"cannot read the settings in {path}: {cause}; run `pannier service install`") from None
