"""Imported vocabularies give the token ids that the tokenizers library gives from tokenizer.json."""

import json
from contextlib import closing

import pytest
from tokenizers import Tokenizer

from pannier.engine.llama import loading
from pannier.engine.llama.vocabulary import Vocabulary
from pannier.errors import InvalidRequestError
from pannier.planner.plan import Files, Placement
from pannier.store.header import read_header
from tests.support import checkpoints, pretrained
from tests.support.checkpoints import AWKWARD
from tests.support.logits import Direct


def assert_same_ids(gguf, folder, texts):
    reference = Tokenizer.from_file(folder / "tokenizer.json").compile()
    expected = {text: list(reference.encode(text, padding=None, truncation=None).ids) for text in texts}
    with closing(loading.load_model(Files(str(gguf)), Placement(), dry=True)) as model:
        assert {text: Vocabulary(model).tokenize(text, add_special=True) for text in texts} == expected


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def test_smollm2_gives_the_ids_of_its_tokenizer():
    chat = "<|im_start|>user\n hi <|im_end|>\n<|im_start|>assistant\n"

    assert_same_ids(pretrained.smollm2(), pretrained.checkpoint(pretrained.SMOLLM2), [*AWKWARD, chat])


def test_word_piece_gives_the_ids_of_its_tokenizer():
    texts = [*AWKWARD, "unaffable ##ing [MASK] [unused1] İstanbul"]

    assert_same_ids(pretrained.minilm(), pretrained.checkpoint(pretrained.MINILM), texts)


@pytest.mark.parametrize("kind", checkpoints.TOKENIZERS)
def test_each_kind_of_tokenizer_gives_its_ids(kind, tmp_path, imported):
    (model,) = imported(checkpoints.write("llama", tmp_path, tokenizer=kind))
    texts = [text for text in AWKWARD if not text.startswith("<s>")]  # Pannier removes a doubled first token

    assert_same_ids(model, tmp_path, [*texts, *(text[::-1] for text in texts), *(f"a{text}" for text in AWKWARD)])


@pytest.mark.parametrize("kind", ["llama3", "mistral", "gemma"])
def test_tokens_spell_their_text(kind, tmp_path, imported):
    (path,) = imported(checkpoints.write("llama", tmp_path, tokenizer=kind))
    text = "<s>" + "".join(AWKWARD)

    with Direct(path, context_tokens=256) as model:
        assert b"".join(map(model.piece, model.tokenize(text))).decode() == text


def test_added_run_of_spaces_is_spelled_as_spaces(tmp_path, imported):
    checkpoints.write("gemma3", tmp_path, tokenizer="gemma")
    spaces = checkpoints.tokenizer_json("gemma")["model"]["vocab"]["▁▁"]
    edit(tmp_path / "tokenizer.json", lambda file: file["added_tokens"].append({"id": spaces, "content": "▁▁"}))

    with Direct(imported(tmp_path)[0], context_tokens=256) as model:
        assert model.piece(spaces) == b"  "


def test_every_listed_ending_ends_an_answer(tmp_path, imported):
    checkpoints.write("llama", tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [40, 2, 41]}))

    with Direct(imported(tmp_path)[0], context_tokens=256) as model:
        assert [n for n in range(checkpoints.VOCABULARY) if model.is_ending(n)] == [2, 40, 41]


def test_unknown_way_of_splitting_is_refused(tmp_path, imported):
    checkpoints.write("llama", tmp_path, tokenizer="qwen")
    pattern = {"Regex": r"\p{L}+|\s+"}
    edit(tmp_path / "tokenizer.json", lambda file: file["pre_tokenizer"]["pretokenizers"][0].update(pattern=pattern))

    with pytest.raises(InvalidRequestError, match=r"tokenizer\.json splits text in a way that cannot be imported"):
        imported(tmp_path)


def test_token_with_two_ids_is_refused(tmp_path, imported):
    checkpoints.write("llama", tmp_path)
    edit(tmp_path / "tokenizer.json", lambda file: file["added_tokens"].append({"id": 1000, "content": "a"}))

    with pytest.raises(InvalidRequestError, match="gives the token 'a' 2 ids"):
        imported(tmp_path)


def test_named_chat_templates_are_kept(tmp_path, imported):
    checkpoints.write("llama", tmp_path)
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    edit(tmp_path / "tokenizer_config.json", lambda file: file.update(chat_template=named))

    metadata = read_header(imported(tmp_path)[0]).metadata

    assert (metadata["tokenizer.chat_template"], metadata["tokenizer.chat_template.tool_use"]) == ("plain", "tools")


def test_template_file_saved_on_windows_is_preferred_and_cleaned(tmp_path, imported):
    checkpoints.write("llama", tmp_path)
    edit(tmp_path / "tokenizer_config.json", lambda file: file.update(chat_template="older"))
    (tmp_path / "chat_template.jinja").write_bytes("\ufeff{{ é }}\r\nend".encode())

    assert read_header(imported(tmp_path)[0]).metadata["tokenizer.chat_template"] == "{{ é }}\nend"
