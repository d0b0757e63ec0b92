"""A reverse proxy on loopback as the docs describe one: it ends TLS, strips a prefix, and sends `Host: localhost`."""

import re
import socket
import ssl
import threading
from contextlib import contextmanager, suppress
from socketserver import StreamRequestHandler, ThreadingTCPServer

from tests.support.server import certificate


@contextmanager
def proxy(port, prefix, folder):
    """Yield the proxy's own port. A path outside the prefix gets 404."""
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*certificate(folder).values())

    class Relay(StreamRequestHandler):
        def handle(self):
            with suppress(OSError):
                head = b"".join(iter(lambda: self.rfile.readline().removeprefix(b"\r\n"), b"")).decode()
                head, inside = re.subn(rf"^(\w+) {prefix}/", r"\1 /", head)
                if not inside:
                    self.wfile.write(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
                    return
                length = re.search(r"(?im)^content-length: (\d+)", head)
                head = (
                    re.sub(r"(?im)^(host|connection): .*\n", "", head) + "Host: localhost\r\nConnection: close\r\n\r\n"
                )
                with socket.create_connection(("127.0.0.1", port)) as upstream:
                    upstream.sendall(head.encode() + self.rfile.read(int(length[1]) if length else 0))
                    while data := upstream.recv(65536):
                        self.wfile.write(data)

    with ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        server.daemon_threads = True
        server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        server.socket.listen(64)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
