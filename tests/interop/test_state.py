"""Every kind of state through a lost replica, a rollback, a flush and an outage of a real Redis."""

import copy
import time
from contextlib import ExitStack

import pytest

from support.gateway import Gateway
from support.process import free_port, wait_until
from support.site import BLOCKED, CANNOT_KNOW, SERVED, UNAVAILABLE, Site
from support.storage import Files, Replicated

REVOKED = (401, "revoked-token")


@pytest.fixture
def site_on(tmp_path):
    """Makes a site on files, or on a Redis with so many replicas. Its gateway is not started."""
    with ExitStack() as stack:

        def make(replicas=None, **settings):
            if replicas is None:
                storage = Files(tmp_path)
            else:
                storage = stack.enter_context(Replicated(tmp_path, replicas, **settings))
            return stack.enter_context(Site(tmp_path / "gateway", storage))

        yield make


def signed_in(site, user):
    tokens = site.sign_in(user)
    assert tokens, f"{user} could not sign in"
    site.comes_to(tokens["access_token"], SERVED)
    return tokens


def events(site):
    return {(event["event"], event.get("caller")) for event in site.events()}


def test_with_a_replica_down_every_change_is_made_and_recorded_with_a_warning(site_on):
    site = site_on(replicas=2)
    seats = site.gateway.mint("ci", "cd", "ct")
    site.gateway.start()
    alice, bob, carol = (
        signed_in(site, user)["access_token"] for user in ("alice", "bob", "carol")
    )
    alices_own = site.provider.personal_token("alice")
    site.run("backup all.backup")
    site.storage.replicas[0].kill()

    for line in ("user block alice bob ci", "grant revoke --user carol", "seat revoke cd ct"):
        done = site.run(line)
        assert done.stderr.count("only 1 of its 2 replicas confirmed it") == 1, done.stderr
    assert events(site) >= {
        *(("user-block", user) for user in ("alice", "bob", "seat:ci")),
        *(("revocation", user) for user in ("alice", "bob", "carol")),
        *(("seat-revoke", f"seat:{seat}") for seat in seats),
    }
    for token in (alice, bob, carol, *seats.values()):
        site.comes_to(token, REVOKED)

    site.gateway.kill()
    site.storage.flush()
    assert CANNOT_KNOW not in site.run("restore all.backup").stderr
    site.gateway.start()
    site.comes_to(alices_own, BLOCKED)
    for token in (alice, bob, carol, *seats.values()):
        site.comes_to(token, 401)


@pytest.mark.parametrize("loss", ["roll_back", "flush"])
@pytest.mark.parametrize("replicas", [None, 0], ids=["files", "redis"])
def test_grants_that_went_back_in_time_admit_nobody_until_a_restore(site_on, replicas, loss):
    site = site_on(replicas)
    site.gateway.start()
    alice, bob = signed_in(site, "alice"), signed_in(site, "bob")
    site.run("backup all.backup")
    site.storage.snapshot()
    site.run("grant revoke --user alice")
    site.comes_to(alice["access_token"], REVOKED)
    # A request can find the revocation before the gateway has read it in the store's log.
    time.sleep(2)

    getattr(site.storage, loss)()
    site.comes_to(bob["access_token"], UNAVAILABLE)
    for tokens in (alice, bob):
        assert site.call(tokens["access_token"]) != SERVED
        assert not site.refresh(tokens).is_success
    if loss == "roll_back":
        assert "revoked are in force again" in site.run("doctor", check=False).stdout

    site.run("restore all.backup")
    site.comes_to(bob["access_token"], SERVED)
    assert site.call(alice["access_token"]) == REVOKED
    site.gateway.restart()
    site.comes_to(alice["access_token"], REVOKED)


@pytest.mark.parametrize("replicas", [None, 0], ids=["files", "redis"])
def test_a_loss_that_one_gateway_outlived_binds_a_second_that_starts_later(
    site_on, replicas, tmp_path
):
    site = site_on(replicas)
    seats = site.gateway.mint("revoked", "kept")
    site.gateway.start()
    alice, bob = (signed_in(site, name)["access_token"] for name in ("alice", "bob"))
    carol, dave = (site.provider.personal_token(name) for name in ("carol", "dave"))
    site.run("backup all.backup")
    site.storage.snapshot()
    site.run("seat revoke revoked")
    site.run("grant revoke --user alice")
    site.run("user block --unseen carol dave")
    site.comes_to(dave, BLOCKED)
    site.run("user unblock dave")
    shut_out = {seats["revoked"]: REVOKED, alice: REVOKED, carol: BLOCKED}
    for token, verdict in (shut_out | {dave: SERVED}).items():
        site.comes_to(token, verdict)

    site.storage.roll_back()
    wait_until(lambda: "has written back" in site.gateway.log(), "the blocks to be written back")
    for token in (seats["kept"], bob):
        site.comes_to(token, UNAVAILABLE)
    assert "no gateway trusts it" in site.run("doctor", check=False).stdout

    second = copy.copy(site)
    second.gateway = Gateway(tmp_path / "second")
    second.configure()
    config = second.gateway.config
    config.write_text(f'public_url = "{site.gateway.url}"\n{config.read_text()}')
    with second.gateway:
        site.gateway.kill()
        site.gateway.start()
        for each in (second, site):
            each.comes_to(dave, SERVED)
            assert each.call(carol) == BLOCKED
            for token in (*seats.values(), alice, bob):
                assert each.call(token) == UNAVAILABLE

        site.run("restore all.backup")
        site.gateway.restart()
        for each in (second, site):
            for token in (seats["kept"], bob, dave):
                each.comes_to(token, SERVED)
            for token, verdict in shut_out.items():
                assert each.call(token) == verdict


def test_a_restore_repeats_withdrawals_from_before_its_backup(site_on):
    site = site_on(replicas=0)
    seats = site.gateway.mint("revoked", "rotated", "kept")
    site.gateway.start()
    alice = signed_in(site, "alice")["access_token"]
    site.storage.snapshot()
    for line in ("seat revoke revoked", "seat rotate rotated", "grant revoke --user alice"):
        site.run(line)
    site.run("user block --unseen bob")
    site.gateway.kill()
    site.storage.roll_back()
    site.run("backup all.backup")

    site.run("restore all.backup")
    site.gateway.start()
    site.comes_to(seats["kept"], SERVED)
    site.comes_to(site.gateway.token_file("rotated").read_text().strip(), SERVED)
    site.comes_to(site.provider.personal_token("bob"), BLOCKED)
    for token in (alice, seats["revoked"], seats["rotated"]):
        site.comes_to(token, 401)


def test_stale_grace_carries_signed_in_people_through_a_restart_of_the_only_replica(site_on):
    site = site_on(replicas=1)
    site.configure(sign_in='stale_grace = "1h"')
    seat = site.gateway.mint("ci")["ci"]
    site.gateway.start()
    alice = signed_in(site, "alice")["access_token"]
    site.comes_to(seat, SERVED)

    site.storage.replicas[0].kill()
    # Seats have the default grace, which sign-in would have too.
    site.comes_to(seat, UNAVAILABLE)
    time.sleep(1)
    assert site.call(alice) == SERVED
    site.storage.replicas[0].start()
    site.storage.regain_replica()
    site.comes_to(seat, SERVED)


def test_one_command_lets_all_state_go_on_without_a_retired_replica(site_on):
    site = site_on(replicas=1)
    site.configure(sign_in='stale_grace = "1s"')
    seat = site.gateway.mint("ci")["ci"]
    site.gateway.start()
    alice, bob = signed_in(site, "alice"), signed_in(site, "bob")
    site.run("user block --unseen carol")
    site.storage.replicas[0].kill()
    site.comes_to(alice["access_token"], UNAVAILABLE)

    remedy = "HDEL seatgate:v1:seats:local replicated"
    assert remedy in site.run("doctor", check=False).stdout
    site.storage.primary.ask(remedy)
    for token in (seat, alice["access_token"], site.provider.personal_token("newcomer")):
        site.comes_to(token, SERVED)
    assert site.sign_out(bob).status_code == 200
    site.comes_to(bob["access_token"], REVOKED)
    assert site.run("user block alice").stderr == ""


def test_signing_out_succeeds_when_one_of_two_replicas_is_gone(site_on):
    site = site_on(replicas=2)
    site.gateway.start()
    alice = signed_in(site, "alice")
    site.storage.replicas[0].kill()
    assert site.sign_out(alice).status_code == 200
    site.comes_to(alice["access_token"], REVOKED)


def test_blocks_and_known_pins_outlast_an_outage(site_on):
    site = site_on(replicas=0)
    seat = site.gateway.mint("ci")["ci"]
    site.gateway.start()
    alice, bob = (site.provider.personal_token(user) for user in ("alice", "bob"))
    for token in (seat, alice, bob):
        site.comes_to(token, SERVED)
    site.run("user block bob")
    site.comes_to(bob, BLOCKED)

    site.storage.primary.kill()
    site.comes_to(seat, UNAVAILABLE)
    assert (site.call(alice), site.call(bob)) == (SERVED, BLOCKED)
    assert site.call(site.provider.personal_token("newcomer")) == UNAVAILABLE


def test_all_state_works_at_an_endpoint_in_cluster_mode(site_on):
    site = site_on(replicas=0, settings=f"cluster-enabled yes\ncluster-port {free_port()}")
    redis = site.storage.primary
    redis.ask("CLUSTER ADDSLOTSRANGE 0 16383")
    wait_until(lambda: "cluster_state:ok" in redis.ask("CLUSTER INFO"), "the cluster")
    seat = site.gateway.mint("ci")["ci"]
    site.gateway.start()
    alice, bob = signed_in(site, "alice"), signed_in(site, "bob")
    assert site.refresh(alice).is_success
    site.run("backup all.backup")
    site.run("user block ci bob")
    for token in (seat, bob["access_token"]):
        site.comes_to(token, REVOKED)
    site.storage.flush()
    site.run("restore all.backup")
    carol = wait_until(lambda: site.sign_in("carol"), "the gateway to notice the restore")
    site.comes_to(carol["access_token"], SERVED)
    assert "CROSSSLOT" not in site.gateway.log()


@pytest.mark.parametrize("policy", ["allkeys-lru", "noeviction"])
def test_doctor_reads_the_eviction_policy_where_config_is_blocked(site_on, policy):
    settings = (
        f'maxmemory 64mb\nmaxmemory-policy {policy}\nappendonly yes\nrename-command CONFIG ""'
    )
    site = site_on(replicas=0, settings=settings)
    site.gateway.mint("ci")
    lines = site.run("doctor", check=False).stdout.splitlines()
    failures = [line for line in lines if line.startswith("failed") and "redis" in line]
    assert ["allkeys-lru" in line for line in failures] == [True] * (policy == "allkeys-lru")


def test_state_moves_from_files_to_redis_and_back_and_leaves_nothing_behind(site_on, tmp_path):
    site = site_on()
    folder = site.gateway.directory
    site.configure(state=".")
    seat = site.gateway.mint("ci")["ci"]
    site.gateway.start()
    alice = signed_in(site, "alice")["access_token"]
    site.run("user block --unseen bob")
    site.gateway.stop()
    site.run("backup all.backup")

    def all_holds():
        site.gateway.start()
        for token in (seat, alice):
            site.comes_to(token, SERVED)
        site.comes_to(site.provider.personal_token("bob"), BLOCKED)
        site.gateway.stop()

    with Replicated(tmp_path, 0) as redis:
        site.storage = redis
        site.configure(state="redis")
        refused = site.run("serve", check=False)
        assert refused.returncode == 2 and "`seatgate restore FILE`" in refused.stderr
        files = ["registry.json", "grants.sqlite", "blocks.json", "pins.sqlite"]
        for name in files:
            assert name in refused.stderr
            (folder / name).unlink()
        site.run("restore all.backup")
        all_holds()
        assert not any((folder / name).exists() for name in files)

        site.configure(state="state")
        refused = site.run("serve", check=False)
        assert refused.returncode == 2, refused.stderr
        for store in ("seats", "grants", "user blocks", "user pins"):
            assert store in refused.stderr
        site.run("restore all.backup")
        redis.flush()
        all_holds()
        assert all((folder / "state" / name).exists() for name in files)
        redis.primary.kill()
        all_holds()


def test_a_reload_refuses_a_state_that_would_leave_the_blocks_in_redis(site_on):
    site = site_on(replicas=0)
    site.configure(state="redis")
    site.gateway.start()
    site.run("user block --unseen bob")
    bob = site.provider.personal_token("bob")
    site.comes_to(bob, BLOCKED)

    site.configure(state="state")
    wait_until(lambda: "state would leave data behind" in site.gateway.log(), "the refusal")
    assert site.call(bob) == BLOCKED
