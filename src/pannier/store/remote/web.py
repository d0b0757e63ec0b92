"""HTTP with the rules that every transfer follows: who is asked, who sees credentials, what is tried again."""

import platform
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass

import httpx
import msgspec
from socksio import SOCKSError

from pannier import __version__
from pannier.errors import InvalidRequestError, PannierError
from pannier.store.remote import OLLAMA_VERSION, proxies

MAX_REDIRECTS = 10
MAX_DOCUMENT_BYTES = 4 << 20  # of a manifest, a token or an error

# Ollama's registry reads the first word, and withholds models that are too new for that version.
_USER_AGENT = f"ollama/{OLLAMA_VERSION} ({platform.machine()} {platform.system().lower()}) pannier/{__version__}"

Body = Callable[[], bytes | Iterable[bytes]]  # called again for each attempt


class TransientError(PannierError):
    """The same request may succeed when it is sent again."""


@dataclass(frozen=True, slots=True)
class Policy:
    allowed_hosts: tuple[str, ...] = ()  # empty allows all
    insecure: bool = False  # plain HTTP
    stall_s: float = 30.0
    tries: int = 6
    first_pause_s: float = 1.0  # doubles with each failure
    min_part_bytes: int = 100_000_000

    def require_allowed(self, *spellings: str) -> None:
        """An entry without a port allows every port of its host."""
        forms = {form for host in spellings for form in (host.lower(), host.lower().rsplit(":", 1)[0])}
        if self.allowed_hosts and forms.isdisjoint(self.allowed_hosts):
            raise InvalidRequestError(
                f"this server may not contact {spellings[0]}; its operator can add it to PANNIER_ALLOWED_REGISTRIES"
            )

    def parts(self, size: int) -> list[tuple[int, int]]:
        """The (start, end) of each part that a blob is moved in."""
        step = min(max(-(-size // 16), self.min_part_bytes), 10 * self.min_part_bytes)
        return [(start, min(start + step, size)) for start in range(0, size, step)]

    def retrying[T](self, attempt: Callable[[], T], advanced: Callable[[], int] = lambda: 0) -> T:
        """Call `attempt` until it succeeds. A failure after which `advanced()` is higher starts the count again."""
        failures = 0
        while True:
            before = advanced()
            try:
                return attempt()
            except TransientError as error:
                failures = 0 if advanced() > before else failures + 1
                if failures >= self.tries:
                    raise PannierError(f"{error} ({failures} tries); check the network and try again") from error
                time.sleep(self.first_pause_s * (2**failures // 2))


class Site:
    """One server, and the credentials that only it may see."""

    def __init__(self, base_url: str, policy: Policy, authorization: str | None = None) -> None:
        self.policy = policy
        self.authorization = authorization
        self.url = parse_url(base_url)
        self._clients: dict[str | None, httpx.Client] = {}  # by proxy
        self._clients_lock = threading.Lock()

    def close(self) -> None:
        for client in self._clients.values():
            client.close()

    def owns(self, url: httpx.URL) -> bool:
        return (url.scheme, url.netloc) == (self.url.scheme, self.url.netloc)

    def authenticate(self, challenge: str) -> bool:
        """Answer a 401 from this site by changing `authorization`, and say whether that was possible."""
        return False

    @contextmanager
    def request(
        self,
        method: str,
        url: httpx.URL | str,
        headers: Mapping[str, str] | None = None,
        body: Body | None = None,
        *,
        storage: bool = False,
    ) -> Iterator[httpx.Response]:
        """Send a request, following the redirects of GET and HEAD.

        With `storage` the request moves a blob, which sites hand over to storage hosts that no operator could list.
        """
        target = parse_url(url)
        try:
            for _ in range(MAX_REDIRECTS + 1):
                with closing(self._send(method, target, headers or {}, body, storage)) as response:
                    if response.status_code in (408, 429) or response.status_code >= 500:
                        raise TransientError(refusal(response))
                    if not (response.has_redirect_location and method in ("GET", "HEAD")):
                        yield response
                        return
                    target = parse_url(response.headers["location"], base=target)
        except (httpx.RequestError, SOCKSError) as error:
            raise _unreachable(target, error, self.policy) from error
        raise PannierError(f"{self.url.host} redirected more than {MAX_REDIRECTS} times; it is misconfigured")

    def _send(
        self, method: str, url: httpx.URL, headers: Mapping[str, str], body: Body | None, storage: bool
    ) -> httpx.Response:
        if not self.owns(url):
            if url.scheme != "https" and self.url.scheme == "https":
                raise PannierError(f"{self.url.host} sent us on to {url.host} without TLS; it is misconfigured")
            if not storage:
                self.policy.require_allowed(url.netloc.decode())
            headers = {key: value for key, value in headers.items() if key != "Authorization"}

        client = self._client(proxies.proxy_for(str(url)))

        def send() -> httpx.Response:
            own = {"Authorization": self.authorization} if self.authorization and self.owns(url) else {}
            request = client.build_request(method, url, headers={**own, **headers}, content=body and body())
            request.headers.pop("cookie", None)  # cookies ignore ports
            return client.send(request, stream=True)

        response = send()
        if response.status_code == 401 and self.owns(url) and "Authorization" not in headers:
            with closing(response):
                if not self.authenticate(response.headers.get("www-authenticate", "")):
                    return response
            return send()
        return response

    def _client(self, proxy: str | None) -> httpx.Client:
        with self._clients_lock:
            if proxy not in self._clients:
                self._clients[proxy] = httpx.Client(
                    timeout=self.policy.stall_s,
                    headers={"User-Agent": _USER_AGENT, "Accept-Encoding": "identity"},
                    proxy=proxy
                    and httpx.Proxy(proxy, ssl_context=proxies.trust() if proxy.startswith("https") else None),
                    verify=proxies.trust(),
                    trust_env=False,
                )
            return self._clients[proxy]


def parse_url(text: httpx.URL | str, base: httpx.URL | None = None) -> httpx.URL:
    try:
        url = base.join(text) if base else httpx.URL(text)
    except (httpx.InvalidURL, ValueError) as error:
        raise InvalidRequestError(f"invalid address: {error}") from error
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        raise InvalidRequestError("invalid address: it needs http or https, a host, and a port up to 65535")
    return url


def document(response: httpx.Response) -> bytes:
    """A small body, whole."""
    data = bytearray()
    for chunk in response.iter_raw():
        data += chunk
        if len(data) > MAX_DOCUMENT_BYTES:
            raise PannierError(f"{response.url.host} sent more than {MAX_DOCUMENT_BYTES} bytes; it is not a registry")
    return bytes(data)


def refusal(response: httpx.Response) -> str:
    """Describe an error reply. Only a registry's own kinds of message are repeated: the host could be anything."""
    body = b"" if response.is_closed else document(response)
    try:
        message = str(msgspec.json.decode(body)["errors"][0]["message"])
    except msgspec.DecodeError, LookupError, TypeError, ValueError:
        message = body.decode(errors="replace") if response.status_code == 412 else ""  # Ollama's is plain text
    said = " ".join("".join(c if c.isprintable() else " " for c in message[:300]).split())
    return f"{response.url.host} answered {response.status_code}{said and ': '}{said}"


def _unreachable(url: httpx.URL, error: Exception, policy: Policy) -> PannierError:
    host = proxies.described(str(url))
    if isinstance(error, httpx.TimeoutException):
        return TransientError(f"{host} sent nothing for {policy.stall_s:g} s")
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return PannierError(
            f"no TLS connection to {host}: {error}; add its authority to the system's, or name it in SSL_CERT_FILE"
        )
    if isinstance(error, httpx.ConnectError) and "[SSL" in str(error) and "EOF" not in str(error):
        return PannierError(f"no TLS connection to {host}: {error}; for a registry on plain HTTP, use --insecure")
    cause = error if isinstance(error, httpx.ConnectError | httpx.ProxyError | SOCKSError) else "the connection broke"
    return TransientError(f"cannot reach {host}: {cause}")
