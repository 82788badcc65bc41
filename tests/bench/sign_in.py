"""Gets one of the gateway's own access tokens, as a client and a person's browser would.

It registers a client, consents, returns from the provider with a code, confirms the account, and redeems the gateway's
code with PKCE. The provider is the backend's GitLab stand-in, which takes any code and says that the person is alice.
"""

import hashlib
import html
import json
import os
import re
import secrets
from urllib.parse import parse_qsl, urlencode, urlsplit

from issuer import b64
from stage import Running, Stage

#: Nothing is sent there: the code is read from the redirect itself.
REDIRECT = "http://127.0.0.1/callback"


def command(stage: Stage, route: str = "") -> list[str]:
    """`route` follows the route's `path`, and by default names the usual upstream."""
    os.chmod(stage.write("sign-in.secret", secrets.token_hex(16)), 0o600)
    route = route or f'upstream = "http://{stage.backend}/mcp"'
    sign_in = '[sign_in]\nclient_id = "bench"\nclient_secret_file = "sign-in.secret"'
    return stage.seatgate_with(f"{route}\n{sign_in}", "gitlab")


class Browser:
    """A person's browser, with its cookies."""

    def __init__(self, gateway: Running) -> None:
        self._gateway, self._origin, self._cookies = gateway, f"http://{gateway.address}", dict[str, str]()

    def visit(self, path: str, body: str | None = None) -> tuple[str, dict[str, str]]:
        """The page, and the query of the address that it redirects to."""
        kind = "json" if body and body.startswith("{") else "x-www-form-urlencoded"
        headers = {"Content-Type": f"application/{kind}", "Origin": self._origin} if body else {"Accept": "text/html"}
        headers["Cookie"] = "; ".join(f"{name}={value}" for name, value in self._cookies.items())
        with self._gateway.connect() as connection:
            connection.request("POST" if body else "GET", path, body, headers)
            response = connection.getresponse()
            page = response.read().decode()
        if response.status >= 400:
            raise SystemExit(f"{path.partition('?')[0]} failed with {response.status}: {page[-1000:]}")
        for cookie in response.headers.get_all("Set-Cookie", []):
            name, _, value = cookie.split(";")[0].partition("=")
            self._cookies[name] = value
        return page, dict(parse_qsl(urlsplit(response.getheader("Location", "")).query))

    def new_request(self, verifier: str) -> tuple[dict[str, str], str]:
        """Registers a client. Returns the parameters that name it, and the path of its consent page."""
        metadata = {"client_name": "bench", "redirect_uris": [REDIRECT], "token_endpoint_auth_method": "none"}
        registration, _ = self.visit("/oauth/register", json.dumps(metadata))
        client = {"client_id": json.loads(registration)["client_id"], "redirect_uri": REDIRECT}
        proof = {"code_challenge": b64(hashlib.sha256(verifier.encode()).digest()), "code_challenge_method": "S256"}
        request = client | proof | {"response_type": "code", "resource": f"{self._origin}/mcp"}
        return client, f"/oauth/authorize?{urlencode(request)}"

    def sign_in(self) -> str:
        """Connects a new client, and returns its access token."""
        verifier = secrets.token_urlsafe(32)
        client, consent = self.new_request(verifier)
        _, to_provider = self._allow(self.visit(consent)[0])
        confirmation, _ = self.visit("/oauth/callback?" + urlencode({"code": "any", "state": to_provider["state"]}))
        _, to_client = self._allow(confirmation)
        if "code" not in to_client:
            # The route wants the person's own key.
            question, _ = self.visit("/oauth/connect/mcp?" + urlencode(to_client))
            _, to_client = self._allow(question, "/oauth/connect/mcp", secret=secrets.token_hex(20))
        redemption = {"grant_type": "authorization_code", "code": to_client["code"], "code_verifier": verifier}
        access: str = json.loads(self.visit("/oauth/token", urlencode(client | redemption))[0])["access_token"]
        if not access.startswith("sga_"):
            raise SystemExit("signing in did not give a token of the gateway's own")
        return access

    def _allow(self, page: str, path: str = "/oauth/authorize", **typed: str) -> tuple[str, dict[str, str]]:
        """Sends the page's form."""
        hidden = re.findall(r'type="hidden" name="([^"]+)" value="([^"]*)"', page)
        fields = {name: html.unescape(value) for name, value in hidden}
        return self.visit(path, urlencode(fields | typed | {"decision": "allow"}))


def token(gateway: Running) -> str:
    return Browser(gateway).sign_in()
