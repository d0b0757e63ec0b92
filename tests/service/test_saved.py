from contextlib import suppress
from pathlib import Path

import pytest

from pannier.errors import PannierError
from pannier.service import saved
from pannier.settings import EngineSettings, Settings


def test_only_what_a_server_reads_is_carried():
    wanted = {"OLLAMA_HOST": ":1", "PANNIER_API_KEYS": "k", "CUDA_VISIBLE_DEVICES": "", "https_proxy": "http://p"}
    unwanted = {"PANNIER_API_KEY": "the client's", "AWS_SECRET_ACCESS_KEY": "s", "PATH": "/bin"}

    assert saved.carried(wanted | unwanted, Path("/work")) == wanted


def test_every_path_setting_means_the_same_from_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("file").touch()
    Path("folder").mkdir()
    env = {"PANNIER_MODEL_SETTINGS": "file"}
    for kind in (Settings, EngineSettings):
        for variable in kind.variables().values():
            for text in ("file", "folder"):
                with suppress(ValueError):
                    env |= {variable.name: f'"{text}"'} if isinstance(variable.parse(text), Path) else {}
    before, carried = (Settings.from_env(env), EngineSettings.from_env(env)), saved.carried(env, tmp_path)

    monkeypatch.chdir("folder")

    assert len(env) > 4 and (Settings.from_env(carried), EngineSettings.from_env(carried)) == before


def test_values_come_back_exactly_from_a_file_that_only_the_user_can_read(tmp_path):
    variables, path = {"PANNIER_API_KEYS": "$a%b\"c'\\", "OLLAMA_MODELS": "/caf\xe9\n\udcff"}, tmp_path / "service.json"
    path.touch(0o666)

    with saved.saving(variables, path):
        assert saved.load(path) == variables
    with pytest.raises(PannierError), saved.saving({}, path):
        raise PannierError("the manager refuses")

    assert saved.load(path) == variables
    assert path.stat().st_mode & 0o077 == 0 and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("text", ["{", '{"PANNIER_API_KEYS": ["sesame"]}'])
def test_damaged_file_is_refused_without_quoting_it(tmp_path, text):
    (tmp_path / "service.json").write_text(text)

    with pytest.raises(PannierError, match="not a JSON object of strings; run `pannier service install`"):
        saved.load(tmp_path / "service.json")
