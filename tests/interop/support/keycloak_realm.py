"""One realm of a running Keycloak, as its administrator and its users reach it."""

import hashlib
import secrets
from base64 import urlsafe_b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import httpx

from support.browser import browse
from support.mcp_client import Json
from support.process import PATIENCE

#: The realm file's public client, and the confidential one that a gateway introspects as.
LOGIN_CLIENT, GATEWAY_CLIENT = "mcp-cli", "gateway"
#: The master realm's client that administers every realm.
ADMIN_CLIENT = "interop-admin"
#: The secret of every confidential client. Its punctuation checks that callers form-encode it.
CLIENT_SECRET = "test: secret+/%="
PASSWORD = "test password"

_numbers = count(1)


@dataclass(frozen=True)
class User:
    """A person, whose tokens have `name` as `preferred_username` and `id` as `sub`."""

    name: str
    id: str


class Realm:
    """The realm `name` of the Keycloak at `server`. Its tokens name `issuer`."""

    def __init__(self, server: str, name: str) -> None:
        self.server = server
        self.name = name
        self.issuer = f"{server}/realms/{name}"
        self._http = httpx.Client(
            timeout=PATIENCE,
            trust_env=False,
            verify=False,
            limits=httpx.Limits(max_keepalive_connections=0),
        )

    def create(self, representation: Json) -> None:
        """Imports the realm."""
        self._admin("POST", "", {**representation, "realm": self.name})

    def admin(self, method: str, path: str = "", body: object = None) -> Any:
        """Calls the admin API below this realm. Returns the reply's JSON, or a new thing's id."""
        return self._admin(method, f"/{self.name}{path}", body)

    def add_user(self, stem: str, *, roles: Sequence[str] = (), groups: Sequence[str] = ()) -> User:
        """Adds a person with a name that no other test has. Roles and groups must exist."""
        name = f"{stem}{next(_numbers)}"
        person = {
            "username": name,
            "enabled": True,
            # Keycloak asks for these at sign-in if they are missing.
            "email": f"{name}@example.com",
            "firstName": stem.title(),
            "lastName": "Example",
            "credentials": [{"type": "password", "value": PASSWORD}],
            "groups": list(groups),
        }
        user = User(name, self.admin("POST", "/users", person))
        self.grant(f"/users/{user.id}/role-mappings", roles)
        return user

    def disable(self, user: User) -> None:
        """Turns off a person's account."""
        self.admin("PUT", f"/users/{user.id}", {"enabled": False})

    def add_roles(self, *names: str) -> None:
        """Adds realm roles."""
        for name in names:
            self.admin("POST", "/roles", {"name": name})

    def add_group(self, name: str, *, roles: Sequence[str] = ()) -> None:
        """Adds a group whose members have these realm roles."""
        self.grant(f"/groups/{self.admin('POST', '/groups', {'name': name})}/role-mappings", roles)

    def grant(self, mappings: str, roles: Sequence[str]) -> None:
        """Adds realm roles to the `role-mappings` or `scope-mappings` at a path."""
        if roles:
            found = [self.admin("GET", f"/roles/{name}") for name in roles]
            self.admin("POST", f"{mappings}/realm", found)

    def add_client(
        self, stem: str, redirect_uri: str, *, secret: str | None = None, **settings: object
    ) -> str:
        """Adds a client, public unless it has a secret, and returns its `client_id`.

        It has the realm's default scopes. `settings` are more members of its representation.
        """
        name = f"{stem}{next(_numbers)}"
        client = {"clientId": name, "publicClient": secret is None, "secret": secret}
        self.admin("POST", "/clients", {**client, "redirectUris": [redirect_uri], **settings})
        return name

    def consent(self, url: str, user: User, *, user_code: str = "") -> str:
        """Acts as a person's browser: opens `url`, signs in as `user`, and agrees.

        `url` is an authorization request or a device flow's verification address. Returns the
        address that the browser is sent to, without opening it, or else that of the last page.
        """
        typed = {"username": user.name, "password": PASSWORD, "device_user_code": user_code}
        return browse(url, typed, within=f"{self.issuer}/")

    def sign_in(self, user: User, client: str = LOGIN_CLIENT, scope: str = "openid") -> Json:
        """Runs the code flow of a public client, and returns the token endpoint's reply."""
        verifier = secrets.token_urlsafe(32)
        digest = hashlib.sha256(verifier.encode()).digest()
        common = {"client_id": client, "redirect_uri": "http://127.0.0.1/callback"}
        asked = {
            "response_type": "code",
            "scope": scope,
            "code_challenge": urlsafe_b64encode(digest).decode().rstrip("="),
            "code_challenge_method": "S256",
        }
        request = httpx.URL(f"{self.issuer}/protocol/openid-connect/auth", params=common | asked)
        answer = httpx.URL(self.consent(str(request), user)).params
        assert "code" in answer, answer
        grant = {"grant_type": "authorization_code", "code": answer["code"]}
        tokens: Json = self.post("token", {**common, **grant, "code_verifier": verifier}).json()
        return tokens

    def token(self, user: User, client: str = LOGIN_CLIENT, scope: str = "openid") -> str:
        """Signs a person in, and returns the access token."""
        token: str = self.sign_in(user, client, scope)["access_token"]
        return token

    def post(self, endpoint: str, form: dict[str, str]) -> httpx.Response:
        """Posts a form to an OpenID endpoint, such as `token` or `logout`, and expects success."""
        url = f"{self.issuer}/protocol/openid-connect/{endpoint}"
        return _successful(self._http.post(url, data=form))

    def register(self, metadata: Json, format: str = "openid-connect") -> httpx.Response:
        """Asks to register a client as anyone could, and returns the reply, whatever it is.

        The format `default` is the admin API's.
        """
        return self._http.post(f"{self.issuer}/clients-registrations/{format}", json=metadata)

    def _admin(self, method: str, path: str, body: object) -> Any:
        # A token lasts a minute, and covers only the realms that existed when it was issued.
        form = {"client_id": ADMIN_CLIENT, "client_secret": CLIENT_SECRET}
        url = f"{self.server}/realms/master/protocol/openid-connect/token"
        grant = _successful(self._http.post(url, data={**form, "grant_type": "client_credentials"}))
        headers = {"Authorization": f"Bearer {grant.json()['access_token']}"}
        url = f"{self.server}/admin/realms{path}"
        reply = _successful(self._http.request(method, url, json=body, headers=headers))
        return reply.json() if reply.content else reply.headers.get("location", "").split("/")[-1]


def _successful(reply: httpx.Response) -> httpx.Response:
    assert reply.is_success, f"{reply.url} answered {reply.status_code}: {reply.text}"
    return reply
