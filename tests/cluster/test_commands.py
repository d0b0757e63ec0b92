"""What the commands refuse before Ray would start."""

import importlib.util
import stat
import sys

import pytest
from click.testing import CliRunner

from pannier.cli.cluster import cluster
from pannier.cluster import machine, tokens
from pannier.cluster.ray import environment
from pannier.errors import PannierError

TOKEN = "0123456789abcdef" * 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["head", "0.0.0.0"], "names no one address"),
        (["join", "127.0.0.1:port"], "write the head's IPv4 address"),
        (["join", "127.0.0.1", "--name", "my box"], "cannot name a node"),
        (["join", "127.0.0.1", "--name", "box"], "set PANNIER_CLUSTER_TOKEN"),
    ],
)
def test_bad_arguments_are_explained(arguments, words, monkeypatch):
    monkeypatch.setattr(machine, "require_ray", lambda: None)
    monkeypatch.setattr(machine, "RayProcess", None)
    monkeypatch.delenv(tokens.VARIABLE, raising=False)

    assert words in str(CliRunner().invoke(cluster, arguments).exception)


@pytest.mark.parametrize(("version", "words"), [((3, 14), "needs Ray; "), ((3, 15), "none for this Python")])
def test_missing_ray_says_what_to_install(version, words, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(PannierError) as refusal:
        patch.setattr(importlib.util, "find_spec", lambda name: None)
        patch.setattr(sys, "version_info", version)
        machine.require_ray()

    assert words in str(refusal.value) and "--python 3.14 '.[cluster]'" in str(refusal.value)


def test_heads_token_is_private_and_outlives_it(tmp_path, monkeypatch):
    monkeypatch.delenv(tokens.VARIABLE, raising=False)

    assert tokens.of_head(tmp_path / "a") == tokens.of_head(tmp_path / "a") != tokens.of_head(tmp_path / "b")
    assert stat.S_IMODE((tmp_path / "a" / "cluster-token").stat().st_mode) == 0o600


def test_token_file_may_be_saved_by_any_editor(tmp_path):
    (path := tmp_path / "token").write_text(f"\ufeff{TOKEN} \r\n")
    assert tokens.given(path) == TOKEN

    path.write_text(TOKEN, "utf-16")
    with pytest.raises(PannierError, match="in UTF-8"):
        tokens.given(path)


def test_users_variables_cannot_open_rays_calls_to_the_outside(tmp_path):
    environment.prepare(tmp_path, TOKEN)
    own = {"HOME": "/home/ann", "RAY_USAGE_STATS_ENABLED": "1", "RAY_AUTH_MODE": "disabled", "RAY_ADDRESS": "other"}
    env = environment.for_ray(tmp_path, own)

    assert (env["RAY_USAGE_STATS_ENABLED"], env["RAY_AUTH_MODE"]) == ("0", "token") and "RAY_ADDRESS" not in env
    assert env["HOME"] == str(tmp_path) and (tmp_path / "ray_bootstrap_config.yaml").exists()
