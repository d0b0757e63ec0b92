import pytest

from pannier import llama_build

CORE = ["llama", "ggml", "ggml-base"]


def build(folder, monkeypatch, *files):
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    monkeypatch.setenv("PANNIER_ENGINE", str(folder))


@pytest.mark.parametrize(
    "spelling",
    ["lib{}.so", "bin/lib{}.so.1.0.0", "lib64/lib{}.so.0", "lib/lib{}.1.dylib", "bin/Release/{}.dll", "bin/lib{}.dll"],
)
def test_libraries_are_found_as_each_system_names_and_places_them(tmp_path, monkeypatch, spelling):
    names = [*CORE, "mtmd", "ggml-cpu-armv8.2_1", "ggml-vulkan"]
    build(tmp_path, monkeypatch, *map(spelling.format, [*names, "llama-common"]), "libggml-rpc.a")

    assert llama_build.libraries() == {name: tmp_path / spelling.format(name) for name in names}
    assert llama_build.backends() == {"cpu", "vulkan"}


def test_name_that_follows_the_newest_build_wins_over_one_left_by_an_older(tmp_path, monkeypatch):
    build(tmp_path, monkeypatch, *(f"lib{name}.so{version}" for name in CORE for version in (".0.9.0", "")))

    assert llama_build.libraries()["llama"].name == "libllama.so"


def test_lib_folder_of_an_install_has_its_backends_in_bin(tmp_path, monkeypatch):
    build(tmp_path / "lib", monkeypatch, *(f"lib{name}.so" for name in CORE), "../bin/libggml-cuda.so")

    assert llama_build.backends() == {"cuda"}


def test_static_build_is_refused_with_the_flag_that_it_lacks(tmp_path, monkeypatch):
    build(tmp_path, monkeypatch, "libllama.a")

    with pytest.raises(llama_build.NoEngineError, match=r"llama, ggml, ggml-base.*BUILD_SHARED_LIBS"):
        llama_build.libraries()
