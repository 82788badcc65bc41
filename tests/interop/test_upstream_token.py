"""The real Keycloak exchanges each caller's token, and a backend on PyJWT verifies the new one."""

from urllib.parse import urlsplit

import pytest

from support import install
from support.keycloak_realm import CLIENT_SECRET, GATEWAY_CLIENT
from support.mcp_client import McpClient, refusal_of
from support.process import Process, free_port, listening
from support.stdio_route import stdio_route

BACKEND = "billing"
EXCHANGE = f"""
[route.upstream_token]
kind = "exchange"
audience = "{BACKEND}"
scopes = ["billing"]
"""


@pytest.fixture(scope="module")
def realm(keycloak):
    """The shipped realm, in which the gateway's client may ask for the backend's audience."""
    realm = keycloak.new_realm()
    realm.admin("POST", "/clients", {"clientId": BACKEND, "standardFlowEnabled": False})
    mapper = {
        "name": "backend audience",
        "protocol": "openid-connect",
        "protocolMapper": "oidc-audience-mapper",
        "config": {"included.client.audience": BACKEND, "access.token.claim": "true"},
    }
    scope = {"name": "billing", "protocol": "openid-connect", "protocolMappers": [mapper]}
    scope_id = realm.admin("POST", "/client-scopes", scope)
    (client,) = realm.admin("GET", f"/clients?clientId={GATEWAY_CLIENT}")
    client["attributes"]["standard.token.exchange.enabled"] = "true"
    realm.admin("PUT", f"/clients/{client['id']}", client)
    realm.admin("PUT", f"/clients/{client['id']}/optional-client-scopes/{scope_id}")
    return realm


@pytest.fixture(scope="module")
def command(realm):
    python = install.pip("pyjwt", "pyjwt==2.15.1", "cryptography==51.0.1") / "bin/python"
    return [python, install.SCRIPTS / "verifying_server.py", realm.issuer, BACKEND]


@pytest.fixture(scope="module")
def backend(command, tmp_path_factory):
    """The URL of the backend over HTTP."""
    port, directory = free_port(), tmp_path_factory.mktemp("backend")
    with Process("backend", [*command, str(port)], directory, ready=lambda: listening(port)):
        yield f"http://127.0.0.1:{port}/mcp"


@pytest.fixture
def serve(gateway, keycloak, realm):
    """Serves a route to the realm's people, and returns its URL."""

    def start(route):
        source = f"""
            [[oidc]]
            issuer = "{realm.issuer}"
            client_id = "{GATEWAY_CLIENT}"
            client_secret_env = "CLIENT_SECRET"
            """
        gateway.env["CLIENT_SECRET"] = CLIENT_SECRET
        gateway.move_to(keycloak.gateway_port).configure(route, source).start()
        return f"{gateway.url}/mcp"

    return start


@pytest.mark.parametrize("transport", ["http", "stdio"])
def test_the_backend_gets_a_token_for_itself_in_each_callers_name(
    transport, serve, gateway, realm, backend, command
):
    routes = {
        "http": http_route(backend),
        "stdio": stdio_route(command, ports=[urlsplit(realm.issuer).port])
        + EXCHANGE
        + 'env = "BACKEND_TOKEN"',
    }
    url = serve(routes[transport])
    people = [realm.add_user("alice"), realm.add_user("bob")]
    clients = [McpClient(url, realm.token(person)).connect() for person in people]

    first = [client.data("claims") for client in clients]
    seen = [(claims["sub"], claims["aud"], claims["azp"]) for claims in first]
    assert seen == [(person.id, BACKEND, GATEWAY_CLIENT) for person in people]
    assert [client.data("claims") for client in clients] == first, "each token is used again"
    assert "eyJ" not in gateway.log(), "no JWT is logged"


def test_the_backend_refuses_the_callers_own_token(realm, backend):
    reply = McpClient(backend, realm.token(realm.add_user("alice"))).try_call("claims")
    assert (reply.status_code, reply.json()) == (401, {"error": "InvalidAudienceError"})


def test_a_caller_whose_token_keycloak_will_not_exchange_is_refused(serve, realm, backend):
    url, person = serve(http_route(backend)), realm.add_user("alice")
    client = McpClient(url, realm.token(person))
    # The JWT itself stays good at the gateway.
    realm.disable(person)
    assert refusal_of(client.initialize()) == (403, "no-upstream-token")


def http_route(upstream):
    return f'[[route]]\npath = "/mcp"\nupstream = "{upstream}"\n{EXCHANGE}'
