"""The official SDKs' own providers get tokens by client credentials and by identity assertions."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest

from support import docs, go_sdk, install, official_clients, process, python_sdk
from support.gateway import Gateway, binary
from support.identity_assertions import AssertingProvider, SigningKey
from support.keycloak_realm import CLIENT_SECRET
from support.signing_in import configure

#: The flows for which each SDK has a provider.
FLOWS = {
    "python": ["secret", "key", "identity-assertion"],
    "typescript-v1": ["secret", "key"],
    "typescript-v2": ["secret", "key", "identity-assertion"],
    "go": ["secret", "identity-assertion"],
}
#: For each flow, the client's id and the user that the server must see.
CALLERS = {
    "secret": ("nightly", "seat:nightly"),
    "key": ("reports", "seat:reports"),
    "identity-assertion": ("editor", "alice"),
}
CLIENTS = """
[[sign_in.client]]
id = "reports"
jwks_file = "reports.jwks"

[[sign_in.client]]
id = "editor"
secret_file = "sign-in.secret"
"""


@dataclass
class Deployment:
    gateway: Gateway
    provider: AssertingProvider
    key: SigningKey


@pytest.fixture(scope="module")
def deployment(tmp_path_factory, whoami_server):
    gateway, key = Gateway(tmp_path_factory.mktemp("gateway")), SigningKey()
    (gateway.directory / "reports.jwks").write_text(key.key_set())
    with AssertingProvider() as provider:
        parts = [whoami_server.route(), provider.source(), '[seats]\nuser_prefix = "seat:"']
        configure(gateway, "seatgate", *parts, keys=CLIENTS).mint("nightly", "reports")
        with gateway:
            yield Deployment(gateway, provider, key)


def command(sdk: str, directory: Path) -> list[str | Path]:
    if sdk == "go":
        return [go_sdk.program("machine")]
    if sdk == "python":
        return [python_sdk.python(), install.SCRIPTS / "machine_client.py"]
    packages = install.npm("typescript-clients", *official_clients.PACKAGES)
    script = install.node_script(install.SCRIPTS / "machine_client.mjs", packages, directory)
    return [*script, sdk.removeprefix("typescript-")]


@pytest.mark.parametrize(("sdk", "flow"), [(sdk, flow) for sdk in FLOWS for flow in FLOWS[sdk]])
def test_an_sdks_provider_gets_a_token_and_calls_a_tool(deployment, tmp_path, sdk, flow):
    gateway = deployment.gateway
    client, user = CALLERS[flow]
    seat_token = gateway.token_file("nightly").read_text().strip()
    env = {
        "CLIENT_SECRET": seat_token if flow == "secret" else CLIENT_SECRET,
        "CLIENT_KEY": deployment.key.pem(),
        "ID_TOKEN": "id-token-of-alice",
    }
    arguments = [flow, f"{gateway.url}/mcp", gateway.url, deployment.provider.url, client]
    done = process.run([*command(sdk, tmp_path), *arguments], tmp_path, env=env)
    headers = json.loads(json.loads(done.stdout)["content"][0]["text"])["headers"]
    assert headers["x-auth-user"] == user
    assert "x-auth-actor" not in headers
    if flow == "identity-assertion":
        assert headers["x-auth-client"] == client


def test_the_guide_gets_a_token(deployment):
    gateway = deployment.gateway
    steps = docs.block("extensions.md", "## Client credentials", "sh")
    script = docs.localised(steps, {"https://mcp.example.com": gateway.url})
    env = {"PATH": f"{binary().parent}:{os.environ['PATH']}"}
    reply = json.loads(process.run(["sh", "-ec", script], gateway.directory, env=env).stdout)
    headers = {"authorization": f"Bearer {reply['access_token']}"}
    caller = httpx.get(f"{gateway.url}/mcp/whoami", headers=headers, trust_env=False).json()
    assert caller["userId"] == "seat:billing"
