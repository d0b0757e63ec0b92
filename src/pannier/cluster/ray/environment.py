"""The environment in which Ray contacts nothing but the cluster, and leaves the machine to Pannier."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

_FOLDER, _OWN_VALUES = "_PANNIER_NODE_FOLDER", "_PANNIER_NODE_ENVIRONMENT"
_CHANGED_FOR_RAY = ("HOME", "OMP_NUM_THREADS")

_RAY = {
    "RAY_AUTH_MODE": "token",
    # With statistics off, Ray still reports that they are off. A URL that it cannot send to stops that too.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled:",
    # Otherwise its processes aim a socket at a public address to learn their own. Each node is told its address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Under `uv run`, it would send the current folder to every node and install that there.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # The planner shares out the devices and the memory.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_worker_niceness": "0",
    # A broken connection is reported at once. Its requests have somewhere else to go.
    "RAY_timeout_ms_task_wait_for_death_info": "100",
    # Neither the front nor a node blocks its event loop, so calls need not cross to another thread's.
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    # Serve's controller only starts replicas, and ten rounds a second take a good part of a core.
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    # Records of each call, which nothing here reads.
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "60000",
    "RAY_SERVE_LOG_TO_STDERR": "0",
    "RAY_ROTATION_MAX_BYTES": str(8 << 20),
}


def prepare(folder: Path, token: str) -> None:
    """Fill a folder that only this user can read."""
    (folder / "token").write_text(token)
    # Unless this file is in its home, Ray asks the metadata services of three clouds which one it is in.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")


def enter_as_driver(folder: Path) -> None:
    """For this process, which is about to call Ray and starts none of it."""
    wanted = _with_settings(folder, os.environ)
    for name in os.environ.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update(wanted)


def _with_settings(folder: Path, environment: Mapping[str, str]) -> dict[str, str]:
    kept = {name: value for name, value in environment.items() if not name.startswith("RAY_")}
    return kept | _RAY | {"RAY_AUTH_TOKEN_PATH": str(folder / "token")}


def for_ray(folder: Path, environment: Mapping[str, str]) -> dict[str, str]:
    own_values = json.dumps({name: environment.get(name) for name in _CHANGED_FOR_RAY})
    return _with_settings(folder, environment) | {"HOME": str(folder), _FOLDER: str(folder), _OWN_VALUES: own_values}


def restore_in_replica() -> Path:
    """Undo what would mislead the fleet and its runners, and return the node's folder."""
    for name, value in json.loads(os.environ[_OWN_VALUES]).items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    return Path(os.environ[_FOLDER])
