"""What full load does not show: latency at a fixed rate, growth with the body, and idle streams."""

import contextlib
import resource
import socket
import statistics
import time
from collections.abc import Callable

from noise import STREAM
from stage import Running, Stage, post, tool_call

RATE = 1000
LATENCY_SECONDS = 3
STREAMS_PER_CALLER = 100
MIB = 1 << 20
#: With the message around it, just within the default `limits.depth`.
NESTED = b'[{"a":' * 60 + b"0" + b"}]" * 60


def array(item: bytes, size: int) -> bytes:
    return tool_call({"query": []}).replace(b"[]", b"[%b]" % b",".join([item] * (size // (len(item) + 1))))


SHAPES: dict[str, Callable[[int], bytes]] = {
    "one string": lambda size: tool_call({"query": "x" * size}),
    "one string, chunked": lambda size: tool_call({"query": "x" * size}),
    "escapes": lambda size: tool_call({"query": "\u00e9\n" * (size // 8)}),
    "short keys": lambda size: tool_call({f"k{index:08}": 0 for index in range(size // 16)}),
    "numbers": lambda size: array(b"7,-0.25,1e9", size),
    "nested 120 deep": lambda size: array(NESTED, size),
}


def latency(stage: Stage) -> None:
    token = stage.issuer.token("alice")

    def row(name: str, server: Running) -> None:
        times = []
        with server.connect() as connection:
            start = time.perf_counter()
            for index in range(RATE * LATENCY_SECONDS):
                time.sleep(max(0.0, start + index / RATE - time.perf_counter()))
                sent = time.perf_counter()
                if post(connection, token)[0] != 200:
                    raise SystemExit(f"{name} refused a request")
                times.append((time.perf_counter() - sent) * 1e6)
        print(f"| {name} | {statistics.median(times):.0f} µs | {statistics.quantiles(times, n=100)[98]:.0f} µs |")

    print(f"| At {RATE} requests a second | Median | 99th percentile |\n|---|---|---|")
    row("no proxy", Running(stage.backend, []))
    for name, command, address in [
        ("nginx", stage.nginx(), stage.floor),
        ("haproxy-cached", stage.haproxy(True), stage.proxy),
        ("jwt", stage.seatgate(), stage.proxy),
    ]:
        with stage.run(command, address=address) as proxy:
            row(name, proxy)


def bodies(stage: Stage, mebibytes: int) -> None:
    """One request at a time, `mebibytes` in all, on a fresh gateway for each size. CPU is the median request's."""
    token = stage.issuer.token("alice")
    print("| Body | CPU per request | Against a tenth | Peak memory over idle, against the body |\n|---|---|---|---|")
    for shape, make in SHAPES.items():
        earlier = 0.0
        for size in (MIB, 10 * MIB):
            body, costs = make(size), []
            sent = [body] if "chunked" in shape else body
            with stage.run(stage.seatgate(more='[limits]\nbody = "12MiB"', upstream=stage.reader)) as proxy:
                proxy.post(token)
                idle = proxy.memory()
                with proxy.connect() as connection:
                    for _ in range(max(1, mebibytes * MIB // size)):
                        before = proxy.cpu_seconds()
                        if post(connection, token, sent)[0] != 200:
                            raise SystemExit(f"a large body was refused: {shape}")
                        # The kernel adds up a thread's time when it goes to sleep.
                        time.sleep(0.002)
                        costs.append(proxy.cpu_seconds() - before)
                cpu, growth = statistics.median(costs), proxy.memory("VmHWM") - idle
            against = f"{cpu / earlier:.1f}" if earlier else ""
            print(f"| {size // MIB} MiB, {shape} | {cpu * 1e3:.2f} ms | {against} | {growth / len(body):.2f} |")
            earlier = cpu


def streams(stage: Stage, wanted: int, window: int) -> None:
    """This process is both the clients and the upstream, which sends one event and then nothing.

    CPU is taken over `window` seconds. Thirty take in every periodic look at a stream's credential.
    """
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    # Both this process and the gateway hold two descriptors for each stream. The gateway keeps 1,024 for itself, and
    # lets the last caller have only as many streams as stay free.
    count = min(wanted, (hard - 1024) // 2 - STREAMS_PER_CALLER)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    tokens = [stage.issuer.token(f"user{index}") for index in range(0, count, STREAMS_PER_CALLER)]
    with contextlib.ExitStack() as open_things:
        upstream = open_things.enter_context(socket.create_server(("127.0.0.1", 0)))
        upstream.settimeout(10)
        limits = f"[limits]\nconnections = {2 * count}"
        command = stage.seatgate(more=limits, upstream=f"127.0.0.1:{upstream.getsockname()[1]}")
        proxy = open_things.enter_context(stage.run(command))
        idle, (host, port) = proxy.memory(), proxy.address.split(":")
        for index in range(count):
            token = tokens[index // STREAMS_PER_CALLER]
            client = open_things.enter_context(socket.create_connection((host, int(port)), timeout=10))
            client.sendall(f"GET /mcp HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n\r\n".encode())
            call = open_things.enter_context(upstream.accept()[0])
            call.recv(4096)
            call.sendall(STREAM)
            if not client.recv(4096).startswith(b"HTTP/1.1 200"):
                raise SystemExit("a stream was refused")
        time.sleep(2)
        before = proxy.cpu_seconds()
        time.sleep(window)
        each, busy = (proxy.memory() - idle) / count, (proxy.cpu_seconds() - before) / window
    print("| Idle streams | Resident memory each | CPU for all |\n|---|---|---|")
    print(f"| {count} | {each / 1024:.1f} KiB | {busy:.1%} of a core |")
