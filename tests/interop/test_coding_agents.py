"""Real clients start `connect` from the entry that `seat config` prints, with no network."""

import pytest

from support import go_sdk
from support.coding_agents import AGENTS
from support.gateway import SEATS, Gateway
from support.go_sdk import GoServer
from support.network import only_loopback


@pytest.fixture(params=AGENTS, ids=lambda agent: agent.name)
def agent(request, tmp_path):
    return request.param(tmp_path / "home")


@pytest.fixture
def offline(agent):
    go_sdk.program("server")
    with only_loopback():
        yield


@pytest.fixture
def server(offline, tmp_path):
    with GoServer(tmp_path / "server", "sessions") as server:
        yield server


@pytest.fixture
def gateway(server, tmp_path):
    # The space is for a client that would split the entry's paths.
    gateway = Gateway(tmp_path / "the gateway").configure(server.route(), SEATS)
    gateway.mint("alice")
    with gateway:
        yield gateway


def entry(gateway, agent):
    return gateway.run("seat", "config", "alice", "--client", agent.name).stdout


def test_the_server_sees_the_seat_and_never_its_token(agent, gateway, server):
    assert agent.connects(entry(gateway, agent), "seatgate-alice")

    requests = server.requests()
    assert "initialize" in [each["method"] for each in requests]
    stamps = {(r["headers"]["x-auth-user"], r["headers"]["x-auth-source"]) for r in requests}
    assert stamps == {("alice", "seat-token")}
    assert gateway.token_file("alice").read_text().strip() not in server.log()


def test_a_revoked_seat_shows_as_a_failure(agent, gateway, server):
    configured = entry(gateway, agent)
    gateway.stop()
    token = gateway.token_file("alice").read_text()
    gateway.run("seat", "revoke", "alice")
    gateway.token_file("alice").write_text(token)
    gateway.start()

    assert not agent.connects(configured, "seatgate-alice")
    assert server.requests() == []
