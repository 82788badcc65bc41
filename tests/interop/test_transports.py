"""A client cannot tell whether a route's server speaks stdio, SSE or Streamable HTTP."""

import pytest

from support import reference_servers
from support.conformance import SEAT, checks_through
from support.gateway import SEATS
from support.mcp_client import LEGACY
from support.official_clients import PYTHON_CLIENTS, TYPESCRIPT_CLIENTS
from support.python_sdk import EverythingServer, python
from support.stdio_route import stdio_route
from support.tour import tour

#: The conformance checks that pass over HTTP and not through a stdio route.
LOST = {
    # The bridge does not compare `Mcp-Param-*` headers with the arguments. No process sees them.
    "http-custom-header-server-validation/sep-2243-server-reject-invalid-param-chars#1": "FAILURE",
    "http-custom-header-server-validation/sep-2243-server-reject-invalid-param-chars#2": "FAILURE",
    "http-custom-header-server-validation/sep-2243-server-reject-param-mismatch#1": "FAILURE",
    "http-custom-header-server-validation/sep-2243-server-reject-param-mismatch#2": "FAILURE",
    "http-custom-header-server-validation/sep-2243-server-reject-param-mismatch#3": "FAILURE",
    "http-custom-header-server-validation/sep-2243-server-validate-param-match#3": "FAILURE",
    # Its events have no ids, so a stream cannot be resumed.
    "server-sse-polling/server-sse-priming-event#1": "WARNING",
    "server-sse-polling/server-sse-retry-field#1": "WARNING",
    "server-sse-polling/server-sse-disconnect-resume#1": "INFO",
    # It answers a quick call with JSON, which leaves no stream to check.
    "server-sse-multiple-streams/server-sse-streams-functional#1": "INFO",
}


@pytest.fixture(scope="module")
def routes(tmp_path_factory):
    """Routes to `server-everything` at `/http`, `/sse` and `/stdio`."""
    with (
        reference_servers.everything(tmp_path_factory.mktemp("http")) as http,
        reference_servers.everything_over_sse(tmp_path_factory.mktemp("sse")) as sse,
    ):
        stdio = stdio_route(reference_servers.command("everything"), path="/stdio")
        yield [http.route("/http"), sse.route("/sse") + 'transport = "sse"', stdio]


@pytest.mark.parametrize("client", TYPESCRIPT_CLIENTS + PYTHON_CLIENTS, ids=str)
def test_a_client_gets_the_same_results_over_every_transport(client, gateway, routes, tmp_path):
    token = gateway.configure(*routes, SEATS).mint("alice")["alice"]
    gateway.start()
    urls = [f"{gateway.url}/{name}" for name in ("http", "sse", "stdio")]
    http, sse, stdio = reports = tour(client, tmp_path, token, *urls)

    # The server predates 2026-07-28, so only the bridge lets a client stay with that revision.
    assert [each.pop("revision") for each in reports] == [LEGACY, client.revision, client.revision]
    assert sse == stdio
    assert common(stdio) == common(http)

    calls = stdio["calls"]
    assert [name for name, call in calls.items() if call["result"].get("isError")] == ["get-sum"]
    assert calls["trigger-long-running-operation"]["progress"] == [[1, 3], [2, 3], [3, 3]]
    sampling, form = calls["trigger-sampling-request"], calls["trigger-elicitation-request"]
    assert "Say hello" in str(sampling["asked"]) and "Hello ✓" in str(sampling["result"])
    assert form["asked"][0]["required"] == ["name"] and "Name: Ada" in str(form["result"])


# A process stays in the era of its first request, and this server has tools for only one or the
# other. So with a process for each caller, each era is a caller of its own.
@pytest.mark.parametrize(("per", "modern_seat"), [("caller", "modern"), ("session", SEAT)])
def test_the_conformance_suite_loses_only_known_checks_over_stdio(
    per, modern_seat, gateway, direct_checks, tmp_path
):
    command = [python(), "-c", "from mcp_everything_server.server import mcp; mcp.run('stdio')"]
    env = EverythingServer(tmp_path / "server").env
    route = stdio_route(command, env=env, per=per, client_roots=True)
    through = checks_through(gateway, route, modern_seat=modern_seat)
    passing = [key for key, (status, _) in direct_checks.items() if status == "SUCCESS"]
    ends = {key: through.get(key, ("ABSENT", "")) for key in passing}
    lost = {key: end for key, end in ends.items() if end[0] != "SUCCESS"}
    assert {key: status for key, (status, _) in lost.items()} == LOST, lost


def common(report):
    """Returns a report without the members that only one of the two revisions has."""
    resource = without(report["resource"], "ttlMs", "cacheScope")
    tools = [without(tool, "execution") for tool in report["tools"]]
    return {**report, "resource": resource, "tools": tools}


def without(members, *keys):
    return {key: value for key, value in members.items() if key not in keys}
