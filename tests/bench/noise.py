"""A misbehaving client and its upstream. They run in processes of their own, on CPU time that nobody else wants."""

import asyncio
import contextlib
import json
import multiprocessing
import os
import re
import socket
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Literal

#: Shares before authentication go by address. h2load cannot choose its own, and has 127.0.0.1.
SOURCE, QUIET_SOURCE = "127.0.0.2", "127.0.0.3"
#: Linux's socket option, which Python names only from 3.12 on.
BIND_ADDRESS_NO_PORT = 24
LENGTH = re.compile(rb"content-length: (\d+)", re.IGNORECASE)
STREAM = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n6\r\n: hi\n\n\r\n"

Work = Callable[[Counter[str]], Coroutine[None, None, object]]


@dataclass
class Noise:
    """Each connection sends one of `requests`. It then keeps still, or reads the reply and sends the next."""

    connections: int
    requests: Iterator[bytes]
    then: Literal["holds", "repeats"]

    async def make(self, address: str, seen: Counter[str]) -> None:
        """Counts in `seen` the statuses that came, and the connections that were closed."""
        async with asyncio.TaskGroup() as group:
            for _ in range(self.connections):
                group.create_task(self._client(address, seen))
                await asyncio.sleep(0)

    async def _client(self, address: str, seen: Counter[str]) -> None:
        host, port = address.split(":")
        while True:
            peer = socket.socket()
            # Or each `bind` would search for a port among all that earlier connections have left waiting.
            peer.setsockopt(socket.IPPROTO_IP, BIND_ADDRESS_NO_PORT, 1)
            peer.bind((SOURCE, 0))
            peer.setblocking(False)
            with peer, contextlib.suppress(ConnectionError):
                await asyncio.get_running_loop().sock_connect(peer, (host, int(port)))
                await self._talk(peer, seen)
            seen["closed"] += 1
            if self.then == "holds":
                return

    async def _talk(self, peer: socket.socket, seen: Counter[str]) -> None:
        loop = asyncio.get_running_loop()
        for request in self.requests:
            await loop.sock_sendall(peer, request)
            if not (start := await loop.sock_recv(peer, 4096)):
                return
            seen[start[9:12].decode()] += 1
            if self.then == "holds":
                await asyncio.Future()
            head, _, body = start.partition(b"\r\n\r\n")
            left = int(LENGTH.findall(head)[0]) - len(body)
            while left:
                if not (part := await loop.sock_recv(peer, 1 << 18)):
                    return
                left -= len(part)
            await asyncio.sleep(0)


@dataclass
class Flood:
    """h2load sends one request over and over. Unlike `Noise`, it speaks HTTP/2 and reads chunked replies."""

    path: str
    options: list[str]

    async def make(self, address: str, seen: Counter[str]) -> None:
        """Counts in `seen` the classes of the statuses that came, such as `2xx`."""
        while True:
            command = ["h2load", "-D1", *self.options, f"http://{address}{self.path}"]
            load = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
            output, _ = await load.communicate()
            for count, kind in re.findall(r"([1-9]\d*) (\dxx)", output.decode()):
                seen[kind] += int(count)


def upstream(listener: socket.socket) -> Work:
    """Answers as the header `X-Reply` says: `small`, `large`, `long`, `stream` or `none`."""
    results: dict[bytes, object] = {
        b"small": {"content": []},
        b"large": {"tools": [{"name": "search", "description": "x" * (12 << 20)}]},
        b"long": {"tools": [{"name": f"tool_{index}", "description": "x" * 60} for index in range(10_000)]},
    }
    head = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    replies = {b"none": b"", b"stream": STREAM}
    for name, result in results.items():
        body = json.dumps({"jsonrpc": "2.0", "id": 1, "result": result}).encode()
        replies[name] = head % len(body) + body
    listener.setblocking(False)
    # Keeps hundreds of unread replies from filling the kernel's memory for sockets.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 128 << 10)

    async def answer(peer: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        with peer, contextlib.suppress(ConnectionError):
            while start := await loop.sock_recv(peer, 1 << 16):
                head, _, body = start.partition(b"\r\n\r\n")
                left = sum(map(int, LENGTH.findall(head))) - len(body)
                while left and (part := await loop.sock_recv(peer, 1 << 18)):
                    left -= len(part)
                await loop.sock_sendall(peer, replies[re.findall(rb"x-reply: (\w+)", head)[0]])

    async def serve(_: Counter[str]) -> None:
        async with asyncio.TaskGroup() as group:
            while True:
                group.create_task(answer((await asyncio.get_running_loop().sock_accept(listener))[0]))

    return serve


@contextlib.contextmanager
def in_background(work: Work) -> Iterator[Counter[str]]:
    """Runs `work` in another process. What it counted is there once the block has ended."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(_until_asked(work, theirs)))
    process.start()
    theirs.close()
    try:
        seen: Counter[str] = Counter()
        yield seen
        ours.send(None)
        seen.update(ours.recv())
    finally:
        process.kill()
        process.join()


async def _until_asked(work: Work, parent: Connection) -> None:
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    seen: Counter[str] = Counter()

    def report() -> None:
        parent.send(seen)
        os._exit(0)

    asyncio.get_running_loop().add_reader(parent, report)
    await work(seen)
    await asyncio.Future()
