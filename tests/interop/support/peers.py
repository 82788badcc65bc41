"""Clients on bare sockets, which can do what an HTTP library would not."""

import socket
from collections.abc import Iterable, Mapping
from contextlib import suppress
from http.client import HTTPResponse


def trickle(peers: Iterable[socket.socket]) -> bool:
    """Sends each peer one more byte, and tells whether any is still connected."""
    connected = False
    for peer in peers:
        with suppress(ConnectionError):
            peer.send(b"x")
            connected = True
    return connected


def answer(peer: socket.socket) -> str | int:
    """Returns the `verdict`, and hangs up."""
    with peer:
        return verdict(peer)


def verdict(peer: socket.socket) -> str | int:
    """Returns the reason for the refusal, or else the status, or `reset`."""
    with HTTPResponse(peer) as response:
        try:
            response.begin()
        except ConnectionError:
            return "reset"
        return response.getheader("x-seatgate-reason") or response.status


def without_window(headers: Mapping[str, str], body: bytes) -> bytes:
    """An HTTP/2 connection's first bytes: one POST, and no room for the body of its reply."""

    def frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
        return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload

    target = {":method": "POST", ":scheme": "http", ":path": "/mcp", ":authority": "localhost"}
    fields = (
        f"\0{len(name):c}{name}{len(value):c}{value}"
        for name, value in {**target, **headers}.items()
    )
    settings = frame(4, 0, 0, b"\0\4" + bytes(4)) + frame(4, 1, 0, b"")
    request = frame(1, 4, 1, "".join(fields).encode()) + frame(0, 1, 1, body)
    return b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + settings + request
