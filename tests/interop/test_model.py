"""Random sequences of commands and faults, judged by a model of who has been shut out.

Two things must hold. Nobody who was shut out gets in, unless a restore warned that it could not
know, or the store lost the change and no gateway outlived that. What a gateway outlived binds later
gateways too. And each command that took effect has its event in the audit trail. Until data is
first lost, everyone else must get in, too. An approval that was used or denied is a change of the
same kind: its call never runs again.

SEATGATE_MODEL_SEEDS chooses the seeds: `17` is that one, and `0-199` is a range. Even seeds run on
files and odd ones on Redis. A new kind of state adds a row to KINDS.
"""

import json
import os
import random
import shutil
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import pytest

from support import process
from support.extended_site import ExtendedSite
from support.process import wait_until
from support.site import CANNOT_KNOW, KEYED, SERVED
from support.storage import Files, Replicated

STEPS_PER_SEED = 16
#: Seeds mostly wait for a poll or a replica, so several run at once.
AT_ONCE = int(os.environ.get("SEATGATE_MODEL_AT_ONCE", "4"))
#: Longer than a gateway takes to read its stores again, on a machine that is not busy.
POLL = 0.25
#: A gateway that runs this long after a loss has outlived it, even on a busy machine.
OUTLIVE = 3.0
PEOPLE = ("ada", "bob", "cy")
RULES = 'rule = [{ effect = "allow" }, { effect = "approve", approvers.users = ["lea"] }]'
WAITS = (200, "approval-required")


@dataclass(frozen=True)
class Withdrawal:
    """A command that ends tokens of one kind, and its event. `{name}` is their holder's."""

    command: str
    event: str


@dataclass(frozen=True)
class Kind:
    """A kind of token. `issue` makes one, and returns its holder's name and the token, or None."""

    name: str
    issue: Callable[["Run"], tuple[str, str] | None]
    withdrawals: tuple[Withdrawal, ...] = ()
    user_prefix: str = ""
    #: The event with which `user block` also ends such a token, if it does.
    event_at_block: str | None = None
    #: Whether withdrawing a token deletes its record. It then ends only those that the store has.
    is_deleted: bool = False
    #: The status that a withdrawn token gets.
    refused_with: int = 401


def mint(run):
    name = f"s{len(run.steps)}"
    terms = run.random.choice(["", " --ttl 1d --group ci --owner dee"])
    if run.command(f"seat mint {name}{terms}").returncode != 0:
        return None
    run.expect_event("seat-mint", f"seat:{name}")
    token = run.site.gateway.token_file(name).read_text().strip()
    # Whatever ends the seat's token must end the one that client credentials get for it.
    derived = run.site.by_client_credentials(name, token)
    assert derived or not run.is_calm, "client credentials failed for no reason"
    if derived:
        run.add(Token(SEAT, name, derived))
    return name, token


def identity_assertion(run):
    name = run.random.choice(PEOPLE)
    token = run.site.by_identity_assertion(name)
    run.note(f"an identity assertion names {name}: {'done' if token else 'refused'}")
    if not token:
        assert not run.is_calm or run.blocks.get(f"sso:{name}"), "it failed for no reason"
        return None
    return name, token


def sign_in(run):
    name = run.random.choice(PEOPLE)
    logins = run.site.logins
    tokens = run.site.sign_in(name)
    run.note(f"{name} signs in: {'done' if tokens else 'refused'}")
    if not tokens:
        assert not run.is_calm or run.blocks.get(name), "a sign-in failed for no reason"
        return None
    if run.is_calm:
        has_used_session = run.site.logins == logins
        assert has_used_session == (name in run.sessions), "a session outlived its end, or was lost"
    run.sessions.add(name)
    run.refresh_tokens[tokens["access_token"]] = tokens
    return name, tokens["access_token"]


def personal_token(run):
    name = run.random.choice(PEOPLE)
    run.note(f"{name} makes a token at the provider")
    return name, run.site.provider.personal_token(name)


def connect_key(run):
    name = f"k{len(run.steps)}"
    token = run.site.provider.personal_token(name)
    # The command knows only people who have called.
    run.site.call(token)
    if run.command(f"connection set --route {KEYED} --user {name}", stdin="a-key").returncode != 0:
        assert not run.is_calm, "the command failed for no reason"
        return None
    run.expect_event("connection", name)
    return name, f"{KEYED} {token}"


SEAT = Kind(
    "seat",
    mint,
    (
        Withdrawal("seat revoke {name}", "seat-revoke"),
        Withdrawal("seat rotate {name}", "seat-rotate"),
        Withdrawal("seat rotate {name} --reinstate", "seat-reinstate"),
        Withdrawal("seat rotate", "seat-rotate"),
    ),
    user_prefix="seat:",
    event_at_block="seat-revoke",
)
GRANT = Kind(
    "grant",
    sign_in,
    (Withdrawal("grant revoke --user {name}", "revocation"),),
    is_deleted=True,
    event_at_block="revocation",
)
KINDS = [
    SEAT,
    GRANT,
    Kind("provider's token", personal_token),
    Kind("identity assertion's token", identity_assertion, user_prefix="sso:"),
    Kind(
        "connection",
        connect_key,
        (Withdrawal("connection remove --user {name}", "revocation"),),
        is_deleted=True,
        event_at_block="revocation",
        refused_with=403,
    ),
]


@dataclass(frozen=True)
class Change:
    """One act of shutting out: the step that made it, whom, and the status that they then get."""

    step: int
    user: str
    status: int
    #: Whether it only deletes a record, so that a backup has no trace of it.
    is_deletion: bool = False


@dataclass
class Token:
    kind: Kind
    name: str
    text: str
    ended_by: set[Change] = field(default_factory=set)
    #: Whether it was served when it was last tried.
    works: bool = False
    #: Whether a command may have ended it, though the model cannot be sure.
    is_doubtful: bool = False
    #: The tokens between this one and the root of its kind, whose fate it shares.
    chain: tuple[str, ...] = ()
    #: The text of each token from which this one was delegated.
    ancestors: tuple[str, ...] = ()

    @property
    def user(self):
        return self.kind.user_prefix + self.name


@dataclass
class Approval:
    """A call that the operator has allowed, and its use or denial if it has ended."""

    id: str
    token: Token
    call: str
    ended_by: Change | None = None


class Run:
    """One seed: the real site, and what the model knows of it."""

    def __init__(self, seed, site):
        self.random = random.Random(seed)
        self.site = site
        self.storage = site.storage
        self.steps = []
        self.tokens = []
        self.refresh_tokens = {}
        self.approvals = []
        #: The people whose browser has a session, which connects a client without a login.
        self.sessions = set()
        #: For each user, their blocks that nobody has lifted.
        self.blocks = {}
        #: Whether no data has been lost yet.
        self.is_calm = True
        # The changes that each place holds. None stands for a copy that does not exist.
        self.made = set()
        self.stored = set()
        self.on_trail = set()
        self.seen_by_gateway = set()
        #: What a gateway had seen when the store lost data, and must therefore record there.
        self.outlived = set()
        self.lost_at = 0.0
        self.in_snapshot = None
        self.in_lost_replica = None
        self.in_backup = None
        self.made_before_backup = set()
        self._events_before = 0

    def play(self):
        self.site.gateway.start()
        for kind in KINDS:
            self.step(Run.issue, kind)
        self.step(Run.approve)
        self.step(Run.make_agents_token)
        self.step(Run.delegate)
        for _ in range(STEPS_PER_SEED):
            possible = [row for row in STEPS if row.is_possible(self)]
            [row] = self.random.choices(possible, [row.weight for row in possible])
            self.step(row.act)
        # What a restore has left in the stores must hold by itself.
        if self.in_backup is not None:
            self.step(Run.restore)
        self.step(Run.kill_gateway)

    def step(self, act, *arguments):
        self.steps.append([])
        self._events_before = len(self.site.events())
        act(self, *arguments)
        self.find_new_seat_tokens()
        for token in self.tokens:
            self.judge(token)
        for approval in self.approvals:
            if approval.ended_by in self.stored | self.seen_by_gateway:
                verdict = self.site.call(approval.token.text, approval.call)
                assert verdict != SERVED, f"{approval.id} ran after step {approval.ended_by.step}"

    def judge(self, token):
        changes = token.ended_by | self.blocks.get(token.user, set())
        binding = changes & (self.stored | self.seen_by_gateway)
        new = {change for change in binding if change.step == len(self.steps)}
        what = f"the {' -> '.join([token.kind.name, *token.chain])} of {token.name}"
        if new and token.works:
            # The gateway has a moment to notice. A withdrawal shows even behind a block.
            status = min(change.status for change in new)
            verdict = self.wait_for(token, (status, 503), f"{what} to be refused")
            if verdict[0] == status:
                self.seen_by_gateway |= {change for change in new if change.status == status}
        elif new and new == binding:
            verdict = self.wait_for(token, (401, 403, 503), f"{what} to be refused")
        elif self.is_calm and not changes and not token.is_doubtful:
            verdict = self.wait_for(token, (200,), f"{what} to be served")
        else:
            verdict = self.site.call(token.text)
        token.works = verdict == SERVED
        steps = sorted(change.step for change in binding)
        assert not (binding and token.works), f"{what} got in, though steps {steps} shut it out"
        if binding - new and token.text in self.refresh_tokens:
            reply = self.site.refresh(self.refresh_tokens[token.text])
            assert not reply.is_success, f"{what} was refreshed, though steps {steps} shut it out"

    def wait_for(self, token, statuses, what):
        def verdict():
            found = self.site.call(token.text)
            return found if found[0] in statuses else None

        return wait_until(verdict, what, 30)

    def find_new_seat_tokens(self):
        """Rotations and restores write new tokens to the files."""
        known = {token.text for token in self.tokens}
        for path in sorted(self.site.gateway.directory.glob("tokens/*.token")):
            if (text := path.read_text().strip()) not in known:
                self.add(Token(SEAT, path.stem, text))

    def add(self, token):
        token.is_doubtful = bool(self.blocks.get(token.user))
        self.tokens.append(token)

    def note(self, text):
        self.steps[-1].append(text)

    def command(self, line, stdin=""):
        done = self.site.run(line, check=False, stdin=stdin)
        output = (done.stdout + done.stderr).strip().replace("\n", "\n        ")
        self.note(f"seatgate {line}: status {done.returncode}\n        {output}")
        return done

    def expect_event(self, name, user):
        events = self.site.events()[self._events_before :]
        found = [(event["event"], event.get("caller")) for event in events]
        assert (name, user) in found, f"there is no event {name} of {user} among {found}"

    def end(self, token):
        token.ended_by.add(self.record(token.user, token.kind.refused_with, token.kind.is_deleted))

    def record(self, user, status, is_deletion=False):
        change = Change(len(self.steps), user, status, is_deletion)
        for place in (self.made, self.stored, self.on_trail):
            place.add(change)
        return change

    def some_holder(self, kinds):
        return self.random.choice([token for token in self.tokens if token.kind in kinds])

    # Commands

    def issue(self, kind=None):
        kind = kind or self.random.choice(KINDS)
        if issued := kind.issue(self):
            self.add(Token(kind, *issued))

    def make_agents_token(self):
        """It is a grant of the person's, so every command that ends those must end it."""
        if not (issued := sign_in(self)):
            return
        self.add(Token(GRANT, *issued))
        name = issued[0]
        text = self.site.make_agents_token(name)
        self.note(f"{name} makes an agent's token: {'done' if text else 'refused'}")
        assert text or not self.is_calm, "making an agent's token failed for no reason"
        if text:
            self.add(Token(GRANT, name, text, chain=("agent's token",)))

    def delegate(self):
        """Whatever has ended or will end the parent must end the child."""
        parents = [it for it in self.tokens if len(it.chain) < 3 and KEYED not in it.text]
        parent = self.random.choice(parents)
        text = self.site.delegate(parent.text)
        what = f"a {parent.kind.name} of {parent.name}"
        self.note(f"{what} delegates: {'done' if text else 'refused'}")
        assert text or not (self.is_calm and parent.works), "delegating failed for no reason"
        if text:
            chain = (*parent.chain, "delegated token")
            child = replace(parent, text=text, chain=chain, ended_by={*parent.ended_by})
            child.ancestors = (*parent.ancestors, parent.text)
            self.tokens.append(child)

    def revocable(self):
        return [token for token in self.tokens if token.ancestors and token.works]

    def revoke_delegated(self):
        chosen = self.random.choice(self.revocable())
        is_revoked = self.site.revoke_delegated(chosen.text)
        self.note(f"a delegated token of {chosen.name} is revoked: {is_revoked}")
        assert is_revoked or not self.is_calm, "the revocation failed for no reason"
        for token in self.tokens:
            if chosen.text in (token.text, *token.ancestors):
                token.is_doubtful = True
                if is_revoked:
                    token.ended_by.add(self.record(token.user, 401, is_deletion=True))

    def withdraw(self):
        chosen = self.some_holder([kind for kind in KINDS if kind.withdrawals])
        withdrawal = self.random.choice(chosen.kind.withdrawals)
        is_for_all = "{name}" not in withdrawal.command
        tokens = [token for token in self.tokens if token.kind == chosen.kind]
        tokens = [token for token in tokens if is_for_all or token.name == chosen.name]
        if self.command(withdrawal.command.format(name=chosen.name)).returncode != 0:
            assert not (self.is_calm and chosen.works), "the command failed for no reason"
            return
        self.expect_event(withdrawal.event, None if is_for_all else chosen.user)
        self.sessions.discard(chosen.user)
        for token in tokens:
            token.is_doubtful = True
            if token.works or not token.kind.is_deleted:
                self.end(token)

    def block(self):
        users = sorted({self.some_holder(KINDS).user for _ in range(2)})
        # Where a store was lost, the command may know nobody of that name.
        flag = "" if self.is_calm else "--unseen "
        if self.command(f"user block {flag}{' '.join(users)}").returncode != 0:
            assert not self.is_calm or not all(map(self.has_called, users)), "it failed"
            users = [user for user in users if self.has_event("user-block", user)]
        for user in users:
            self.expect_event("user-block", user)
            self.sessions.discard(user)
            self.blocks.setdefault(user, set()).add(self.record(user, 403))
        for token in self.tokens:
            if token.user in users and token.kind.event_at_block:
                token.is_doubtful = True
                if token.works and (
                    self.is_calm or self.has_event(token.kind.event_at_block, token.user)
                ):
                    self.expect_event(token.kind.event_at_block, token.user)
                    self.end(token)

    def has_called(self, user):
        return any(token.works for token in self.tokens if token.user == user)

    def has_event(self, name, user):
        events = self.site.events()[self._events_before :]
        return any((event["event"], event.get("caller")) == (name, user) for event in events)

    def unblock(self):
        user = self.random.choice(sorted(self.blocks))
        if self.command(f"user unblock {user}").returncode != 0:
            assert not self.is_calm, "the command failed for no reason"
            return
        self.expect_event("user-unblock", user)
        del self.blocks[user]

    def approvable(self):
        """Returns the tokens that work on the route with the approve rule."""
        return [token for token in self.tokens if token.works and " " not in token.text]

    def unused_approvals(self):
        return [approval for approval in self.approvals if not approval.ended_by]

    def approve(self):
        token = self.random.choice(self.approvable())
        arguments = {"step": len(self.steps)}
        params = {"name": "delete", "arguments": arguments}
        call = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
        verdict = self.site.call(token.text, call)
        self.note(f"the {token.kind.name} of {token.name} asks for approval: {verdict}")
        assert verdict == WAITS or (verdict != SERVED and not self.is_calm), "it did not wait"
        listed = self.site.run("approval list --json", check=False).stdout or '{"approvals":[]}'
        ids = [it["id"] for it in json.loads(listed)["approvals"] if it["arguments"] == arguments]
        if not ids or self.command(f"approval allow {ids[0]}").returncode != 0:
            assert not self.is_calm, "the command failed for no reason"
            return
        self.expect_event("approval-decision", token.user)
        self.approvals.append(Approval(ids[0], token, call))

    def end_approval(self):
        approval = self.random.choice(self.unused_approvals())
        token = approval.token
        is_use = self.random.random() < 0.7
        if is_use:
            verdict = self.site.call(token.text, approval.call)
            self.note(f"the call of approval {approval.id} is repeated: {verdict}")
            has_ended = verdict == SERVED
        elif has_ended := self.command(f"approval deny {approval.id}").returncode == 0:
            self.expect_event("approval-decision", token.user)
        if not has_ended:
            is_intact = self.is_calm and token.works and not self.was_blocked(token.user)
            assert not is_intact, "the approval was lost"
            return
        approval.ended_by = self.record(token.user, 200, is_deletion=True)
        if is_use:
            self.seen_by_gateway.add(approval.ended_by)

    def was_blocked(self, user):
        return any((change.user, change.status) == (user, 403) for change in self.made)

    def back_up(self):
        if self.command("backup new.backup").returncode != 0:
            assert not self.is_calm, "the command failed for no reason"
            return
        self.expect_event("backup", None)
        folder = self.site.gateway.directory
        (folder / "new.backup").rename(folder / "all.backup")
        self.in_backup = set(self.stored)
        self.made_before_backup = set(self.made)

    def restore(self):
        done = self.command("restore all.backup")
        assert done.returncode == 0, "the restore failed"
        self.expect_event("restore", None)
        # It ends every token of this form, and gateways have a moment to notice.
        for token in self.tokens:
            if token.text.startswith("sgx_"):
                token.is_doubtful, token.works = True, False
        if CANNOT_KNOW in done.stderr:
            self.stored = self.on_trail | {it for it in self.in_backup if not it.is_deletion}
        else:
            self.stored |= self.on_trail | self.in_backup
            unknown = self.made - self.made_before_backup - self.stored
            assert not unknown, f"the restore cannot know of {unknown}, and did not warn"
        self.seen_by_gateway &= self.stored
        self.outlived &= self.stored
        time.sleep(POLL)

    # Faults

    def kill_gateway(self):
        self.note("the gateway is killed, and starts again")
        if self.outlived - self.stored:
            time.sleep(max(0, self.lost_at + OUTLIVE - time.monotonic()))
        self.site.gateway.kill()
        self.site.gateway.start()
        self.seen_by_gateway = set(self.outlived)
        for token in self.tokens:
            # A gateway that refuses a store does not take in what has changed there.
            if self.site.call(token.text)[0] != 503:
                self.seen_by_gateway |= token.ended_by & self.stored
        self.seen_by_gateway |= {
            it for it in self.stored if it.status == 403 and not it.is_deletion
        }

    def lose_trail(self):
        self.note("the audit file is deleted")
        self.site.trail.unlink(missing_ok=True)
        self.on_trail = set()

    def snapshot(self):
        self.note("a snapshot is taken")
        self.storage.snapshot()
        self.in_snapshot = set(self.stored)

    def roll_back(self):
        self.note("the snapshot is put back")
        self.let_gateway_poll()
        self.storage.roll_back()
        self.in_lost_replica = None
        self.lose_all_but(self.in_snapshot)

    def flush(self):
        self.note("all data is lost")
        self.let_gateway_poll()
        self.storage.flush()
        self.lose_all_but(set())
        if not has_replicas(self):
            # A deleted SQLite file takes no mark. It has no grant left either, until an older copy
            # is put back, which is a second loss.
            self.outlived = {change for change in self.outlived if not change.is_deletion}

    def lose_replica(self):
        self.note("a replica is cut off")
        self.storage.lose_replica()
        self.in_lost_replica = set(self.stored)

    def regain_replica(self):
        self.note("the replica is back")
        self.storage.regain_replica()
        self.in_lost_replica = None

    def fail_over(self):
        kept, self.in_lost_replica = self.in_lost_replica, None
        self.note(f"a replica is promoted: {'a current one' if kept is None else 'the lost one'}")
        self.let_gateway_poll()
        self.storage.fail_over()
        if kept is not None:
            self.lose_all_but(kept)

    def let_gateway_poll(self):
        """A request can find a withdrawal before the gateway has read it in the store's log."""
        time.sleep(2 * POLL)

    def lose_all_but(self, kept):
        self.is_calm = False
        self.stored = set(kept)
        self.outlived = set(self.seen_by_gateway)
        self.lost_at = time.monotonic()
        time.sleep(POLL)


@dataclass(frozen=True)
class Step:
    act: Callable[[Run], None]
    weight: int
    is_possible: Callable[[Run], object] = lambda _: True


def has_replicas(run):
    return isinstance(run.storage, Replicated)


STEPS = [
    Step(Run.issue, 5),
    Step(Run.make_agents_token, 1),
    Step(Run.delegate, 3),
    Step(Run.revoke_delegated, 2, Run.revocable),
    Step(Run.withdraw, 6),
    Step(Run.approve, 1, Run.approvable),
    Step(Run.end_approval, 5, Run.unused_approvals),
    Step(Run.block, 3),
    Step(Run.unblock, 2, lambda run: run.blocks),
    Step(Run.back_up, 6, lambda run: run.in_backup is None),
    Step(Run.back_up, 1),
    Step(Run.restore, 3, lambda run: run.in_backup is not None and not run.is_calm),
    Step(Run.kill_gateway, 2),
    Step(Run.lose_trail, 1),
    Step(Run.snapshot, 6, lambda run: run.in_snapshot is None),
    Step(Run.snapshot, 1),
    Step(Run.roll_back, 3, lambda run: run.in_snapshot is not None),
    Step(Run.flush, 1),
    Step(Run.lose_replica, 2, lambda run: has_replicas(run) and run.in_lost_replica is None),
    Step(Run.regain_replica, 2, lambda run: run.in_lost_replica is not None),
    Step(Run.fail_over, 3, lambda run: run.in_lost_replica is not None),
    Step(Run.fail_over, 1, has_replicas),
]


def play(seed, directory):
    """Returns None, or the account of a failure."""
    with ExitStack() as stack:
        storage = stack.enter_context(Replicated(directory)) if seed % 2 else Files(directory)
        site = ExtendedSite(
            directory / "gateway", storage, takes_keys=True, rules=RULES, agents=True
        )
        run = Run(seed, stack.enter_context(site))
        try:
            run.play()
        except Exception as error:
            steps = [f"{n:4}. {line}" for n, step in enumerate(run.steps, 1) for line in step]
            cause = traceback.format_exc()
            if isinstance(error, AssertionError):
                cause = str(error).partition("\nassert ")[0]
            head = f"SEATGATE_MODEL_SEEDS={seed}, on {'Redis' if seed % 2 else 'files'}: {cause}"
            return "\n".join([head, *steps, f"The gateway's log is {run.site.gateway.log_path}"])
    shutil.rmtree(directory)
    return None


def chosen_seeds():
    first, _, last = os.environ.get("SEATGATE_MODEL_SEEDS", "0-7").partition("-")
    return range(int(first), int(last or first) + 1)


def test_nobody_who_was_shut_out_gets_in_and_each_change_has_its_event(tmp_path):
    seeds = chosen_seeds()
    assert seeds, "SEATGATE_MODEL_SEEDS names no seed"
    with ThreadPoolExecutor(AT_ONCE) as pool:
        outcomes = pool.map(lambda seed: play(seed, tmp_path / f"seed-{seed}"), seeds)
        failures = [outcome for outcome in outcomes if outcome]
    process.forget_stopped()
    if failures:
        summary = f"{len(failures)} of {len(seeds)} seeds failed"
        pytest.fail("\n\n".join([summary, *failures]), pytrace=False)
