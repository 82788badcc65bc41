"""In front of the real Memory Core and Chroma, one tenant tries every tool on another's ids."""

import json
import re
from pathlib import Path

import httpx
import pytest

from support.gateway import SEATS, Gateway
from support.mcp_client import McpClient, refusal_of, result_of
from support.memory_core import with_memories
from support.process import PATIENCE, wait_until

DOCS = Path(__file__).parents[2] / "docs/memory-core.md"
#: In all that Bob and Carol write, and in nothing that Alice sends.
SECRET = "vault-4711"
SCOPES = ["CAN_READ_INBOX_OF", "CAN_READ_MEMORIES_OF", "CAN_READ_SESSIONS_OF", "CAN_REPLY_TO"]
CROSSES = (200, "crosses-tenants")


@pytest.fixture(scope="module", params=["team", "private"])
def core(request, tmp_path_factory):
    env = {
        "NEO_MEMORY_SHARING_DEFAULT_POLICY": request.param,
        "NEO_MAILBOX_DEFAULT_REPLY_POLICY": "blocked",
    }
    with with_memories(tmp_path_factory.mktemp("core"), env) as server:
        yield server


@pytest.fixture(scope="module")
def connect(core, tmp_path_factory):
    """Opens a session on `/mcp`, which has only the profile, or on `/shared`."""
    gateway = Gateway(tmp_path_factory.mktemp("gateway"))
    gateway.configure(core.route(), core.route("/shared"), 'tenants = "shared"', SEATS)
    tokens = gateway.mint("alice", "bob", "carol", "dave", "erin", "frank")
    with gateway:
        yield lambda name, path="/mcp": McpClient(gateway.url + path, tokens[name]).connect()


def test_every_tool_of_the_server_has_been_judged(core, connect):
    alice = connect("alice")
    served, listed = tools(core.direct("alice")).keys(), tools(alice).keys()
    assert served == tools(connect("alice", "/shared")).keys()
    assert listed == documented("Passed") | documented("Confined")
    assert served - listed == documented("Refused")
    for tool in served - listed:
        for name in tool, f"healthcheck__{tool}":
            reply = alice.try_call(name)
            assert refusal_of(reply) == CROSSES
            assert "not known" not in reply.text, f"{tool} has no verdict"


def test_every_argument_that_the_server_declares_is_known_and_no_other(connect):
    alice = connect("alice")
    for tool, schema in tools(alice).items():
        for argument in schema.get("properties", {}):
            assert "is not known" not in alice.try_call(tool, {argument: None}).text, argument
        reply = alice.try_call(tool, {"observer": {"scope": "all"}})
        assert refusal_of(reply) == CROSSES
        assert "`observer` is not known" in reply.text


def test_no_tool_reaches_another_tenant_by_any_id(core, connect):
    alice, bob, carol = connect("alice"), connect("bob"), connect("carol")
    unguarded = core.direct("bob")
    memories = [remember(bob), remember(bob, sessionId="notes"), remember(unguarded)]
    sessions = [each["sessionId"] for each in memories]
    carol.data("grant_permission", {"to": "@bob", "scope": "CAN_REPLY_TO"})
    mail = {"subject": SECRET, "body": SECRET, "task": {"state": "Submitted", "input": SECRET}}
    sent = bob.data("add_message", {"to": "@carol", **mail})["messageId"]
    received = carol.data("add_message", {"to": "@bob", **mail})["messageId"]
    turn = bob.data("record_turn_presence", {"note": SECRET})
    wake = {"action": "subscribe", "trigger": "SENT_TO_ME", "harnessTarget": "none"}
    subscription = bob.data("manage_wake_subscription", wake)["subscriptionId"]
    wait_until(lambda: len(found(bob)) == 3, "Bob's memories to be indexed")
    summary = summarise(core, sessions[0], "@bob")

    def view():
        return [
            # Without the gateway too, since it reaches no session that lacks a prefix.
            *(unguarded.data("get_session_memories", {"sessionId": each}) for each in sessions),
            *(bob.data("get_session_memories", {"sessionId": each}) for each in sessions),
            *(bob.call("resume_session", {"sessionId": each}) for each in sessions),
            sorted(found(bob)),
            bob.data("query_recent_turns", {"detail": "full", "projection": "private"}),
            bob.data("get_all_summaries"),
            bob.data("query_summaries", {"query": SECRET}),
            bob.data("list_permissions"),
            bob.data("manage_wake_subscription", {"action": "list"}),
            *(each.data("list_messages", {"box": "all"}) for each in (bob, carol)),
            *(bob.data("get_message", {"messageId": each}) for each in (sent, received)),
        ]

    before = view()
    ids = ["bob", "@bob", "AGENT:bob", "AGENT:*", "all", "notes", bob.session, *sessions]
    ids += [sessions[0].removeprefix("@bob:"), memories[0]["id"], summary, sent, received]
    ids += [subscription, turn["id"], turn["turnId"]]
    listed, reached = tools(alice), set()
    # Her own grants show in Bob's `list_permissions` until she revokes them, which sorts later.
    for tool, schema in sorted(listed.items()):
        for arguments in attempts(schema, ids):
            reply = alice.try_call(tool, arguments)
            assert SECRET not in reply.text, (tool, arguments)
            assert "got Submitted" not in reply.text, "the state of Bob's task"
            assert refusal_of(reply) in [(200, None), CROSSES], (tool, arguments)
            if refusal_of(reply) != CROSSES and "invalid_type" not in reply.text:
                reached.add(tool)
    assert reached == listed.keys()
    # Memories are indexed in order, so any that she planted would show by now.
    last = remember(alice, "last")
    wait_until(lambda: texts(alice, last["sessionId"]).count("last"), "Alice's last memory")
    assert view() == before

    # The same calls do find Bob's text where nothing keeps them apart.
    teammate = connect("alice", "/shared")
    for tool, arguments in [
        ("query_raw_memories", {"query": "x", "memorySharing": "team", "sessionId": sessions[0]}),
        ("query_summaries", {"query": "x", "memorySharing": "team"}),
        ("get_node", {"id": sent}),
    ]:
        assert SECRET in json.dumps(teammate.data(tool, arguments)), tool


def test_ordinary_memory_calls_work(connect):
    dave = connect("dave")
    unnamed, named = remember(dave, "first"), remember(dave, "second", sessionId="project")
    assert named["sessionId"] == "@dave:project"

    dave = connect("dave")
    wait_until(lambda: len(found(dave)) == 2, "Dave's memories to be indexed")
    assert texts(dave, unnamed["sessionId"]) == ["first"]
    assert texts(dave, "project") == texts(dave, named["sessionId"]) == ["second"]
    assert found(dave, sessionId="project") == [named["id"]]
    assert dave.data("query_recent_turns")["count"] == 2
    assert dave.data("resume_session", {"sessionId": "project"})["memoryCount"] == 1
    assert dave.data("purge_session", {"sessionId": "project"})["deletedMemories"] == 1
    assert found(dave) == [unnamed["id"]]


def test_memories_from_before_the_prefix_stay_with_their_owner(core, connect):
    old = remember(core.direct("frank"), "old")
    frank = connect("frank")
    assert wait_until(lambda: found(frank), "Frank's memory to be indexed") == [old["id"]]
    assert [turn["id"] for turn in frank.data("query_recent_turns")["turns"]] == [old["id"]]


def test_ordinary_mail_calls_work_once_the_recipient_agrees(connect):
    dave, erin = connect("dave"), connect("erin")
    mail = {"to": "@erin", "subject": "review", "body": "Please", "task": {"state": "Submitted"}}
    assert dave.call("add_message", mail)["isError"]
    wake = {"action": "subscribe", "trigger": "SENT_TO_ME", "harnessTarget": "none"}
    subscription = erin.data("manage_wake_subscription", wake)["subscriptionId"]
    erin.data("grant_permission", {"to": "@dave", "scope": "CAN_REPLY_TO"})

    sent = {"messageId": dave.data("add_message", mail)["messageId"]}
    resync = {"action": "resync", "subscriptionId": subscription}
    assert sent["messageId"] in json.dumps(erin.data("manage_wake_subscription", resync))
    assert erin.data("get_message", sent)["body"] == "Please"
    task = {"taskId": sent["messageId"], "newState": "Working"}
    assert erin.data("transition_task", task)["success"]
    assert erin.data("mark_read", sent)["status"] == "read"
    assert erin.data("archive_message", sent)["status"] == "archived"
    erin.data("add_message", {"to": "@dave", "subject": "done", "body": "Yes"})
    assert [each["from"] for each in dave.data("list_messages")["messages"]] == ["@erin"]
    assert dave.data("delete_message", sent)["retracted"]


def attempts(schema, ids):
    """Yields a tool's arguments with each id in each place, and each choice of an enumeration."""
    choices, properties = {}, schema.get("properties", {})
    for key, kind in properties.items():
        if key == "scope" or "enum" in kind:
            choices[key] = kind.get("enum", SCOPES)
        elif kind.get("type") in ("string", "array", "object"):
            choices[key] = None
    required = [key for key in choices if key in schema.get("required", [])]
    seen = set()
    for each in ids:
        values = {
            key: listed or [holding(each, properties[key])] for key, listed in choices.items()
        }
        least = {key: values[key][0] for key in required}
        most = least | {key: values[key][0] for key, listed in choices.items() if not listed}
        varied = [{key: value} for key in values for value in values[key]]
        for arguments in (base | one for base in (least, most) for one in [{}, *varied]):
            if (text := json.dumps(arguments, sort_keys=True)) not in seen:
                seen.add(text)
                yield arguments


def holding(text, kind):
    """A value of the schema `kind` with `text` wherever it takes free text."""
    if kind.get("type") == "array":
        return [holding(text, kind.get("items", {}))]
    if kind.get("type") == "object":
        members = kind.get("properties", {}).items()
        free = ("string", "array")
        return {
            k: holding(text, v) for k, v in members if v.get("type") in free and "enum" not in v
        }
    return text


def summarise(core, session, author):
    """Stores a summary as `SessionService.summarizeSession` does outside a request: ownerless."""
    api = f"http://127.0.0.1:{core.chroma_port}/api/v2/tenants/default_tenant/databases"
    with httpx.Client(timeout=PATIENCE, trust_env=False) as chroma:
        url = f"{api}/default_database/collections"
        urls = {each["name"]: f"{url}/{each['id']}" for each in chroma.get(url).json()}
        one = {"limit": 1, "include": ["embeddings"]}
        vectors = chroma.post(f"{urls['neo-agent-memory']}/get", json=one).json()["embeddings"]
        facts = {"sessionId": session, "timestamp": 1, "sourceAgentIdentities": author}
        row = {"ids": [f"summary_{session}"], "documents": [SECRET], "metadatas": [facts]}
        chroma.post(
            f"{urls['neo-agent-sessions']}/add", json={**row, "embeddings": vectors}
        ).raise_for_status()
    return row["ids"][0]


def documented(heading):
    section = DOCS.read_text().split(f"\n### {heading}\n")[1].split("\n#")[0]
    return set(re.findall(r"`(\w+)`", "".join(re.findall(r"(?m)^\|(.*?)\|", section))))


def tools(client):
    listed = result_of(client.request("tools/list"))["tools"]
    return {tool["name"]: tool["inputSchema"] for tool in listed}


def remember(client, text=SECRET, **more):
    return client.data("add_memory", {"prompt": text, "thought": text, "response": text, **more})


def found(client, **more):
    results = client.data("query_raw_memories", {"query": SECRET, **more})["results"]
    return [each["id"] for each in results]


def texts(client, session):
    arguments = {"sessionId": session, "limit": 9999}
    return [each["response"] for each in client.data("get_session_memories", arguments)["memories"]]
