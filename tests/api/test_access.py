import pytest

from pannier.api.access import Access, check_binding
from pannier.api.app import ROUTES
from pannier.api.failures import HttpError
from pannier.errors import PannierError
from pannier.settings import Settings

EVERYWHERE = {"OLLAMA_HOST": "0.0.0.0"}
KEYS = {"PANNIER_API_KEYS": "ann,bob", "PANNIER_ADMIN_KEYS": "root"}


def access(**env):
    return Access(Settings.from_env(env), "Workstation")


def authorize(env, path, headers, stored=None):
    checks = access(**env)
    return status(checks.authorize, path, checks.identify(headers, stored), stored)


def status(check, *arguments):
    try:
        check(*arguments)
    except HttpError as error:
        return error.status
    return 200


@pytest.mark.parametrize(
    ("host", "expected"),
    [
        *[(name, 200) for name in ("", "LocalHost:11434", "127.0.0.1", "[::1]:1", "192.168.1.9:80", "workstation")],
        ("host.docker.internal:11434", 200),
        *[(name, 403) for name in ("example.com", "localhost.example.com", "127.0.0.1.example.com", "8.8.8.8")],
    ],
)
def test_loopback_server_answers_only_to_local_names(host, expected):
    assert status(access().check_site, {"host": host}) == expected


def test_server_on_a_network_answers_to_any_name():
    assert status(access(**EVERYWHERE, **KEYS).check_site, {"host": "models.example.com"}) == 200


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        ("http://localhost:3000", 200),
        ("vscode-webview://abc", 200),
        ("http://box.local:11434", 200),
        ("https://chat.example.org", 200),
        ("http://box.local:8000", 403),
        ("http://localhost.example.com", 403),
        ("https://chat.example.org.example.com", 403),
        ("https://chat.exampleXorg", 403),
        ("chrome-extension://abc", 403),
        ("null", 403),
    ],
)
def test_origin_must_be_local_listed_or_the_servers_own(origin, expected):
    listed = access(OLLAMA_ORIGINS="https://*.example.org/")

    assert status(listed.check_site, {"host": "box.local:11434", "origin": origin}) == expected


@pytest.mark.parametrize(
    ("env", "key", "use", "manage"),
    [
        ({}, "anything", 200, 200),
        (KEYS, "", 401, 401),
        (KEYS, "wrong", 401, 401),
        (KEYS, "bob", 200, 403),
        (KEYS, "root", 200, 200),
        ({"PANNIER_API_KEYS": "ann"}, "ann", 200, 403),
        ({"PANNIER_ADMIN_KEYS": "root"}, "", 200, 401),
        ({"PANNIER_ADMIN_KEYS": "root", **EVERYWHERE}, "", 401, 401),
        ({"PANNIER_ADMIN_KEYS": "root", "PANNIER_ALLOW_UNAUTHENTICATED": "1", **EVERYWHERE}, "", 200, 401),
        ({"PANNIER_ALLOW_UNAUTHENTICATED": "1", **EVERYWHERE, **KEYS}, "", 401, 401),
    ],
)
def test_keys_for_using_and_for_managing(env, key, use, manage):
    for headers in ({"authorization": f"bearer {key}"}, {"x-api-key": key}):
        assert authorize(env, "/api/chat", headers) == use
        assert authorize(env, "/api/pull", headers) == manage


@pytest.mark.parametrize(
    "env", [{}, {"PANNIER_ADMIN_KEYS": "root"}, {"PANNIER_ALLOW_UNAUTHENTICATED": "1", **EVERYWHERE}]
)
def test_server_whose_last_stored_key_was_removed_stays_closed(env):
    assert authorize(env, "/api/chat", {}, stored={}) == authorize(env, "/api/keys", {}, stored={}) == 401


def test_servers_own_page_passes_behind_a_proxy_but_not_under_a_foreign_host():
    own = {"origin": "https://models.example.com", "sec-fetch-site": "same-origin"}

    assert status(access().check_site, own | {"host": "localhost"}) == 200
    assert status(access().check_site, own | {"host": "models.example.com"}) == 403
    assert status(access().check_site, own | {"host": "localhost", "sec-fetch-site": "same-site"}) == 403


def test_which_routes_need_which_key():
    def paths(headers, wanted):
        return {route.path for route in ROUTES if authorize(KEYS, route.path, headers) == wanted}

    public = {path for path in paths({}, 200) if not path.startswith("/ui/page")}
    assert public - {"/ui/"} == {"/", "/api/version", "/health", "/metrics/load", "/ui"}
    managing = {f"/api/{name}" for name in ("pull", "push", "create", "copy", "delete", "prune", "blobs/{digest}")}
    assert paths({"x-api-key": "ann"}, 403) == managing | {"/api/keys", "/api/keys/{name:path}", "/ui/offer"}


def test_each_key_is_an_owner_of_its_own_and_unknown_keys_are_nobody():
    owners = [access(**KEYS).identify({"x-api-key": key}, None) for key in ("ann", "bob", "ann", "eve")]

    assert owners[0] == owners[2] != owners[1]
    assert owners[3] is None


def test_binding_beyond_loopback_needs_a_key_or_the_opt_out():
    with pytest.raises(PannierError, match="PANNIER_ALLOW_UNAUTHENTICATED=1"):
        check_binding(Settings.from_env(EVERYWHERE), None)
    check_binding(Settings.from_env(EVERYWHERE), {})
    check_binding(Settings.from_env(EVERYWHERE | KEYS), None)
    check_binding(Settings.from_env(EVERYWHERE | {"PANNIER_ALLOW_UNAUTHENTICATED": "1"}), None)
