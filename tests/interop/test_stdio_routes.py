"""Real stdio servers that know one user serve two, each in a process of their own."""

from support import memory_core, reference_servers
from support.gateway import SEATS
from support.mcp_client import MODERN, McpClient, refusal_of
from support.stdio_route import stdio_route


def test_each_seat_has_its_own_lasting_data_in_server_memory(gateway):
    env = {"MEMORY_FILE_PATH": "{home}/memory.jsonl"}
    route = stdio_route(reference_servers.command("memory"), env=env, home="homes")
    tokens = gateway.configure(route, SEATS).mint("alice", "bob")
    gateway.start()
    url = f"{gateway.url}/mcp"
    alice, bob = (McpClient(url, token).connect() for token in tokens.values())

    remember(alice, "alice's plan")
    assert remembered(bob) == []
    remember(bob, "bob's plan")
    bob.data("delete_entities", {"entityNames": ["alice's plan"]})
    assert (remembered(alice), remembered(bob)) == (["alice's plan"], ["bob's plan"])

    bob.session = alice.session
    assert refusal_of(bob.try_call("read_graph")) == (404, "unknown-session")

    gateway.restart()
    assert refusal_of(alice.try_call("read_graph")) == (404, "unknown-session")
    for name, token in tokens.items():
        assert remembered(McpClient(url, token).connect()) == [f"{name}'s plan"]
        assert remembered(McpClient(url, token, revision=MODERN)) == [f"{name}'s plan"]


def test_memory_core_binds_each_seat_to_its_own_identity(gateway, tmp_path):
    core = memory_core.MemoryCore(tmp_path / "memory-core")
    env = {**core.env, "NEO_TRANSPORT": "stdio", "HOME": str(core.directory)}
    keys, folder = 'profile = "memory-core"', str(memory_core.package())
    # Its database is in its own folder, and it logs into its package.
    logs = memory_core.package() / ".neo-ai-data/logs"
    logs.mkdir(parents=True, exist_ok=True)
    write = [str(core.directory), str(logs)]
    route = stdio_route(core.argv, keys=keys, env=env, dir=folder, write=write)
    # Over stdio, Memory Core binds only to a node that exists.
    graph = f'[graph]\npath = "{core.database}"\nauto_provision = ["seats"]'
    tokens = gateway.configure(route, SEATS, graph).mint("alice", "bob")
    gateway.start()
    forged = {"X-Preferred-Username": "mallory"}
    alice, bob = (
        McpClient(f"{gateway.url}/mcp", token, headers=forged).connect()
        for token in tokens.values()
    )

    assert alice.data("list_permissions")["identity"] == "@alice"
    assert bob.data("list_permissions")["identity"] == "@bob"
    sent = alice.data("add_message", {"to": "@bob", "subject": "question", "body": "Ready? ✓"})
    question = bob.data("get_message", {"messageId": sent["messageId"]})
    assert (question["from"], question["to"], question["body"]) == ("@alice", "@bob", "Ready? ✓")


def remember(client, name):
    entity = {"name": name, "entityType": "note", "observations": []}
    client.data("create_entities", {"entities": [entity]})


def remembered(client):
    return [entity["name"] for entity in client.data("read_graph")["entities"]]
