import json

import huggingface_hub.constants  # noqa: F401 (it reads HF_ENDPOINT once, and must not keep the one set below)
import pytest

from pannier.errors import InvalidRequestError, NotFoundError
from pannier.settings import Settings
from pannier.store.header import read_header
from pannier.store.remote import pulling
from pannier.store.remote.choosing import choose
from pannier.store.remote.stand_in import stand_in
from pannier.store.remote.web import Policy
from tests.support import checkpoints, tiny
from tests.support.ggufs import assert_sound, make, small, tensors_of
from tests.support.registry import Hub, Storage

SPLIT = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
FILES = ["m-BF16.gguf", "m.f16.gguf", "m-IQ4_XS.gguf", "m-Q4_K_M.gguf", "m-Q6_K_L.gguf", "m-UD-Q4_K_XL.gguf", *SPLIT]


@pytest.mark.parametrize(
    ("names", "tag", "chosen"),
    [
        (FILES, "latest", ["m-Q4_K_M.gguf"]),
        (FILES, "f16", ["m.f16.gguf"]),
        (FILES, "q8_0", SPLIT),
        (FILES, "UD-Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        (FILES, "m-IQ4_XS.gguf", ["m-IQ4_XS.gguf"]),
        (["imatrix.gguf", "model.gguf"], "latest", ["model.gguf"]),
        (["mmproj-F32.gguf", "mmproj-F16.gguf", "model-F16.gguf"], "F16", ["model-F16.gguf", "mmproj-F16.gguf"]),
        (["README.md", "config.json", "model.safetensors"], "Q4_K_M", ["config.json", "model.safetensors"]),
    ],
)
def test_tag_chooses_the_files(names, tag, chosen):
    assert choose(names, tag) == chosen


@pytest.mark.parametrize("draft", ["mtp-m", "eagle3-m", "DFlash-m", "dspark-m", "MTP/m", "Q4_0/mtp-m"])
def test_draft_is_never_taken_for_the_model(draft):
    names = ["model-MTP-Q5_K_M.gguf", f"{draft}-Q4_0.gguf"]

    assert choose(names, "latest") == (names if "mtp" in draft.lower() else names[:1])
    with pytest.raises(NotFoundError, match=r"its tags are Q5_K_M$"):
        choose(names, "Q4_0")
    with pytest.raises(InvalidRequestError, match="only files that go with another model"):
        choose(names[1:], "latest")


def test_unknown_tag_lists_the_known_ones():
    with pytest.raises(NotFoundError, match="its tags are BF16, F16, IQ4_XS, Q4_K_M, Q4_K_XL, Q6_K_L, Q8_0"):
        choose(FILES, "Q6_K")


@pytest.fixture
def hub(monkeypatch):
    with Storage() as storage, Hub(storage) as running:
        monkeypatch.setenv("HF_ENDPOINT", running.url)
        monkeypatch.setenv("HF_TOKEN", "hf_mine")
        yield running


def pull(store, name, **policy):
    pulling.pull(store, name, Policy(first_pause_s=0, **policy), lambda progress: None)
    assert_sound(store)
    assert list(store.blobs.staging.iterdir()) == []
    return store.get(name)


def contents(*paths):
    return {path.name: path.read_bytes() for path in paths}


def test_split_gguf_comes_with_its_projector_and_texts(store, hub, tmp_path):
    parts, projector = small(tmp_path / "m-Q4_0.gguf", split=2), tiny.projector("gemma3", tmp_path)
    texts = {"system": b"Be brief.", "params": b'{"top_k": 3}'}
    name = hub.add("me/m", contents(*parts) | {"mmproj-F16.gguf": projector.read_bytes()} | texts)
    hub.storage.faults = ["cut", "corrupt"]

    model = pull(store, f"{name}:q4_0")

    assert tensors_of(model.weights) == tensors_of(*parts)
    assert model.projector.read_bytes() == projector.read_bytes()
    assert (model.system, model.parameters) == ("Be brief.", {"top_k": 3})
    assert len(list(store.blobs.folder.glob("sha256-*"))) == len(model.manifest.blobs)


def test_mtp_file_comes_along_as_the_draft(store, hub, tmp_path):
    weights, head = tiny.write("gemma3", tmp_path).read_bytes(), tiny.write("llama", tmp_path).read_bytes()
    name = hub.add("me/m", {"m-Q4_0.gguf": weights, "mtp-m-Q8_0.gguf": head, "mtp-m-BF16.gguf": b"too large"})

    model = pull(store, name)

    assert (model.weights.read_bytes(), model.draft.weights.read_bytes()) == (weights, head)


def test_pull_downloads_again_only_when_the_files_changed_there_or_here(store, hub, tmp_path):
    name = hub.add("me/m", contents(*small(tmp_path / "m-Q4_0.gguf", split=2)))
    first, once = pull(store, name), hub.storage.sent_bytes

    assert pull(store, f"{name}:Q4_0").digest == first.digest
    assert hub.storage.sent_bytes == once

    first.weights.write_bytes(b"damaged")
    assert pull(store, name).digest == first.digest

    hub.add("me/m", contents(*small(tmp_path / "m-Q4_0.gguf", seed=1, split=2)))
    assert pull(store, name).weights != first.weights


def test_gguf_that_the_store_has_is_not_downloaded(store, hub, tmp_path):
    local = make(store, "local", small(tmp_path / "m.gguf"))

    assert pull(store, hub.add("me/m", contents(tmp_path / "m.gguf"))).weights == local.weights
    assert hub.storage.seen == []


def test_token_opens_a_gated_repository_and_goes_nowhere_else(store, hub, tmp_path):
    files = contents(small(tmp_path / "m.gguf"))

    with pytest.raises(InvalidRequestError, match=r"gated; accept its terms .* HF_TOKEN"):
        pull(store, hub.add("me/theirs", files, token="hf_other"))
    pull(store, hub.add("me/mine", files, token="hf_mine"))

    assert hub.storage.seen and not any("authorization" in seen.headers for seen in hub.storage.seen)


def test_unknown_repository_is_not_found(store, hub):
    with pytest.raises(NotFoundError, match="no model me/absent"):
        pull(store, "hf.co/me/absent")


def test_hub_obeys_the_allowed_registries(store, hub):
    with pytest.raises(InvalidRequestError, match=r"may not contact hf\.co"):
        pull(store, "hf.co/me/m", allowed_hosts=("registry.ollama.ai",))
    assert hub.seen == []


@pytest.mark.parametrize(("tag", "file_type"), [("latest", "Q8_0"), ("bf16", "BF16")])
def test_checkpoint_is_imported_and_leaves_no_second_copy(store, hub, tmp_path, tag, file_type):
    name = hub.add("me/m", contents(*checkpoints.write("smolvlm", tmp_path / "source", shards=2).iterdir()))

    model = pull(store, f"{name}:{tag}")

    assert (model.header.file_type, model.projector_header.architecture) == (file_type, "clip")
    assert len(list(store.blobs.folder.glob("sha256-*"))) == len(model.manifest.blobs)


def test_unsupported_checkpoint_is_refused_before_its_weights_are_downloaded(store, hub):
    config = json.dumps({"architectures": ["GPT2LMHeadModel"]}).encode()

    with pytest.raises(InvalidRequestError, match="GPT2LMHeadModel"):
        pull(store, hub.add("me/m", {"config.json": config, "model.safetensors": bytes(5000)}))
    assert hub.storage.seen == []


def test_stand_in_of_a_split_gguf_has_the_header_of_the_pulled_model(store, hub, tmp_path):
    name = hub.add("me/m", contents(*small(tmp_path / "m.gguf", split=2)))

    files = stand_in(name, Settings(), tmp_path)

    assert read_header(files.weights) == pull(store, name).header


def test_stand_in_of_a_checkpoint_has_the_headers_of_the_imported_model(store, hub, tmp_path):
    files = contents(*checkpoints.write("smolvlm", tmp_path / "source", shards=2).iterdir())
    name = hub.add("me/m", files)

    hollow = stand_in(name, Settings(), tmp_path)

    assert hub.storage.sent_bytes < sum(map(len, files.values())) / 10
    model = pull(store, name)
    assert read_header(hollow.weights) == model.header
    assert read_header(hollow.projector) == model.projector_header
