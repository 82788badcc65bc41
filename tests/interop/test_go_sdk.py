"""The official Go SDK in front of the gateway and behind it."""

import pytest

from support.gateway import SEATS
from support.go_sdk import GoServer
from support.local import Agent
from support.mcp_client import LEGACY, McpClient, refusal_of
from support.official_clients import GO_CLIENTS, PYTHON_CLIENTS, TYPESCRIPT_CLIENTS

NO_RESET = """
[[route.rule]]
effect = "allow"

[[route.rule]]
effect = "deny"
tools = ["reset"]
"""

go_clients = pytest.mark.parametrize("client", GO_CLIENTS, ids=str)


@pytest.fixture(params=["sessions", "stateless"])
def mode(request):
    return request.param


@pytest.fixture
def go_server(mode, tmp_path):
    with GoServer(tmp_path / "server", mode) as server:
        yield server


@pytest.fixture
def url(gateway):
    return f"{gateway.url}/mcp"


def serve(gateway, *route):
    tokens = gateway.configure(*route, SEATS).mint("alice", "bob")
    gateway.start()
    return tokens


@go_clients
def test_the_client_calls_a_python_server(client, gateway, url, whoami_server, tmp_path):
    token = serve(gateway, whoami_server.route())["alice"]

    report = client.call(tmp_path, url, "whoami", token)

    assert report["tools"] == ["whoami"]
    seen = report["result"]["structuredContent"]
    assert (seen["revision"], seen["headers"]["x-auth-user"]) == (client.revision, "alice")
    assert token not in str(seen)


@go_clients
def test_the_client_calls_memory_core(client, gateway, url, memory_core, tmp_path):
    token = serve(gateway, memory_core.route())["alice"]

    report = client.call(tmp_path, url, "list_permissions", token)

    assert report["result"]["structuredContent"]["identity"] == "@alice"


@pytest.mark.parametrize(
    "client", [*GO_CLIENTS, TYPESCRIPT_CLIENTS[-1], PYTHON_CLIENTS[-1]], ids=str
)
def test_the_server_learns_who_called_and_its_list_is_filtered(
    client, gateway, url, go_server, mode, tmp_path
):
    token = serve(gateway, go_server.route(), NO_RESET)["alice"]

    report = client.call(tmp_path, url, "whoami", token)

    assert report["tools"] == ["whoami"]
    revision = report["result"]["structuredContent"]["revision"]
    assert revision == (client.revision if mode == "stateless" else LEGACY)
    assert {each["headers"]["x-auth-user"] for each in go_server.requests()} == {"alice"}
    assert token not in go_server.log()


@go_clients
@pytest.mark.parametrize("mode", ["stateless"])
@pytest.mark.parametrize(
    ("tool", "arguments", "text"),
    [("whoami", {"USERID": "bob"}, "spoof rejected"), ("reset", {}, "does not allow")],
    ids=["spoof", "rule"],
)
def test_the_client_reads_a_refusal_as_a_tool_error(
    client, tool, arguments, text, gateway, url, go_server, tmp_path
):
    token = serve(gateway, go_server.route(), NO_RESET)["alice"]

    result = client.call(tmp_path, url, tool, token, arguments)["result"]

    assert result["isError"] is True and text in result["content"][0]["text"]
    methods = [each["method"] for each in go_server.requests()]
    assert "tools/list" in methods and "tools/call" not in methods


@pytest.mark.parametrize("mode", ["sessions"])
def test_a_session_of_the_server_is_its_owners_alone(gateway, url, go_server):
    tokens = serve(gateway, go_server.route())
    client = McpClient(url, tokens["alice"]).connect()
    assert client.data("whoami")["headers"]["x-auth-user"] == "alice"
    before = go_server.requests()

    client.token = tokens["bob"]

    assert refusal_of(client.try_call("whoami")) == (404, "unknown-session")
    assert go_server.requests() == before


@pytest.mark.parametrize("mode", ["sessions"])
def test_connect_goes_on_when_the_server_restarts(gateway, url, go_server, tmp_path):
    serve(gateway, go_server.route())
    argv = ["connect", url, "--token-file", gateway.token_file("alice")]
    with Agent(tmp_path, "legacy", *argv) as agent:
        before = agent.headers()
        go_server.restart()
        after = agent.headers()

    assert before["x-auth-user"] == after["x-auth-user"] == "alice"
    assert before["mcp-session-id"] != after["mcp-session-id"]
