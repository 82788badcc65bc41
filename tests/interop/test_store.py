"""The store on a real Redis: the last release's keys, size, and servers that misbehave."""

import json
import re
import socket

import pytest

from support import signing_in
from support.deployment import REPOSITORY
from support.mcp_client import McpClient, refusal_of
from support.process import PATIENCE, wait_until
from support.web import WebServer

SOURCE = REPOSITORY / "middleware/src"
GRANTS = [f"seatgate:v1:grants:{part}" for part in ("texts", "by-expiry", "by-owner", "endings")]
#: The issuer in the fixture of grants, which the tests replace with a server of their own.
FIXTURE_ISSUER = "http://127.0.0.1:1"
GRANT_ID = "AQEBAQEBAQEBAQEBAQEBAQ"
SERVED = (200, None)
REVOKED = (401, "revoked-token")
UNAVAILABLE = (503, "store-unavailable")

# What a gateway of release 0.2.0 runs to end a grant, and to learn of endings.
RELEASED_END = """
local owner = redis.call('HGET', KEYS[1], 'o:' .. ARGV[1]) or ''
redis.call('ZREM', KEYS[3], owner .. ':' .. ARGV[1])
redis.call('ZREM', KEYS[2], ARGV[1])
redis.call('HDEL', KEYS[1], 'g:' .. ARGV[1], 'o:' .. ARGV[1])
redis.call('HINCRBY', KEYS[1], 'ended', 1)
redis.call('LPUSH', KEYS[4], ARGV[1])
"""
RELEASED_POLL = """
local count = tonumber(redis.call('HGET', KEYS[1], 'ended') or 0)
local later = count - ARGV[1]
return {count, later > 0 and redis.call('LRANGE', KEYS[4], 0, later - 1) or {}}
"""


@pytest.fixture
def issuer():
    """A provider that has nothing to say, which a stored grant does not need."""
    with WebServer() as server:
        yield server.url


@pytest.fixture
def access_token(gateway, redis, whoami_server, issuer):
    """Fills Redis with grants in format 1, starts the gateway, and returns a token of theirs."""
    fixture = (SOURCE / "sign_in/fixtures/redis-1.json").read_text()
    for command in json.loads(fixture.replace(FIXTURE_ISSUER, issuer)):
        redis.cli(*command)
    signing_in.configure(
        gateway,
        "gateway",
        'public_url = "https://mcp.example.com"',
        whoami_server.route(),
        '[seats]\nregistry = "redis"\nuser_prefix = "seat:"',
        f'[[oidc]]\nissuer = "{issuer}"',
        f'[redis]\nurl = "{redis.url}"\ntimeout = "30s"',
        keys='store = "redis"',
    )
    (gateway.directory / "gateway.secret").write_bytes(b"\x07" * 32)
    noted = re.search(r"-- access: (\S+)", (SOURCE / "sign_in/fixtures/grants-1.sql").read_text())
    comes_to(gateway.start(), noted[1], SERVED)
    return noted[1]


def comes_to(gateway, token, expected):
    client = McpClient(f"{gateway.url}/mcp", token)
    wait_until(lambda: refusal_of(client.whoami()) == expected, f"the verdict {expected}", 30)


def listed(gateway):
    return json.loads(gateway.run("grant", "list", "--json").stdout)["grants"]


def test_grants_of_format_1_open_whole_and_end_when_a_released_replica_ends_them(
    access_token, gateway, redis
):
    assert [(grant["id"], grant["clientName"]) for grant in listed(gateway)] == [(GRANT_ID, "App")]
    redis.cli("EVAL", RELEASED_END, "4", *GRANTS, GRANT_ID)
    comes_to(gateway, access_token, REVOKED)


@pytest.mark.usefixtures("access_token")
def test_a_released_replica_drops_its_cache_when_a_grant_is_revoked(gateway, redis):
    def poll(seen):
        count, *ids = redis.cli("EVAL", RELEASED_POLL, "4", *GRANTS, str(seen)).split()
        return int(count), ids

    wait_until(lambda: redis.cli("HEXISTS", GRANTS[0], "~swept") == "1", "the first sweep")
    seen, _ = poll(0)
    gateway.run("grant", "revoke", GRANT_ID)
    count, ids = poll(seen)
    # It keeps its cache only if the list accounts for the whole difference.
    assert count - seen != len(ids)
    assert redis.cli("HEXISTS", GRANTS[0], f"g:{GRANT_ID}") == "0"


def test_released_blocks_and_seats_open_whole_and_their_changes_are_followed(
    access_token, gateway, redis
):
    def write_as_released(key, fixture, stamp):
        redis.cli("HSET", key, "stamp", stamp, "document", (SOURCE / fixture).read_text())

    registry = SOURCE / "verifiers/seat/tests/fixtures/format-1.json"
    write_as_released("seatgate:v1:seats:local", registry, "a" * 64)
    seats = json.loads(gateway.run("seat", "list", "--json").stdout)
    assert seats["revision"] == json.loads(registry.read_text())["revision"]

    gateway.run("user", "block", "--unseen", "carol")
    write_as_released("seatgate:v1:blocks", "identity/blocks/fixtures/blocks-1.json", "b" * 64)
    comes_to(gateway, access_token, (403, "user-blocked"))
    # A released replica reads the document again when this changes.
    gateway.run("user", "unblock", "alice")
    assert redis.cli("HGET", "seatgate:v1:blocks", "stamp") != "b" * 64
    comes_to(gateway, access_token, SERVED)


def test_more_grants_than_lua_can_pass_to_one_call_are_restored_and_revoked(
    access_token, gateway, redis
):
    grant = json.loads(redis.cli("HGET", GRANTS[0], f"g:{GRANT_ID}"))
    command = ["HSET", GRANTS[0]]
    for number in range(9000):
        command += [f"g:{number}", json.dumps(grant | {"id": str(number)})]
    request = f"*{len(command)}\r\n" + "".join(f"${len(it)}\r\n{it}\r\n" for it in command)
    with socket.create_connection(("127.0.0.1", redis.port), PATIENCE) as connection:
        connection.sendall(request.encode())
        assert connection.makefile().readline().strip() == ":9000"

    gateway.run("backup", "saved")
    redis.cli("FLUSHALL")
    assert "grants: 9001 restored" in gateway.run("restore", "saved").stdout
    comes_to(gateway, access_token, SERVED)
    gateway.run("grant", "revoke", "--user", grant["user"])
    comes_to(gateway, access_token, REVOKED)
    assert listed(gateway) == []


def test_people_can_be_shut_out_while_redis_is_out_of_memory(access_token, gateway, redis):
    redis.cli("CONFIG", "SET", "maxmemory", "1")
    redis.cli("SET", "a", "b", check=False)
    assert redis.cli("EXISTS", "a") == "0"
    gateway.run("user", "block", "alice")
    gateway.run("user", "unblock", "alice")
    comes_to(gateway, access_token, REVOKED)


def test_scripts_are_loaded_again_after_redis_forgets_them(access_token, gateway, redis):
    redis.cli("SCRIPT", "FLUSH")
    gateway.run("grant", "revoke", GRANT_ID)
    redis.cli("SCRIPT", "FLUSH")
    comes_to(gateway, access_token, REVOKED)
    assert "NOSCRIPT" not in gateway.log()


def test_a_redis_that_refuses_to_load_scripts_admits_nobody_and_the_fix_is_named(
    access_token, gateway, redis, whoami_server
):
    redis.cli("ACL", "SETUSER", "default", "-script|load")
    redis.cli("SCRIPT", "FLUSH")
    comes_to(gateway, access_token, UNAVAILABLE)
    seen = whoami_server.requests()
    assert refusal_of(McpClient(f"{gateway.url}/mcp", access_token).whoami()) == UNAVAILABLE
    assert whoami_server.requests() == seen
    failed = gateway.run("grant", "list", check=False)
    assert "script|load" in failed.stderr and "allow the user" in failed.stderr, failed.stderr

    redis.cli("ACL", "SETUSER", "default", "+@all", "-@dangerous", "+info")
    comes_to(gateway, access_token, SERVED)
    gateway.run("user", "block", "alice")
    comes_to(gateway, access_token, REVOKED)


def test_a_redis_that_cannot_save_goes_on_serving_and_a_change_names_the_fix(
    access_token, gateway, redis
):
    # A folder in the snapshot's place makes saving fail, as a full disk does.
    (redis.directory / "dump.rdb").mkdir()
    redis.cli("CONFIG", "SET", "save", "3600 1")
    redis.cli("BGSAVE")
    wait_until(lambda: "rdb_last_bgsave_status:err" in redis.cli("INFO"), "the save to fail")

    failed = gateway.run("grant", "revoke", GRANT_ID, check=False)
    assert failed.returncode == 1 and "write to its disk again" in failed.stderr, failed.stderr
    comes_to(gateway.restart(), access_token, SERVED)


@pytest.mark.usefixtures("access_token")
def test_a_key_that_another_program_uses_is_left_alone_and_the_fix_is_named(gateway, redis):
    redis.cli("SET", "seatgate:v1:blocks", "theirs")
    failed = gateway.run("user", "block", "alice", check=False)
    assert failed.returncode == 1 and "another key_prefix" in failed.stderr, failed.stderr
    assert redis.cli("GET", "seatgate:v1:blocks") == "theirs"
