"""What a quiet caller feels of each kind of noisy one, with the gateway on one core and on two."""

import contextlib
import functools
import http.client
import itertools
import json
import os
import resource
import signal
import socket
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass

import delegated
import noise
from issuer import Issuer, b64
from noise import Flood, Noise
from stage import BODY, GITLAB_TOKEN, Running, Stage, post, tool_call
from stdio import SERVER
from traffic import INITIALIZE

MIB = 1 << 20
RATE = 400
SECONDS_ALONE, SECONDS_BESIDE = 0.5, 2.5
#: The targets: for the 99th percentile over what it is alone, and 64 MiB plus the default `limits.buffered`.
MOST_DELAY, MOST_MEMORY = 0.010, 128 * MIB

LIST = b'{"jsonrpc":"2.0","id":1,"method":"tools/list"}'
RULES = '[[route.rule]]\neffect = "allow"\ntools = ["search", "judged", "tool_*0"]\n' + "".join(
    f'[[route.rule]]\neffect = "deny"\ntools = ["judged"]\nwhen = "has(args.flag{index})"\n' for index in range(100)
)


@dataclass
class Row:
    name: str
    noise: Noise | Flood
    #: What the noisy client must have seen, or it did not do what the row says.
    proof: str
    source: str = "jwt"
    config: str = ""


@dataclass
class Calls:
    lost: int
    #: The 99th percentiles in seconds, through the gateway and straight to the backend.
    tail: float
    direct: float


def request(token: str, body: bytes = BODY, path: str = "/mcp", reply: str = "small") -> bytes:
    """A GET if there is no body. `/other` leads to the upstream that heeds `reply`."""
    lines = [f"{'POST' if body else 'GET'} {path} HTTP/1.1", "Host: localhost", f"Authorization: Bearer {token}"]
    lines += ["Content-Type: application/json", f"Content-Length: {len(body)}", f"X-Reply: {reply}", "\r\n"]
    return "\r\n".join(lines).encode() + body


def short_keys(size: int) -> bytes:
    keys = ",".join(f'"{index:05x}":0' for index in range(size // 10 - 20))
    return tool_call({}).replace(b"search", b"judged").replace(b"{}", f"{{{keys}}}".encode())


def new_signatures(issuer: Issuer, good: list[str]) -> Iterator[bytes]:
    """Signing is far slower than checking. So good tokens are followed by bad ones, which take as long to check."""
    yield from map(request, good)
    head, _, signature = good[0].split(".")
    for index in itertools.count():
        claims = f'{{"iss":"{issuer.url}","aud":"{issuer.audience}","sub":"u{index}","exp":4000000000}}'
        yield request(f"{head}.{b64(claims.encode())}.{signature}")


def rows(stage: Stage) -> list[Row]:
    """Each process that makes a row's noise gets its own copy of the requests."""
    issuer = stage.issuer
    audiences = [issuer.audience.replace("/mcp", path) for path in ("/mcp", "/other", "/stdio")]
    token = issuer.token("noisy", aud=audiences)

    def same(body: bytes, reply: str = "small") -> Iterator[bytes]:
        return itertools.repeat(request(token, body, "/other", reply))

    def flood(path: str, body: bytes, *options: str) -> Flood:
        headers = ["-H", f"Authorization: Bearer {token}", "-H", "Content-Type: application/json"]
        return Flood(path, [*options, *headers, "-d", stage.write(f"flood{path.replace('/', '-')}", body)])

    stdio = f'[[route]]\npath = "/stdio"\ncommand = {json.dumps(SERVER)}\n[route.process]\nper = "session"\n'
    stage.mint("seats", ["alice"])
    seats = '[seats]\nregistry = "one.json"\nuser_prefix = "seat:"\n[agents]\n'
    form = stage.write("flood-form", delegated.form(stage, "agent"))
    minting = Flood("/oauth/token", ["--h1", "-c64", "-H", f"Content-Type: {delegated.FORM}", "-d", form])
    stalled = itertools.cycle([request(issuer.token(f"noisy{n}"), b" " * 4 * MIB)[:-1] for n in range(6)])
    # Of one user, since each new user would wait for the write of their pin.
    signatures = new_signatures(issuer, [issuer.token("noisy", jti=str(index)) for index in range(2000)])
    junk = (request(f"glpat-{index:020}") for index in itertools.count())
    denied = itertools.repeat(request(token, BODY.replace(b"search", b"x" * 250)))
    return [
        Row("Leaked streams", Noise(2000, same(b"", "stream"), "holds"), "503"),
        Row("Silent connections", Noise(4000, itertools.repeat(b""), "repeats"), "closed"),
        Row("Stalled bodies", Noise(24, stalled, "holds"), "503"),
        Row("Unread results", Noise(500, same(LIST, "large"), "holds"), "200"),
        Row("4 MiB of keys", Noise(4, same(short_keys(4 * MIB)), "repeats"), "200"),
        Row("30 KiB of keys", Noise(4, same(short_keys(30 << 10)), "repeats"), "200"),
        Row("Long lists", Noise(4, same(LIST, "long"), "repeats"), "200"),
        Row("New signatures", Noise(256, signatures, "repeats"), "200"),
        Row("Junk tokens", Noise(64, junk, "repeats"), "503", source="gitlab-1s"),
        Row("Hung upstream", Noise(2000, same(tool_call({"query": "x" * 8000}), "none"), "holds"), "503"),
        Row("Unread audit log", Noise(64, denied, "repeats"), "200", config='[audit]\npath = "audit.pipe"'),
        Row("HTTP/2 streams", flood("/mcp", BODY, "-c8", "-m200"), "2xx"),
        Row("Many connections", flood("/mcp", BODY, "--h1", "-c500"), "2xx"),
        Row("Starting servers", flood("/stdio", INITIALIZE, "--h1", "-c16"), "2xx", config=stdio),
        Row("Delegating", minting, "2xx", config=seats),
    ]


def report(stage: Stage) -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    os.mkfifo(pipe := stage.folder / "audit.pipe")
    print("| Noise | Cores | Lost | Alone | Beside it | Direct | Peak | Result | The noisy client got |")
    print("|---|---|---|---|---|---|---|---|---|")
    for row in rows(stage):
        for cores in ("0", "0,1"):
            # Opened for writing too, so that it does not wait for a writer.
            with pipe.open("r+b", buffering=0):
                print(measure(stage, row, cores), flush=True)


def measure(stage: Stage, row: Row, cores: str) -> str:
    token = stage.issuer.token("quiet") if row.source == "jwt" else GITLAB_TOKEN
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=4096))
        stack.enter_context(noise.in_background(noise.upstream(listener)))
        other = f'[[route]]\npath = "/other"\nupstream = "http://127.0.0.1:{listener.getsockname()[1]}/mcp"\n'
        command = stage.seatgate(row.source, RULES + other + RULES + row.config)
        proxy = stack.enter_context(stage.run(command, cores))
        # An orderly end would wait for the noise's calls, and for the audit log.
        stack.callback(os.kill, proxy.pids[0], signal.SIGKILL)
        proxy.post(token)
        alone = quiet(stage, proxy, token, SECONDS_ALONE)
        with noise.in_background(functools.partial(row.noise.make, proxy.address)) as seen:
            beside = quiet(stage, proxy, token, SECONDS_BESIDE)
            peak = proxy.memory("VmHWM")
    if alone.lost or not seen[row.proof]:
        raise SystemExit(f"{row.name} is not set up right: {alone.lost} lost alone, and the noise got {dict(seen)}")
    is_met = not beside.lost and beside.tail <= alone.tail + MOST_DELAY and peak <= MOST_MEMORY
    cells = [row.name, str(len(cores.split(","))), str(beside.lost)]
    cells += [f"{seconds * 1e3:.1f} ms" for seconds in (alone.tail, beside.tail, beside.direct)]
    cells += [f"{peak / MIB:.0f} MiB", "Met" if is_met else "**Missed**"]
    cells.append(", ".join(f"{outcome}: {count}" for outcome, count in sorted(seen.items())))
    return f"| {' | '.join(cells)} |"


def quiet(stage: Stage, proxy: Running, token: str, seconds: float) -> Calls:
    """Small calls at a fixed rate, each timed from when it was due. Every tenth opens a new connection.

    A call straight to the backend follows each, and shows what the machine itself adds.
    """
    lost, times, direct = 0, [], []
    with proxy.connect(noise.QUIET_SOURCE) as connection, Running(stage.backend, []).connect() as control:
        start = time.perf_counter()
        for index in range(int(RATE * seconds)):
            due = start + index / RATE
            if (now := time.perf_counter()) > start + seconds + 0.5:
                # The rest are overdue by at least this much.
                times.append(now - due)
                continue
            time.sleep(max(0.0, due - now))
            is_served = False
            with contextlib.suppress(OSError, http.client.HTTPException):
                status, user = post(connection, token)
                is_served = status == 200 and user != ""
            lost += not is_served
            times.append((answered := time.perf_counter()) - due)
            post(control, token)
            direct.append(time.perf_counter() - answered)
            if index % 10 == 9 or not is_served:
                connection.close()
    tail, direct_tail = (statistics.quantiles(each, n=100, method="inclusive")[98] for each in (times, direct))
    return Calls(lost, tail, direct_tail)
