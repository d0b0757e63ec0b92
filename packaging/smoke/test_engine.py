"""Installing an engine from a mirror on loopback, whose archive holds the libraries under test."""

from pannier import llama_build
from pannier.installer import survey
from tests.support.mirror import Mirror, archive_name, pack
from tests.support.server import Server, scratch_environment
from tests.support.streams import generate


def test_engine_is_downloaded_then_runs_and_cannot_be_removed_meanwhile(folder, pannier, weights):
    tag, host = llama_build.pin().tag, survey.host()
    backend = "metal" if (host.system, host.architecture) == ("macos", "arm64") else "cpu"
    with Mirror(folder / "mirror") as mirror:
        archive = pack(llama_build.libraries()["llama"].parent, folder / archive_name(tag))
        mirror.publish(tag, {archive_name(tag): archive})
        settings = {"PANNIER_ENGINE": "", "PANNIER_ENGINE_MIRROR": mirror.url, "PANNIER_DATA": folder / "data"}
        env = scratch_environment(folder, **settings)
        name = pannier(env, "engine", "install", backend).split("'")[1]

    with Server(folder, **settings) as server:
        generate(server, server.add("m", weights)).raise_for_status()
        assert "is being run" in pannier(env, "engine", "remove", name, status=1)

    pannier(env, "engine", "remove", name)
    assert name not in pannier(env, "engine", "list")
