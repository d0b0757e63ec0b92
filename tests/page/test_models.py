"""Getting, seeing and removing models in the page."""

from tests.support import tiny
from tests.support.registry import Hub
from tests.support.server import Server, certificate, wait_until
from tests.support.streams import generate, loaded

NAME = "hf.co/u/m:Q4_0"


class SlowHub(Hub):
    """The first download of a file's end stalls half way."""

    def file(self, request, data, headers=None):
        if request.headers.get("range", "").endswith(f"-{len(data) - 1}") and len(data) > 1 << 20:
            self.faults = [] if self.stalled.is_set() else ["stall"]
        return super().file(request, data, headers)


def test_model_is_looked_up_pulled_cancelled_resumed_planned_unloaded_and_deleted_over_tls(page, tmp_path):
    sizes = {"layers": 4, "width": 512, "feed_forward": 1024}
    files = {f"m-{kind}.gguf": tiny.write("llama", tmp_path, tensor_type=kind, **sizes) for kind in ("Q8_0", "Q4_0")}
    with (
        SlowHub() as hub,
        Server(tmp_path, HF_ENDPOINT=hub.url, PANNIER_ALLOWED_REGISTRIES="hf.co", **certificate(tmp_path)) as server,
    ):
        hub.add("u/m", {name: path.read_bytes() for name, path in files.items()} | {"m-Q2_K.gguf": b"damaged"})
        page.open(f"{server.url}/ui#models")
        page.fill("#wanted", "not a name")
        page.press("Enter")
        page.wait_for("#offer [role=alert]", "Invalid model name")
        page.fill("#wanted", " https://huggingface.co/u/m/tree/main ")
        page.press("Enter")
        page.wait_for("#offer", "Q2_K is left out")
        assert page.each("#offer td:first-child") == ["Q4_0 Recommended", "Q8_0"]

        page.click(f"Download: {NAME}")
        wait_until(lambda: page.each("progress[max]", "0 < each.position && each.position < 1") == [True], "progress")
        page.click(f"Cancel: {NAME}")
        wait_until(lambda: "POST /api/pull 499" in server.log(), "the server to stop the download")
        page.click(f"Resume: {NAME}")
        page.wait_for("#pulls", "Downloaded")

        page.wait_for(".model", "Would run on CPU")
        assert page.each(".model .part", "each.className")[:2] == ["part weights", "part cache"]
        generate(server, NAME)
        page.click(f"Unload {NAME}")
        page.wait_for("#notice", "Unloaded")
        assert not loaded(server)

        page.click(f"Delete {NAME}")
        page.press("Escape")
        assert server.http.get("/api/tags").json()["models"]
        page.click(f"Delete {NAME}")
        page.click("Delete")
        page.wait_for("main", "No model is stored")
        assert not server.http.get("/api/tags").json()["models"]
