"""Revocations through failovers of a real Redis."""

import signal
import socket
import threading
from contextlib import ExitStack, suppress

import httpx
import pytest

from support.mcp_client import McpClient, refusal_of
from support.process import free_port, wait_until
from support.redis import Redis

KEY = "seatgate:v1:seats:local"
SERVED = (200, None)
UNAVAILABLE = (503, "store-unavailable")
REVOKED = (401, "revoked-token")
RIGHTS = ("+@all", "-info", "-wait")


class Name:
    """A port that leads to `target` as a DNS name would: open connections stay where they are."""

    def __init__(self, target):
        self.target = target
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with suppress(OSError):
            while True:
                near = self.listener.accept()[0]
                far = socket.create_connection(("127.0.0.1", self.target.port))
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self.copy, args=ends, daemon=True).start()

    @staticmethod
    def copy(source, sink):
        with source, suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)


@pytest.fixture
def server(tmp_path):
    """Starts a Redis, which follows `primary` if there is one."""
    with ExitStack() as stack:

        def start(primary=None, persistent=True):
            settings = "appendfsync always\nrepl-diskless-sync-delay 0"
            folder = tmp_path / f"redis-{free_port()}"
            made = stack.enter_context(Redis(folder, persistent=persistent, settings=settings))
            if primary:
                follow(made, primary)
            return made

        yield start


@pytest.fixture
def gateway_at(new_gateway, whoami_server):
    def make(redis):
        gateway, port = new_gateway(), free_port()
        gateway.ready_url = f"http://127.0.0.1:{port}/readyz"
        return gateway.configure(
            f'admin_listen = "127.0.0.1:{port}"',
            whoami_server.route(),
            '[seats]\nregistry = "redis"\nstale_grace = "1s"',
            f'[redis]\nurl = "{redis.url}"',
        )

    return make


@pytest.fixture
def is_closed(whoami_server):
    """Waits for the gateway to refuse the token, and checks that it says why."""

    def check(gateway, token, cause):
        wait_until(lambda: cause in gateway.log(), "the log to say why", timeout=30)
        comes_to(gateway, token, UNAVAILABLE)
        seen = whoami_server.requests()
        assert refusal_of(McpClient(f"{gateway.url}/mcp", token).initialize()) == UNAVAILABLE
        assert whoami_server.requests() == seen
        assert httpx.get(gateway.ready_url, trust_env=False).status_code == 503
        doctor = gateway.run("doctor", check=False)
        assert doctor.returncode == 1 and cause in doctor.stdout, doctor.stdout
        assert "point the URL at the current primary" in doctor.stdout
        assert gateway.run("seat", "revoke", "alice", check=False).returncode == 1

    return check


def follow(replica, primary):
    replica.cli("REPLICAOF", "127.0.0.1", str(primary.port))
    wait_until(lambda: "master_link_status:up" in replica.cli("INFO"), "the replica's link")
    wait_until(lambda: f"port={replica.port},state=online" in primary.cli("INFO"), "the replica")


def promote(replica):
    replica.cli("REPLICAOF", "NO", "ONE")


def restrict(redis, rights):
    redis.cli("ACL", "SETUSER", "gateway", "on", ">secret", "~seatgate:*", *rights.split())
    redis.url = redis.url.replace("//", "//gateway:secret@")


def comes_to(gateway, token, expected):
    client = McpClient(f"{gateway.url}/mcp", token)
    wait_until(lambda: refusal_of(client.whoami()) == expected, f"the verdict {expected}", 30)


def serving(gateway):
    token = gateway.mint("alice")["alice"]
    comes_to(gateway.start(), token, SERVED)
    return token


@pytest.mark.parametrize("state", ["link-down", "link-up", "no-stale-data", "writable", "no-info"])
def test_a_primary_that_became_a_replica_admits_nobody(server, gateway_at, is_closed, state):
    old = server()
    new = server(old)
    if state == "no-info":
        restrict(old, "+@all -@dangerous")
    gateway = gateway_at(old)
    token = serving(gateway)
    wait_until(lambda: new.cli("HEXISTS", KEY, "document") == "1", "the registry's copy")
    old.cli(
        "CONFIG", "SET", "replica-serve-stale-data", "no" if state == "no-stale-data" else "yes"
    )
    old.cli("CONFIG", "SET", "replica-read-only", "no" if state == "writable" else "yes")

    promote(new)
    old.cli("REPLICAOF", "127.0.0.1", str(new.port if state == "link-up" else free_port()))
    gateway_at(new).run("seat", "revoke", "alice", check=state != "link-up")
    comes_to(gateway, token, UNAVAILABLE)
    is_closed(gateway, token, "is a replica")


@pytest.mark.parametrize("then", ["runs-on", "restarts", "restarts-from-a-snapshot"])
def test_a_primary_that_was_cut_off_admits_nobody(server, gateway_at, is_closed, then):
    old = server(persistent=then != "restarts-from-a-snapshot")
    new = server(old)
    gateway = gateway_at(old)
    token = serving(gateway)

    promote(new)
    gateway_at(new).run("seat", "revoke", "alice")
    if then != "runs-on":
        old.cli("SAVE")
        old.restart()
        gateway.restart()
    assert "role:master" in old.cli("INFO")
    comes_to(gateway, token, UNAVAILABLE)
    is_closed(gateway, token, "has lost all its replicas")


def test_a_silent_replica_counts_as_lost_until_it_is_back_or_given_up(
    server, gateway_at, is_closed
):
    primary = server()
    replica = server(primary)
    gateway = gateway_at(primary)
    token = serving(gateway)
    replica.send(signal.SIGSTOP)
    is_closed(gateway, token, "has lost all its replicas")
    replica.send(signal.SIGCONT)
    comes_to(gateway, token, SERVED)

    replica.kill()
    comes_to(gateway, token, UNAVAILABLE)
    assert f"HDEL {KEY} replicated" in gateway.run("doctor", check=False).stdout
    primary.cli("HDEL", KEY, "replicated")
    comes_to(gateway, token, SERVED)


def test_min_replicas_to_write_is_applied_to_reading(server, gateway_at, is_closed):
    primary = server()
    server(primary)
    gateway = gateway_at(primary)
    token = serving(gateway)
    primary.cli("CONFIG", "SET", "min-replicas-to-write", "2")
    is_closed(gateway, token, "fewer replicas than min-replicas-to-write")


@pytest.mark.parametrize("old_one", ["is-demoted", "is-cut-off", "keeps-a-replica"])
def test_a_gateway_follows_the_name_to_the_new_primary(server, gateway_at, old_one):
    old = server()
    new = server(old)
    if old_one == "keeps-a-replica":
        server(old)
    name = Name(old)
    with name.listener:
        gateway = gateway_at(name)
        other = gateway.mint("bob")["bob"]
        token = serving(gateway)
        promote(new)
        name.target = new
        gateway.run("seat", "revoke", "alice")
        if old_one == "is-demoted":
            old.cli("REPLICAOF", "127.0.0.1", str(free_port()))
        comes_to(gateway, token, REVOKED)
        comes_to(gateway, other, SERVED)


@pytest.mark.parametrize("rights", RIGHTS)
def test_a_revocation_that_a_replica_lacks_brings_a_warning(server, gateway_at, rights):
    primary = server()
    _, behind = server(primary), server(primary)
    restrict(primary, f"+@all {rights}")
    gateway = gateway_at(primary)
    gateway.mint("alice")
    behind.send(signal.SIGSTOP)
    for _ in range(2):
        done = gateway.run("seat", "revoke", "alice")
        assert "only 1 of its 2 replicas" in done.stderr, done.stderr
    behind.send(signal.SIGCONT)
    assert "replicas" not in gateway.run("seat", "revoke", "alice").stderr
    assert "revokedAt" in behind.cli("HGET", KEY, "document")
    assert ("+info" in gateway.run("doctor", check=False).stdout) == (rights == "-info")


def test_a_gateway_that_saw_a_revocation_does_not_follow_a_failover_that_lost_it(
    server, gateway_at
):
    old = server()
    new, _ = server(old), server(old)
    name = Name(old)
    with name.listener:
        gateway = gateway_at(name)
        token = serving(gateway)
        promote(new)
        done = gateway.run("seat", "revoke", "alice")
        assert "only 1 of its 2 replicas" in done.stderr, done.stderr
        comes_to(gateway, token, REVOKED)
        name.target = new
        old.kill()
        wait_until(lambda: "went backwards" in gateway.log(), "the log to say why")
        comes_to(gateway, token, UNAVAILABLE)
        gateway.run("seat", "revoke", "alice")
        comes_to(gateway, token, REVOKED)


def test_with_a_replica_missing_tokens_are_still_delivered(server, gateway_at):
    primary = server()
    _, gone = server(primary), server(primary)
    gateway = gateway_at(primary)
    serving(gateway)
    gone.kill()
    comes_to(gateway, gateway.mint("bob")["bob"], SERVED)
    done = gateway.run("seat", "rotate")
    assert f"HDEL {KEY} replicated" in done.stderr, done.stderr
    comes_to(gateway, gateway.token_file("alice").read_text().strip(), SERVED)
    primary.cli("HDEL", KEY, "replicated")
    assert "replicas" not in gateway.run("seat", "rotate").stderr


@pytest.mark.parametrize("rights", ["+@all", "+@all -@dangerous -wait"])
def test_a_single_redis_serves_through_a_backup_and_a_restart(server, gateway_at, rights):
    redis = server()
    gateway = gateway_at(redis)
    token = serving(gateway)
    redis.cli("--rdb", "backup.rdb")
    redis.restart()
    redis.cli("ACL", "SETUSER", "default", *rights.split())
    gateway.run("doctor")
    comes_to(gateway.restart(), token, SERVED)
    gateway.run("seat", "revoke", "alice")
    comes_to(gateway, token, REVOKED)
