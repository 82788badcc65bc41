"""Small web servers on threads of the test: a page to come back to, and a load balancer."""

import ssl
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle
from threading import Thread
from typing import Any, Self

from support.certificates import Certificates
from support.process import PATIENCE

#: Begins a page, and keeps the browser from asking for an icon.
HTML = '<!doctype html><link rel="icon" href="data:,">'


class Exchange(BaseHTTPRequestHandler):
    """One request with its `body`, on a connection of its own."""

    server: "WebServer"

    def do_GET(self) -> None:
        self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.answer(self)

    do_POST = do_DELETE = do_GET

    def reply(self, status: int, body: str = "", kind: str = "text/html", **headers: str) -> None:
        self.send_response(status)
        framing = {"content-type": kind, "content-length": str(len(body.encode()))}
        for name, value in (framing | headers).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_: object) -> None:
        pass


class WebServer(ThreadingHTTPServer):
    """Serves at `url` while it is entered as a context. Every address is a plain page."""

    request_queue_size = 64

    def __init__(self, tls: Certificates | None = None) -> None:
        super().__init__(("127.0.0.1", 0), Exchange)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(tls.certificate, tls.key)
            self.socket = context.wrap_socket(
                self.socket, server_side=True, do_handshake_on_connect=False
            )

    def __enter__(self) -> Self:
        Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        # Chromium hangs up on an unknown certificate, and then connects again.
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, client_address)

    def answer(self, exchange: Exchange) -> None:
        exchange.reply(200, f"{HTML}<h1>The application</h1>")


class Balancer(WebServer):
    """Sends each request below /oauth to the next replica in turn, and so each other request.

    `steps` has the method, path and replica's port of the former.
    """

    def __init__(self, ports: Sequence[int]) -> None:
        super().__init__()
        self.steps: list[tuple[str, str, int]] = []
        self._for_steps, self._for_others = cycle(ports), cycle(ports)

    def answer(self, exchange: Exchange) -> None:
        path = exchange.path.partition("?")[0]
        if path.startswith("/oauth/"):
            port = next(self._for_steps)
            self.steps.append((exchange.command, path, port))
        else:
            port = next(self._for_others)
        # Either side may hang up on a stream.
        with closing(HTTPConnection("127.0.0.1", port, PATIENCE)) as replica, suppress(Exception):
            replica.request(exchange.command, exchange.path, exchange.body, dict(exchange.headers))
            reply = replica.getresponse()
            exchange.send_response_only(reply.status)
            for name, value in reply.getheaders():
                if name.lower() not in ("connection", "transfer-encoding"):
                    exchange.send_header(name, value)
            exchange.end_headers()
            while chunk := reply.read1():
                exchange.wfile.write(chunk)
