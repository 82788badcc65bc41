"""A gateway with every stage on, between a load and a witness, on a real provider and Redis."""

import json
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path

import httpx
import pytest

from support.gateway import Gateway
from support.load import FULL, Load, Witness
from support.oidc_provider import AGENTS, OidcProvider
from support.process import PATIENCE, free_port, wait_until
from support.redis import Redis

CALLERS = 500 if FULL else 20
#: Seats that the load does not use.
OUTSIDERS = [f"outsider{n}" for n in range(6)]

POLICY = """
[[route.rule]]
effect = "allow"
tools = ["echo", "stream", "hang", "held", "early", "flood", "metered"]

[[route.rule]]
effect = "allow"
tools = ["conditional"]
when = 'args.text == "hello"'

[[route.limit]]
tools = ["metered"]
requests = 100000
per = "1s"
"""


class Rig:
    """`start` configures and starts the gateway and the load; the other servers already run."""

    load: Load

    def __init__(
        self,
        gateway: Gateway,
        provider: OidcProvider,
        redis: Redis,
        witness: Witness,
        stack: ExitStack,
    ) -> None:
        self.gateway, self.provider, self.redis, self.witness = gateway, provider, redis, witness
        self.url = f"{gateway.url}/mcp"
        self.admin = f"127.0.0.1:{free_port()}"
        self._stack = stack
        self._tokens: dict[str, str] = {}
        self._seats = cycle(f"s{n}" for n in range(CALLERS))

    def start(
        self,
        *,
        limits: str = "",
        oidc: str = 'timeout = "60s"',
        seats: str = 'stale_grace = "1h"',
        redis: str = 'timeout = "30s"',
    ) -> Load:
        """Takes further keys of these tables, and returns the load once it is being served.

        The defaults keep a busy machine from passing for an outage.
        """
        self.gateway.configure(
            f'admin_listen = "{self.admin}"',
            f'[[route]]\npath = "/mcp"\nupstream = "{self.witness.url}"\nassertion = true',
            POLICY,
            self.provider.source(introspect=True) + oidc,
            f'[seats]\nregistry = "redis"\nuser_prefix = "seat."\n{seats}',
            f'[redis]\nurl = "{self.redis.url}"\n{redis}',
            '[audit]\npath = "audit.jsonl"',
            f"[limits]\n{limits}",
        )
        plan = self._plan()
        self.gateway.start()
        wait_until(lambda: self.gauge("source_ready") == 2, "both sources to be ready")
        self.load = self._stack.enter_context(Load(self.gateway.directory.parent / "load", plan))
        self.all_are_served()
        return self.load

    def all_are_served(self) -> None:
        """Waits until callers of every source are being served."""
        self.load.sees("served", "seat", "jwt", "opaque")

    def connect(self, first: bytes = b"", source: str = "127.0.0.1") -> socket.socket:
        """Opens a connection that lasts until the test ends, and sends `first` on it."""
        peer = socket.create_connection(("127.0.0.1", self.gateway.port), PATIENCE, (source, 0))
        self._stack.enter_context(peer).sendall(first)
        return peer

    def headers(self, serial: int, seat: str = "") -> dict[str, str]:
        """Returns the headers of a request with a seat's first token, by default each in turn."""
        name = seat or next(self._seats)
        return {
            "authorization": f"Bearer {self._tokens[name]}",
            "content-type": "application/json",
            "x-serial": str(serial),
            "x-sender": _seat_stamp(name),
        }

    def head(self, serial: int, length: int | None, seat: str = "", method: str = "POST") -> bytes:
        """Returns the HTTP/1.1 head of a seat's request, which is chunked if it has no length."""
        framing = "transfer-encoding: chunked" if length is None else f"content-length: {length}"
        lines = [f"{name}: {value}" for name, value in self.headers(serial, seat).items()]
        return "\r\n".join(
            [f"{method} /mcp HTTP/1.1", "host: localhost", framing, *lines, "\r\n"]
        ).encode()

    def post(self, serial: int, body: bytes, seat: str = "") -> socket.socket:
        """Sends a seat's request on a connection of its own, and reads nothing."""
        return self.connect(self.head(serial, len(body), seat) + body)

    def gauge(self, name: str) -> float:
        """Returns the sum of one of the gateway's metrics."""
        page = httpx.get(f"http://{self.admin}/metrics", timeout=PATIENCE, trust_env=False).text
        rows = [line for line in page.splitlines() if line.startswith(f"seatgate_{name}")]
        assert rows, f"there is no metric {name}"
        return sum(float(row.split()[-1]) for row in rows)

    def _plan(self) -> dict[str, object]:
        seats = [f"s{n}" for n in range(CALLERS)]
        self._tokens = self.gateway.mint("gone", *seats, *OUTSIDERS)
        self.gateway.run("seat", "revoke", "gone")
        revoked = self._tokens["gone"]
        self.provider.issue_for(self.url, "opaque", lifetime=7200)
        claims = {"iss": self.provider.issuer, "aud": self.url, "exp": int(time.time()) + 7200}
        callers = {
            "seat": [
                {
                    "token": self._tokens[name],
                    "stamp": _seat_stamp(name),
                    "file": str(self.gateway.token_file(name)),
                }
                for name in seats
            ],
            # Signed with the provider's key, since signing this many people in would take minutes.
            "jwt": [
                {
                    "claims": {**claims, "sub": f"id-u{n}", "preferred_username": f"u{n}"},
                    "stamp": f"oidc u{n} id-u{n}",
                }
                for n in range(CALLERS)
            ],
            "opaque": [
                {
                    "token": self.provider.token(self.url, agent),
                    "stamp": f"oidc client.{agent} client_id:{agent}",
                }
                for agent in AGENTS
            ],
        }
        key = json.loads((self.provider.directory / "first.jwk").read_text())
        return {"url": self.url, "callers": callers, "key": key, "revoked": revoked}


def call(serial: int, tool: str, arguments: str = "{}") -> bytes:
    """Returns a `tools/call` that the witness can read."""
    params = f'{{"name":"{tool}","arguments":{arguments}}}'
    return f'{{"jsonrpc":"2.0","id":{serial},"method":"tools/call","params":{params}}}'.encode()


@pytest.fixture
def rig(
    gateway: Gateway, oidc_provider: OidcProvider, redis: Redis, tmp_path: Path
) -> Iterator[Rig]:
    """A rig whose gateway must outlive the test without a panic."""
    with ExitStack() as stack:
        yield Rig(
            gateway, oidc_provider, redis, stack.enter_context(Witness(tmp_path / "witness")), stack
        )
        assert gateway.running
        assert "panicked" not in gateway.log()


def _seat_stamp(name: str) -> str:
    return f"seat-token seat.{name} {name}"
