"""The real `oidc-provider`, a certified OpenID provider, and a browser that consents at it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, Self

import httpx
import pytest

from support import install
from support.browser import Form
from support.certificates import Certificates
from support.process import PATIENCE, Process, free_port, listening

PACKAGE = "oidc-provider@9.16.1"

#: The scopes that every resource has.
SCOPES = ["mcp:tools", "mcp:admin"]
#: Clients with the client-credentials grant. Their JWTs have the client's id as `sub`.
AGENTS = ["agent", "other-agent"]
#: The confidential client that a gateway introspects as.
GATEWAY_CLIENT = "gateway"
#: A public native client: authorization code with PKCE, refresh tokens and the device flow.
#: It may be redirected to `/callback` or `/` on any loopback port.
LOGIN_CLIENT = "login"
#: The secret of every confidential client. Its punctuation checks that callers form-encode it.
CLIENT_SECRET = "test: secret+/%="


class OidcProvider(Process):
    """An issuer at `issuer`, with dynamic registration. Any user name signs in.

    A person's tokens have `preferred_username` NAME and `sub` `id-NAME`. A request without
    `resource` gets a token for `default_resource`, if given. Grants and opaque tokens live in
    memory, so a restart forgets them; signing keys stay.
    """

    def __init__(self, directory: Path, *, default_resource: str | None = None) -> None:
        port = free_port()
        self.issuer = f"http://127.0.0.1:{port}"
        self._resources: dict[str, dict[str, str | int]] = {}
        self._settings = {
            "port": port,
            "keys": ["first"],
            "clients": _clients(),
            "scopes": SCOPES,
            "resources": self._resources,
            "defaultResource": default_resource,
        }
        self._file = directory / "settings.json"
        packages = install.npm("oidc-provider", PACKAGE)
        command = install.node_script(install.SCRIPTS / "oidc_provider.mjs", packages, directory)
        super().__init__(
            "oidc-provider", [*command, self._file], directory, ready=lambda: listening(port)
        )
        self.client_secret_file = directory / "client.secret"
        self.client_secret_file.write_text(f"{CLIENT_SECRET}\n")
        self._save()

    def source(self, name: str = "oidc", *, introspect: bool = False) -> str:
        """Returns the gateway's `[[oidc]]` entry for this issuer; more keys may follow it."""
        entry = f'[[oidc]]\nname = "{name}"\nissuer = "{self.issuer}"\n'
        if introspect:
            entry += f'client_id = "{GATEWAY_CLIENT}"\n'
            entry += f'client_secret_file = "{self.client_secret_file}"\n'
        return entry

    def issue_for(
        self, resource: str, format: Literal["jwt", "opaque"] = "jwt", *, lifetime: int = 600
    ) -> None:
        """Sets the kind of access token that `resource` gets from now on, and its seconds."""
        self._resources[resource] = {"format": format, "lifetime": lifetime}
        self._save()

    def token(self, resource: str, client: str = AGENTS[0], scope: str = SCOPES[0]) -> str:
        """Returns a new access token from the client-credentials grant."""
        form = {"grant_type": "client_credentials", "resource": resource, "scope": scope}
        token: str = self.post("/token", client, form).json()["access_token"]
        return token

    def revoke(self, token: str, client: str = AGENTS[0]) -> None:
        """Revokes an opaque or refresh token, as the client that it was issued to."""
        self.post("/token/revocation", client, {"token": token})

    def post(self, path: str, client: str, form: dict[str, str]) -> httpx.Response:
        """Posts a form as one of the clients, and expects success."""
        form = {"client_id": client, **form}
        if client != LOGIN_CLIENT:
            form["client_secret"] = CLIENT_SECRET
        reply = httpx.post(self.issuer + path, data=form, timeout=PATIENCE, trust_env=False)
        assert reply.is_success, f"{path} answered {reply.status_code}: {reply.text}"
        return reply

    def serve_pods(self, host: str, certificates: Certificates, redirect: str) -> None:
        """Moves the issuer to HTTPS on a node's address, and lets the gateway sign people in."""
        self.issuer = self.issuer.replace("http://127.0.0.1", f"https://{host}")
        pem = {"cert": certificates.certificate.read_text(), "key": certificates.key.read_text()}
        self._settings["tls"] = {"host": host, **pem}
        application = {"client_id": "seatgate", "client_secret": CLIENT_SECRET}
        flows = {
            "grant_types": ["authorization_code", "refresh_token"],
            "redirect_uris": [redirect],
        }
        self._settings["clients"] = [application | flows]
        self._save()

    def restart_with_keys(self, *names: str) -> Self:
        """Restarts, publishing these keys and signing with the first. It begins with `first`."""
        self._settings["keys"] = list(names)
        self._save()
        return self.restart()

    def consent(self, url: str, user: str, *, user_code: str = "", deny: bool = False) -> str:
        """Acts as a person's browser: opens `url`, signs in as `user`, and agrees or denies.

        `url` is an authorization request or a device flow's verification address. Returns the
        address that the browser is sent to, without opening it, or else that of the last page.
        """
        with httpx.Client(timeout=PATIENCE, trust_env=False) as browser:
            page = browser.get(url)
            for _ in range(20):
                if page.next_request:
                    if not str(page.next_request.url).startswith(f"{self.issuer}/"):
                        return page.headers["location"]
                    page = browser.send(page.next_request)
                    continue
                assert page.is_success, f"{page.url} answered {page.status_code}: {page.text}"
                form = Form(page.text)
                if form.action is None or "request was interrupted" in page.text:
                    return str(page.url)
                if deny and form.fields.get("prompt") == "consent":
                    page = browser.get(f"{page.url}/abort")
                    continue
                typed = {"login": f"id-{user}", "password": "any", "user_code": user_code}
                filled = {name: value or typed[name] for name, value in form.fields.items()}
                page = browser.post(page.url.join(form.action), data=filled)
        raise AssertionError(f"signing in never ended; the last page was {page.text}")

    def requests(self, path: str) -> list[str]:
        """Returns `METHOD STATUS [GRANT_TYPE]` for each request to `path` so far."""
        prefix = f"request {path} "
        return [line[len(prefix) :] for line in self.log().splitlines() if line.startswith(prefix)]

    def _save(self) -> None:
        # Replaced in one step, because the running provider reads it.
        draft = self._file.with_suffix(".new")
        draft.write_text(json.dumps(self._settings))
        draft.replace(self._file)


@pytest.fixture
def oidc_provider(tmp_path: Path) -> Iterator[OidcProvider]:
    """A provider of the test's own, which issues ten-minute JWTs for any resource."""
    with OidcProvider(tmp_path / "oidc-provider") as provider:
        yield provider


def _clients() -> list[dict[str, object]]:
    confidential = {"client_secret": CLIENT_SECRET, "redirect_uris": [], "response_types": []}
    machine: dict[str, object] = {"grant_types": ["client_credentials"], **confidential}
    device_code = "urn:ietf:params:oauth:grant-type:device_code"
    return [
        *({"client_id": name, **machine} for name in AGENTS),
        {"client_id": GATEWAY_CLIENT, "grant_types": [], **confidential},
        {
            "client_id": LOGIN_CLIENT,
            "application_type": "native",
            "token_endpoint_auth_method": "none",
            "grant_types": ["authorization_code", "refresh_token", device_code],
            "redirect_uris": [
                f"http://{host}{path}"
                for host in ("127.0.0.1", "localhost")
                for path in ("/callback", "/")
            ],
        },
    ]
