"""The identity graph and the example service, against the real Memory Core."""

import json
import random
import sqlite3
from contextlib import closing

import pytest

from support.gateway import SEATS, binary
from support.mcp_client import McpClient
from support.memory_core import MemoryCore
from support.process import Process, free_port, listening

NAMES = ["alice", "bob", "carol"]
SCOPES = {
    "read": "CAN_READ_INBOX_OF",
    "reply": "CAN_REPLY_TO",
    "block": "BLOCKED_BY",
    "memories": "CAN_READ_MEMORIES_OF",
    "sessions": "CAN_READ_SESSIONS_OF",
}

# A step is a verdict, a caller, a verb and its operands. `+` is allowed, `-` is denied, and `~` is
# allowed only under the open policy. The last operand of `send` names the message.
SCRIPT = """
~ alice send @bob cold; ~ bob send @alice cold2; + alice send @alice note; - alice send @nobody x
+ alice get note; - bob get note; - carol list @alice; + alice list @alice
+ bob grant @alice reply; + bob grant @alice reply; + alice send bob hello; + bob send @@alice reply
~ carol send @bob cold3; + bob get hello; + alice get hello; - carol get hello; - alice mark hello
+ bob mark hello; + bob revoke @alice reply; + alice send @bob again; - carol list @bob
+ bob grant @carol memories; + bob grant @carol sessions; - carol list @bob; - carol get hello
+ bob grant @carol read; + carol list @bob; + carol get hello; - carol get reply; - carol mark again
- bob list @carol; - alice list @bob; + carol revoke @bob read; + carol list @bob; + bob rights
+ bob revoke @carol read; - carol list @bob; - carol get hello; + carol rights
+ bob grant @alice block; - alice send @bob x; + bob send @alice oneway; + bob grant @alice reply
- alice send @bob x; + alice revoke @bob block; - alice send @bob x; + alice send role:qa task
+ alice send human:bob ask; + alice get task; - bob get task; - bob list role:qa; - bob get ask
~ carol send @alice cold4; + alice send AGENT:* news; + bob get news; + bob mark news
+ carol list @carol; + carol send @alice answer; + alice grant @carol block; - carol send @alice x
+ bob revoke @alice block; + alice send @bob unblocked; + alice grant @alice block
+ alice send @alice note2; - alice grant @nobody read; - alice grant @bob ADMIN; - bob get missing
+ alice outbox @alice; - bob outbox @alice; + alice rights; + bob list @bob; + alice list @alice
"""

# Where Memory Core departs from the rules: the step, with our verdict. Its own is the opposite.
DEPARTURES = """
- carol outbox @bob; + alice grant bob sessions; - alice revoke @bob ADMIN
- alice revoke @nobody read; - alice grant AGENT:* read; - alice send @me x
- alice send AGENT:bob x; + dave get news
"""


def steps(script):
    return [step.split() for step in script.replace("\n", ";").split(";") if step.strip()]


def random_steps(count):
    """More of the same in no planned order, for which only the two servers' agreement is known."""
    pick = random.Random(5).choice
    sent = ["hello"]
    for number in range(count):
        me, other = pick(NAMES), f"@{pick(NAMES)}"
        verb = pick(["grant", "revoke", "revoke", "send", "send", "list", "get"])
        if verb == "send":
            sent.append(f"m{number}")
        scope = pick(["read", "reply", "block"])
        operands = {"send": [other, sent[-1]], "list": [other], "get": [pick(sent)]}
        yield ["?", me, verb, *operands.get(verb, [other, scope])]


class Players:
    """The same callers at one server."""

    def __init__(self, url, tokens):
        self.url, self.tokens, self.clients, self.ids = url, tokens, {}, {}
        for name in NAMES:
            self.play(name, "rights")

    def play(self, me, verb, *operands):
        """Returns None if the step was denied, and else what the caller saw."""
        if me not in self.clients:
            self.clients[me] = McpClient(self.url, self.tokens[me]).connect()
        first, last = (operands[0], operands[-1]) if operands else (None, None)
        message = {"messageId": self.ids.get(first, "MESSAGE:missing")}
        permission = {"to": first, "scope": SCOPES.get(last, last)}
        result = self.clients[me].call(
            *{
                "send": ("add_message", {"to": first, "subject": last, "body": f"on {last}"}),
                "list": ("list_messages", {"to": first}),
                "outbox": ("list_messages", {"to": first, "box": "outbox"}),
                "get": ("get_message", message),
                "mark": ("mark_read", message),
                "grant": ("grant_permission", permission),
                "revoke": ("revoke_permission", permission),
                "rights": ("list_permissions", {}),
            }[verb]
        )
        if result.get("isError"):
            return None
        data = result["structuredContent"]
        if verb == "send":
            self.ids[last] = data["messageId"]
        mail = data.get("messages", [data] if verb == "get" else [])
        grants = data.get("capabilities", []) + data.get("grantedToOthers", [])
        seen = [(m["subject"], m.get("body"), m["from"], m["to"], bool(m["readAt"])) for m in mail]
        return sorted(
            seen + [(g.get("target", ""), g.get("grantedTo", ""), g["scope"]) for g in grants]
        )


class Service(Process):
    """The example service, whose graph is `<directory>/graph.sqlite` like Memory Core's."""

    def __init__(self, directory, env=None, seats=NAMES):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}/mcp"
        argv = [binary("memory-service"), "--dir", directory, "--listen", f"127.0.0.1:{port}"]
        argv += [f"--seat={name}" for name in seats]
        super().__init__("memory-service", argv, directory, env=env, ready=lambda: listening(port))

    def tokens(self):
        return {
            file.stem: file.read_text().strip() for file in self.directory.glob("tokens/*.token")
        }


def behind(gateway, core, *more, names=NAMES):
    # Memory Core's own decisions are compared, broadcasts included.
    tokens = gateway.configure(core.route(), 'tenants = "shared"', SEATS, *more).mint(*names)
    gateway.start()
    return f"{gateway.url}/mcp", tokens


def query(core, sql):
    with closing(sqlite3.connect(core.database)) as db, db:
        return db.execute(sql).fetchall()


def dump(core):
    with closing(sqlite3.connect(core.database)) as db:
        return list(db.iterdump())


@pytest.mark.parametrize("policy", ["open", "blocked"])
def test_the_service_and_memory_core_decide_alike(gateway, tmp_path, policy):
    env = {"NEO_MAILBOX_DEFAULT_REPLY_POLICY": policy}
    with MemoryCore(tmp_path / "core", env) as core, Service(tmp_path / "ours", env) as service:
        theirs = Players(*behind(gateway, core, names=[*NAMES, "dave"]))
        ours = Players(service.url, service.tokens())
        script = steps(SCRIPT)
        assert len(script) >= 60
        for verdict, *step in [*script, *random_steps(80)]:
            seen = ours.play(*step)
            assert seen == theirs.play(*step), step
            if verdict != "?":
                assert (seen is not None) == (verdict in {"open": "+~", "blocked": "+"}[policy]), (
                    step
                )

        # Dave joins after the broadcast.
        service.argv.append("--seat=dave")
        ours.tokens = service.restart().tokens()
        for players in ours, theirs:
            for step in steps("bob grant @carol read; bob revoke @alice block"):
                assert players.play(*step) is not None
        for verdict, *step in steps(DEPARTURES):
            allowed = [players.play(*step) is not None for players in (ours, theirs)]
            assert allowed == [verdict == "+", verdict == "-"], step

        # Only ours still enforces a block after a restart.
        for players, server in (ours, service), (theirs, core):
            assert players.play("bob", "grant", "@alice", "block") is not None
            server.restart()
            players.clients.clear()
        assert ours.play("alice", "send", "@bob", "x") is None
        assert theirs.play("alice", "send", "@bob", "x") is not None


def test_memory_core_delivers_to_the_canonical_inbox_after_normalize(gateway, tmp_path):
    with MemoryCore(tmp_path / "core") as core:
        players = Players(*behind(gateway, core, names=[*NAMES, "opus", "neo-opus-ada"]))
        for step in steps("""
            opus send @bob sent; bob send @opus before; alice send AGENT:* news
            bob grant @opus read; bob grant @opus reply; bob grant @neo-opus-ada reply
            opus grant @alice block; bob grant @carol reply
        """):
            assert players.play(*step) is not None, step
        core.stop()

        def normalize(*flags, check=True):
            merges = ["--alias=@opus=@neo-opus-ada", "--alias=@alice=@missing", "--purge=@carol"]
            args = ["identity", "normalize", "--db", core.database, *merges, *flags]
            return gateway.run(*args, check=check)

        # The log that Memory Core leaves holds data too.
        files = [core.database, *core.directory.glob("graph.sqlite-wal")]
        untouched = [file.read_bytes() for file in files]
        plan = normalize().stdout
        assert [file.read_bytes() for file in files] == untouched
        for line in ["rewrite edge", "drop duplicate edge", "delete node @carol", "skip @alice"]:
            assert line in plan

        query(
            core,
            """CREATE TRIGGER trap BEFORE DELETE ON Nodes WHEN OLD.id = '@opus'
               BEGIN SELECT RAISE(FAIL, 'the last step fails'); END""",
        )
        before = dump(core)
        assert "the last step fails" in normalize("--apply", check=False).stderr
        assert dump(core) == before
        query(core, "DROP TRIGGER trap")

        assert normalize("--apply").stdout.splitlines()[:-1] == plan.splitlines()[:-1]
        for source, target, data in query(core, "SELECT source, target, data FROM Edges"):
            assert [source, target] == [json.loads(data)[end] for end in ("source", "target")]
            assert not {source, target} & {"@opus", "@carol"}
        after = dump(core)
        assert "no-op" in normalize("--apply").stdout
        assert dump(core) == after

        core.start()
        players.clients.clear()
        assert players.play("bob", "send", "@neo-opus-ada", "after") is not None
        inbox = players.play("neo-opus-ada", "list", "@neo-opus-ada")
        assert [(subject, to) for subject, _, _, to, _ in inbox] == [
            ("after", "@neo-opus-ada"),
            ("before", "@neo-opus-ada"),
            ("news", "AGENT:*"),
        ]
        assert query(core, "SELECT id FROM Nodes WHERE id IN ('@opus', '@carol')") == []

    # Memory Core can overlook stored grants after a restart, so the service shows that they moved.
    with Service(core.directory, seats=[*NAMES, "neo-opus-ada"]) as service:
        players = Players(service.url, service.tokens())
        assert players.play("alice", "send", "@neo-opus-ada", "blocked") is None
        assert players.play("neo-opus-ada", "list", "@bob") is not None


def test_each_program_carries_on_with_the_others_file(gateway, tmp_path):
    env = {"NEO_MAILBOX_DEFAULT_REPLY_POLICY": "open"}
    service, core = Service(tmp_path, env), MemoryCore(tmp_path, env)
    with service:
        ours = Players(service.url, service.tokens())
        for step in steps("alice send @bob first; alice send AGENT:* news; bob mark news"):
            assert ours.play(*step) is not None

    # The gateway shares the file with the running Memory Core, and provisions into it.
    graph = f'[graph]\npath = "{core.database}"\nauto_provision = ["seats"]'
    query(core, "DELETE FROM SeatgatePins")  # the gateway's seats are of another plane
    with core:
        theirs = Players(*behind(gateway, core, graph, names=[*NAMES, "dave"]))
        theirs.ids = ours.ids
        assert theirs.play("bob", "get", "first") == [
            ("first", "on first", "@alice", "@bob", False)
        ]
        assert theirs.play("carol", "get", "first") is None
        for step in steps("""
            carol get news; dave send @bob second; bob mark second; dave send AGENT:* more
            bob grant @carol read; bob grant @alice block
        """):
            assert theirs.play(*step) is not None, step
        assert theirs.clients["dave"].whoami().json()["identity"]["nodeId"] == "@dave"

    query(core, "DELETE FROM SeatgatePins")
    with service:
        assert ours.play("bob", "mark", "more") is not None
        assert ours.play("carol", "list", "@bob") == [
            ("first", None, "@alice", "@bob", False),
            ("more", None, "@dave", "AGENT:*", True),
            ("news", None, "@alice", "AGENT:*", True),
            ("second", None, "@dave", "@bob", True),
        ]
        assert ours.play("alice", "send", "@bob", "blocked") is None
