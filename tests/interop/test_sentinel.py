"""Seats through failovers by real Sentinels."""

import json
import signal

import pytest

from support.mcp_client import McpClient, refusal_of
from support.process import wait_until
from support.sentinel import NAME, PASSWORD, SENTINEL_PASSWORD, follows

SERVED = (200, None)
REVOKED = (401, "revoked-token")


@pytest.fixture
def configured(new_gateway, whoami_server, watched):
    """Configures a gateway that knows only the sentinels."""

    def make(*, name=NAME, sentinel_password=SENTINEL_PASSWORD):
        gateway = new_gateway()
        gateway.env |= {"OF_REDIS": PASSWORD, "OF_SENTINELS": sentinel_password}
        urls = [f"redis://127.0.0.1:{each.port}" for each in watched.sentinels]
        return gateway.configure(
            whoami_server.route(),
            '[seats]\nregistry = "redis"\nstale_grace = "1h"',
            f'[redis]\nsentinels = {json.dumps(urls)}\nsentinel_name = "{name}"',
            'password_env = "OF_REDIS"\nsentinel_password_env = "OF_SENTINELS"',
        )

    return make


def verdict(gateway, token):
    return refusal_of(McpClient(f"{gateway.url}/mcp", token).whoami())


def comes_to(gateway, token, expected):
    wait_until(lambda: verdict(gateway, token) == expected, f"the verdict {expected}")


def revoke(gateway, name):
    """Runs the command until it succeeds, as its message asks."""
    wait_until(
        lambda: gateway.run("seat", "revoke", name, check=False).returncode == 0, "the revocation"
    )


def test_seats_are_served_and_revocations_hold_when_the_primary_is_killed(watched, configured):
    gateway = configured()
    tokens = gateway.mint("stays", "before", "after")
    gateway.run("seat", "revoke", "before")
    comes_to(gateway.start(), tokens["stays"], SERVED)
    watched.be_alert()
    watched.sentinels[0].kill()
    watched.primary.kill()

    def has_moved():
        assert verdict(gateway, tokens["stays"]) == SERVED
        assert verdict(gateway, tokens["before"]) == REVOKED
        return gateway.run("seat", "list", check=False).returncode == 0

    wait_until(has_moved, "the failover")
    assert "role:master" in watched.replica.cli("INFO")
    gateway.run("seat", "revoke", "after")
    comes_to(gateway, tokens["after"], REVOKED)
    comes_to(gateway, gateway.mint("new")["new"], SERVED)
    gateway.run("doctor")

    # The old primary comes back with the registry in which "after" is still good.
    watched.primary.start()
    later = configured().start()
    for each in (gateway, later):
        comes_to(each, tokens["stays"], SERVED)
        assert [verdict(each, tokens[name]) for name in ("before", "after")] == [REVOKED] * 2


def test_a_revocation_holds_whenever_it_meets_an_ordered_failover(watched, configured):
    gateway = configured()
    tokens = gateway.mint("stays", "before", "during", "after")
    gateway.run("seat", "revoke", "before")
    comes_to(gateway.start(), tokens["stays"], SERVED)
    leader, _, hung = watched.sentinels
    hung.send(signal.SIGSTOP)

    # The old primary goes on taking writes, which it drops when it is told to follow.
    wait_until(lambda: leader.cli("SENTINEL", "FAILOVER", NAME, check=False) == "OK", "a failover")
    revoke(gateway, "during")
    wait_until(lambda: follows(watched.primary, watched.replica), "the servers to swap roles")
    gateway.run("seat", "revoke", "after")
    gateway.run("doctor")
    for each in (gateway, configured().start()):
        comes_to(each, tokens["after"], REVOKED)
        assert [verdict(each, tokens[name]) for name in ("before", "during")] == [REVOKED] * 2
        assert verdict(each, tokens["stays"]) == SERVED


def test_without_a_sentinels_answer_commands_fail_and_a_running_gateway_goes_on(
    watched, configured
):
    gateway = configured()
    tokens = gateway.mint("alice", "bob")
    comes_to(gateway.start(), tokens["bob"], SERVED)
    for wrong, cause in (
        (configured(name="other"), "no such master"),
        (configured(sentinel_password="of-nobody"), "password"),
    ):
        done = wrong.run("doctor", check=False)
        assert done.returncode == 1 and cause in done.stdout.lower(), done.stdout
        assert not any(each in done.stdout + done.stderr for each in wrong.env.values())

    for each in watched.sentinels:
        each.kill()
    assert gateway.run("seat", "revoke", "bob", check=False).returncode == 1
    direct = configured().configure(
        '[seats]\nregistry = "redis"', f'[redis]\nurl = "{watched.primary.url}"'
    )
    direct.run("seat", "revoke", "bob")
    comes_to(gateway, tokens["bob"], REVOKED)
    assert verdict(gateway, tokens["alice"]) == SERVED


def test_the_new_primary_is_used_while_another_replica_holds_up_the_failovers_end(
    watched, configured
):
    slow = watched.add_replica("slow")
    slow.cli("CONFIG", "SET", "replica-priority", "0", "masterauth", "never-in-step-again")
    leader = watched.sentinels[-1]
    wait_until(lambda: "slave-priority\n0" in leader.cli("SENTINEL", "REPLICAS", NAME), "the news")
    gateway = configured()
    gateway.mint("alice")
    wait_until(lambda: leader.cli("SENTINEL", "FAILOVER", NAME, check=False) == "OK", "a failover")
    ask, port = ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", NAME), str(watched.replica.port)
    wait_until(lambda: all(port in each.cli(*ask) for each in watched.sentinels), "the promotion")
    watched.primary.kill()
    assert "failover_in_progress" in leader.cli("SENTINEL", "MASTER", NAME)
    gateway.run("seat", "list")
