"""Paths, tasks and resumed streams, in front of the reference servers."""

import json
import re

import pytest

from support import reference_servers
from support.gateway import SEATS
from support.mcp_client import McpClient, refusal_of, result_of

ALLOW_ALL = '[[route.rule]]\neffect = "allow"\n'


@pytest.mark.parametrize(
    "rules",
    [
        ALLOW_ALL + "when = 'args.path.startsWith(\"{share}/eng/\")'",
        ALLOW_ALL + "when = 'args.path.isWithin(\"{share}/eng\")'",
        ALLOW_ALL
        + '[[route.rule]]\neffect = "deny"\nwhen = \'args.path.startsWith("{share}/sales/")\'',
    ],
)
def test_a_path_cannot_leave_its_folder(gateway, tmp_path, rules):
    share = tmp_path / "share"
    for team in ["eng", "sales"]:
        (share / team).mkdir(parents=True)
        (share / team / "p.txt").write_text(f"the plan of {team}")
    with reference_servers.filesystem(tmp_path / "server", share) as server:
        tokens = gateway.configure(SEATS, server.route(), rules.format(share=share)).mint("alice")
        alice = McpClient(f"{gateway.start().url}/mcp", tokens["alice"]).connect()
        ways = [f"{share}/eng/../sales/p.txt", f"{share}//sales/p.txt", f"{share}/./sales/p.txt"]
        ways.append("sales/p.txt")

        for path in ways:
            reply = alice.try_call("read_text_file", {"path": path})
            assert refusal_of(reply) == (200, "denied-by-policy"), path
        assert "sales" not in server.log()
        own = alice.call("read_text_file", {"path": f"{share}/eng/p.txt"})
        assert "the plan of eng" in json.dumps(own)

        direct = McpClient(server.url)
        for path in ways:
            assert "the plan of sales" in json.dumps(direct.call("read_text_file", {"path": path}))


@pytest.fixture
def callers(gateway, tmp_path):
    with reference_servers.everything(tmp_path / "server") as server:
        tokens = gateway.configure(SEATS, server.route()).mint("alice", "bob")
        url = f"{gateway.start().url}/mcp"
        yield [McpClient(url, tokens[name]).connect() for name in ("alice", "bob")]


def test_a_task_is_its_owners_alone_and_outlasts_a_restart(gateway, callers):
    alice, bob = callers
    call = {"name": "simulate-research-query", "arguments": {"topic": "otters"}, "task": {}}
    task = {"taskId": result_of(alice.request("tools/call", call))["task"]["taskId"]}

    assert refusal_of(bob.request("tasks/result", task)) == (403, "unknown-task")
    assert result_of(bob.request("tasks/list"))["tasks"] == []
    listed = result_of(alice.request("tasks/list"))["tasks"]
    assert [each["taskId"] for each in listed] == [task["taskId"]]

    gateway.restart()
    assert result_of(alice.request("tasks/get", task))["taskId"] == task["taskId"]
    assert "otters" in json.dumps(result_of(alice.request("tasks/result", task)))


def test_a_stream_is_resumed_by_its_owner_alone(callers, tmp_path):
    alice, bob = callers
    reply = alice.try_call("echo", {"message": "for alice"})
    first = re.findall(r"(?m)^id: (.+)$", reply.text)[0]
    alice.headers["Last-Event-ID"] = bob.headers["Last-Event-ID"] = first

    with bob.listen() as stream:
        assert refusal_of(stream) == (403, "unknown-stream")
    with alice.listen() as stream:
        assert refusal_of(stream)[1] is None
    log = (tmp_path / "server/server-everything.log").read_text()
    assert re.findall(r"Last-Event-ID: (.+)", log) == [first.split(".")[0]]
