"""Stand-ins for signing in at GitLab and GitHub, written from their documentation.

GitLab: "OAuth 2.0 identity provider API". GitHub: "Authorizing OAuth apps" and "Refreshing user
access tokens", "Delete an app token". Each has one application, whose secret is `CLIENT_SECRET`.
"""

import json
import secrets
import time
import zlib
from abc import ABC, abstractmethod
from base64 import b64decode
from dataclasses import dataclass
from threading import Lock
from urllib.parse import parse_qsl, unquote_plus, urlencode

from support.keycloak_realm import CLIENT_SECRET, PASSWORD
from support.mcp_client import Json
from support.signing_in import challenge_of
from support.web import HTML, Exchange, WebServer

APPLICATION = "0123456789abcdef"
LOGIN_PAGE = f"""{HTML}<form method="post"><label>Username <input name="username"></label>
<label>Password <input name="password" type="password"></label><button>Sign in</button></form>"""

Form = dict[str, str]


@dataclass
class Authorization:
    """What a person agreed to, and its only live tokens."""

    user: str
    asked: Form
    code: str = ""
    access: str = ""
    refresh: str = ""


class Forge(WebServer, ABC):
    """Anyone can log in with `PASSWORD`. Set `callback`, the application's redirect URI, first.

    `refreshes` counts those that succeeded. While `is_down`, everything gets 503.
    """

    authorize_path: str
    token_path: str
    user_path: str
    revoke_path = ""
    #: How many tokens one person can have for one set of scopes. A further one ends the oldest.
    most_tokens: int | None = None

    def __init__(self) -> None:
        super().__init__()
        self.callback, self.secret = "", CLIENT_SECRET
        self.refreshes, self.is_down = 0, False
        self._authorizations: list[Authorization] = []
        self._lock = Lock()

    @abstractmethod
    def source(self) -> str:
        """Returns the gateway's table for this provider; more keys may follow it."""

    def revoke(self, user: str) -> None:
        """Does what a person does by revoking the application in their settings."""
        with self._lock:
            self._authorizations = [each for each in self._authorizations if each.user != user]

    def live_tokens(self, user: str) -> list[str]:
        """Returns a person's access tokens that work, oldest first."""
        return [each.access for each in self._authorizations if each.user == user and each.access]

    def remember(self, authorization: Authorization) -> None:
        """Adds what a person agreed to in an earlier run."""
        self._authorizations.append(authorization)

    def answer(self, exchange: Exchange) -> None:
        path, _, query = exchange.path.partition("?")
        asked, form = dict(parse_qsl(query)), dict(parse_qsl(exchange.body.decode()))
        with self._lock:
            if self.is_down:
                exchange.reply(503, f"{HTML}Down for maintenance")
            elif path == self.authorize_path:
                self._authorize(exchange, asked, form)
            elif (exchange.command, path) == ("POST", self.token_path):
                self._token(exchange, asked | form)
            elif path == self.revoke_path:
                self._revoke(exchange, form)
            elif path != self.user_path:
                _json(exchange, 404, {"message": "Not Found"})
            elif found := self._find("access", exchange.headers.get("authorization", "")[7:]):
                self._user(exchange, found, zlib.crc32(found.user.encode()))
            else:
                _json(exchange, 401, {"message": "Unauthorized"})

    def _authorize(self, exchange: Exchange, asked: Form, form: Form) -> None:
        if (asked.get("client_id"), asked.get("redirect_uri")) != (APPLICATION, self.callback):
            exchange.reply(400, f"{HTML}Unknown application or redirect URI")
        elif form.get("password") != PASSWORD:
            exchange.reply(200, LOGIN_PAGE)
        else:
            code = secrets.token_hex(10)
            self._authorizations.append(Authorization(form["username"], asked, code))
            answer = urlencode({"code": code, "state": asked["state"]})
            exchange.reply(302, location=f"{self.callback}?{answer}")

    def _find(self, kind: str, token: str | None) -> Authorization | None:
        found = (each for each in self._authorizations if token and getattr(each, kind) == token)
        return next(found, None)

    def _spend(self, form: Form) -> Authorization | None:
        """Finds what a code or refresh token is for, and ends it along with the access token."""
        if form.get("grant_type") == "refresh_token":
            found = self._find("refresh", form.get("refresh_token"))
            self.refreshes += found is not None
        elif found := self._find("code", form.get("code")):
            challenge = found.asked.get("code_challenge")
            if challenge and challenge != challenge_of(form.get("code_verifier", "")):
                return None
        if found:
            found.code = found.access = found.refresh = ""
            self._make_room(found)
        return found

    def _make_room(self, new: Authorization) -> None:
        if self.most_tokens is None:
            return
        holder = (new.user, new.asked.get("scope"))
        live = [each for each in self._authorizations if each.access]
        rivals = [each for each in live if (each.user, each.asked.get("scope")) == holder]
        for oldest in rivals[: 1 - self.most_tokens]:
            oldest.access = oldest.refresh = ""

    def _revoke(self, exchange: Exchange, form: Form) -> None:
        """Answers as RFC 7009 says, which GitLab follows."""
        if (form.get("client_id"), form.get("client_secret")) != (APPLICATION, self.secret):
            return _json(exchange, 403, {"error": "unauthorized_client"})
        token = form.get("token")
        if found := self._find("access", token) or self._find("refresh", token):
            found.access = found.refresh = ""
        _json(exchange, 200, {})

    @abstractmethod
    def _token(self, exchange: Exchange, form: Form) -> None: ...

    @abstractmethod
    def _user(self, exchange: Exchange, found: Authorization, number: int) -> None: ...


class GitLab(Forge):
    """Its tokens last two hours, and a refresh ends both old ones."""

    authorize_path, token_path, user_path = "/oauth/authorize", "/oauth/token", "/api/v4/user"
    revoke_path = "/oauth/revoke"

    def source(self) -> str:
        return f'[gitlab]\nurl = "{self.url}"\n'

    def _token(self, exchange: Exchange, form: Form) -> None:
        given = [form.get("client_id"), form.get("client_secret")]
        if basic := exchange.headers.get("authorization", "").removeprefix("Basic "):
            if "client_secret" in form:
                return _json(exchange, 400, {"error": "invalid_request"})
            given = [unquote_plus(part) for part in b64decode(basic).decode().split(":", 1)]
        if given != [APPLICATION, self.secret]:
            return _json(exchange, 401, {"error": "invalid_client"})
        if form.get("grant_type") not in ("authorization_code", "refresh_token"):
            return _json(exchange, 400, {"error": "unsupported_grant_type"})
        if form.get("redirect_uri") != self.callback or not (found := self._spend(form)):
            return _json(exchange, 400, {"error": "invalid_grant"})
        found.access, found.refresh = secrets.token_hex(32), secrets.token_hex(32)
        tokens = {"access_token": found.access, "refresh_token": found.refresh}
        times = {"expires_in": 7200, "created_at": int(time.time())}
        _json(exchange, 200, {**tokens, **times, "token_type": "bearer"})

    def _user(self, exchange: Exchange, found: Authorization, number: int) -> None:
        if not {"read_user", "read_api", "api"} & set(found.asked.get("scope", "").split()):
            return _json(exchange, 403, {"error": "insufficient_scope"})
        user = {"id": number, "username": found.user, "name": found.user.title()}
        _json(exchange, 200, {**user, "state": "active", "locked": False, "bot": False})


class GitHubOAuthApp(Forge):
    """Enterprise Server's paths. Tokens never expire, and a refusal comes with status 200."""

    authorize_path, token_path = "/login/oauth/authorize", "/login/oauth/access_token"
    user_path = "/api/v3/user"
    revoke_path = f"/api/v3/applications/{APPLICATION}/token"
    most_tokens = 10

    def source(self) -> str:
        return f'[github]\nurl = "{self.url}/api/v3"\n'

    def _token(self, exchange: Exchange, form: Form) -> None:
        answer: Json
        if (form.get("client_id"), form.get("client_secret")) != (APPLICATION, self.secret):
            answer = {"error": "incorrect_client_credentials"}
        elif form.get("redirect_uri", self.callback) != self.callback:
            answer = {"error": "redirect_uri_mismatch"}
        elif found := self._spend(form):
            answer = {**self._issue(found), "token_type": "bearer"}
        else:
            answer = {"error": "bad_verification_code" if "code" in form else "bad_refresh_token"}
        if exchange.headers.get("accept") == "application/json":
            _json(exchange, 200, answer)
        else:
            exchange.reply(200, urlencode(answer), "application/x-www-form-urlencoded")

    def _revoke(self, exchange: Exchange, form: Form) -> None:
        given = b64decode(exchange.headers.get("authorization", "").removeprefix("Basic ")).decode()
        found = self._find("access", json.loads(exchange.body).get("access_token"))
        if exchange.command != "DELETE" or given != f"{APPLICATION}:{self.secret}" or not found:
            return _json(exchange, 404, {"message": "Not Found"})
        found.access = found.refresh = ""
        exchange.reply(204)

    def _issue(self, found: Authorization) -> Json:
        found.access = f"gho_{secrets.token_hex(18)}"
        return {"access_token": found.access, "scope": self._scopes(found, ",")}

    def _scopes(self, found: Authorization, separator: str) -> str:
        return separator.join(found.asked.get("scope", "").split())

    def _user(self, exchange: Exchange, found: Authorization, number: int) -> None:
        user = {"id": number, "login": found.user, "name": None, "type": "User"}
        headers = {"x_oauth_scopes": self._scopes(found, ", "), "x_oauth_client_id": APPLICATION}
        exchange.reply(200, json.dumps(user), "application/json", **headers)


class GitHubApp(GitHubOAuthApp):
    """Its tokens have no scopes and last eight hours, and a refresh ends both old ones."""

    def _issue(self, found: Authorization) -> Json:
        found.access, found.refresh = f"ghu_{secrets.token_hex(18)}", f"ghr_{secrets.token_hex(38)}"
        tokens = {"access_token": found.access, "refresh_token": found.refresh, "scope": ""}
        return {**tokens, "expires_in": 28800, "refresh_token_expires_in": 15897600}

    def _scopes(self, found: Authorization, separator: str) -> str:
        return ""


def _json(exchange: Exchange, status: int, body: Json) -> None:
    exchange.reply(status, json.dumps(body), "application/json")
