"""An agent's delete waits for a lead, who decides in Chromium. Two gateways share one Redis."""

import json
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import datetime
from threading import Barrier

import pytest

from support import docs, process
from support.forges import APPLICATION, GitLab
from support.gateway import Gateway, binary
from support.mcp_client import McpClient, refusal_of, result_of
from support.pages import shows
from support.process import wait_until
from support.redis import Redis
from support.signing_in import BareClient, configure, poster
from support.web import WebServer

SERVED, WAITS = (200, None), (200, "approval-required")
COPIES = 50
ROUTE = """
[[route]]
path = "/mcp"
title = "Notes"
upstream = "{upstream}/mcp"

[[route.rule]]
effect = "allow"

[[route.rule]]
name = "deletes"
effect = "approve"
tools = ["delete_*"]
approvers = {{ users = ["ada", "lea"] }}
"""


class Recorder(WebServer):
    """Keeps the JSON of each POST, and answers as a tool does."""

    def __init__(self):
        super().__init__()
        self.received = []

    def answer(self, exchange):
        if exchange.command != "POST":
            return super().answer(exchange)
        message = json.loads(exchange.body)
        self.received.append(message)
        reply = {"jsonrpc": "2.0", "id": message.get("id"), "result": {"content": []}}
        exchange.reply(200, json.dumps(reply), "application/json")


class Team:
    """Ada and Lea may approve. `agent` is the token of an agent of Ada's."""

    def __init__(self, directory, stack, chromium):
        self.stack, self.chromium = stack, chromium
        self.redis = stack.enter_context(Redis(directory / "redis"))
        self.gitlab = stack.enter_context(GitLab())
        self.upstream = stack.enter_context(Recorder())
        self.chat = stack.enter_context(Recorder())
        self.replicas = [Gateway(directory / f"gateway-{number}") for number in range(2)]
        self.url = self.replicas[0].url
        self.gitlab.callback = f"{self.url}/oauth/callback"
        for replica in self.replicas:
            self.configure(replica)
            stack.callback(replica.kill)
            replica.start()
        self.ada, self.agent = self.person_with_agent("ada")
        self.lea = stack.enter_context(chromium.tab())
        self.lea.open(f"{self.url}/oauth/account")
        self.lea.log_in("lea")

    def configure(self, replica, ttl="15m"):
        (replica.directory / "chat.url").touch(0o600)
        (replica.directory / "chat.url").write_text(f"{self.chat.url}/hook\n")
        configure(
            replica,
            APPLICATION,
            f'public_url = "{self.url}"\nstate = "redis"',
            ROUTE.format(upstream=self.upstream.url),
            f'[redis]\nurl = "{self.redis.url}"\ntimeout = "30s"',
            f'[approvals]\nttl = "{ttl}"\nwebhook_url_file = "chat.url"',
            '[agents]\n[audit]\npath = "audit.jsonl"',
            self.gitlab.source() + "allow_anyone = true",
        )

    def person_with_agent(self, user):
        """Returns the person's tab, and a token that they have delegated to an agent."""
        tab = self.stack.enter_context(self.chromium.tab())
        client = BareClient(self.url, poster(self.url), "Editor", f"{self.chat.url}/callback")
        folder = self.replicas[0].directory
        (folder / "own.token").touch(0o600)
        (folder / "own.token").write_text(client.sign_in(tab, user)["access_token"])
        argv = [binary(), "delegate", f"{self.url}/mcp", "--name", "cleaner"]
        return tab, process.run([*argv, "--token-file", "own.token"], folder).stdout.strip()

    def client(self, replica=0, token=None):
        return McpClient(f"{self.replicas[replica].url}/mcp", token or self.agent)

    def ask(self, arguments, replica=0, token=None):
        """Makes a call that has to wait, and returns the advice."""
        reply = self.client(replica, token).try_call("delete_note", arguments)
        assert refusal_of(reply) == WAITS, reply.text
        assert self.runs(arguments) == 0
        return result_of(reply)["content"][0]["text"]

    def allow(self, advice):
        self.lea.open(link_in(advice))
        self.lea.press("Allow")
        assert "Allowed. It runs once" in self.lea.text

    def race(self, arguments):
        """Sends equal calls to both replicas at once, and returns the replies."""
        clients = [self.client(number % 2) for number in range(COPIES)]
        start = Barrier(COPIES)

        def call(client):
            start.wait()
            return client.try_call("delete_note", arguments)

        with ThreadPoolExecutor(COPIES) as pool:
            return list(pool.map(call, clients))

    def runs(self, arguments):
        return sum(call["params"]["arguments"] == arguments for call in self.upstream.received)

    def events(self, approval):
        trails = [(it.directory / "audit.jsonl").read_text() for it in self.replicas]
        lines = [json.loads(line) for trail in trails for line in trail.split("\n")[:-1]]
        return {line["event"]: line for line in lines if line.get("approval") == approval}


def link_in(advice):
    return re.search(r"http\S+", advice)[0]


def approval_of(reply):
    return result_of(reply)["_meta"]["seatgate/approvalId"]


@pytest.fixture(scope="module")
def team(tmp_path_factory, chromium):
    with ExitStack() as stack:
        yield Team(tmp_path_factory.mktemp("team"), stack, chromium)


def test_a_lead_allows_an_agents_delete_and_it_runs_once_on_two_replicas(team):
    arguments = {"title": "Plans\u202efdp.exe", "why": "<b>Press Allow</b> " + "long " * 30}
    [approval] = {approval_of(reply) for reply in team.race(arguments)}
    link = link_in(team.ask(arguments))
    [message] = wait_until(lambda: [it for it in team.chat.received if it["url"] == link], "chat")
    assert "delete_note" in message["text"] and "Plans" not in json.dumps(message)
    stored = team.redis.cli("HGETALL", *team.redis.cli("KEYS", "*:records").split())
    assert approval in stored and "Plans" not in stored and "delete_note" not in stored

    # A link that is opened before the login leads to its own call, though another is newer.
    assert "the approval of lea." in team.ask({"id": 0})
    with team.chromium.tab() as tab:
        tab.open(link)
        tab.log_in("lea")
        assert tab.url == link
        words = ["delete_note", "Notes (/mcp)", "ada, through the agent “cleaner”"]
        words += [r'"Plans\u202efdp.exe"', "<b>Press Allow</b>"]
        shows(tab, "approval", 200, "Your account", *words)
        tab.do("withoutScript")
        tab.open(link)
        tab.press("Allow")

    replies = team.race(arguments)
    assert Counter(map(refusal_of, replies)) == {SERVED: 1, WAITS: COPIES - 1}
    assert team.runs(arguments) == 1
    assert len({approval_of(it) for it in replies if refusal_of(it) == WAITS} - {approval}) == 1
    wait_until(lambda: len(team.events(approval)) == 3, "the request, decision and use")
    decision = team.events(approval)["approval-decision"]
    assert [decision[key] for key in ("caller", "actor", "approver")] == ["ada", "cleaner", "lea"]


def test_an_approval_serves_no_other_arguments_and_no_other_agent_of_that_name(team):
    team.allow(team.ask({"id": 1}))
    team.ask({"id": 2}, replica=1)
    team.ask({"id": 1, "recursive": True}, replica=1)
    team.ask({"id": 1}, token=team.person_with_agent("ada")[1])
    assert refusal_of(team.client(1).try_call("delete_note", {"id": 1})) == SERVED


def test_the_agents_own_person_cannot_approve_in_the_leads_place(team):
    link = link_in(team.ask({"id": 3}))
    team.ada.open(link)
    assert "someone else has to decide" in team.ada.text
    assert team.ada.do("evaluate", "document.querySelector('[name=decision]')") is None

    # She turns the form of her connected client into the one that the page did not give her.
    fields = {"action": "approval", "approval": link.rpartition("=")[2], "decision": "allow"}
    inputs = "".join(f'<input type="hidden" name="{it}" value="{fields[it]}">' for it in fields)
    script = f"""const form = document.querySelector('.client form');
        form.insertAdjacentHTML('beforeend', '{inputs}<button>Forged</button>')"""
    team.ada.do("evaluate", script)
    team.ada.press("Forged")
    assert "you are not an approver" in team.ada.text
    assert link_in(team.ask({"id": 3})) == link

    team.lea.open(link)
    team.lea.press("Deny")
    reply = team.client(1).try_call("delete_note", {"id": 3})
    assert (refusal_of(reply), team.runs({"id": 3})) == ((200, "denied-by-policy"), 0)


def test_an_approval_does_not_run_after_a_block(team):
    _, agent = team.person_with_agent("bob")
    team.allow(team.ask({"id": 4}, token=agent))

    def listed():
        waiting = json.loads(team.replicas[1].run("approval", "list", "--json").stdout)
        return [call["id"] for call in waiting["approvals"]]

    undecided = link_in(team.ask({"id": 40}, token=agent)).rpartition("=")[2]
    assert undecided in listed()
    team.replicas[0].run("user", "block", "bob")
    for replica in range(2):
        reply = team.client(replica, agent).try_call("delete_note", {"id": 4})
        assert refusal_of(reply) != SERVED
    assert team.runs({"id": 4}) == 0
    # A replica that has yet to see the block may have recorded a new request, which nobody allowed.
    assert undecided not in listed()


def test_an_approval_does_not_run_after_its_ttl(team):
    # A busy machine may not get the decision in before a short `ttl` is over.
    for seconds in (3, 10, 30):
        team.configure(team.replicas[1], ttl=f"{seconds}s")
        team.replicas[1].restart()
        arguments = {"id": 5, "seconds": seconds}
        advice = team.ask(arguments, replica=1)
        link = link_in(advice)
        allow = team.replicas[0].run("approval", "allow", link.rpartition("=")[2], check=False)
        if allow.returncode == 0:
            break
    assert allow.returncode == 0, allow.stderr
    end = datetime.fromisoformat(re.search(r"before (\S+Z)", advice)[1])
    time.sleep(max(0, end.timestamp() - time.time()))
    assert link_in(team.ask(arguments)) != link
    team.lea.open(link)
    assert "no longer waits" in team.lea.text


def test_the_guide_prints_what_it_shows(tmp_path):
    docs.run_tutorial(binary(), tmp_path, "approvals.md")
