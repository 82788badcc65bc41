"""The last release's binary beside this one, on shared state. `tests/upgrade/run` runs this."""

import copy
import json
import os
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from support.gateway import Gateway, binary
from support.process import wait_until
from support.signing_in import poster
from support.site import BLOCKED, SERVED, UNAVAILABLE, Site
from support.storage import Files, Replicated

REVOKED = (401, "revoked-token")
STALE = (401, "stale-generation")
GRANTS = "seatgate:v1:grants:texts"


class Fleet:
    """Two gateways of one deployment, `old` and `new`. People sign in at `front`."""

    def __init__(self, stack, directory, storage, front):
        self.front = stack.enter_context(Site(directory / "front", storage))
        self.back = copy.copy(self.front)
        self.back.gateway = Gateway(directory / "back")
        stack.callback(self.back.gateway.kill)
        self.back.configure()
        config = self.back.gateway.config
        config.write_text(f'public_url = "{self.front.gateway.url}"\n{config.read_text()}')

        self.old, self.new = self.front, self.back
        if front == "new":
            self.old, self.new = self.new, self.old
        self.old.gateway.use(Path(os.environ["SEATGATE_PREVIOUS_BIN"]).absolute())

    def start(self):
        self.old.gateway.start()
        self.new.gateway.start()

    def finish_upgrade(self):
        self.old.gateway.use(binary()).restart()
        self.new.gateway.restart()

    def both_come_to(self, token, verdict):
        self.old.comes_to(token, verdict)
        self.new.comes_to(token, verdict)

    def only_new_serves(self, token):
        """The last release cannot read a grant that this one has made or refreshed."""
        self.new.comes_to(token, SERVED)
        self.old.comes_to(token, UNAVAILABLE)

    def post_at_new(self, endpoint, **form):
        form["client_id"] = self.front._client.id
        return poster(self.new.gateway.url)(f"/oauth/{endpoint}", data=form)


@pytest.fixture
def fleet_on(tmp_path):
    with ExitStack() as stack:

        def make(place, front):
            if place == "files":
                storage = Files(tmp_path)
            else:
                storage = stack.enter_context(Replicated(tmp_path, 1))
            return Fleet(stack, tmp_path, storage, front)

        yield make


def test_the_last_release_refuses_a_seat_with_terms_and_serves_the_others(fleet_on):
    fleet = fleet_on("redis", "old")
    plain = fleet.old.gateway.mint("plain")["plain"]
    flags = {"expiring": "--ttl 1h", "grouped": "--group ci", "owned": "--owner ada"}
    minted = [fleet.new.run(f"seat mint {name} {flags[name]} --print") for name in flags]
    tokens = [done.stdout.strip() for done in minted]
    fleet.start()
    # The last release rewrites the registry, and must keep the rows that it does not know.
    fleet.both_come_to(fleet.old.gateway.mint("later")["later"], SERVED)
    fleet.both_come_to(plain, SERVED)
    for token in tokens:
        fleet.new.comes_to(token, SERVED)
        assert fleet.old.call(token) == (401, "unknown-token")
    fleet.old.run("seat rotate")
    for token in tokens:
        fleet.both_come_to(token, STALE)


def pinned(site):
    return json.loads(site.run("identity pins --json").stdout)


@pytest.mark.parametrize(("front", "operator"), [("old", "old"), ("old", "new"), ("new", "new")])
def test_whoever_one_release_shuts_out_is_refused_by_both(fleet_on, front, operator):
    fleet = fleet_on("redis", front)
    operator = getattr(fleet, operator)
    seats = fleet.old.gateway.mint("revoked", "rotated") | fleet.new.gateway.mint("kept")
    fleet.start()
    people = {name: fleet.front.sign_in(name) for name in ("ada", "bob", "cy", "dee")}
    verdicts = {
        seats["revoked"]: REVOKED,
        seats["rotated"]: STALE,
        seats["kept"]: SERVED,
        people["ada"]["access_token"]: REVOKED,
        people["bob"]["access_token"]: REVOKED,
        fleet.front.provider.personal_token("bob"): BLOCKED,
        people["cy"]["access_token"]: REVOKED,
    }
    # Now both gateways have in memory every token that they can read.
    for token in verdicts:
        if front == "new" and token.startswith("sga_"):
            fleet.only_new_serves(token)
        else:
            fleet.both_come_to(token, SERVED)

    for line in ("seat revoke revoked", "seat rotate rotated", "grant revoke --user ada"):
        operator.run(line)
    operator.run("user block bob")
    assert fleet.post_at_new("revoke", token=people["cy"]["refresh_token"]).is_success
    renewed = fleet.post_at_new(
        "token", grant_type="refresh_token", refresh_token=people["dee"]["refresh_token"]
    )
    assert renewed.is_success, renewed.text
    fleet.only_new_serves(renewed.json()["access_token"])

    for token, verdict in verdicts.items():
        fleet.both_come_to(token, verdict)
    for name in ("ada", "bob", "cy"):
        assert not fleet.front.refresh(people[name]).is_success
    operator.run("identity unpin ada")
    assert pinned(fleet.old) == pinned(fleet.new)
    assert "dee" in {account["name"] for account in pinned(fleet.old)}

    fleet.finish_upgrade()
    fleet.both_come_to(renewed.json()["access_token"], SERVED)
    for token, verdict in verdicts.items():
        if verdict == SERVED:
            fleet.both_come_to(token, verdict)
        else:
            assert (fleet.old.call(token), fleet.new.call(token)) == (verdict, verdict)


def test_the_old_commands_miss_a_new_grant_but_their_block_and_a_sign_out_hold(fleet_on):
    fleet = fleet_on("redis", "new")
    fleet.new.gateway.mint("ci")
    fleet.start()
    ada, bob = fleet.front.sign_in("ada"), fleet.front.sign_in("bob")
    for tokens in (ada, bob):
        fleet.only_new_serves(tokens["access_token"])

    missed = fleet.old.run("grant revoke --user ada", check=False)
    assert missed.returncode == 1 and "no grant matches" in missed.stderr
    fleet.old.run("user block ada")
    fleet.new.comes_to(ada["access_token"], BLOCKED)
    assert fleet.old.call(ada["access_token"]) == UNAVAILABLE
    assert fleet.post_at_new("revoke", token=bob["refresh_token"]).is_success
    fleet.both_come_to(bob["access_token"], REVOKED)


def test_the_loss_of_a_revocation_by_the_old_release_is_noticed(fleet_on):
    fleet = fleet_on("redis", "old")
    redis = fleet.old.storage
    fleet.old.gateway.mint("ci")
    fleet.start()
    ada = fleet.front.sign_in("ada")["access_token"]
    fleet.both_come_to(ada, SERVED)
    redis.snapshot()
    fleet.old.run("grant revoke --user ada")
    fleet.both_come_to(ada, REVOKED)

    def is_logged():
        stamp, _, head = redis.primary.cli("HMGET", GRANTS, "ended", "~head").partition("\n")
        return f'"{stamp}"' in head

    wait_until(is_logged, "the new gateway to log the revocation", 30)
    # The gateway has yet to read its own entry.
    time.sleep(2)
    redis.roll_back()
    wait_until(lambda: "changes to the grants" in fleet.new.gateway.log(), "the log to say why", 30)
    assert fleet.new.call(ada) == UNAVAILABLE


def test_on_files_the_old_release_cannot_serve_grants_once_they_are_migrated(fleet_on):
    fleet = fleet_on("files", "old")
    old, new = fleet.old, fleet.new
    seats = old.gateway.mint("revoked", "kept")
    old.gateway.start()
    ada, bob = (old.sign_in(name)["access_token"] for name in ("ada", "bob"))
    cy = old.provider.personal_token("cy")
    for token in (ada, bob, cy, *seats.values()):
        old.comes_to(token, SERVED)
    old.run("user block cy")
    pins = pinned(old)

    new.run("grant revoke --user ada")
    new.run("seat revoke revoked")
    old.comes_to(seats["revoked"], REVOKED)
    old.comes_to(ada, UNAVAILABLE)
    # This would create the old tables again, and the old gateway would go back to its cache.
    assert old.run("grant revoke --user bob", check=False).returncode != 0
    time.sleep(1)
    assert old.call(ada) == UNAVAILABLE

    fleet.finish_upgrade()
    assert pinned(new) == pins
    for token, verdict in [
        (bob, SERVED),
        (seats["kept"], SERVED),
        (ada, REVOKED),
        (seats["revoked"], REVOKED),
        (cy, BLOCKED),
    ]:
        fleet.both_come_to(token, verdict)
