"""What a bridge adds to a stdio server: time for each call, and memory for each running server."""

import contextlib
import http.client
import itertools
import json
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import npm
from stage import Running, Stage
from traffic import INITIALIZE, REVISION

SUPERGATEWAY = "supergateway@4.0.0"
HERE = Path(__file__).resolve().parent
SERVER = [sys.executable, "-I", "-S", str(HERE / "echo.py")]
SERVERS = 128
WARM_UP = 2000
TURN = 200
INITIALIZED = b'{"jsonrpc": "2.0", "method": "notifications/initialized"}'
QUERY = "x" * 180
MIB = 1 << 20

Call = Callable[[], None]
_ids = itertools.count(2)


def report(stage: Stage, rounds: int) -> None:
    token = stage.issuer.token("alice")
    route = f"command = {json.dumps(SERVER)}\n[route.process]\nper = 'session'\n"
    route += f"max = {SERVERS + 1}\nmax_per_caller = {SERVERS + 1}"
    commands = {"seatgate": (stage.seatgate_with(route), stage.proxy), SUPERGATEWAY: (supergateway(stage), stage.floor)}

    with contextlib.ExitStack() as stack:
        calls, bridges = {"no bridge": stack.enter_context(piped(SERVER))[0]}, {}
        for name, (command, address) in commands.items():
            bridges[name] = stack.enter_context(stage.run(command, address=address))
            calls[name] = session(stack.enter_context(bridges[name].connect()), token)
        times(calls, bridges, rounds)

    print(f"\n| Bridge | Resident with one server | With {SERVERS} more | Growth per server |\n|---|---|---|---|")
    for name, (command, address) in commands.items():
        with stage.run(command, address=address) as bridge:
            memory(name, bridge, token)


def times(calls: dict[str, Call], bridges: dict[str, Running], rounds: int) -> None:
    """The ways take turns, so that a machine's changing speed falls on all alike."""
    for _ in range(WARM_UP // TURN):
        for call in calls.values():
            timed(call, TURN)
    before = {name: bridge.cpu_seconds() for name, bridge in bridges.items()}
    taken: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            taken[name] += timed(call, TURN)

    print("| Through | Median | 99th percentile | Added to the median | CPU per call |\n|---|---|---|---|---|")
    for name, seconds in taken.items():
        cells = [statistics.median(seconds), statistics.quantiles(seconds, n=100)[98]]
        if name in bridges:
            cells.append(cells[0] - statistics.median(taken["no bridge"]))
            cells.append((bridges[name].cpu_seconds() - before[name]) / len(seconds))
        print("|", " | ".join([name, *(f"{cell * 1e6:.0f} µs" for cell in cells), "", ""][:5]), "|", flush=True)


def timed(call: Call, count: int) -> list[float]:
    seconds = []
    for _ in range(count):
        sent = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - sent)
    return seconds


def memory(name: str, bridge: Running, token: str) -> None:
    """The bridge's own processes count, such as the gateway's reaper. The servers do not."""
    sizes = []
    with bridge.connect() as connection:
        for more, total in ((1, 1), (SERVERS, SERVERS + 1)):
            for _ in range(more):
                session(connection, token)()
            lists = Path(f"/proc/{bridge.pids[0]}/task").glob("*/children")
            children = [int(pid) for each in lists for pid in each.read_text().split()]
            helpers = [pid for pid in children if SERVER[-1] not in Path(f"/proc/{pid}/cmdline").read_text()]
            if len(children) - len(helpers) != total:
                raise SystemExit(f"{name} does not run one server for each of {total} sessions")
            sizes.append(Running(bridge.address, [bridge.pids[0], *helpers]).memory())
    few, many = sizes
    growth = (many - few) / SERVERS
    print(f"| {name} | {few / MIB:.1f} MiB | {many / MIB:.1f} MiB | {growth / 1024:.0f} KiB |", flush=True)


@contextlib.contextmanager
def piped(command: list[str], query: str = QUERY) -> Iterator[tuple[Call, Running]]:
    """A stdio server that is spoken to directly, on the core where a bridge would run it."""
    with subprocess.Popen(["taskset", "-c", "0", *command], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        exchange = speak_to(server)
        yield caller(exchange, query), Running("", [server.pid])


def speak_to(server: "subprocess.Popen[bytes]") -> Callable[[bytes], bytes]:
    """Opens a session with a stdio server, and returns what sends it a request and reads the next line."""
    stdin, stdout = server.stdin, server.stdout
    assert stdin and stdout

    def exchange(message: bytes) -> bytes:
        stdin.write(message + b"\n")
        stdin.flush()
        return stdout.readline()

    exchange(INITIALIZE)
    stdin.write(INITIALIZED + b"\n")
    return exchange


def session(connection: http.client.HTTPConnection, token: str, path: str = "/mcp", query: str = QUERY) -> Call:
    """Opens a session, which starts a server."""
    headers = {
        "Content-Type": "application/json",
        "Accept": "application/json, text/event-stream",
        "Authorization": f"Bearer {token}",
    }

    def exchange(message: bytes) -> bytes:
        connection.request("POST", path, message, headers)
        response = connection.getresponse()
        body = response.read()
        if response.status not in (200, 202):
            raise SystemExit(f"a bridge answered {response.status}: {body!r}")
        if opened := response.getheader("Mcp-Session-Id"):
            headers.update({"Mcp-Session-Id": opened, "MCP-Protocol-Version": REVISION})
        return body

    exchange(INITIALIZE)
    exchange(INITIALIZED)
    return caller(exchange, query)


def caller(exchange: Callable[[bytes], bytes], query: str) -> Call:
    """The server sends `query` back."""
    written = json.dumps(query).encode()
    template = request("tools/call", {"name": "search", "arguments": {"query": query}})
    after_id = template[template.index(b', "method"') :]

    def call() -> None:
        reply = exchange(b'{"jsonrpc": "2.0", "id": %d%b' % (next(_ids), after_id))
        if len(reply) < len(written) or written[:100] not in reply:
            raise SystemExit(f"a call was not answered by the server: {reply[:500]!r}")

    return call


def request(method: str, params: dict[str, object]) -> bytes:
    return json.dumps({"jsonrpc": "2.0", "id": next(_ids), "method": method, "params": params}).encode()


def supergateway(stage: Stage) -> list[str]:
    """At `floor`, with a process for each session and no log."""
    script = npm.install(SUPERGATEWAY) / "dist/index.js"
    # It has no option for its address, and starts a server through a shell, which `exec` does away with.
    loopback = HERE.parent / "interop/support/scripts/listen_on_loopback.mjs"
    options = ["--outputTransport", "streamableHttp", "--stateful", "--logLevel", "none"]
    options += ["--port", stage.floor.split(":")[1], "--stdio", f"exec {shlex.join(SERVER)}"]
    return ["node", "--import", str(loopback), str(script), *options]
