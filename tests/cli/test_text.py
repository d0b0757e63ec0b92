"""How the commands word, lay out and read text."""

import base64

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pannier.cli.chat import attachments
from pannier.cli.chat.prompt import read_entry
from pannier.cli.chat.reply import statistics
from pannier.cli.display import human
from pannier.cli.display.terminal import table, width
from pannier.cli.display.wrap import Wrapper
from pannier.cli.show import summary
from pannier.errors import PannierError

HOUR, DAY = 3600, 86400


def test_sizes_are_worded_as_in_ollamas_tables():
    words = {999: "999 B", 4_000_000_000: "4 GB", 4_661_224_676: "4.7 GB", 274_902_000: "274 MB", 10**12: "1 TB"}

    assert {count: human.size(count) for count in words} == words


def test_times_are_worded_as_in_ollamas_tables():
    words = {
        0.5: "Less than a second",
        59: "59 seconds",
        119: "About a minute",
        3599: "59 minutes",
        1.4 * HOUR: "About an hour",
        47 * HOUR: "47 hours",
        13 * DAY: "13 days",
        59 * DAY: "8 weeks",
        729 * DAY: "24 months",
        730 * DAY: "2 years",
    }

    assert {seconds: human.span(seconds) for seconds in words} == words
    assert [human.until(s) for s in (-1, 290, 9e9)] == ["Stopping...", "4 minutes from now", "Forever"]
    assert [human.duration(n) for n in (0, 100, 850_000, 10**10, 3723_500_000_000)] == [
        *("0s", "100ns", "850µs", "10s", "1h2m3.5s")
    ]


def test_processor_column():
    assert [human.processor(100, gpu) for gpu in (0, 52, 100, 101)] == [
        *("100% CPU", "48%/52% CPU/GPU", "100% GPU", "Unknown")
    ]


def test_table_aligns_wide_characters_and_spells_out_controls():
    rows = [("NAME", "ID"), ("模型", "1"), ("a\n\x1b[2J\x9b\u202e", "2")]

    assert table(rows).split("\n") == [
        "NAME                    ID",
        "模型                    1",
        r"a\n\x1b[2J\x9b\u202e    2",
    ]


def test_summary_leaves_out_empty_blocks_and_shortens_long_text():
    shown = {
        "details": {"parameter_size": "8.0B", "quantization_level": "Q4_K_M"},
        "model_info": {"general.architecture": "llama", "llama.context_length": 8192},
        "parameters": f'{"stop":30} "<|a b|>"',
        "license": "one\n\n two\x1b]0;title\x07\nthree",
    }

    assert summary(shown).split("\n") == [
        *("  Model", "    architecture      llama", "    parameters        8.0B", "    context length    8192"),
        *("    quantization      Q4_K_M", "", "  Parameters", '    stop    "<|a b|>"', ""),
        *("  License", "    one", r"    two\x1b]0;title\x07", "    ...", "", ""),
    ]


def test_prompt_rate_counts_only_the_tokens_that_were_read():
    lines = statistics({"prompt_eval_count": 110, "prompt_cached_count": 100, "prompt_eval_duration": 10**9})

    assert "prompt eval count:    110 token(s)" in lines
    assert "prompt eval rate:     10.00 tokens/s" in lines


def wrapped(pieces, columns=12):
    wrapper = Wrapper(columns)
    return "".join(map(wrapper.feed, pieces)) + wrapper.flush()


def test_wrapping_breaks_between_words_and_keeps_indentation():
    assert wrapped(["the quick br", "own fox\n    return x"]) == "the quick\nbrown fox\n    return x"


@given(st.lists(st.text("ab 語\n", max_size=15)))
def test_wrapping_loses_nothing_wherever_the_stream_is_split(pieces):
    text = wrapped(pieces)

    assert text == wrapped(["".join(pieces)])
    assert "".join(text.split()) == "".join("".join(pieces).split())
    assert all(width(line) <= 13 or " " not in line.strip() for line in text.split("\n"))


@pytest.fixture
def picture(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "my cat (1).PNG").write_bytes(b"pixels")
    for name in "red.png", "talk.mp3", "scan.tiff", "pics/red.png":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(name.encode())
    return base64.b64encode(b"pixels").decode()


def sees(capability):
    return capability == "vision"


@pytest.mark.parametrize(
    ("text", "left", "files"),
    [
        ("What is in red.png", "What is in", ["red.png"]),
        ("Is (pics/red.png) like `red.png`?", "Is () like ?", ["pics/red.png", "red.png"]),
        ("red.png,talk.mp3.", ",.", ["red.png", "talk.mp3"]),
        ("看red.png里", "看里", ["red.png"]),
        ("see my cat (1).PNG", "see", ["pixels"]),
        ("see {}/my%20cat%20(1).PNG", "see", ["pixels"]),
    ],
)
def test_file_is_attached_by_any_name_that_finds_it(picture, tmp_path, text, left, files):
    encoded = [base64.b64encode(each.encode()).decode() for each in files]

    assert attachments.attach(text.format(tmp_path.as_uri()), lambda _: True) == (left, encoded)


@pytest.mark.parametrize(
    "path",
    ["./my cat (1).PNG", "'./my cat (1).PNG'", r"./my\ cat\ \(1\).PNG", "~/my cat (1).PNG", '"{}/my cat (1).PNG"'],
)
def test_image_is_attached_however_its_path_was_dropped(picture, tmp_path, path):
    path = path.format(tmp_path)

    assert attachments.attach(f"is /this a cat: {path} {path}", sees) == ("is /this a cat:", [picture, picture])


@pytest.mark.parametrize(
    ("text", "can", "remark"),
    [
        ("see ./dog.png", True, "There is no file './dog.png'"),
        ("see ./my cat (1).PNG", False, "cannot see images"),
        ("see dog.png", True, "There is no file 'dog.png'"),
        ("see scan.tiff", True, "Convert it"),
        ("hear 'talk.mp3'", False, "cannot hear audio"),
        ("see https://example.com/red.png, red.png.bak, *.png or a .png", True, ""),
    ],
)
def test_path_that_is_not_attached_stays_and_the_user_is_told(picture, capsys, text, can, remark):
    assert attachments.attach(text, lambda _: can) == (text, [])
    said = capsys.readouterr().err
    assert remark in said and bool(said) == bool(remark)


def test_image_over_the_limit_is_refused_unread(picture):
    with open("big.jpg", "wb") as file:  # noqa: PTH123
        file.truncate(attachments.MAX_FILE_BYTES + 1)

    with pytest.raises(PannierError, match="100 MB limit"):
        attachments.attach("./big.jpg", sees)


@pytest.mark.parametrize(
    ("lines", "entry"),
    [
        (["hello"], ("hello", True)),
        (['"""/bye"""'], ("/bye", False)),
        (['"""', "  a", "", 'b""" '], ("  a\n\nb", False)),
        (['/set system """be', 'brief"""'], ("/set system be\nbrief", True)),
    ],
)
def test_triple_quotes_join_lines(lines, entry):
    typed = iter(lines)

    assert read_entry(lambda _: next(typed)) == entry
