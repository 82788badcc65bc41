"""A platform team's week on two replicas and one Redis, by the commands in the guides."""

import re
import signal
import time

from support import docs, reference_servers
from support.forges import APPLICATION
from support.mcp_client import refusal_of, result_of
from support.process import wait_until
from support.stdio_route import stdio_route
from support.week import TOOLS, Stream, is_running

SERVED = (200, None)
DENIED = (200, "denied-by-policy")
BLOCKED = (403, "user-blocked")
REVOKED = (401, "revoked-token")
REPLACED = (401, "stale-generation")
BOTH = (0, 1)

REPORT = 'rules_mode = "report"\n'
ONE_SECRET = 'secret_file = "gateway.secret"\n'
RULES = """
[[route.rule]]
name = "own-notes"
effect = "allow"
tools = ["query_*"]
when = 'args.owner == caller.user'

[[route.rule]]
name = "writers"
effect = "allow"
tools = ["write_*"]

[[route.rule]]
name = "admins"
effect = "allow"
groups = ["admins"]
"""


def test_the_week(team):
    seats = roll_out_in_report_mode(team)
    replay_and_enforce(team, seats)
    answer_questions(team, seats)
    find_a_redis_that_evicts(team)
    off_board(team, seats)
    replace_a_seats_token(team, seats)
    rotate_the_secret(team, seats)
    lose_redis_and_restore(team, seats)

    told = team.printed + "".join(each.log() + trail(each) for each in team.replicas)
    secrets = [path.read_text().strip() for path in team.directory.glob("replica-*/*.secret")]
    assert [each for each in [*seats.values(), *secrets] if each in told] == []


def roll_out_in_report_mode(team):
    server, env = reference_servers.command("memory"), {"MEMORY_FILE_PATH": "{home}/memory.jsonl"}
    for replica in team.replicas:
        replica.configure(
            f'{ONE_SECRET}public_url = "{team.url}"\nshared_names = true',
            f'[[route]]\npath = "/mcp"\nupstream = "{team.notes.url}/mcp"\nassertion = true',
            REPORT + RULES,
            stdio_route(server, path="/local", env=env, home="homes"),
            team.issuer.source(),
            f'[sign_in]\nclient_id = "{APPLICATION}"\nclient_secret_file = "sign-in.secret"',
            'store = "redis"',
            '[seats]\nplane = "production"\nregistry = "redis"\ntokens_dir = "tokens"',
            f'[redis]\nurl = "{team.redis.url}"\ntimeout = "30s"',
            docs.block("investigating.md", "# Investigating", "toml"),
        )
    team.redis.cli("CONFIG", "SET", "appendfsync", "always")
    team.issuer.groups["bob"] = ["admins"]
    seats = team.replicas[0].mint("alice", "ci", "nightly", "reports")
    for replica in team.replicas:
        replica.start()

    alice = team.client(team.token("alice"))
    assert listed(alice) == TOOLS
    alice.call("query_notes", {"owner": "alice"})
    alice.call("query_notes", {"owner": "bob"})
    assert verdicts(team, seats["ci"], "drop_table") == [SERVED, SERVED]
    assert verdicts(team, team.token("bob"), "drop_table") == [SERVED, SERVED]
    assert team.notes.calls.count(("ci", "drop_table")) == 2

    settle(team)
    reported = team.follow("seatgate audit --verdict report --since 1h")
    assert calls_in(reported) == [
        ("alice", "query_notes", "report"),
        ("ci", "drop_table", "report"),
    ]
    return seats


def replay_and_enforce(team, seats):
    for at in BOTH:
        team.follow("cp seatgate.toml next.toml", at=at)
        edit(team.replicas[at].directory / "next.toml", REPORT, "")
        assert "is valid" in team.follow("seatgate check --config next.toml", at=at)

    replayed = team.follow("seatgate check --config next.toml --replay audit.jsonl")
    losses = re.findall(r"^  (\S+) +/mcp +(\S+) .* (\d+)$", replayed, re.M)
    assert sorted(losses) == [("alice", "query_notes", "1"), ("ci", "drop_table", "1")]
    assert "2 lost, 0 gained, 0 that cannot be judged" in replayed
    recent = "seatgate audit --since 7d --json | seatgate check --config next.toml --replay -"
    assert "1 lost, 0 gained, 0 that cannot be judged" in team.follow(recent, at=1)

    for at in BOTH:
        team.reloading(at, lambda at=at: team.follow("mv next.toml seatgate.toml", at=at))

    assert verdicts(team, seats["ci"], "drop_table") == [DENIED, DENIED]
    assert team.notes.calls.count(("ci", "drop_table")) == 2
    assert verdicts(team, team.token("bob"), "drop_table") == [SERVED, SERVED]
    assert verdicts(team, seats["ci"]) == [SERVED, SERVED]


def answer_questions(team, seats):
    alice = team.client(team.token("alice"))
    alice.call("write_note")
    assert listed(alice) == ["query_notes", "write_note"]
    (refusal,) = alice.call("query_notes", {"owner": "bob"})["content"]
    request = re.search(r"\(Request id: (\w+)\)$", refusal["text"])[1]
    rotate_the_trail(team, 0)
    assert refusal_of(alice.try_call("drop_table")) == DENIED
    team.client(seats["nightly"]).call("write_note")
    assert refusal_of(team.client(alice.token, 1).try_call("drop_table")) == DENIED
    settle(team)

    assert request not in (team.replicas[0].directory / "audit.jsonl").read_text()
    example = "4c6fac8b31e256ae0000000000000001"
    traced = team.follow(f"seatgate audit --request {example}", {example: request})
    assert calls_in(traced) == [("alice", "query_notes", "deny")]
    assert 'the condition of rule own-notes does not hold; {"owner":"bob"}' in traced
    refused = team.follow("seatgate audit --user alice --verdict deny --since 2h")
    assert calls_in(refused) == [("alice", "query_notes", "deny"), ("alice", "drop_table", "deny")]
    assert "no allow rule is for this caller and call" in refused
    writers = team.follow("seatgate audit --tool 'write_*' --since yesterday")
    assert [user for user, _, _ in calls_in(writers)] == ["ci", "alice", "nightly"]
    everywhere = "seatgate audit --user alice replica-1/audit.jsonl replica-2/audit.jsonl"
    found = calls_in(team.follow(everywhere, {" replica-": " ../replica-"}))
    assert found.count(("alice", "drop_table", "deny")) == 2

    calls = len(team.notes.calls)
    assert tools_in(team.follow("seatgate explain --as alice")) == {
        "write_note": "allowed",
        "query_notes": "conditional",
        "drop_table": "denied",
    }
    promoted = team.follow("seatgate explain --as alice --group admins")
    assert tools_in(promoted) == dict.fromkeys(TOOLS, "allowed")
    as_bob = team.follow("seatgate explain --as alice", {"alice": "bob"})
    assert tools_in(as_bob) == dict.fromkeys(TOOLS, "allowed")
    on_mcp = team.follow("seatgate explain --tool drop_table --who").partition("/local")[0]
    assert re.findall(r"^  (\S+) +person +allowed +rule (\S+)", on_mcp, re.M) == [("bob", "admins")]
    one_call = "seatgate explain --as alice --route /mcp --tool query_notes --arguments"
    judged = team.follow(f"""{one_call} '{{"owner": "bob"}}'""", status=1)
    assert "Refused with 200 denied-by-policy" in judged
    assert "the condition of rule own-notes does not hold" in judged
    assert len(team.notes.calls) == calls


def find_a_redis_that_evicts(team):
    team.redis.cli("CONFIG", "SET", "maxmemory", "1gb", "maxmemory-policy", "volatile-lru")
    assert re.search(r"^failed .*volatile-lru", team.follow("seatgate doctor", status=1), re.M)

    team.redis.cli("CONFIG", "SET", "maxmemory-policy", "noeviction")
    assert "Nothing to fix" in team.follow("seatgate doctor")


def off_board(team, seats):
    editor = team.register()
    grant = team.sign_in(editor, "alice")
    tokens = [seats["alice"], grant["access_token"], team.token("alice")]
    streams = [Stream(team.client(token, at).connect()) for token in tokens for at in BOTH]
    bystanders = [Stream(team.client(team.token("bob"), at).connect()) for at in BOTH]
    for at, token in enumerate([seats["alice"], team.token("alice", "/local")]):
        team.client(token, at, "/local").connect().data("read_graph")
    bobs_server = team.client(team.token("bob", "/local"), 1, "/local").connect()
    processes = team.processes("alice")
    assert len(processes) == 2
    for at in BOTH:
        shown = team.follow("seatgate who", at=at)
        open_now = re.findall(r"^(\S+) +\S+ +\S+/mcp +0 +([1-9]\d*) ", shown, re.M)
        assert sum(int(count) for user, count in open_now if user == "alice") == 3, shown
        assert ("bob", "1") in open_now, shown
    mistaken = team.follow("seatgate user block alice", {"alice": "alice@example.org"}, status=1)
    assert "matches nobody" in mistaken
    assert [each.ended_at for each in streams] == [None] * 6

    said = team.follow("seatgate user block alice")

    # Her second begins when the command returns.
    deadline = time.time() + 1
    time.sleep(1)
    assert [pid for pid in processes if is_running(pid)] == []
    assert all(each.ended_at and each.ended_at <= deadline for each in streams)
    assert 'revoked the seat "alice"' in said and 'revoked the grant of "alice"' in said
    assert verdicts(team, seats["alice"]) == [REVOKED, REVOKED]
    assert verdicts(team, grant["access_token"]) == [REVOKED, REVOKED]
    assert editor.refresh(grant).json()["error"] == "invalid_grant"
    assert verdicts(team, tokens[2]) == [BLOCKED, BLOCKED]
    assert [each.ended_at for each in bystanders] == [None, None]
    bobs_server.data("read_graph")
    bobs_server.delete()

    team.issuer.names["alice"] = "alice-smith"
    assert verdicts(team, team.token("alice")) == [BLOCKED, BLOCKED]
    assert re.search(
        r"^alice +blocked since \S+ +revoked +0 ", team.follow("seatgate user list"), re.M
    )
    assert "refused: user-blocked" in team.shell(
        "seatgate explain --as alice --source oidc", status=1
    )


def replace_a_seats_token(team, seats):
    first = seats["first of ci"] = seats["ci"]
    team.follow("seatgate seat rotate ci --overlap 1h")
    second = seats["second of ci"] = token_of(team, "ci")
    becomes(team, second, SERVED)
    assert second != first and verdicts(team, first) == [SERVED, SERVED]

    team.follow("seatgate seat rotate ci --overlap 1h", {"1h": "2s"})
    seats["ci"] = token_of(team, "ci")
    becomes(team, seats["ci"], SERVED)
    wait_until(lambda: verdicts(team, second) == [REPLACED, REPLACED], "the overlap to end", 10)
    assert verdicts(team, seats["nightly"]) == [SERVED, SERVED]


def rotate_the_secret(team, seats):
    page = docs.blocks(docs.ROOT / "docs/backup.md")
    steps = [re.sub("(?m)^ +", "", each.text) for each in page if "previous_secret" in each.text]
    accept, swap = (each for each in steps if each.startswith("secret_file"))
    team.follow("(umask 077 && openssl rand -base64 32 > new.secret)")
    team.shell("cp -p new.secret ../replica-2/")
    editor = team.register()
    grant = team.sign_in(editor, "bob")
    sessions, assertions = [], []

    def nothing_is_lost():
        for at in BOTH:
            client = team.client(grant["access_token"], at).connect()
            seen = client.data("write_note")
            sessions.append((client.token, client.session, seen["mcp-session-id"]))
            assertions.append(seen["x-auth-assertion"])
        for at in BOTH:
            for token, session, at_upstream in sessions:
                client = team.client(token, at)
                client.session = session
                assert client.data("write_note")["mcp-session-id"] == at_upstream
            assert {team.verify(each, at)["sub"] for each in assertions} == {"bob"}
        refreshed = editor.refresh(grant)
        assert refreshed.status_code == 200, refreshed.text
        grant.update(refreshed.json())

    nothing_is_lost()
    for old, new in [(ONE_SECRET, accept), (accept, swap)]:
        for at in BOTH:
            config = team.replicas[at].config
            team.reloading(at, lambda c=config, old=old, new=new: edit(c, old, new))
            nothing_is_lost()

    assert assertions[0].split(".")[0] != assertions[-1].split(".")[0], "the key is still the old"
    assert verdicts(team, seats["ci"]) == [SERVED, SERVED]


def lose_redis_and_restore(team, seats):
    editor = team.register()
    grants = {user: team.sign_in(editor, user) for user in ("bob", "carol", "dave")}
    access = {user: grant["access_token"] for user, grant in grants.items()}
    for token in [*access.values(), seats["nightly"], seats["reports"], seats["ci"]]:
        assert verdicts(team, token) == [SERVED, SERVED]
    team.follow("seatgate backup seatgate.backup")
    assert (team.replicas[0].directory / "seatgate.backup").stat().st_mode & 0o777 == 0o600

    # Only the second replica's trail has these, and in a file that is rotated by the time.
    team.follow("seatgate user block alice", {"alice": "carol"}, at=1)
    assert "seatgate grant revoke --user alice" in docs.prose(docs.ROOT / "docs/offboarding.md")
    team.shell("seatgate grant revoke --user dave", at=1)
    team.shell("seatgate seat revoke nightly", at=1)
    rotate_the_trail(team, 1)
    team.follow("seatgate seat rotate ci")
    leaked = seats["third of ci"] = seats["ci"]
    becomes(team, leaked, REPLACED)

    team.redis.cli("FLUSHALL")
    assert verdicts(team, team.token("carol")) == [BLOCKED, BLOCKED]
    # One replica remembers what it has seen, and the other begins with nothing.
    assert team.replicas[1].stop() == 0
    trails = "--audit replica-1/audit.jsonl --audit replica-2/audit.jsonl"
    restored = team.follow(
        f"seatgate restore seatgate.backup {trails}", {" replica-": " ../replica-"}
    )
    team.replicas[1].start()

    assert "seat registry: restored" in restored
    seats["ci"] = token_of(team, "ci")
    for token in [seats["reports"], seats["ci"], access["bob"]]:
        becomes(team, token, SERVED)
    assert editor.refresh(grants["bob"]).status_code == 200
    withdrawn = {
        "alice's seat": (seats["alice"], REVOKED),
        "alice, renamed": (team.token("alice"), BLOCKED),
        "carol": (team.token("carol"), BLOCKED),
        "carol's grant": (access["carol"], REVOKED),
        "dave's grant": (access["dave"], REVOKED),
        "the revoked seat": (seats["nightly"], REVOKED),
        "the leaked token": (leaked, REPLACED),
        "the first token of its seat": (seats["first of ci"], REPLACED),
    }
    found = {name: verdicts(team, token) for name, (token, _) in withdrawn.items()}
    assert found == {name: [refusal, refusal] for name, (_, refusal) in withdrawn.items()}
    for user in ("carol", "dave"):
        assert editor.refresh(grants[user]).json()["error"] == "invalid_grant"
    impostor = team.issuer.token("mallory", f"{team.url}/mcp", preferred_username="dave")
    assert verdicts(team, impostor) == [(403, "identity-collision")] * 2
    assert "Nothing to fix" in team.follow("seatgate doctor")

    team.follow("seatgate user unblock alice")
    becomes(team, team.token("alice"), SERVED)
    assert team.notes.calls[-1] == ("alice", "write_note")
    assert verdicts(team, seats["alice"]) == [REVOKED, REVOKED]


def verdicts(team, token, tool="write_note"):
    return [refusal_of(team.client(token, at).try_call(tool)) for at in BOTH]


def becomes(team, token, verdict):
    wait_until(lambda: verdicts(team, token) == [verdict, verdict], f"{verdict} on both", 10)


def listed(client):
    return [tool["name"] for tool in result_of(client.request("tools/list"))["tools"]]


def token_of(team, seat):
    return team.replicas[0].token_file(seat).read_text().strip()


def edit(path, old, new):
    text = path.read_text()
    assert text.count(old) == 1
    path.with_suffix(".new").write_text(text.replace(old, new))
    path.with_suffix(".new").replace(path)


def trail(replica):
    return "".join(path.read_text() for path in replica.directory.glob("audit.jsonl*"))


def settle(team):
    """Waits until each trail has every call so far, by the line of one more."""
    for at, replica in enumerate(team.replicas):
        last = team.client("no-token", at).try_call("write_note").headers["x-request-id"]
        wait_until(lambda last=last, replica=replica: last in trail(replica), "the audit line")


def rotate_the_trail(team, at):
    replica = team.replicas[at]
    settle(team)
    (replica.directory / "audit.jsonl").rename(replica.directory / "audit.jsonl.1")
    team.reloading(at, lambda: replica.send(signal.SIGHUP))


def calls_in(table):
    """Returns the user, call and verdict of each row that `seatgate audit` has printed."""
    return re.findall(r"^\S+Z +\w+ +(\S+) +/mcp +(\S+) +(\S+)", table, re.M)


def tools_in(explained):
    """Returns the verdicts that `explain --as` has printed for the tools of `/mcp`."""
    return dict(re.findall(rf"^  ({'|'.join(TOOLS)}) +(\w+)", explained, re.M))
