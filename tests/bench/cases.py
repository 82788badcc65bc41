"""The proxies that are compared: how each is set up, what it is sent, and which other is its peer."""

import contextlib
import functools
import subprocess
from collections.abc import Iterator

import delegated
import sign_in
from case import Case
from features import feature_cases
from stage import GITLAB_TOKEN, RULES, Stage, tool_call
from traffic import Client, Traffic

MIB = 1 << 20


def all_cases(stage: Stage, callers: int) -> dict[str, Case]:
    """In the order of their turns, so that a case stands near its peer."""
    plain, secure = Traffic(stage.backend), Traffic(stage.backend, tls=True)
    events, late = Traffic(stage.events, events=True), Traffic(stage.late_events, events=True)
    large = Traffic(stage.reader, tool_call({"query": "x" * MIB}), in_flight=4)
    signed = functools.cache(lambda: [stage.issuer.token(f"user{index}") for index in range(callers)])
    # A new user would also be written to the pins, which the peer has no part like.
    renewed = functools.cache(lambda: [stage.issuer.token("alice", jti=str(index)) for index in range(callers)])
    tls = f'[tls]\ncert_file = "{stage.certificate}"\nkey_file = "{stage.key}"'

    def one(*_: object) -> list[str]:
        return [stage.issuer.token("alice")]

    def many(*_: object) -> list[str]:
        return signed()

    def gateway(traffic: Traffic, peer: str = "", more: str = "") -> Case:
        return Case(traffic, lambda at: at.seatgate(more=more, upstream=traffic.upstream), one, peer)

    def haproxy(traffic: Traffic) -> Case:
        return Case(traffic, lambda at: at.haproxy(cached=True, upstream=traffic.upstream), one)

    def seats(names: list[str], peer: str) -> Case:
        mint = functools.cache(lambda at: at.mint("seats", names))

        def command(at: Stage) -> list[str]:
            mint(at)
            return at.seatgate("seats")

        return Case(plain, command, lambda at, _: mint(at), peer)

    def connection() -> Case:
        """The `seat` case, on a route that sends the seat's own key upstream."""
        mint = functools.cache(lambda at: at.mint("seats", ["alice"]))

        def command(at: Stage) -> list[str]:
            mint(at)
            serve = at.seatgate("seats", more='upstream_token = { kind = "key" }')
            store = [at.gateway, "connection", "set", "--config", serve[-1], "--route", "/mcp", "--user", "alice"]
            subprocess.run(store, input=b"k" * 40, check=True, capture_output=True)
            return serve

        return Case(plain, command, lambda at, _: mint(at), "seat")

    return {
        "sign-in": Case(plain, sign_in.command, lambda _, proxy: [sign_in.token(proxy)], "haproxy-cached"),
        "gitlab": Case(plain, lambda at: at.seatgate("gitlab"), lambda *_: [GITLAB_TOKEN], "haproxy-cached"),
        "seat-10000": seats([f"seat{index}" for index in range(callers)], "seat"),
        "seat": seats(["alice"], "haproxy-cached"),
        "delegated": Case(plain, delegated.command, lambda at, proxy: delegated.tokens(at, proxy, 1), "seat"),
        "delegated-10000": Case(
            plain, delegated.command, lambda at, proxy: delegated.tokens(at, proxy, callers), "seat-10000"
        ),
        "connection": connection(),
        "haproxy-cached": haproxy(plain),
        "jwt": gateway(plain, "haproxy-cached"),
        "jwt-10000": Case(plain, Stage.seatgate, many, "jwt"),
        "two-threads": Case(plain, Stage.seatgate, one, "jwt", cores="0,1"),
        "haproxy-new-jwt": Case(plain, lambda at: at.haproxy(cached=False), lambda *_: renewed(), once=True),
        "new-jwt": Case(plain, Stage.seatgate, lambda *_: renewed(), "haproxy-new-jwt", once=True),
        "rules": gateway(plain, more=RULES),
        "haproxy-events": haproxy(events),
        "events": gateway(events, "haproxy-events"),
        "rules-events": gateway(events, more=RULES),
        "haproxy-events-late": haproxy(late),
        "events-late": gateway(late, "haproxy-events-late"),
        "tls-h2": gateway(secure, more=tls),
        "jwt-1mib": gateway(large),
        **feature_cases(stage),
    }


@contextlib.contextmanager
def started(stage: Stage, case: Case, under: tuple[str, ...] = (), only_one: bool = False) -> Iterator[Client]:
    """A proxy that has refused five bad tokens and stamped a good one. With `only_one` it sees none of the case's."""
    with stage.run([*under, *case.command(stage)], case.cores, tls=case.traffic.tls) as proxy:
        tokens = [stage.issuer.token("warm-up")] if only_one else case.tokens(stage, proxy)
        status, user = proxy.post(tokens[0], case.traffic.body)
        if status != 200 or user not in ("alice", "user0", "seat0", "warm-up"):
            raise SystemExit(f"{stage.folder.name} did not stamp a good token: {status} {user}")
        altered = tokens[0][:-12] + ("1" if tokens[0][-12] == "0" else "0") + tokens[0][-11:]
        answers = [proxy.post(bad)[0] for bad in [altered, *stage.issuer.bad_tokens()]]
        if set(answers) != {401}:
            raise SystemExit(f"{stage.folder.name} did not answer every bad token with 401: {answers}")
        yield Client(stage, proxy, case.traffic, tokens)


@contextlib.contextmanager
def floor(
    stage: Stage, traffic: Traffic, under: tuple[str, ...] = (), options: tuple[str, ...] = ()
) -> Iterator[Client]:
    """nginx with no authentication. It is sent a JWT all the same."""
    command = [*under, *stage.nginx(traffic.upstream, traffic.tls, traffic.secure_upstream), *options]
    with stage.run(command, address=stage.floor, tls=traffic.tls) as nginx:
        yield Client(stage, nginx, traffic, [stage.issuer.token("alice")])
