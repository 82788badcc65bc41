"""Rules in front of real servers: Memory Core with Chroma, and the Python SDK's example server."""

import json
import re
from pathlib import Path

import pytest

from support.conformance import Checks, assert_conforms
from support.gateway import SEATS
from support.mcp_client import LEGACY, MODERN, McpClient, messages_of, refusal_of, result_of
from support.memory_core import with_memories
from support.process import wait_until

EXAMPLE = Path(__file__).parents[2] / "examples/memory-core/seatgate.toml"
SECRET = "the vault code is 4711"
NO_LEGACY = """
[[route.rule]]
effect = "allow"

[[route.rule]]
effect = "deny"
when = 'has(args.memorySharing) && args.memorySharing == "legacy"'
"""


def test_the_example_keeps_memories_apart_and_a_rule_narrows_a_shared_route(new_gateway, tmp_path):
    with with_memories(tmp_path / "core") as core:
        config = EXAMPLE.read_text().replace("http://127.0.0.1:3001/mcp", core.url)
        config = re.sub(r"(?m)^listen = .*$", "", config)
        example = new_gateway().configure(config)
        team = new_gateway().configure(core.route(), 'tenants = "shared"', NO_LEGACY, SEATS)
        tokens, team_tokens = example.mint("alice", "bob"), team.mint("bob")
        alice = McpClient(f"{example.start().url}/mcp", tokens["alice"]).connect()
        bob = McpClient(f"{example.url}/mcp", tokens["bob"]).connect()
        teammate = McpClient(f"{team.start().url}/mcp", team_tokens["bob"]).connect()

        def finds(client, **arguments):
            query = {"query": "vault code", "nResults": 5, **arguments}
            return SECRET in json.dumps(client.call("query_raw_memories", query))

        alice.data("add_memory", {"prompt": "code?", "thought": "recall", "response": SECRET})
        wait_until(lambda: finds(alice), "Alice's memory to be indexed")
        assert not finds(bob)
        assert not finds(bob, memorySharing="team")
        assert finds(teammate)

        reply = teammate.try_call("query_raw_memories", {"query": "x", "memorySharing": "legacy"})
        assert refusal_of(reply) == (200, "denied-by-policy")
        reply = teammate.try_call("query_raw_memories", {"query": "x", "MemorySharing": "legacy"})
        assert refusal_of(reply) == (400, "malformed-message")
        listed = [result_of(each.request("tools/list")) for each in [teammate, core.direct("bob")]]
        assert listed[0]["tools"] == listed[1]["tools"]


def test_an_allow_all_rule_changes_no_conformance_check(gateway, direct_checks: Checks):
    assert_conforms(gateway, direct_checks, route='[[route.rule]]\neffect = "allow"')


@pytest.mark.parametrize("revision", [LEGACY, MODERN])
def test_a_real_servers_lists_show_only_what_may_be_used(gateway, everything_server, revision):
    route = f"""
        [[route]]
        path = "/mcp"
        upstream = "{everything_server.url}"

        [[route.rule]]
        effect = "allow"
        tools = ["test_simple_text"]
        prompts = ["test_simple_prompt"]
        resources = ["test://static-text", "test://template/7/*"]
    """
    token = gateway.configure(route, SEATS).mint("alice")["alice"]
    alice = McpClient(f"{gateway.start().url}/mcp", token, revision=revision)
    if revision == LEGACY:
        alice.connect()

    for method, array, key, expected in [
        ("tools/list", "tools", "name", "test_simple_text"),
        ("prompts/list", "prompts", "name", "test_simple_prompt"),
        ("resources/list", "resources", "uri", "test://static-text"),
        (
            "resources/templates/list",
            "resourceTemplates",
            "uriTemplate",
            "test://template/{id}/data",
        ),
    ]:
        result = result_of(alice.request(method))
        assert [entry[key] for entry in result[array]] == [expected]
        assert result.get("cacheScope") == ("private" if revision == MODERN else None)

    assert not alice.call("test_simple_text").get("isError")
    assert refusal_of(alice.try_call("test_image_content")) == (200, "denied-by-policy")
    assert result_of(alice.request("resources/read", {"uri": "test://template/7/data"}))["contents"]
    other = alice.request("resources/read", {"uri": "test://template/8/data"})
    assert refusal_of(other) == (403, "denied-by-policy")


def test_a_list_that_a_real_server_replays_is_filtered(gateway, everything_server):
    route = f'[[route]]\npath = "/mcp"\nupstream = "{everything_server.url}"'
    rule = '[[route.rule]]\neffect = "allow"\ntools = ["test_simple_text"]'
    token = gateway.configure(route, rule, SEATS).mint("alice")["alice"]
    alice = McpClient(f"{gateway.start().url}/mcp", token).connect()

    first = alice.request("tools/list")
    alice.headers["Last-Event-ID"] = re.findall(r"(?m)^id: (\S+)", first.text)[0]
    with alice.listen() as stream:
        data = next(line for line in stream.iter_lines() if '"result"' in line)
    replayed = json.loads(data.removeprefix("data:"))
    assert replayed == messages_of(first)[0]
    assert [tool["name"] for tool in replayed["result"]["tools"]] == ["test_simple_text"]
