"""Clients that are given only a URL, and a gateway that signs their people in."""

import hashlib
import json
import re
import secrets
import socket
import time
from base64 import urlsafe_b64encode
from collections.abc import Callable
from pathlib import Path
from select import select

import httpx

from support import install, official_clients, python_sdk
from support.chromium import Tab
from support.gateway import Gateway
from support.keycloak_realm import CLIENT_SECRET
from support.mcp_client import Json
from support.process import PATIENCE, Process, free_port, listening, wait_until

MCP_REMOTE = "mcp-remote@0.18.3"
CLIENTS = ["typescript-v1", "typescript-v2", "python", "mcp-remote"]


def configure(gateway: Gateway, client_id: str, *parts: str, keys: str = "") -> Gateway:
    """Writes `parts`, then `[sign_in]` with these further `keys`. All gateways share one secret."""
    for name, text in {"gateway.secret": "s" * 32, "sign-in.secret": CLIENT_SECRET}.items():
        (gateway.directory / name).touch(0o600)
        (gateway.directory / name).write_text(f"{text}\n")
    table = f'[sign_in]\nclient_id = "{client_id}"\nclient_secret_file = "sign-in.secret"\n{keys}'
    return gateway.configure('secret_file = "gateway.secret"', *parts, table)


class CallFailed(AssertionError):
    """The client raised an exception in place of a result."""


class SigningInClient(Process):
    """One of `CLIENTS`. It connects to Memory Core at `url` on first use, and stays connected."""

    def __init__(self, kind: str, directory: Path, url: str) -> None:
        self._port = free_port()
        argv: list[str | Path]
        if kind == "python":
            script = install.SCRIPTS / "signing_in_client.py"
            argv = [python_sdk.python(), script, url, str(self._port)]
        else:
            packages = install.npm("typescript-clients", *official_clients.PACKAGES)
            script = install.SCRIPTS / "signing_in_client.mjs"
            argv = install.node_script(script, packages, directory)
            argv += ["v2" if kind == "typescript-v2" else "v1", url, str(self._port)]
            argv.append(_mcp_remote() if kind == "mcp-remote" else str(free_port()))
        env = {"BROWSER": "true"}
        super().__init__(kind, argv, directory, env=env, ready=lambda: listening(self._port))

    @property
    def logins(self) -> list[str]:
        """The addresses that the client has asked a person to open."""
        return re.findall(r"^(?:authorize |Please authorize .*\n)(http\S+)\n", self.log(), re.M)

    def sign_in(self, tab: Tab, user: str) -> str:
        """Makes the first call, does the person's part, and returns who Memory Core saw."""
        with self._order() as line:
            self._wait(line, logins=0)
            assert self.logins, f"the client did not ask for a login: {line.recv(4096)!r}"
            tab.sign_in(self.logins[0], user)
            assert tab.status == 200, f"{tab.url} answered {tab.status}: {tab.text}"
            return _identity(line)

    def identity(self) -> str | None:
        """Returns who Memory Core saw, or None if the client asks for a second login."""
        with self._order() as line:
            self._wait(line, logins=1)
            return None if len(self.logins) > 1 else _identity(line)

    def recover(self) -> str | None:
        """As `identity`, but repeats a call that fails, as after an outage.

        The Python client fails every call for five seconds after a refresh that found no server.
        """
        deadline = time.monotonic() + PATIENCE
        while True:
            try:
                return self.identity()
            except CallFailed:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.1)

    def _order(self) -> socket.socket:
        line = socket.create_connection(("127.0.0.1", self._port), PATIENCE)
        line.sendall(b"list_permissions\n")
        return line

    def _wait(self, line: socket.socket, logins: int) -> None:
        wait_until(lambda: len(self.logins) > logins or select([line], [], [], 0)[0], "the client")


class BareClient:
    """A registered client that shows its tokens. `post` takes a path, and a `json` or `data`."""

    def __init__(
        self, base: str, post: Callable[..., httpx.Response], name: str, redirect: str
    ) -> None:
        self._base, self._post, self._redirect = base, post, redirect
        metadata = {"client_name": name, "redirect_uris": [redirect]}
        reply = post("/oauth/register", json={**metadata, "token_endpoint_auth_method": "none"})
        assert reply.status_code == 201, reply.text
        self.id: str = reply.json()["client_id"]
        self._verifier = secrets.token_urlsafe(32)

    def link(self, **changes: str) -> str:
        """Returns an authorization request for the route `/mcp`."""
        asked = {
            "response_type": "code",
            "client_id": self.id,
            "redirect_uri": self._redirect,
            "resource": f"{self._base}/mcp",
            "state": "ours",
            "code_challenge": challenge_of(self._verifier),
            "code_challenge_method": "S256",
        }
        return str(httpx.URL(f"{self._base}/oauth/authorize", params=asked | changes))

    def sign_in(self, tab: Tab, user: str) -> Json:
        """Runs the whole flow, and returns the tokens."""
        tab.sign_in(self.link(), user)
        return self.redeem(tab)

    def redeem(self, tab: Tab) -> Json:
        """Returns the tokens for the code that `tab` came back with."""
        assert tab.url.startswith(self._redirect), f"{tab.url}: {tab.text}"
        answer = httpx.URL(tab.url).params
        assert (answer["state"], answer["iss"]) == ("ours", self._base)
        proof = {"code_verifier": self._verifier, "redirect_uri": self._redirect}
        reply = self.send("token", grant_type="authorization_code", code=answer["code"], **proof)
        assert reply.status_code == 200, reply.text
        tokens: Json = reply.json()
        return tokens

    def refresh(self, tokens: Json) -> httpx.Response:
        return self.send("token", grant_type="refresh_token", refresh_token=tokens["refresh_token"])

    def send(self, endpoint: str, **form: str) -> httpx.Response:
        """Posts a form to `token` or `revoke`, and returns the reply, whatever it is."""
        return self._post(f"/oauth/{endpoint}", data={"client_id": self.id, **form})


def poster(url: str) -> Callable[..., httpx.Response]:
    """Returns a `post` for `BareClient` that reaches the gateway at `url`."""
    limits = httpx.Limits(max_keepalive_connections=0)
    return httpx.Client(
        base_url=url, timeout=PATIENCE, trust_env=False, verify=False, limits=limits
    ).post


def challenge_of(verifier: str) -> str:
    """Returns PKCE's S256 challenge."""
    return urlsafe_b64encode(hashlib.sha256(verifier.encode()).digest()).decode().rstrip("=")


def _mcp_remote() -> Path:
    return install.npm("mcp-remote", MCP_REMOTE) / "node_modules/mcp-remote/dist/proxy.js"


def _identity(line: socket.socket) -> str:
    result = json.loads(line.makefile().readline())
    if "exception" in result:
        raise CallFailed(result["exception"])
    assert not result.get("isError"), result
    identity: str = json.loads(result["content"][0]["text"])["identity"]
    return identity
