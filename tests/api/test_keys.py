"""Stored keys, limits and usage, without a server."""

import asyncio
import json
import sqlite3
from contextlib import closing
from datetime import date

import pytest

from pannier.api.exchange import Exchange
from pannier.api.failures import HttpError, RateLimitError
from pannier.api.keys import rules
from pannier.api.keys.file import KeyFile
from pannier.api.limiter import Limiter
from pannier.api.usage import UsageLog
from pannier.chat.caller import Tally
from pannier.chat.sharing import Sharing
from pannier.errors import InvalidRequestError, PannierError


def key(name, **terms):
    return rules.Key(name, rules.digest(name), "2027-01-01", **terms)


def ring(*keys):
    return {each.sha256: each for each in keys}


ROOT, ANN = key("root", admin=True), key("ann")


@pytest.fixture
def file(tmp_path):
    file = KeyFile(tmp_path / "state")
    asyncio.run(file.change(lambda _: ring(ROOT, ANN)))
    return file


def test_no_change_leaves_the_server_without_an_admin():
    with pytest.raises(HttpError, match="--admin"):
        rules.added({}, {}, ANN)
    for new in None, key("root"):
        with pytest.raises(HttpError, match="last admin"):
            rules.replaced(ring(ROOT, ANN), {}, ROOT, new)

    assert rules.replaced(ring(ROOT), ring(key("other", admin=True)), ROOT, None) == {}


@pytest.mark.parametrize("name", ["", "-x", "a b", "a\n", 'a"}', "../a", "x" * 65])
def test_name_that_could_break_a_log_line_or_a_route_is_refused(name):
    with pytest.raises(InvalidRequestError, match="1 to 64 letters"):
        key(name)


def test_file_is_private_and_opens_as_an_editor_saves_it(file):
    assert (file.path.stat().st_mode | file.path.parent.stat().st_mode) & 0o077 == 0
    file.path.write_bytes(b"\xef\xbb\xbf" + file.path.read_bytes().replace(b"\n", b"\r\n"))

    assert KeyFile(file.path.parent).current() == ring(ROOT, ANN)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: b"", "truncated"),
        (lambda text: text[:100], "truncated"),
        (lambda text: text.decode().encode("utf-16"), "not UTF-8"),
        (lambda text: text.replace(b'"version": 1', b'"version": 2, "groups": []'), "version 2"),
        (lambda text: text.replace(b'"parallel"', b'"paralel"'), "paralel"),
        (lambda text: text.replace(b'"ann"', b'"Root"'), "twice"),
        (lambda text: text.replace(b'"ann"', b'"a n"'), "1 to 64 letters"),
        (lambda text: text.replace(b'"2027-01-01"', b'""'), "created"),
    ],
)
def test_damaged_file_stops_a_start_and_is_neither_obeyed_nor_overwritten(file, damage, cause, caplog):
    file.path.write_bytes(damaged := damage(file.path.read_bytes()))

    with pytest.raises(PannierError, match=cause):
        KeyFile(file.path.parent)
    with pytest.raises(PannierError, match=cause):
        asyncio.run(file.change(lambda _: {}))
    assert file.current() == file.current() == ring(ROOT, ANN)
    assert (file.path.read_bytes(), len(caplog.records)) == (damaged, 1)


def test_keys_outlive_their_file_and_the_next_change_writes_them_again(file):
    file.path.unlink()
    assert file.current() == ring(ROOT, ANN)
    asyncio.run(file.change(lambda stored: rules.added(stored, {}, key("bob"))))

    assert [each["name"] for each in json.loads(file.path.read_text())["keys"]] == ["root", "ann", "bob"]


def test_link_into_a_missing_volume_is_not_taken_for_no_keys(tmp_path):
    (tmp_path / "state").symlink_to(tmp_path / "unmounted")

    with pytest.raises(PannierError, match="cannot read"):
        KeyFile(tmp_path / "state")


def test_key_that_cannot_be_stored_is_not_added(file):
    file.path.with_suffix(".lock").unlink(missing_ok=True)
    file.path.with_suffix(".lock").mkdir()

    with pytest.raises(PannierError, match="no key was changed"):
        asyncio.run(file.change(lambda stored: rules.added(stored, {}, key("bob"))))
    assert file.current() == ring(ROOT, ANN)


def test_two_servers_of_one_user_lose_no_key_and_see_each_others(file):
    files = [file, KeyFile(file.path.parent)]

    async def add_all():
        edits = [lambda stored, n=n: rules.added(stored, {}, key(f"k{n}")) for n in range(6)]
        await asyncio.gather(*(files[n % 2].change(edit) for n, edit in enumerate(edits)))

    asyncio.run(add_all())
    assert [len(each.current()) for each in files] == [8, 8]


def exchange(key, *tally):
    return Exchange("POST", "/api/chat", key=key, model="m", tallies=[Tally(*tally)] if tally else [])


def test_retry_after_is_the_first_second_at_which_a_key_is_let_in_again():
    limiter, bob = Limiter(), key("bob", tokens_per_minute=600)
    limiter.admit(long := exchange(bob, 5000, 4900, 800), now=0)
    with pytest.raises(RateLimitError):
        limiter.admit(exchange(bob), now=0)
    limiter.settle(long, now=10)
    with pytest.raises(RateLimitError) as refusal:
        limiter.admit(exchange(bob), now=15)

    assert refusal.value.headers == {"retry-after": "26"}
    with pytest.raises(RateLimitError):
        limiter.admit(exchange(bob), now=15 + 25)
    limiter.admit(exchange(bob), now=15 + 26)


def test_each_choice_counts_as_a_parallel_request():
    limiter, bob = Limiter(), key("bob", parallel=2)
    both = exchange(bob)
    limiter.admit(both, 0)
    limiter.admit(both, 0)

    with pytest.raises(InvalidRequestError, match="fewer choices"):
        limiter.admit(both, 0)
    with pytest.raises(RateLimitError):
        limiter.admit(exchange(bob), 0)
    limiter.settle(both, 0)
    limiter.admit(exchange(bob), 0)


def test_client_uses_a_model_for_its_keep_alive_or_until_it_is_unloaded():
    sharing = Sharing(keep_alive_s=300)
    sharing.begin("m", "ann", 0)
    assert (sharing.wanted_s("m", "bob", 0), sharing.wanted_s("m", "ann", 0)) == (0, None)
    sharing.end("m", "ann", 10)
    assert sharing.wanted_s("m", "bob", 10) is None
    sharing.begin("m", "ann", None)
    sharing.end("m", "ann", 20)
    assert (sharing.wanted_s("m", "bob", 120), sharing.wanted_s("m", "bob", 320)) == (200, None)
    sharing.unloaded("m")
    assert sharing.wanted_s("m", "bob", 120) is None


def from_the_future(path):
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 2")


@pytest.mark.parametrize("damage", [lambda path: path.write_text("no database " * 20), from_the_future])
def test_usage_waits_in_memory_while_its_file_cannot_be_used(tmp_path, damage):
    async def run():
        usage = UsageLog(tmp_path)
        damage(usage.path)
        before = usage.path.read_bytes()
        usage.add(exchange(ANN, 10, 4, 5))
        with pytest.raises(PannierError, match=r"move .* away"):
            await usage.rows(date.min, None)
        assert usage.path.read_bytes() == before
        usage.path.unlink()
        usage.add(exchange(ANN, 10, 4, 5))
        return await usage.rows(date.min, None)

    assert [list(row.values())[1:] for row in asyncio.run(run())] == [["ann", "m", 2, 0, 20, 8, 10]]
