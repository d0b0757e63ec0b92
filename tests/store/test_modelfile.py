import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from pannier.errors import InvalidRequestError
from pannier.store.create.modelfile import Instruction, parse, render
from pannier.store.create.recipe import parse_recipe, read_recipe

EVERYTHING = '''\
# a comment
from base:1b
  PARAMETER temperature 0.5
PARAMETER stop "<end> "
parameter STOP #x
PARAMETER mirostat 1
PARAMETER use_mmap false
TEMPLATE """{{ .System }}
# not a comment, and "quoted"
FROM nowhere
"""
SYSTEM first
SYSTEM\t"Tu es "très" bref.
Toujours."
MESSAGE user Hi # there
MESSAGE Assistant """Hello"""
LICENSE one
LICENSE two
RENDERER r
PARSER p
\ufeffCAPABILITY Tools
REQUIRES 0.14.0
SYSTEM '''


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_whole_grammar_however_the_file_was_saved(tmp_path, encoding, newline):
    (tmp_path / "Modelfile").write_text(EVERYTHING, encoding, newline=newline)

    recipe = read_recipe(tmp_path / "Modelfile")

    assert recipe.fields == {
        "from": "base:1b",
        "parameters": {"temperature": 0.5, "stop": ["<end> ", "#x"], "use_mmap": False},
        "template": '{{ .System }}\n# not a comment, and "quoted"\nFROM nowhere\n',
        "system": 'Tu es "très" bref.\nToujours.',
        "messages": [{"role": "user", "content": "Hi # there"}, {"role": "assistant", "content": "Hello"}],
        "license": ["one", "two"],
        "renderer": "r",
        "parser": "p",
        "capabilities": ["tools"],
        "requires": "0.14.0",
    }
    assert recipe.warnings == ["(line 6): parameter mirostat no longer exists and is ignored"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("SISTEM hi", "unknown instruction 'SISTEM'"),
        ('SYSTEM """open\nand on', "never closed"),
        ("SYSTEM <<END\nand on", "never closed"),
        ("SYSTEM\nBe brief.", "needs a value"),
        ("PARAMETER top_k many", "integer"),
        ("PARAMETER temperature 0,7", "float32"),
        ("PARAMETER warmth 1", "unknown parameter"),
        ("MESSAGE robot hi", "role"),
        ("FROM ./absent.gguf", "no file or folder"),
        ("ADAPTER absent", "no file or folder"),
        ("SYSTEM caf\xe9", "UTF-8"),
    ],
)
def test_error_gives_the_line_and_the_cause(tmp_path, line, cause):
    (tmp_path / "Modelfile").write_text(f"FROM a\n\n{line}\n", "latin-1")

    with pytest.raises(InvalidRequestError, match=rf"\(line 3\): .*{cause}"):
        read_recipe(tmp_path / "Modelfile")


def test_modelfile_needs_a_from(tmp_path):
    with pytest.raises(InvalidRequestError, match="no FROM"):
        parse_recipe("SYSTEM hi", tmp_path)


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def test_files_add_up_and_one_part_brings_the_others(tmp_path):
    parts = ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"]
    touch(tmp_path, *(f"my models/{part}" for part in parts), "p.gguf", "lora/p.gguf")

    recipe = parse_recipe(f'FROM ".\\my models\\{parts[0]}"\nFROM p.gguf\nADAPTER lora', tmp_path)

    assert list(recipe.uploads["files"]) == [*parts, "p.gguf"]
    assert recipe.uploads["adapters"] == {"p.gguf": tmp_path / "lora/p.gguf"}


def test_folder_gives_its_checkpoint_and_nothing_else(tmp_path):
    wanted = ["1_Pooling/config.json", "chat_template.jinja", "config.json", "model.safetensors"]
    touch(tmp_path, *wanted, "consolidated.safetensors", "old.gguf", "onnx/config.json", ".secret.json", "notes.txt")

    assert list(parse_recipe("FROM .", tmp_path).uploads["files"]) == wanted


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        (["m.gguf", "mtp-m.gguf", "imatrix.gguf"], "m.gguf"),
        (["mtp-m.gguf"], "mtp-m.gguf"),
        (["m.bin", "x.bin"], "m.bin"),
    ],
)
def test_folder_gives_its_model_without_the_files_beside_it(tmp_path, files, chosen):
    touch(tmp_path, *files)
    (tmp_path / chosen).write_bytes(b"GGUF")

    assert list(parse_recipe("FROM .", tmp_path).uploads["files"]) == [chosen]


@pytest.mark.parametrize("name", ["hf.co/me/m:m-Q8_0.gguf", "hf.co/me/m.gguf", "me/m:q4.bin"])
def test_name_that_ends_like_a_file_is_a_name(tmp_path, name):
    assert parse_recipe(f"FROM {name}", tmp_path).fields == {"from": name}


@given(st.lists(st.sampled_from(["a", '"', '"""', " ", "\n", "\r", "#", "<<", "END"]), max_size=10).map("".join))
@example('def f():\n    """Say END."""\n    pass')
def test_rendered_value_is_read_back_unchanged(value):
    read = Instruction("MESSAGE", value.replace("\r\n", "\n").replace("\r", "\n"), "user", 1)

    assert parse(render([Instruction("MESSAGE", value, "user")])) == [read]
