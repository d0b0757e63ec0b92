import datetime
import os
import select
import socket
import socketserver
import ssl
import threading
from contextlib import contextmanager

import huggingface_hub
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from pannier.errors import PannierError
from pannier.store.remote import proxies, pulling
from pannier.store.remote.web import Policy
from tests.support import tiny
from tests.support.registry import Hub, Registry

POLICY = Policy(insecure=True, first_pause_s=0)
PROXY = "http://proxy.test:3128"


@pytest.mark.parametrize(
    ("url", "exceptions", "direct"),
    [
        *((f"http://{host}:5000/v2", "", True) for host in ("localhost", "a.localhost", "127.0.0.2", "[::1]")),
        ("http://[fd00::7]/", "localhost,fd00::/8", True),
        ("http://[fe00::7]/", "localhost,fd00::/8", False),
        ("http://[fd00::7]:81/", "[fd00::7]", True),
        ("http://[fd00::7]:81/", "[fd00::7]:81", True),
        ("http://[fd00::7]:81/", "[fd00::7]:82", False),
        ("http://10.1.2.3/", "a.test, 10.0.0.1/8", True),
        ("http://11.1.2.3/", "10.0.0.0/8", False),
        *(("https://a.corp.test/", entry, True) for entry in ("*", "CORP.test", ".corp.test", "*.corp.test:443")),
        *(("https://a.corp.test/", entry, False) for entry in ("orp.test", "corp.test:80", ",, [ . a:b ::/0 <local>")),
    ],
)
def test_loopback_and_the_listed_hosts_bypass_the_proxy(url, exceptions, direct):
    assert proxies.choose(url, {"all": PROXY, "no": exceptions}) == (None if direct else PROXY)


@pytest.mark.parametrize(
    ("variables", "chosen"),
    [
        ({"https": "proxy.test:3128", "all": "socks5://other.test"}, PROXY),
        ({"http": PROXY}, None),
        ({"http": "nonsense://", "all": "socks://me:secret@proxy.test/"}, "socks5://me:secret@proxy.test:1080"),
        ({"https": " SOCKS5H://proxy.test:9 "}, "socks5://proxy.test:9"),
    ],
)
def test_proxy_of_the_scheme_is_read_in_each_usual_spelling(variables, chosen):
    assert proxies.choose("https://registry.test/", variables) == chosen


@pytest.mark.parametrize("text", ["socks4://me:secret@proxy.test", "http://", "http://proxy.test:port", "http://["])
def test_unusable_proxy_is_named_without_its_password(text):
    with pytest.raises(PannierError, match="HTTPS_PROXY is no usable proxy") as refusal:
        proxies.choose("https://registry.test/", {"https": text})

    assert "secret" not in str(refusal.value)


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy") or name.startswith("SSL_CERT_")]:
        monkeypatch.delenv(name)
    proxies.trust.cache_clear()
    yield
    proxies.trust.cache_clear()
    huggingface_hub.set_client_factory(huggingface_hub.utils._http.default_client_factory)


@contextmanager
def socks(host):
    """A SOCKS5 proxy that takes every name for `host`. Yields its address."""

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            client = self.request
            for reply in (b"\5\0", b"\5\0\0\1" + bytes(6)):
                client.recv(300)
                client.sendall(reply)
            with socket.create_connection(host._server.server_address) as server:
                other = {client: server, server: client}
                while data := (ready := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                    other[ready].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{proxy.server_address[1]}"
        proxy.shutdown()


@pytest.mark.parametrize(("variable", "scheme"), [("HTTP_PROXY", "socks5"), ("ALL_PROXY", "socks")])
def test_pulls_go_through_a_socks_proxy(store, tmp_path, monkeypatch, variable, scheme):
    weights = tiny.write("llama", tmp_path).read_bytes()
    monkeypatch.setenv("NO_PROXY", "localhost,fd00::/8")
    monkeypatch.setenv("HF_ENDPOINT", "http://hub.invalid")
    with Registry() as registry, Hub() as hub:
        registry.add("me/m:latest", model=weights)
        for host, name in ((hub, hub.add("me/m", {"m.gguf": weights})), (registry, "registry.invalid/me/m")):
            with socks(host) as address:
                monkeypatch.setenv(variable, f"{scheme}://{address}")
                pulling.pull(store, name, POLICY, lambda progress: None)

            assert store.get(name).weights.read_bytes() == weights


def test_proxy_that_is_down_is_named_and_loopback_is_reached_without_it(store, monkeypatch):
    with socket.socket() as unheard, Registry() as registry:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        monkeypatch.setenv("ALL_PROXY", f"http://me:secret@{address}")

        pulling.pull(store, registry.add("me/m:latest", model=b"weights"), POLICY, lambda progress: None)
        with pytest.raises(PannierError, match=f"cannot reach registry.invalid through the proxy {address}:"):
            pulling.pull(store, "registry.invalid/me/m", POLICY, lambda progress: None)


def test_registry_with_its_own_authority_is_trusted_once_that_is_named(store, tmp_path, monkeypatch):
    key, own_name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=localhost")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(own_name, own_name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
    pem = serialization.Encoding.PEM
    (file := tmp_path / "own.pem").write_bytes(
        builder.sign(key, hashes.SHA256()).public_bytes(pem)
        + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    context, registry = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), Registry()
    context.load_cert_chain(file)
    registry._server.socket = context.wrap_socket(registry._server.socket, server_side=True)
    name = registry.add("me/m:latest", model=b"weights").replace("127.0.0.1", "localhost")

    with registry:
        with pytest.raises(PannierError, match="name it in SSL_CERT_FILE"):
            pulling.pull(store, name, Policy(), lambda progress: None)
        monkeypatch.setenv("SSL_CERT_FILE", str(file))
        proxies.trust.cache_clear()
        pulling.pull(store, name, Policy(), lambda progress: None)

    assert store.get(name).size
