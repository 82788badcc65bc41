"""A person at Keycloak gives agents a part of their access to the real Memory Core."""

import json
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from support import docs, process
from support.chromium import Tab
from support.gateway import SEATS, Gateway, binary
from support.keycloak import Keycloak
from support.keycloak_realm import CLIENT_SECRET, User
from support.mcp_client import McpClient, refusal_of, result_of
from support.memory_core import MemoryCore
from support.pages import shows
from support.process import Process, wait_until
from support.redis import Redis
from support.signing_in import configure

READ_ONLY = ["get_message", "list_messages", "list_permissions"]
SUB_AGENTS = 20


def serve(gateway: Gateway, keycloak: Keycloak, core: MemoryCore, keys: str = "") -> User:
    """Starts the gateway with the guide's `[agents]`, and returns a new person."""
    realm = keycloak.realm
    callback = f"{gateway.url}/oauth/callback"
    application = realm.add_client("seatgate", callback, secret=CLIENT_SECRET)
    parts = [core.route(), f'[[oidc]]\nissuer = "{realm.issuer}"', '[audit]\npath = "audit.jsonl"']
    agents = docs.block("agents.md", "## Turn it on", "toml")
    configure(gateway, application, *parts, agents, keys=keys).start()
    return realm.add_user("alice")


def delegate(gateway: Gateway, token_file: Path, name: str, *tools: str) -> str:
    argv: list[str | Path] = [binary(), "delegate", f"{gateway.url}/mcp", "--name", name]
    argv += ["--token-file", token_file, *(f"--tool={tool}" for tool in tools)]
    return process.run(argv, gateway.directory).stdout.strip()


def test_a_read_only_agent_and_its_sub_agents_end_when_the_person_is_disabled(
    gateway: Gateway, keycloak: Keycloak, memory_core: MemoryCore, tab: Tab, tmp_path: Path
) -> None:
    alice = serve(gateway, keycloak, memory_core, 'token_ttl = "2s"')
    url, node = f"{gateway.url}/mcp", f"@{alice.name}"
    tab.open(f"{gateway.url}/oauth/account")
    tab.log_in(alice.name)
    tab.press("New agent token")
    shows(tab, "agent-form", 200, "New agent token for /mcp", "add_message", *READ_ONLY)
    tab.do("fill", "name", "researcher")
    for tool in READ_ONLY:
        tab.do("click", f"input[value={tool}]")
    tab.press("Make token")
    shows(tab, "agent-token", 200, "The token of researcher", "only once")
    entry = json.loads(tab.do("evaluate", "document.getElementById('entry').innerText"))
    [server] = entry["mcpServers"].values()

    agent = McpClient(server["url"], headers=server["headers"]).connect()
    assert agent.data("list_permissions")["identity"] == node
    listed = result_of(agent.request("tools/list"))["tools"]
    assert sorted(tool["name"] for tool in listed) == READ_ONLY
    letter = {"to": node, "subject": "from the agent", "body": "x"}
    assert refusal_of(agent.try_call("add_message", letter)) == (200, "not-delegated")
    persons_own = memory_core.direct(alice.name)
    assert "from the agent" not in json.dumps(persons_own.data("list_messages"))
    persons_own.data("add_message", letter | {"subject": "for the person"})

    token_file = tmp_path / "researcher.token"
    token_file.touch(0o600)
    token_file.write_text(server["headers"]["Authorization"].removeprefix("Bearer "))
    names = [f"reader-{number}" for number in range(SUB_AGENTS)]

    def start(name: str) -> McpClient:
        reader = McpClient(url, delegate(gateway, token_file, name, "list_messages")).connect()
        assert "for the person" in json.dumps(reader.data("list_messages"))
        assert refusal_of(reader.try_call("list_permissions")) == (200, "not-delegated")
        return reader

    with ThreadPoolExecutor(4) as pool:
        readers = list(pool.map(start, names))

    def actors_on_the_trail() -> set[str]:
        text = (gateway.directory / "audit.jsonl").read_text().rpartition("\n")[0]
        calls = [
            it for it in map(json.loads, text.splitlines()) if it.get("tool") == "list_messages"
        ]
        assert {call["caller"] for call in calls} <= {alice.name}
        return {call.get("actor") for call in calls}

    expected = {f"researcher/{name}" for name in names}
    wait_until(lambda: actors_on_the_trail() == expected, "each sub-agent on the trail")
    tab.open(f"{gateway.url}/oauth/account")
    shows(tab, "account-agents", 200, "Your account", "researcher", "list_messages")
    assert "No use recorded" not in tab.text

    with readers[0].listen() as stream:
        assert stream.status_code == 200
        keycloak.realm.disable(alice)
        stream.read()
    refusals = {refusal_of(each.try_call("list_messages")) for each in [agent, *readers]}
    assert refusals == {(401, "revoked-token")}


def test_the_guides_commands_lead_from_a_login_to_a_sub_agent(
    gateway: Gateway, keycloak: Keycloak, memory_core: MemoryCore, tab: Tab, tmp_path: Path
) -> None:
    alice = serve(gateway, keycloak, memory_core)
    steps = [it.text for it in docs.blocks(docs.ROOT / "docs/agents.md") if it.language == "sh"]
    script = docs.localised("".join(steps), {"https://mcp.example.com": gateway.url})
    env = {"PATH": f"{binary().parent}:{os.environ['PATH']}", "BROWSER": "true"}

    def login_page() -> re.Match[str] | None:
        return re.search(r"  (http\S+)\n", shell.log())

    shell = Process("guide", ["sh", "-ec", script], tmp_path / "home", env=env, ready=login_page)
    with shell:
        tab.sign_in(wait_until(login_page, "the login's address")[1], alice.name)
        assert shell.wait() == 0, shell.tail()

    [line] = [line for line in shell.log().splitlines() if '"userId"' in line]
    caller = json.loads(line)
    assert (caller["userId"], caller["actor"]) == (alice.name, "reviewer/linter")
    assert '"reason":"revoked-token"' in shell.log().partition(line)[2]


def test_a_revocation_ends_the_tree_on_another_replica(
    new_gateway: Callable[[], Gateway], memory_core: MemoryCore, redis: Redis, tmp_path: Path
) -> None:
    secret = tmp_path / "gateway.secret"
    secret.touch(0o600)
    secret.write_text("s" * 32)
    one, other = new_gateway(), new_gateway()
    top = f'public_url = "{one.url}"\nstate = "redis"\nsecret_file = "{secret}"'
    seats = SEATS.replace('registry = "registry.json"', "")
    shared = f'[redis]\nurl = "{redis.url}"\ntimeout = "30s"\n[agents]'
    for each in (one, other):
        each.configure(top, memory_core.route(), seats, shared)
    one.mint("ada")
    for each in (one, other):
        each.start()
    parent_file = tmp_path / "parent.token"
    parent_file.touch(0o600)

    for by in ("client", "operator"):
        parent_file.write_text(delegate(one, one.token_file("ada"), "planner"))
        child = McpClient(f"{other.url}/mcp", delegate(other, parent_file, "writer")).connect()
        child.data("add_message", {"to": "@ada", "subject": by, "body": "x"})
        messages = memory_core.direct("ada").data("list_messages")["messages"]
        assert [it["from"] for it in messages if it["subject"] == by] == ["@ada"]

        with child.listen() as stream:
            assert stream.status_code == 200
            if by == "client":
                form = {"token": parent_file.read_text()}
                httpx.post(f"{one.url}/oauth/revoke", data=form, trust_env=False).raise_for_status()
            else:
                one.run("seat", "revoke", "ada")
            revoked = time.monotonic()
            stream.read()
            print(f"the stream ended {time.monotonic() - revoked:.3f} s after the revocation")
        assert refusal_of(child.try_call("list_messages")) == (401, "revoked-token")
