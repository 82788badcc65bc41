"""A team's deployment: two replicas on one Redis, their issuer and upstream, and the guides."""

import json
import re
import secrets
import shlex
import subprocess
import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from select import select
from threading import Event, Thread
from types import SimpleNamespace
from typing import cast

import httpx
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from support import docs, process
from support.browser import Form as Page
from support.chromium import Tab
from support.forges import APPLICATION, Authorization, Forge, Form
from support.gateway import Gateway, binary
from support.keycloak_realm import CLIENT_SECRET, PASSWORD
from support.mcp_client import Json, McpClient
from support.process import PATIENCE, wait_until
from support.redis import Redis
from support.signing_in import BareClient, poster
from support.web import Balancer, Exchange, WebServer

GUIDES = ["investigating.md", "changing-rules.md", "offboarding.md", "backup.md"]
TOOLS = ["query_notes", "write_note", "drop_table"]

_REDIRECT = "http://127.0.0.1:1/callback"


class Issuer(Forge):
    """An OpenID provider at which `names` renames a person, and `groups` has their groups."""

    authorize_path, token_path, user_path = "/authorize", "/token", "/userinfo"

    def __init__(self) -> None:
        super().__init__()
        self.names: dict[str, str] = {}
        self.groups: dict[str, list[str]] = {}
        self._key = Ed25519PrivateKey.generate()

    def source(self) -> str:
        return f'[[oidc]]\nissuer = "{self.url}"\n'

    def token(self, user: str, audience: str, **changes: object) -> str:
        """Returns a JWT of the person who was first called `user`. `None` leaves a claim out."""
        now = int(time.time())
        claims = {"iss": self.url, "aud": audience, "iat": now, "exp": now + 3600}
        claims |= self._claims(user) | {"azp": "editor", "scope": "openid"} | changes
        parts = [
            {"alg": "EdDSA", "kid": "only"},
            {k: v for k, v in claims.items() if v is not None},
        ]
        signed = ".".join(_encode(json.dumps(part).encode()) for part in parts)
        return f"{signed}.{_encode(self._key.sign(signed.encode()))}"

    def answer(self, exchange: Exchange) -> None:
        if exchange.path == "/.well-known/openid-configuration":
            metadata = {
                "issuer": self.url,
                "authorization_endpoint": self.url + self.authorize_path,
                "token_endpoint": self.url + self.token_path,
                "jwks_uri": f"{self.url}/keys",
                "response_types_supported": ["code"],
                "code_challenge_methods_supported": ["S256"],
            }
            _json(exchange, metadata)
        elif exchange.path == "/keys":
            x = _encode(self._key.public_key().public_bytes_raw())
            _json(exchange, {"keys": [{"kty": "OKP", "crv": "Ed25519", "kid": "only", "x": x}]})
        else:
            super().answer(exchange)

    def _claims(self, user: str) -> Json:
        name, groups = self.names.get(user, user), self.groups.get(user, [])
        return {"sub": f"id-{user}", "preferred_username": name, "groups": groups}

    def _token(self, exchange: Exchange, form: Form) -> None:
        if not (found := self._spend(form)):
            return _json(exchange, {"error": "invalid_grant"}, 400)
        found.access, found.refresh = secrets.token_hex(16), secrets.token_hex(16)
        proof = self.token(found.user, APPLICATION, azp=None, nonce=found.asked.get("nonce"))
        tokens = {"access_token": found.access, "refresh_token": found.refresh, "id_token": proof}
        _json(exchange, {**tokens, "token_type": "Bearer", "expires_in": 3600})

    def _user(self, exchange: Exchange, found: Authorization, number: int) -> None:
        _json(exchange, self._claims(found.user))


class Notes(WebServer):
    """An MCP server with sessions and `TOOLS`, each of which returns its request's headers.

    `calls` has the user and tool of each call that has arrived.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[str, str]] = []

    def answer(self, exchange: Exchange) -> None:
        if exchange.command == "GET":
            exchange.send_response(200)
            exchange.send_header("content-type", "text/event-stream")
            exchange.end_headers()
            select([exchange.connection], [], [], PATIENCE)
            return
        request = json.loads(exchange.body or "{}")
        if "id" not in request:
            return exchange.reply(202)
        result: Json = {}
        headers = {}
        if request["method"] == "initialize":
            headers["mcp_session_id"] = secrets.token_hex(8)
            result = {
                "protocolVersion": request["params"]["protocolVersion"],
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "notes", "version": "1"},
            }
        elif request["method"] == "tools/list":
            result = {
                "tools": [{"name": each, "inputSchema": {"type": "object"}} for each in TOOLS]
            }
        elif request["method"] == "tools/call":
            seen = {name.lower(): value for name, value in exchange.headers.items()}
            self.calls.append((seen["x-auth-user"], request["params"]["name"]))
            result = {"content": [], "structuredContent": seen}
        _json(exchange, {"jsonrpc": "2.0", "id": request["id"], "result": result}, 200, **headers)


class Stream:
    """A session's listening stream, read until the gateway ends it at `ended_at`."""

    def __init__(self, client: McpClient) -> None:
        self.ended_at: float | None = None
        self._status, self._opened = 0, Event()
        Thread(target=self._read, args=(client,), daemon=True).start()
        assert self._opened.wait(PATIENCE) and self._status == 200, self._status

    def _read(self, client: McpClient) -> None:
        with suppress(httpx.RemoteProtocolError, httpx.ReadError), client.listen() as reply:
            self._status = reply.status_code
            self._opened.set()
            reply.read()
        self.ended_at = time.time()
        self._opened.set()


class Team:
    """Two replicas behind `url`, in the folders `replica-1` and `replica-2` of `directory`."""

    def __init__(
        self, replicas: list[Gateway], url: str, redis: Redis, issuer: Issuer, notes: Notes
    ) -> None:
        self.replicas, self.url, self.redis = replicas, url, redis
        self.issuer, self.notes = issuer, notes
        self.directory = replicas[0].directory.parent
        #: All that the commands have printed.
        self.printed = ""
        issuer.callback = f"{url}/oauth/callback"
        (self.directory / "bin").mkdir()
        (self.directory / "bin/seatgate").symlink_to(binary())
        for replica in replicas:
            secret_files = {"gateway.secret": "s" * 32, "sign-in.secret": CLIENT_SECRET}
            for name, text in secret_files.items():
                (replica.directory / name).touch(0o600)
                (replica.directory / name).write_text(f"{text}\n")

    def follow(
        self,
        command: str,
        ours: Mapping[str, str] | None = None,
        *,
        at: int = 0,
        status: int = 0,
    ) -> str:
        """As `shell`, for a line that a guide must have. `ours` replaces the guide's examples."""
        shown = (each for page in GUIDES for each in docs.blocks(docs.ROOT / "docs" / page))
        lines = [line for each in shown if each.language == "sh" for line in each.text.splitlines()]
        assert command in lines, f"no guide has the command {command!r}"
        return self.shell(docs.localised(command, ours or {}), at=at, status=status)

    def shell(self, command: str, *, at: int = 0, status: int = 0) -> str:
        """Types a line in the folder of replica `at`, and returns stdout and then stderr."""
        done = self.attempt(command, at)
        assert done.returncode == status, (
            f"{command}: {done.returncode}\n{done.stdout}{done.stderr}"
        )
        return done.stdout + done.stderr

    def attempt(self, command: str, at: int = 0) -> subprocess.CompletedProcess[str]:
        """As `shell`, whatever the exit status."""
        script = f"PATH={shlex.quote(str(self.directory / 'bin'))}:$PATH\n{command}"
        argv, folder = ["bash", "-o", "pipefail", "-c", script], self.replicas[at].directory
        done = process.run(argv, folder, env={"USER": "operator"}, check=False)
        self.printed += done.stdout + done.stderr
        return done

    def client(self, token: str, at: int = 0, path: str = "/mcp") -> McpClient:
        """Returns a caller of one replica, with no session yet."""
        return McpClient(self.replicas[at].url + path, token)

    def token(self, user: str, path: str = "/mcp") -> str:
        """Returns a new token of the issuer's for a route."""
        return self.issuer.token(user, self.url + path)

    def register(self) -> BareClient:
        return BareClient(self.url, poster(self.url), "Editor", _REDIRECT)

    def sign_in(self, client: BareClient, user: str) -> Json:
        """Agrees at the gateway, logs in at the issuer, and returns the new grant's tokens."""
        with httpx.Client(timeout=PATIENCE, trust_env=False) as browser:
            consent = browser.get(client.link())
            form = Page(consent.text)
            assert form.action, consent.text
            sent = browser.post(form.action, data=form.fields | {"decision": "allow"})
            login = {"username": user, "password": PASSWORD}
            back = browser.post(sent.headers["location"], data=login)
            done = browser.get(back.headers["location"])
            if done.is_success:
                # The page asks to confirm the account, in its last form.
                fields = Page(done.text).fields
                done = browser.post(form.action, data=fields | {"decision": "allow"})
        tab = SimpleNamespace(url=done.headers.get("location", ""), text=done.text)
        return client.redeem(cast(Tab, tab))

    def verify(self, assertion: str, at: int) -> Json:
        """Returns an assertion's claims, if a key that replica `at` publishes has signed it."""
        url = f"{self.replicas[at].url}/.well-known/seatgate/jwks.json"
        keys = httpx.get(url, timeout=PATIENCE, trust_env=False).json()["keys"]
        header, claims, signature = map(_decode, assertion.split("."))
        (key,) = (each["x"] for each in keys if each["kid"] == json.loads(header)["kid"])
        signed = assertion.rpartition(".")[0].encode()
        Ed25519PublicKey.from_public_bytes(_decode(key)).verify(signature, signed)
        found: Json = json.loads(claims)
        return found

    def reloading(self, at: int, change: Callable[[], object]) -> None:
        """Makes a change, and waits until replica `at` has taken it up."""

        def reloads() -> int:
            return len(re.findall(r"\breloaded\b", self.replicas[at].log()))

        before = reloads()
        change()
        wait_until(lambda: reloads() > before, f"replica {at + 1} to reload")

    def processes(self, user: str) -> list[int]:
        """Returns the stdio servers that the replicas run for `user`."""
        found = []
        for replica in self.replicas:
            for thread in Path(f"/proc/{replica.pid}/task").iterdir():
                with suppress(OSError):
                    found += (thread / "children").read_text().split()
        return [int(pid) for pid in found if f"SEATGATE_USER={user}" in _environment(int(pid))]


@pytest.fixture
def team(redis: Redis, tmp_path: Path) -> Iterator[Team]:
    """A deployment that is not yet configured or started."""
    replicas = [Gateway(tmp_path / f"replica-{number}") for number in (1, 2)]
    with Issuer() as issuer, Notes() as notes, Balancer([each.port for each in replicas]) as front:
        try:
            yield Team(replicas, front.url, redis, issuer, notes)
            assert [each.stop() for each in replicas] == [0, 0]
        finally:
            for each in replicas:
                each.kill()


def is_running(pid: int) -> bool:
    """Tells whether a process still runs. One that only waits to be reaped does not."""
    return bool(_environment(pid))


def _environment(pid: int) -> list[str]:
    with suppress(OSError):
        return list(filter(None, Path(f"/proc/{pid}/environ").read_text().split("\0")))
    return []


def _json(exchange: Exchange, body: object, status: int = 200, **headers: str) -> None:
    exchange.reply(status, json.dumps(body), "application/json", **headers)


def _encode(data: bytes) -> str:
    return urlsafe_b64encode(data).decode().rstrip("=")


def _decode(text: str) -> bytes:
    return urlsafe_b64decode(f"{text}==")
