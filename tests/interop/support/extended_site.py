"""A `Site` that also issues tokens by client credentials and for identity assertions."""

from typing import Any, Self

from support.identity_assertions import AssertingProvider
from support.keycloak_realm import CLIENT_SECRET
from support.site import Site

_CLIENT = '[[sign_in.client]]\nid = "editor"\nsecret_file = "sign-in.secret"\n'


class ExtendedSite(Site):
    """People from identity assertions have the prefix `sso:`."""

    def __enter__(self) -> Self:
        self._issuer = self._stack.enter_context(AssertingProvider())
        return super().__enter__()

    def configure(self, *, sign_in: str = "", **settings: Any) -> None:
        issuer = self._issuer.source() + 'user_prefix = "sso:"\ntimeout = "60s"\n'
        super().configure(sign_in=f'source = "gitlab"\n{sign_in}\n{_CLIENT}{issuer}', **settings)

    def by_client_credentials(self, seat: str, token: str) -> str | None:
        """Returns a token for `/mcp`, or None if the gateway refuses."""
        return self._token(grant_type="client_credentials", client_id=seat, client_secret=token)

    def by_identity_assertion(self, user: str) -> str | None:
        """Returns a token for `/mcp`, or None if the gateway refuses."""
        url = self.gateway.url
        return self._token(
            grant_type="urn:ietf:params:oauth:grant-type:jwt-bearer",
            assertion=self._issuer.assertion(user, "editor", url, f"{url}/mcp"),
            client_id="editor",
            client_secret=CLIENT_SECRET,
        )

    def _token(self, **form: str) -> str | None:
        reply = self._http.post("/oauth/token", data=form | {"resource": f"{self.gateway.url}/mcp"})
        token: str | None = reply.json().get("access_token")
        return token
