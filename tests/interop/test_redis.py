"""Seats and their leases on a real Redis, shared by two gateways."""

import json
import re
import shutil
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from support.mcp_client import McpClient, refusal_of
from support.process import wait_until
from support.redis import Redis

KEY = "seatgate:v1:seats:local"
SERVED = (200, None)
UNAVAILABLE = (503, "store-unavailable")
STALE = (401, "stale-generation")
IN_USE = (409, "seat-in-use")


@pytest.fixture
def replica(new_gateway, whoami_server):
    """Configures a gateway that shares its secret, and a Redis, with every other one."""

    def make(url, *, seats="", redis=""):
        gateway = new_gateway()
        (gateway.directory / "gateway.secret").touch(mode=0o600)
        (gateway.directory / "gateway.secret").write_text("s" * 32)
        return gateway.configure(
            'secret_file = "gateway.secret"',
            whoami_server.route(),
            f'[seats]\nregistry = "redis"\n{seats}',
            f'[redis]\nurl = "{url}"\n{redis}',
        )

    return make


def client(gateway, token, session=None):
    made = McpClient(f"{gateway.url}/mcp", token)
    made.session = session
    return made


def verdict(gateway, token):
    return refusal_of(client(gateway, token).whoami())


def comes_to(gateway, token, expected):
    wait_until(lambda: verdict(gateway, token) == expected, f"the verdict {expected}")


def rotate(gateway, name):
    gateway.run("seat", "rotate")
    return gateway.token_file(name).read_text().strip()


def test_a_session_moves_between_replicas_and_a_rotation_ends_streams_on_both(redis, replica):
    one, two = replica(redis.url), replica(redis.url)
    tokens = one.mint("alice", "bob")
    one.start(), two.start()
    opened = client(one, tokens["alice"]).connect()
    moved = client(two, tokens["alice"], opened.session)
    assert moved.data("whoami")["headers"]["x-auth-user"] == "alice"

    with ExitStack() as stack:
        listeners = (moved, client(one, tokens["bob"]).connect())
        streams = [stack.enter_context(each.listen()) for each in listeners]
        assert [stream.status_code for stream in streams] == [200, 200]
        start = time.monotonic()
        moved.token = rotate(one, "alice")
        for stream in streams:
            stream.read()
        print(f"both streams ended {time.monotonic() - start:.3f} s after the command began")

    assert [verdict(each, tokens["alice"]) for each in (one, two)] == [STALE, STALE]
    assert moved.data("whoami")["headers"]["x-auth-generation"] == "2"


def test_killing_and_restarting_redis_admits_no_stale_token(redis, replica, whoami_server):
    replicas = [replica(redis.url, seats='stale_grace = "1s"') for _ in range(2)]
    old = replicas[0].mint("alice")["alice"]
    new = rotate(replicas[0], "alice")
    for each in replicas:
        comes_to(each.start(), new, SERVED)
    seen = whoami_server.requests()

    def both_come_to(expected):
        for each in replicas:
            assert refusal_of(client(each, old).initialize()) in (STALE, UNAVAILABLE)
        return all(verdict(each, new) == expected for each in replicas)

    redis.kill()
    wait_until(lambda: both_come_to(UNAVAILABLE), "the grace to end")
    # A gateway that starts during the outage stays up, and recovers too.
    replicas[1].restart()
    assert both_come_to(UNAVAILABLE)
    redis.start()
    wait_until(lambda: both_come_to(SERVED), "the gateways to recover")
    assert [verdict(each, old) for each in replicas] == [STALE, STALE]
    assert whoami_server.requests() == seen


def test_a_redis_that_restarts_with_older_data_is_refused(redis, replica, tmp_path):
    gateway = replica(redis.url)
    old = gateway.mint("alice")["alice"]
    redis.stop()
    shutil.copytree(redis.directory / "appendonlydir", tmp_path / "backup")
    redis.start()
    comes_to(gateway.start(), rotate(gateway, "alice"), SERVED)

    redis.kill()
    shutil.copytree(tmp_path / "backup", redis.directory / "appendonlydir", dirs_exist_ok=True)
    redis.start()
    wait_until(lambda: "went backwards" in gateway.log(), "the log to say why")
    comes_to(gateway, old, UNAVAILABLE)


def test_checking_a_seat_makes_no_round_trip(redis, replica):
    gateway = replica(redis.url, seats='stale_grace = "1h"')
    token = gateway.mint("alice")["alice"]
    comes_to(gateway.start(), token, SERVED)
    redis.kill()
    wait_until(lambda: "does not answer" in gateway.log(), "the outage to be noticed")
    assert client(gateway, token).connect().data("whoami")["headers"]["x-auth-user"] == "alice"


def test_a_redis_that_hangs_is_an_outage_that_ends_listening_streams(redis, replica):
    gateway = replica(redis.url, seats='stale_grace = "3s"')
    token = gateway.mint("alice")["alice"]
    comes_to(gateway.start(), token, SERVED)
    with client(gateway, token).connect().listen() as stream:
        assert stream.status_code == 200
        redis.send(signal.SIGSTOP)
        stream.read()
    assert verdict(gateway, token) == UNAVAILABLE
    redis.send(signal.SIGCONT)
    comes_to(gateway, token, SERVED)


def test_an_emptied_redis_admits_nobody_until_it_is_restored_or_minted_anew(redis, replica):
    gateway = replica(redis.url)
    gateway.mint("alice")
    token = rotate(gateway, "alice")
    comes_to(gateway.start(), token, SERVED)
    backup = redis.cli("HGET", KEY, "document")

    redis.cli("FLUSHALL")
    comes_to(gateway, token, UNAVAILABLE)
    redis.cli("HSET", KEY, "document", backup)
    comes_to(gateway, token, SERVED)
    comes_to(gateway, rotate(gateway, "alice"), SERVED)

    redis.cli("FLUSHALL")
    comes_to(gateway, gateway.mint("alice")["alice"], SERVED)
    assert verdict(gateway, token) == (401, "unknown-token")


def test_a_restored_registry_is_not_read_at_every_poll(redis, replica):
    gateway = replica(redis.url)
    token = gateway.mint("alice")["alice"]
    comes_to(gateway.start(), token, SERVED)

    def calls():
        counts = re.findall(r"cmdstat_(\w+):calls=(\d+)", redis.cli("INFO", "commandstats"))
        return Counter({command: int(count) for command, count in counts})

    def reads_per_poll():
        start = calls()
        wait_until(lambda: (calls() - start)["evalsha"] >= 3, "some polls")
        since = calls() - start
        return since["hget"] / since["evalsha"]

    usual = reads_per_poll()
    # `redis-cli HGET` ends the backup with a newline.
    backup = redis.cli("HGET", KEY, "document") + "\n"
    redis.cli("DEL", KEY)
    comes_to(gateway, token, UNAVAILABLE)
    redis.cli("HSET", KEY, "document", backup)
    comes_to(gateway, token, SERVED)
    assert redis.cli("HEXISTS", KEY, "stamp") == "1"
    assert reads_per_poll() == usual


def test_commands_on_several_hosts_lose_no_update(redis, replica):
    hosts = [replica(redis.url) for _ in range(8)]

    def mint_three(n):
        return [hosts[n].mint(f"seat{n}-{m}")[f"seat{n}-{m}"] for m in range(3)]

    with ThreadPoolExecutor(len(hosts)) as pool:
        tokens = [token for three in pool.map(mint_three, range(len(hosts))) for token in three]
    roster = json.loads(hosts[0].run("seat", "list", "--json").stdout)
    assert (roster["revision"], len(roster["seats"])) == (24, 24)
    comes_to(hosts[0].start(), tokens[0], SERVED)
    assert {verdict(hosts[0], token) for token in tokens} == {SERVED}


def test_a_mint_that_stops_after_its_commit_is_finished_by_running_it_again(redis, replica):
    gateway = replica(redis.url)
    gateway.token_file("alice").mkdir(parents=True)
    assert gateway.run("seat", "mint", "alice", check=False).returncode == 1
    committed = redis.cli("HGET", KEY, "document")
    gateway.token_file("alice").rmdir()
    comes_to(gateway.start(), gateway.mint("alice")["alice"], SERVED)
    assert redis.cli("HGET", KEY, "document") == committed


def test_replicas_agree_on_a_seats_one_session(redis, replica, whoami_server):
    settings = 'single_session = true\nsession_lease = "1h"'
    one, two = replica(redis.url, seats=settings), replica(redis.url, seats=settings)
    token = one.mint("alice")["alice"]
    for each in (one, two):
        comes_to(each.start(), token, SERVED)
    rivals = [client(each, token) for each in (one, two) * 3]
    seen = whoami_server.requests()
    with ThreadPoolExecutor(len(rivals)) as pool:
        verdicts = sorted(pool.map(lambda rival: refusal_of(rival.initialize()), rivals))
    assert verdicts == [SERVED] + [IN_USE] * 5
    assert whoami_server.requests() == seen + 1
    assert redis.cli("KEYS", "*:lease:*") == "seatgate:v1:lease:local:1:/mcp:alice"

    session = next(rival.session for rival in rivals if rival.session)
    for each in (one, two):
        assert refusal_of(client(each, token, session).request("ping")) == SERVED
    client(two, token, session).delete().raise_for_status()
    survivor = client(one, token).connect()
    redis.kill()
    assert refusal_of(survivor.request("ping")) == UNAVAILABLE


def test_a_lease_is_renewed_by_a_stream_and_lapses_after_its_gateway_crashes(redis, replica):
    settings = 'single_session = true\nsession_lease = "3s"'
    one, two = replica(redis.url, seats=settings), replica(redis.url, seats=settings)
    token = one.mint("alice")["alice"]
    for each in (one, two):
        comes_to(each.start(), token, SERVED)

    def lapses_at():
        return int(redis.cli("PEXPIRETIME", "seatgate:v1:lease:local:1:/mcp:alice"))

    with client(one, token).connect().listen():
        first = lapses_at()
        wait_until(lambda: lapses_at() > first, "the lease to be renewed")
        one.kill()
    wait_until(lambda: refusal_of(client(two, token).initialize()) == SERVED, "the lease to lapse")


def test_tls_and_passwords_work_and_no_password_is_shown(replica, tmp_path):
    with Redis(tmp_path / "redis", password="p@ss/w:rd#1", tls=True) as redis:
        trust = f'ca_file = "{redis.certificates.ca}"'
        in_url = replica(redis.url, redis=trust)
        token = in_url.mint("alice")["alice"]

        bare = f"rediss://127.0.0.1:{redis.port}"
        in_file = replica(bare, redis=f'{trust}\npassword_file = "password"')
        (in_file.directory / "password").write_text(f"\ufeff{redis.password}\r\n")
        comes_to(in_file.start(), token, SERVED)

        wrong = replica(bare.replace("//", "//:p%40ss-wrong@"), redis=trust)
        for broken, cause in ((wrong, "wrongpass"), (replica(redis.url), "certificate")):
            done = broken.run("seat", "list", check=False)
            assert done.returncode == 1 and cause in done.stderr.lower(), done.stderr
            assert verdict(broken.start(), token) == UNAVAILABLE
            assert "p@ss" not in done.stderr + broken.log()
            assert "p%40ss" not in done.stderr + broken.log()


def test_doctor_reports_a_redis_that_could_forget_a_revocation(redis, replica):
    gateway = replica(redis.url)
    gateway.mint("alice")
    assert "a crash can undo a revocation" in gateway.run("doctor", check=False).stdout
    redis.cli("CONFIG", "SET", "appendfsync", "always")
    gateway.run("doctor")
    redis.kill()
    done = gateway.run("doctor", check=False)
    assert done.returncode == 1 and "check that it runs" in done.stdout


def test_a_new_registry_is_ready_for_its_first_seat_and_an_emptied_one_is_not(redis, replica):
    def ready():
        return httpx.get(f"{gateway.url}/readyz", trust_env=False).status_code == 200

    gateway = replica(redis.url).start()
    wait_until(ready, "readiness without a seat")
    token = gateway.run("seat", "mint", "alice", "--print").stdout.strip()
    comes_to(gateway, token, SERVED)
    assert not gateway.token_file("alice").parent.exists()

    redis.cli("FLUSHALL")
    comes_to(gateway, token, UNAVAILABLE)
    assert not ready()
