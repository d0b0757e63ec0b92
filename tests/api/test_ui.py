"""The live page in a real browser."""

from tests.support import tiny
from tests.support.browser import chromium
from tests.support.server import Server, wait_until

MARKUP = "<img src=x onerror='window.ran=1'><script>window.ran=1</script>"


def test_page_asks_for_the_key_then_shows_a_running_model_with_its_markup_as_text(tmp_path):
    with (
        chromium(tmp_path / "browser") as page,
        Server(tmp_path, PANNIER_API_KEYS="k", PANNIER_ADMIN_KEYS="a") as server,
    ):
        server.add("marked", tiny.write("llama", tmp_path, context=2**17), info={"model_family": MARKUP})
        page.call("Page.navigate", url=f"{server.url}/ui")
        wait_until(lambda: page.text("#link") == "locked", "the page to ask for a key")
        page.evaluate("document.querySelector('#key').value = 'k'; document.querySelector('button').click()")

        with server.http.stream("POST", "/api/generate", json={"model": "marked", "prompt": "private words"}):
            wait_until(lambda: "answering" in page.text("#requests"), "the request to show")
            wait_until(lambda: page.text("#rate") not in ("–", "0"), "throughput to show")
            assert "private words" not in page.text("body")
        wait_until(lambda: page.text("#open") == "0", "the request to go")

        assert MARKUP in page.text("#models")
        assert page.evaluate("[window.ran, document.querySelector('main img, main script')]") == [None, None]
        assert page.evaluate("document.querySelector('.share div').getBoundingClientRect().width") > 0
        assert "marked:latest" in page.text("#events")
        assert page.heard("Runtime.exceptionThrown") == []
        assert [each["entry"]["text"] for each in page.heard("Log.entryAdded") if "401" not in str(each)] == []
        urls = {each["request"]["url"] for each in page.heard("Network.requestWillBeSent")}
        assert {url for url in urls if not url.startswith((server.url, "data:"))} == set()
