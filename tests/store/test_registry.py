import random
import shutil
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from pannier.errors import InvalidRequestError, NotFoundError, PannierError
from pannier.settings import Settings
from pannier.store import layouts
from pannier.store.disk import DiskError
from pannier.store.header import read_header
from pannier.store.remote import pulling, pushing
from pannier.store.remote.stand_in import stand_in
from pannier.store.remote.web import Policy, Site
from tests.layouts.models import old_gptoss
from tests.support import tiny
from tests.support.ggufs import assert_sound, make, small
from tests.support.registry import TYPE_RANGE, Registry, Storage, digest_of

WEIGHTS = random.Random(0).randbytes(400_000)
POLICY = Policy(insecure=True, first_pause_s=0, min_part_bytes=100_000)


@pytest.fixture
def registry():
    with Registry() as running:
        yield running


@pytest.fixture
def name(registry):
    return registry.add("me/model:v1", model=WEIGHTS, system=b"Be brief.")


@pytest.fixture
def storage(registry):
    with Storage() as registry.storage:
        yield registry.storage


def pull(store, name, report=lambda progress: None, **policy):
    pulling.pull(store, name, replace(POLICY, **policy), report)
    assert store.get(name).weights.read_bytes() == WEIGHTS
    assert_sound(store)


def ranges(host):
    asked = (seen.headers["range"] for seen in host.seen if digest_of(WEIGHTS) in seen.path)
    return sorted(each for each in asked if each != TYPE_RANGE)


def test_pull_fetches_ranges_and_keeps_the_manifest_byte_for_byte(store, registry, name):
    steps = []

    pull(store, name, steps.append)

    assert store.get(name).manifest_bytes == registry.manifests["me/model:v1"]
    assert ranges(registry) == ["bytes=0-99999", "bytes=100000-199999", "bytes=200000-299999", "bytes=300000-399999"]
    bars = [f"pulling {layer.digest[7:19]}" for layer in store.get(name).manifest.blobs]
    statuses = list(dict.fromkeys(step.status for step in steps))
    assert statuses == ["pulling manifest", *bars, "verifying sha256 digest", "writing manifest"]
    assert list(store.blobs.staging.iterdir()) == []


@pytest.mark.parametrize("faults", [["cut"] * 30, ["stall"], [503, 429, 500]], ids=["cut", "stall", "busy"])
def test_interrupted_part_goes_on_from_where_it_was(store, registry, name, faults):
    registry.faults = list(faults)

    pull(store, name, stall_s=1)

    assert registry.faults == []
    assert registry.sent_bytes < len(WEIGHTS) + 2000


def test_corrupt_download_is_fetched_again(store, registry, name):
    registry.faults = ["corrupt"]

    pull(store, name)

    assert len(ranges(registry)) == 8


def test_blob_that_is_always_corrupt_never_enters_the_store(store, registry, name):
    registry.faults = ["corrupt"] * 100

    with pytest.raises(PannierError, match="digest mismatch"):
        pull(store, name)

    assert not store.blobs.path(digest_of(WEIGHTS)).exists()
    assert store.models() == []


def test_pull_that_gave_up_resumes_later(store, registry, name):
    registry.faults = ["cut"] + [503] * 6
    with pytest.raises(PannierError, match=r"answered 503 \(6 tries\)"):
        pull(store, name, min_part_bytes=10**6)

    pull(store, name)

    assert ranges(registry)[-1] == "bytes=200000-399999"
    assert registry.sent_bytes < len(WEIGHTS) + 2000


def test_server_without_ranges_is_read_in_one_stream(store, registry, name):
    registry.ranges, registry.faults = False, ["cut"] * 6

    pull(store, name)


def test_pull_downloads_only_what_is_missing_or_damaged(store, registry, name):
    pull(store, name)
    pull(store, name)
    assert len(ranges(registry)) == 4

    store.get(name).weights.write_bytes(WEIGHTS[:-1] + b"x")
    pull(store, name)

    assert len(ranges(registry)) == 8


def test_concurrent_pulls_share_one_download_and_both_see_it_move(store, registry, name):
    other, registry.faults, watching = registry.add("me/other:v1", model=WEIGHTS), ["stall"], threading.Event()

    with ThreadPoolExecutor() as pool:
        first = pool.submit(pull, store, name)
        assert registry.stalled.wait(30)
        second = pool.submit(pull, store, other, lambda step: step.completed and watching.set())
        watched = watching.wait(30)
        registry.resume.set()

    assert watched and first.result() is second.result() is None
    assert registry.sent_bytes < len(WEIGHTS) + 2000


def test_blob_deleted_during_a_pull_is_fetched_again(store, registry, name):
    pull(store, other := registry.add("me/other:v1", model=WEIGHTS))
    doomed = [other]

    pull(store, name, lambda step: step.status == "writing manifest" and doomed and store.delete(doomed.pop()))

    assert len(ranges(registry)) == 8


def test_disk_space_is_checked_before_any_blob_is_fetched(store, registry, name, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=1024)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)

    with pytest.raises(DiskError, match=r"needs 39\d.* KiB of disk but the model store has 1.* KiB free"):
        pull(store, name)
    assert len(registry.seen) == 1


def test_what_cannot_be_pulled_is_refused_before_any_blob(store, registry):
    registry.manifests["me/junk:v1"] = b"<html>"
    registry.add("me/mlx:v1", tensor=WEIGHTS)
    cases = [("absent", NotFoundError, "does not exist"), ("junk", PannierError, "no model's manifest")]

    for model, kind, cause in [*cases, ("mlx", InvalidRequestError, "no GGUF weights")]:
        with pytest.raises(kind, match=cause):
            pull(store, f"{registry.address}/me/{model}:v1")
    assert ranges(registry) == []


def test_blob_of_another_size_than_the_manifest_says_is_refused(store, registry, name):
    registry.blobs[digest_of(WEIGHTS)] = WEIGHTS * 2

    with pytest.raises(PannierError, match="has 800000 bytes for a file that it lists with 400000"):
        pull(store, name)


def test_plain_http_needs_to_be_asked_for(store, name):
    with pytest.raises(PannierError, match="use --insecure"):
        pull(store, name, insecure=False)


def test_credentials_stay_with_the_registry(store, registry, name, storage):
    registry.keys, storage.faults = "any", [403]  # an expired address

    pull(store, name)

    assert storage.sent_bytes > len(WEIGHTS)
    assert not any({"authorization", "cookie"} & set(seen.headers) for seen in storage.seen)
    assert stat.S_IMODE((Path.home() / ".ollama/id_ed25519").stat().st_mode) == 0o600


def test_expired_token_is_renewed_in_mid_pull(store, registry, name):
    registry.keys = "any"

    pull(store, name, lambda step: step.completed and setattr(registry, "token", "second"))

    assert {"Bearer t0ken", "Bearer second"} <= {seen.headers.get("authorization") for seen in registry.seen}


def test_key_never_signs_for_another_host(store, registry, name, storage):
    registry.keys, registry.realm = "any", f"{storage.url}/token"

    with pytest.raises(PannierError, match="another address"):
        pull(store, name)
    assert storage.seen == []


def test_refused_key_is_named_so_that_it_can_be_registered(store, registry, name):
    registry.keys = ["someone else"]

    with pytest.raises(PannierError, match="answered 401: unknown key; ") as caught:
        pull(store, name)
    assert (Path.home() / ".ollama/id_ed25519.pub").read_text().strip() in str(caught.value)


def test_only_allowed_registries_are_asked_but_their_storage_is_free(store, registry, name, storage):
    with Registry() as other:
        other.moved_to = registry.url
        for model in (name, f"{other.address}/me/model:v1"):
            with pytest.raises(InvalidRequestError, match=f"may not contact {registry.address}"):
                pull(store, model, allowed_hosts=(other.address,))
    assert registry.seen == []

    pull(store, name, allowed_hosts=(registry.address,))


def test_secure_site_cannot_send_us_to_plain_http(storage):
    site = Site("https://127.0.0.1:1", POLICY)

    with pytest.raises(PannierError, match="without TLS"), site.request("GET", storage.url, storage=True):
        pass
    assert storage.seen == []


def test_redirect_loop_ends(store, registry, name):
    registry.moved_to = registry.url

    with pytest.raises(PannierError, match="redirected more than 10 times"):
        pull(store, name)


@pytest.mark.parametrize("redirected", [False, True])
def test_push_sends_every_blob_once_and_then_the_manifest(store, registry, tmp_path, request, redirected):
    storage = request.getfixturevalue("storage") if redirected else None
    model = make(store, f"{registry.address}/me/mine", small(tmp_path / "a.gguf"), system="Be brief.")
    registry.keys, registry.faults = "any", [503]

    for _ in range(2):
        pushing.push(store, model.name, replace(POLICY, min_part_bytes=2000), lambda progress: None)

    assert registry.manifests["me/mine:latest"] == model.manifest_bytes
    assert registry.blobs == {each.digest: store.blobs.path(each.digest).read_bytes() for each in model.manifest.blobs}
    assert sum(seen.method == "POST" for seen in registry.seen) == 3
    assert sum(seen.method == "PATCH" for seen in registry.seen) == 7  # four parts, two small blobs and the fault
    assert not storage or not any("authorization" in seen.headers for seen in storage.seen)


def test_push_mounts_inherited_layers(store, registry, tmp_path):
    parent = make(store, f"{registry.address}/them/base", small(tmp_path / "a.gguf"))
    child = make(store, f"{registry.address}/me/mine", parent=parent.name)
    weights = parent.weights.read_bytes()
    registry.elsewhere["them/base", digest_of(weights)] = weights

    pushing.push(store, child.name, POLICY, lambda progress: None)

    assert digest_of(weights) in registry.blobs
    assert sum(len(seen.body) for seen in registry.seen) < len(weights)


def test_stand_in_has_the_true_header_for_a_fraction_of_the_download(registry, tmp_path):
    weights, projector = tiny.write("gemma3", tmp_path, width=1024), tiny.projector("gemma3", tmp_path)
    name = registry.add("me/model:v1", model=weights.read_bytes(), projector=projector.read_bytes())

    files = stand_in(f"http://{name}", Settings(), tmp_path)

    assert read_header(files.weights) == read_header(weights)
    assert read_header(files.projector) == read_header(projector)
    assert registry.sent_bytes < weights.stat().st_size / 4


def test_stand_in_of_one_of_ollamas_layouts_has_the_header_of_its_adapted_copy(store, registry, tmp_path):
    name = registry.add("me/model:v1", model=old_gptoss(tmp_path).read_bytes())

    hollow = read_header(stand_in(f"http://{name}", Settings(), tmp_path).weights)

    pulling.pull(store, name, POLICY, lambda progress: None)
    assert hollow.architecture == "gpt-oss"
    assert hollow == read_header(layouts.runnable(store.get(name), store.cache_dir).weights)
