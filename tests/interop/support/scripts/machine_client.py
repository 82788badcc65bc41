"""Calls `whoami` with the official Python client, which gets its token without a browser.

Arguments: secret, key or identity-assertion; the server's URL; the gateway's and the provider's
issuer; and the client's id. CLIENT_SECRET, CLIENT_KEY and ID_TOKEN hold its credentials.
"""

import asyncio
import os
import sys

import httpx2
from mcp import Client
from mcp.client import oauth
from mcp.client.auth.extensions.client_credentials import SignedJWTParameters
from mcp.client.streamable_http import streamable_http_client

FLOW, URL, ISSUER, PROVIDER, CLIENT_ID = sys.argv[1:]


async def identity_assertion(context: oauth.GrantContext) -> str:
    """Exchanges the person's ID token at their provider, which the SDK leaves to its user."""
    form = {
        "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
        "requested_token_type": "urn:ietf:params:oauth:token-type:id-jag",
        "subject_token": os.environ["ID_TOKEN"],
        "subject_token_type": "urn:ietf:params:oauth:token-type:id_token",
        "audience": context.issuer,
        "resource": context.resource,
        "client_id": CLIENT_ID,
    }
    async with httpx2.AsyncClient() as http:
        reply = await http.post(f"{PROVIDER}/token", data=form)
    return str(reply.json()["access_token"])


def authentication() -> httpx2.Auth:
    secret = os.environ["CLIENT_SECRET"]
    if FLOW == "secret":
        return oauth.ClientCredentialsAuth(
            URL, issuer=ISSUER, client_id=CLIENT_ID, client_secret=secret, scopes=[]
        )
    if FLOW == "key":
        signer = SignedJWTParameters(
            issuer=CLIENT_ID,
            subject=CLIENT_ID,
            signing_key=os.environ["CLIENT_KEY"],
            signing_algorithm="ES256",
        ).create_assertion_provider()
        return oauth.ClientCredentialsAuth(
            URL, issuer=ISSUER, client_id=CLIENT_ID, assertion_provider=signer, scopes=[]
        )
    settings = oauth.ServerSettings(
        client=oauth.RegisteredClient(issuer=ISSUER, client_id=CLIENT_ID, client_secret=secret),
        grant=oauth.jwt_bearer(identity_assertion),
        scopes=[],
    )
    store = oauth.InMemoryOAuthStore()
    app = oauth.OAuthApp("Python client", store=store, server_settings={URL: settings})
    return app.auth(URL, user_id="someone")


async def main() -> None:
    async with (
        httpx2.AsyncClient(auth=authentication(), timeout=120) as http,
        Client(streamable_http_client(URL, http_client=http), mode="auto") as client,
    ):
        reply = await client.call_tool("whoami", {})
    print(reply.model_dump_json(by_alias=True))


asyncio.run(main())
