"""What full load does not show: latency at a fixed rate, growth with the body, and idle streams."""

import contextlib
import resource
import socket
import statistics
import time

from noise import STREAM
from stage import Running, Stage, post, tool_call

RATE = 1000
STREAMS = 10_000
STREAMS_PER_CALLER = 100
MIB = 1 << 20


def latency(stage: Stage) -> None:
    token = stage.issuer.token("alice")

    def row(name: str, server: Running) -> None:
        times = []
        with server.connect() as connection:
            start = time.perf_counter()
            for index in range(RATE * 10):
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


def bodies(stage: Stage) -> None:
    """One request at a time, on a fresh gateway for each size."""
    token = stage.issuer.token("alice")
    print("| Body | CPU per request | Against a tenth | Peak memory over idle, against the body |\n|---|---|---|---|")
    for shape in ("one string", "one string, chunked", "short keys"):
        earlier = 0.0
        for size in (MIB, 10 * MIB):
            keys: dict[str, object] = {f"k{index:08}": 0 for index in range(size // 16)}
            body = tool_call(keys if shape == "short keys" else {"query": "x" * size})
            sent = [body] if "chunked" in shape else body
            with stage.run(stage.seatgate(more='[limits]\nbody = "12MiB"', upstream=stage.reader)) as proxy:
                proxy.post(token)
                idle, before, count = proxy.memory(), proxy.cpu_seconds(), 400 * MIB // size
                with proxy.connect() as connection:
                    if any(post(connection, token, sent)[0] != 200 for _ in range(count)):
                        raise SystemExit("a large body was refused")
                cpu, growth = (proxy.cpu_seconds() - before) / count, proxy.memory("VmHWM") - idle
            against = f"{cpu / earlier:.1f}" if earlier else ""
            print(f"| {size // MIB} MiB, {shape} | {cpu * 1e3:.2f} ms | {against} | {growth / len(body):.2f} |")
            earlier = cpu


def streams(stage: Stage) -> None:
    """This process is both the clients and the upstream, which sends one event and then nothing."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    # Both this process and the gateway hold two descriptors for each stream. The gateway keeps 1,024 for itself, and
    # lets the last caller have only as many streams as stay free.
    count = min(STREAMS, (hard - 1024) // 2 - STREAMS_PER_CALLER)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    tokens = [stage.issuer.token(f"user{index}") for index in range(0, count, STREAMS_PER_CALLER)]
    with contextlib.ExitStack() as open_things:
        upstream = open_things.enter_context(socket.create_server(("127.0.0.1", 0)))
        upstream.settimeout(10)
        proxy = open_things.enter_context(stage.run(stage.seatgate(upstream=f"127.0.0.1:{upstream.getsockname()[1]}")))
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
        # Long enough to take in every periodic look at a stream's credential.
        before, window = proxy.cpu_seconds(), 30
        time.sleep(window)
        each, busy = (proxy.memory() - idle) / count, (proxy.cpu_seconds() - before) / window
    print("| Idle streams | Resident memory each | CPU for all |\n|---|---|---|")
    print(f"| {count} | {each / 1024:.1f} KiB | {busy:.1%} of a core |")
