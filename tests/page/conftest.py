from urllib.parse import urlsplit

import pytest

from tests.support.browser import chromium


@pytest.fixture(scope="package")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("browser")) as running:
        yield running


@pytest.fixture
def page(browser):
    """Whatever a test does, no script may fail and nothing may be asked of a second host."""
    with browser.page() as opened:
        yield opened
        assert opened.faults() == []
        urls = [urlsplit(each["request"]["url"]) for each in opened.heard("Network.requestWillBeSent")]
        assert len({url.netloc for url in urls if url.scheme != "data"}) == 1
