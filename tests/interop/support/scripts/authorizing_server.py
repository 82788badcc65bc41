"""An MCP server on the official Python SDK, with the SDK's authorization server beside it.

Its arguments are a loopback port and the seconds after which clients should refresh. The Nth
authorization is for `account-N`. Each refresh token is good once, and is printed when it is sent.
While the file `hold` exists, a refresh spends its token and does not answer.
"""

import asyncio
import itertools
import secrets
import sys
import time
from pathlib import Path
from typing import Any

from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import (
    AccessToken,
    AuthorizationCode,
    AuthorizationParams,
    RefreshToken,
    construct_redirect_uri,
)
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions, RevocationOptions
from mcp.server.mcpserver import MCPServer
from mcp.shared.auth import OAuthClientInformationFull as Client
from mcp.shared.auth import OAuthToken

PORT, LIFETIME = map(int, sys.argv[1:])
URL = f"http://127.0.0.1:{PORT}"
#: For each code and token, the account that it is for.
accounts: dict[str, str] = {}


class Provider:
    def __init__(self) -> None:
        self.clients: dict[str, Client] = {}
        self.codes: dict[str, AuthorizationCode] = {}
        self.access: dict[str, AccessToken] = {}
        self.refresh: dict[str, RefreshToken] = {}
        self.numbers = itertools.count(1)

    async def get_client(self, client_id: str) -> Client | None:
        return self.clients.get(client_id)

    async def register_client(self, client: Client) -> None:
        self.clients[client.client_id] = client

    async def authorize(self, client: Client, params: AuthorizationParams) -> str:
        code = secrets.token_hex(16)
        accounts[code] = f"account-{next(self.numbers)}"
        self.codes[code] = AuthorizationCode(
            code=code,
            client_id=client.client_id,
            expires_at=time.time() + 300,
            **params.model_dump(exclude={"state"}),
        )
        back: str = construct_redirect_uri(str(params.redirect_uri), code=code, state=params.state)
        return back

    async def load_authorization_code(self, _: Client, code: str) -> AuthorizationCode | None:
        return self.codes.pop(code, None)

    async def exchange_authorization_code(
        self, client: Client, code: AuthorizationCode
    ) -> OAuthToken:
        assert code.resource == f"{URL}/mcp"
        return self.issue(client, accounts[code.code], code.scopes)

    async def load_refresh_token(self, _: Client, token: str) -> RefreshToken | None:
        print(f"refresh {token}", flush=True)
        return self.refresh.pop(token, None)

    async def exchange_refresh_token(
        self, client: Client, token: RefreshToken, scopes: list[str]
    ) -> OAuthToken:
        while Path("hold").exists():
            print(f"holding {token.token}", flush=True)
            await asyncio.sleep(0.2)
        return self.issue(client, accounts[token.token], scopes)

    async def load_access_token(self, token: str) -> AccessToken | None:
        return self.access.get(token)

    async def revoke_token(self, token: AccessToken | RefreshToken) -> None:
        print(f"revoked {accounts[token.token]}", flush=True)

    def issue(self, client: Client, account: str, scopes: list[str]) -> OAuthToken:
        access, refresh = secrets.token_hex(16), secrets.token_hex(16)
        accounts[access] = accounts[refresh] = account
        facts: dict[str, Any] = {"client_id": client.client_id, "scopes": scopes}
        self.access[access] = AccessToken(token=access, resource=f"{URL}/mcp", **facts)
        self.refresh[refresh] = RefreshToken(token=refresh, **facts)
        return OAuthToken(access_token=access, refresh_token=refresh, expires_in=LIFETIME)


settings = AuthSettings(
    issuer_url=URL,
    resource_server_url=f"{URL}/mcp",
    required_scopes=["notes"],
    validate_token_resource=True,
    client_registration_options=ClientRegistrationOptions(enabled=True, valid_scopes=["notes"]),
    revocation_options=RevocationOptions(enabled=True),
)
server = MCPServer("authorizing", auth_server_provider=Provider(), auth=settings)


@server.tool()
def account() -> dict[str, Any]:
    """Returns the account whose token the request has."""
    token = get_access_token()
    assert token
    return {"login": accounts[token.token]}


server.run(transport="streamable-http", host="127.0.0.1", port=PORT)
