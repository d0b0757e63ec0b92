import math
import re
from pathlib import Path

import pytest

from pannier.address import Address
from pannier.model_settings import ModelSettings
from pannier.settings import ClientSettings, EngineSettings, Settings
from pannier.units import format_size, parse_duration, parse_size
from pannier.variables import SettingError

ROOT = Path(__file__).parents[2]


def manual_table(settings):
    rows = [f"| `{each.name}` | {each.default} | {each.meaning} |" for each in settings.variables().values()]
    return "\n".join(["", "| Variable | Default | Meaning |", "|---|---|---|", *rows, "", ""])


@pytest.mark.parametrize("settings", [Settings, EngineSettings, ClientSettings])
def test_manual_holds_the_table_of_the_definition(settings):
    expected = manual_table(settings)

    assert expected in (ROOT / "docs/configuration.md").read_text(), f"put this in the manual:\n{expected}"


def test_defaults_in_the_manual_are_the_real_ones():
    literal = {
        each.name: each.default
        for each in Settings.variables().values()
        if re.fullmatch(r"on|off|[0-9~].*", each.default)
    }

    assert len(literal) > 10
    assert Settings.from_env(literal) == Settings() == Settings.from_env({})


def test_no_manual_page_names_a_variable_that_does_not_exist():
    source = "".join(path.read_text() for folder in ("src", "tests") for path in (ROOT / folder).rglob("*.py"))
    pages = "".join(path.read_text() for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")])

    assert {name for name in re.findall(r"\bPANNIER_[A-Z_]+", pages) if name not in source} == set()


@pytest.mark.parametrize(
    ("text", "url", "loopback"),
    [
        ("", "http://127.0.0.1:11434", True),
        (' "0.0.0.0" ', "http://0.0.0.0:11434", False),
        ("example.com", "http://example.com:11434", False),
        ("example.com:8080", "http://example.com:8080", False),
        (":8080", "http://0.0.0.0:8080", False),
        ("::1", "http://[::1]:11434", True),
        ("[::1]", "http://[::1]:11434", True),
        ("[::1]:8080", "http://[::1]:8080", True),
        ("[::]:8080", "http://[::]:8080", False),
        ("LocalHost:", "http://localhost:11434", True),
        ("127.0.0.1.example.com", "http://127.0.0.1.example.com:11434", False),
        ("http://example.com/", "http://example.com:80", False),
        ("HTTPS://example.com", "https://example.com:443", False),
        ("https://example.com:8443/prefix/", "https://example.com:8443/prefix", False),
    ],
)
def test_every_spelling_of_the_host(text, url, loopback):
    address = Settings.from_env({"OLLAMA_HOST": text}).address

    assert (address.url, address.is_loopback) == (url, loopback)


def test_server_on_every_interface_is_called_over_loopback():
    assert Address.parse(":80").reachable().url == "http://127.0.0.1:80"
    assert Address.parse("::").reachable().url == "http://[::1]:11434"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("OLLAMA_HOST", "localhost:99999"),
        ("OLLAMA_HOST", "localhost:http"),
        ("OLLAMA_HOST", "ftp://localhost"),
        ("OLLAMA_HOST", "http://"),
        ("OLLAMA_HOST", "[nope]:80"),
        ("OLLAMA_HOST", "a..b"),
        ("OLLAMA_HOST", "localhost/caf\xe9"),
        ("OLLAMA_KEEP_ALIVE", "5 minutes"),
        ("OLLAMA_NUM_PARALLEL", "-1"),
        ("OLLAMA_CONTEXT_LENGTH", "8k"),
        ("OLLAMA_FLASH_ATTENTION", "maybe"),
        ("OLLAMA_KV_CACHE_TYPE", "q9"),
        ("OLLAMA_MODELS", __file__),
        ("PANNIER_ALLOW_UNAUTHENTICATED", "nope"),
        ("PANNIER_API_KEYS", ","),
        ("PANNIER_ALLOWED_REGISTRIES", ","),
        ("PANNIER_ALLOWED_REGISTRIES", "https://hf.co"),
        ("PANNIER_RAM", "lots"),
        ("PANNIER_WORKERS", "gpu-box"),
        ("PANNIER_TLS_CERT", __file__),
        ("PANNIER_MODEL_SETTINGS", "missing.toml"),
    ],
)
def test_bad_value_is_refused_by_name(name, text):
    with pytest.raises(SettingError, match=name):
        Settings.from_env({name: text})


def test_keys_stay_out_of_errors_and_reprs():
    with pytest.raises(SettingError) as refusal:
        Settings.from_env({"PANNIER_API_KEYS": "open sesame"})

    assert "sesame" not in str(refusal.value) + repr(Settings.from_env({"PANNIER_ADMIN_KEYS": "sesame"}))


def test_values_that_mean_automatic_or_for_ever():
    settings = Settings.from_env(
        {"OLLAMA_KEEP_ALIVE": "-1", "OLLAMA_LOAD_TIMEOUT": "0", "OLLAMA_CONTEXT_LENGTH": "0", "OLLAMA_DEBUG": "2"}
    )

    assert settings == Settings(keep_alive_s=math.inf, load_timeout_s=math.inf, context_length=None, debug=True)
    assert Settings.from_env({"OLLAMA_KEEP_ALIVE": "0"}).keep_alive_s == 0


def from_file(tmp_path, data):
    (tmp_path / "models.toml").write_bytes(data)
    return Settings.from_env({"PANNIER_MODEL_SETTINGS": str(tmp_path / "models.toml")})


def test_model_settings_in_the_manual_apply_also_when_saved_on_windows(tmp_path):
    example = re.search(r"```toml\n(.*?)```", (ROOT / "docs/configuration.md").read_text(), re.DOTALL)[1]

    settings = from_file(tmp_path, example.replace("\n", "\r\n").encode("utf-8-sig"))

    assert settings.for_model("Qwen3:8B") == ModelSettings(True, ("CUDA0", "CUDA1"), "q8_0", 8)
    assert settings.for_model("llama3.2:latest") == ModelSettings(devices=("CPU",))
    assert settings.for_model("llama3.2:1b") == ModelSettings()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"[llama3.2]\npinned = true", "needs quotes"),
        (b"[qwen3:8b]\npinned = true", "line 1"),
        (b"pinned = true", "not a table"),
        (b"[a]\npined = true", "pined"),
        (b"[a]\npinned = 'yes'", "pinned = 'yes'"),
        (b"[a]\nparallel = 0", "parallel = 0"),
        (b"[a]\ndevices = 'CUDA0'", "devices = 'CUDA0'"),
        (b"[a]\n['A:latest']", "twice"),
        ("[a]\npinned\u00a0= true".encode(), "line 2.*no-break space"),
        ("[\u201ca\u201d]".encode(), "left double quotation mark"),
        ('["a\u200b"]'.encode(), "zero width space"),
        ("[a]\npinned = True # caf\u00e9".encode(), "line 2.*written like pinned = true"),
        (b"```toml\n[a]\n```", "backquotes"),
        (b"[a]\n[a]", "each model.*once"),
        ("[a]".encode("utf-16"), "UTF-8"),
    ],
)
def test_mistake_in_model_settings_is_named(tmp_path, data, cause):
    with pytest.raises(SettingError, match=f"PANNIER_MODEL_SETTINGS.*models.toml.*{cause}"):
        from_file(tmp_path, data)


def test_durations():
    assert [parse_duration(text) for text in ("0", "1h30m", "1.5h", "-1s", "250ms")] == [0, 5400, 5400, -1, 0.25]
    for text in ("", "300", "-1", "1d", "m", "1 m", "9" * 400 + "h"):
        with pytest.raises(ValueError, match="not a duration"):
            parse_duration(text)


def test_sizes():
    sizes = {"1024": 1024, "1.5GiB": 3 << 29, "500 mb": 500_000_000, "8G": 8 << 30, "0": 0}

    assert {text: parse_size(text) for text in sizes} == sizes
    assert [format_size(n) for n in (0, 448 << 20, parse_size("10.6GiB"))] == ["0 B", "448 MiB", "10.6 GiB"]
    for text in ("", "-1", "1,5GiB", "GiB", "1XB"):
        with pytest.raises(ValueError, match="not a size"):
            parse_size(text)
