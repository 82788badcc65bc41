"""A gateway with every kind of state, small enough to be set up hundreds of times."""

import json
import re
import secrets
import subprocess
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path
from typing import Self

import httpx

from support import signing_in
from support.browser import Form
from support.forges import APPLICATION, Authorization, GitLab
from support.gateway import Gateway
from support.keycloak_realm import PASSWORD
from support.mcp_client import Json
from support.process import PATIENCE, wait_until
from support.storage import Storage
from support.web import Exchange, WebServer

#: A reply's status, and the gateway's reason if it refused.
Verdict = tuple[int, str | None]

SERVED: Verdict = (200, None)
UNAVAILABLE: Verdict = (503, "store-unavailable")
BLOCKED: Verdict = (403, "user-blocked")
#: What `restore` says when it cannot know what was withdrawn since the backup.
CANNOT_KNOW = "no audit trail covers"

#: The route that acts with each caller's own key. A token for it is `KEYED`, a space and the token.
KEYED = "/keyed"

_REDIRECT = "http://127.0.0.1:7/callback"
_PING = '{"jsonrpc":"2.0","id":1,"method":"ping"}'
#: The gateway answers a ping itself for a caller without a key.
_READ = '{"jsonrpc":"2.0","id":1,"method":"resources/read","params":{"uri":"note:1"}}'


class _Upstream(WebServer):
    calls = 0

    def answer(self, exchange: Exchange) -> None:
        self.calls += 1
        exchange.reply(200, '{"jsonrpc":"2.0","id":1,"result":{}}', "application/json")


class _Provider(GitLab):
    def personal_token(self, user: str) -> str:
        token = f"glpat-{secrets.token_hex(10)}"
        with self._lock:
            self._authorizations.append(Authorization(user, {"scope": "read_user"}, access=token))
        return token


class Site:
    """A gateway with seats, sign-in at a stand-in for GitLab, and an audit file.

    Seats have the prefix `seat:`. Entering it as a context starts all but the gateway.
    """

    def __init__(
        self,
        directory: Path,
        storage: Storage,
        *,
        takes_keys: bool = False,
        rules: str = "",
        agents: bool = False,
    ) -> None:
        self._rules = rules
        self._has_agents = agents
        self._takes_keys = takes_keys
        self.gateway = Gateway(directory)
        self.storage = storage
        self.trail = directory / "audit.jsonl"
        self.provider = _Provider()
        self.provider.callback = f"{self.gateway.url}/oauth/callback"
        self._upstream = _Upstream()
        self._http = httpx.Client(
            base_url=self.gateway.url,
            timeout=PATIENCE,
            trust_env=False,
            verify=False,
            limits=httpx.Limits(max_keepalive_connections=0),
        )
        self._client: signing_in.BareClient | None = None
        #: How often someone has typed their password at the provider.
        self.logins = 0
        self._browsers: dict[str, httpx.Cookies] = {}
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        for part in (self.provider, self._upstream, self._http):
            self._stack.enter_context(part)
        self._stack.callback(self.gateway.kill)
        self.configure()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def configure(self, *, state: str | None = None, sign_in: str = "") -> None:
        """Gives each store its place by its own key, or else all by `state`."""

        def key(name: str, file: str) -> str:
            return "" if state else f'{name} = "{self.storage.place(file)}"\n'

        keyed = f'[[route]]\npath = "{KEYED}"\nupstream = "{self._upstream.url}/mcp"\n'
        signing_in.configure(
            self.gateway,
            APPLICATION,
            f'state = "{state}"' if state else "",
            key("user_blocks", "blocks.json") + key("user_pins", "pins.sqlite"),
            f'[[route]]\npath = "/mcp"\nupstream = "{self._upstream.url}/mcp"\n{self._rules}',
            keyed + 'upstream_token = { kind = "key" }' if self._takes_keys else "",
            "[agents]" if self._has_agents else "",
            '[audit]\npath = "audit.jsonl"',
            '[seats]\nuser_prefix = "seat:"\n' + key("registry", "registry.json"),
            self.provider.source() + 'allow_anyone = true\ntimeout = "60s"',
            self.storage.table(),
            keys=key("store", "grants.sqlite") + sign_in,
        )

    def run(
        self, line: str, *, check: bool = True, stdin: str = ""
    ) -> subprocess.CompletedProcess[str]:
        """Runs a command, given as one line."""
        return self.gateway.run(*line.split(), check=check, stdin=stdin)

    def events(self) -> list[Json]:
        """Returns the lines that commands have added to the audit file."""
        lines = self.trail.read_text().splitlines() if self.trail.exists() else []
        return [json.loads(line) for line in lines if '"operator":' in line]

    def call(self, token: str, message: str = _PING) -> Verdict:
        """Sends a request, and checks that the upstream saw it only if it was served."""
        before = self._upstream.calls
        path, _, bearer = token.rpartition(" ")
        headers = {"authorization": f"Bearer {bearer}", "content-type": "application/json"}
        with closing(HTTPConnection("127.0.0.1", self.gateway.port, PATIENCE)) as connection:
            connection.request("POST", path or "/mcp", _READ if path else message, headers)
            reply = connection.getresponse()
            reply.read()
        verdict = (reply.status, reply.getheader("x-seatgate-reason"))
        # A call that is cut on its way was admitted first.
        if verdict[1] == "call-interrupted":
            return self.call(token, message)
        assert self._upstream.calls - before == (verdict == SERVED), verdict
        return verdict

    def comes_to(self, token: str, expected: Verdict | int) -> None:
        """Waits until a token gets this verdict, or any with this status."""
        wait_until(
            lambda: expected in (verdict := self.call(token), verdict[0]),
            f"the verdict {expected}",
            30,
        )

    def sign_in(self, user: str) -> Json | None:
        """Connects a client in the person's own browser. Returns None if the gateway refuses."""
        if not self._client:
            self._client = signing_in.BareClient(
                self.gateway.url, self._http.post, "Notes", _REDIRECT
            )
        self._http.cookies = self._browsers.get(user, httpx.Cookies())
        self._browsers[user] = self._http.cookies
        page = self._http.get(self._client.link(state=secrets.token_hex(8)))
        for _ in range(10):
            for cookie in self._http.cookies.jar:
                cookie.secure = False
            if page.has_redirect_location:
                target = page.url.join(page.headers["location"])
                if str(target).startswith(_REDIRECT):
                    return self._redeem(self._client, target.params.get("code"))
                page = self._http.get(target)
            elif page.is_success:
                page = self._submit(page, user)
            else:
                return None
        raise AssertionError(f"signing in never ended; the last page was {page.text}")

    def make_agents_token(self, user: str) -> str | None:
        """Makes a token in the browser in which the person has just signed in, unless refused."""
        self._http.cookies = self._browsers[user]
        page = self._http.get("/oauth/agents", params={"resource": f"{self.gateway.url}/mcp"})
        if not page.is_success:
            return None
        fields = {"name": "nightly", "patterns": "*", "expires_in": "86400"}
        page = self._http.post("/oauth/agents", data=Form(page.text).fields | fields)
        found = re.search(r'id="token">([^<]+)<', page.text)
        return found[1] if found else None

    def delegate(self, parent: str) -> str | None:
        """Returns a delegated token for `/mcp`, or None if the gateway refuses."""
        form = {
            "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
            "subject_token": parent,
            "subject_token_type": "urn:ietf:params:oauth:token-type:access_token",
            "resource": f"{self.gateway.url}/mcp",
            "expires_in": "3600",
        }
        token: str | None = self._http.post("/oauth/token", data=form).json().get("access_token")
        return token

    def revoke_delegated(self, token: str) -> bool:
        return self._http.post("/oauth/revoke", data={"token": token}).is_success

    def refresh(self, tokens: Json) -> httpx.Response:
        assert self._client, "nobody has signed in"
        return self._client.refresh(tokens)

    def sign_out(self, tokens: Json) -> httpx.Response:
        assert self._client, "nobody has signed in"
        return self._client.send("revoke", token=tokens["refresh_token"])

    def _submit(self, page: httpx.Response, user: str) -> httpx.Response:
        """Logs in on the provider's page, or consents on the gateway's."""
        if str(page.url).startswith(self.provider.url + "/"):
            self.logins += 1
            return self._http.post(page.url, data={"username": user, "password": PASSWORD})
        form = Form(page.text)
        assert form.action, page.text
        return self._http.post(form.action, data=form.fields | {"decision": "allow"})

    @staticmethod
    def _redeem(client: signing_in.BareClient, code: str | None) -> Json | None:
        if not code:
            return None
        reply = client.send(
            "token",
            grant_type="authorization_code",
            code=code,
            code_verifier=client._verifier,
            redirect_uri=_REDIRECT,
        )
        return reply.json() if reply.is_success else None
