"""The gateway under load while its neighbours fail. See tests/ROBUSTNESS.md.

Each test ends with `finish`, which checks every request's stamp and outcome against the upstream.
"""

import json
import select
import signal
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.client import HTTPResponse
from statistics import median

import httpx

from support.load import ADMISSIBLE, CASES, FULL, INADMISSIBLE, UPSTREAM_FAULTS, descriptors, memory
from support.peers import answer, trickle, verdict, without_window
from support.process import PATIENCE, answers, wait_until
from support.rig import OUTSIDERS, call

ROUNDS = 3 if FULL else 1
PEERS = 100 if FULL else 8
MIB = 1 << 20
#: On a busy machine, short timeouts can catch the load's own requests.
TIMED_OUT = ("request-timeout", "disconnected", "broken")


def test_an_upstream_that_dies_or_stalls_gets_no_request_twice(rig):
    load = rig.start(limits='response_timeout = "1s"\nconnect_timeout = "1s"')
    for _ in range(ROUNDS):
        with stalled(rig.witness):
            load.sees("upstream-timeout", "seat", times=3)
        rig.all_are_served()
        with killed(rig.witness):
            load.sees("upstream-unavailable", "seat", "jwt", "opaque")
        rig.all_are_served()
    load.finish(rig.witness, *UPSTREAM_FAULTS)


def test_a_provider_that_dies_or_stalls_turns_away_only_its_opaque_tokens(rig):
    load = rig.start(oidc='cache_ttl = "1s"\ntimeout = "1s"')
    for _ in range(ROUNDS):
        with stalled(rig.provider):
            load.sees("provider-unavailable", "opaque", times=10)
            load.sees("served", "jwt", times=10)
        rig.all_are_served()
    with killed(rig.provider):
        load.sees("provider-unavailable", "opaque")
        load.sees("served", "jwt")
        assert sources_with("invalid-token", load.tally()) == set()

    # It has forgotten its opaque tokens, so from here on they are rightly refused.
    headers = {
        **rig.headers(INADMISSIBLE),
        "authorization": f"Bearer {rig.provider.token(rig.url)}",
    }
    whoami = f"{rig.url}/whoami"
    wait_until(
        lambda: httpx.get(whoami, headers=headers, trust_env=False, timeout=PATIENCE).is_success,
        "a new token",
    )
    tally = load.finish(rig.witness, "provider-unavailable", "invalid-token", "call-interrupted")
    assert sources_with("provider-unavailable", tally) == {"opaque"}
    assert sources_with("invalid-token", tally) <= {"opaque"}


def test_a_redis_that_dies_or_stalls_closes_seats_and_revives_no_revoked_one(rig):
    load = rig.start(seats='stale_grace = "1s"', redis="")
    for fault in [stalled, killed] * ROUNDS:
        with fault(rig.redis):
            load.sees("store-unavailable", "seat", times=10)
            load.sees("served", "jwt")
        rig.all_are_served()
    tally = load.finish(rig.witness, "store-unavailable")
    # An opaque token of this provider has the shape of Memory Core's seat tokens.
    assert "jwt" not in sources_with("store-unavailable", tally)


def test_slow_and_half_closed_clients_are_dropped_and_leave_nothing_behind(rig):
    load = rig.start(limits='header_timeout = "2s"\nbody_timeout = "2s"\nidle_timeout = "2s"')
    before = memory(rig.gateway)
    body = call(INADMISSIBLE, "echo", f'{{"text":"{"x" * 5000}"}}')
    head = rig.head(INADMISSIBLE, len(body))
    flood, hang = (
        rig.head(ADMISSIBLE, len(b)) + b
        for b in (call(ADMISSIBLE, "flood"), call(ADMISSIBLE, "hang"))
    )

    for _ in range(PEERS):
        rig.connect()
        rig.connect(flood)
        for sent in (head[:20], head + body[:-1], hang):
            rig.connect(sent).shutdown(socket.SHUT_WR)
        streaming = rig.connect(hang)
        streaming.recv(1)
        streaming.shutdown(socket.SHUT_WR)
    slow_heads = [rig.connect(head[:-2] + b"x-padding: ") for _ in range(PEERS)]
    slow_bodies = [rig.connect(head + body[:-3000]) for _ in range(PEERS)]
    wait_until(lambda: not trickle(slow_heads + slow_bodies), "slow senders to be cut off")

    rig.all_are_served()
    load.finish(rig.witness, *TIMED_OUT)
    wait_until(lambda: rig.gauge("open_connections") == 0, "the gateway to close every connection")
    assert rig.gauge("open_streams") == 0
    growth = memory(rig.gateway, "VmHWM") - before
    print(f"the peak was {growth:.0f} MiB above the start")
    assert growth < 32 + 2 * PEERS


def test_http2_clients_that_grant_no_window_are_dropped(rig):
    load = rig.start(limits='idle_timeout = "2s"')
    flood = call(ADMISSIBLE, "flood")
    for _ in range(PEERS):
        rig.connect(without_window(rig.headers(ADMISSIBLE), flood))
        rig.connect(without_window({"x-serial": str(INADMISSIBLE)}, flood))
    rig.all_are_served()
    load.finish(rig.witness, *TIMED_OUT)
    assert rig.witness.arrivals().count(ADMISSIBLE) == PEERS
    # Sooner than the unanswered keep-alive ping would close them.
    wait_until(lambda: rig.gauge("open_connections") == 0, "every connection to be closed", 45)


def test_oversized_and_over_deep_bodies_fit_under_a_memory_cap(rig):
    cap = 512
    rig.gateway.argv[:0] = ["prlimit", f"--data={cap * MIB}"]
    load = rig.start()

    def sized(arguments, tool="echo", serial=INADMISSIBLE):
        body = call(serial, tool, arguments)
        return serial, len(body), [body]

    keys = ",".join(f'"{n:x}":0' for n in range(380_000 if FULL else 40_000))
    chunk = b"%x\r\n%s\r\n" % (MIB, b" " * MIB)
    cases = [
        ("too-large", (INADMISSIBLE, 1 << 40, [b"{"])),
        ("too-large", (INADMISSIBLE, None, [chunk] * 64)),
        ("malformed-message", sized('{"a":' + "[" * (4 * MIB - 200))),
        ("malformed-message", sized('{"a":' * 800_000)),
        ("malformed-message", sized(f'{{{keys},"0":0}}')),
        ("identity-spoof", sized(f'{{{keys},"from":0}}')),
        ("denied-by-policy", sized(f"{{{keys}}}", "conditional")),
        (200, sized(f'{{"text":"{"x" * (4 * MIB - 200)}"}}', serial=ADMISSIBLE)),
    ]
    crowd = cases * (PEERS // 4)
    with ThreadPoolExecutor(PEERS * 2) as pool:
        outcomes = list(pool.map(lambda case: answer(send(rig, *case[1])), crowd))
    # A client that goes on sending for too long loses its refusal.
    for (expected, _), outcome in zip(crowd, outcomes, strict=True):
        assert outcome in (expected, "overloaded", "reset")

    # More unfinished bodies than the cap has room for.
    unfinished = (INADMISSIBLE, 4 * MIB, [b" " * (4 * MIB - 1)])
    with ThreadPoolExecutor(8) as pool:
        held = list(pool.map(lambda _: send(rig, *unfinished), range(cap // 4 + 8)))
    for peer in held:
        peer.close()
    assert rig.gauge('refusals_total{route="/mcp",reason="overloaded"}') > 0
    for expected, request in cases:
        outcome = wait_until(
            lambda r=request: {answer(send(rig, *r))} - {"overloaded", "reset"}, "room for a body"
        )
        assert outcome == {expected}

    rig.all_are_served()
    load.finish(rig.witness)
    peak = memory(rig.gateway, "VmHWM")
    print(f"the peak was {peak:.0f} MiB")
    assert peak < cap / 2


def test_leaked_streams_and_silent_connections_leave_descriptors_for_the_others(rig):
    rig.gateway.argv[:0] = ["prlimit", "--nofile=512"]
    load = rig.start()
    listen = rig.head(ADMISSIBLE, 0, OUTSIDERS[0], "GET")
    leaked = Counter(verdict(rig.connect(listen, "127.0.0.2")) for _ in range(260))
    assert set(leaked) == {200, "overloaded"}
    rig.all_are_served()

    silent = [rig.connect(source="127.0.0.2") for _ in range(520)]
    assert answers(f"http://{rig.admin}/healthz")
    rig.all_are_served()
    assert silent[0].recv(1) == b""
    load.finish(rig.witness)
    assert rig.witness.arrivals().count(ADMISSIBLE) == leaked[200]
    assert "cannot accept" not in rig.gateway.log()


def test_unread_results_and_stalled_bodies_stay_within_the_budget_and_cost_no_small_call(rig):
    load = rig.start()
    before = memory(rig.gateway)
    listing = b'{"jsonrpc":"2.0","id":%d,"method":"tools/list"}' % ADMISSIBLE
    unread = [rig.post(ADMISSIBLE, listing, OUTSIDERS[0]) for _ in range(28)]
    wait_until(lambda: rig.witness.arrivals().count(ADMISSIBLE) == len(unread), "every list")
    wait_until(lambda: select.select(unread, [], [], 0)[0], "a result to begin")
    with HTTPResponse(rig.post(ADMISSIBLE, listing, OUTSIDERS[1])) as response:
        response.begin()
        assert [tool["name"] for tool in json.load(response)["result"]["tools"]] == ["echo"]

    for seat in OUTSIDERS * 4:
        with suppress(ConnectionError):
            rig.connect(rig.head(INADMISSIBLE, 4 * MIB, seat) + b" " * (4 * MIB - 1))
    assert rig.gauge('refusals_total{route="/mcp",reason="overloaded"}') > 0
    rig.all_are_served()
    load.finish(rig.witness)
    growth = memory(rig.gateway, "VmHWM") - before
    print(f"the peak was {growth:.0f} MiB above the start")
    assert growth < 64 + 64


def test_an_upstream_that_closes_idle_connections_or_answers_early_costs_no_call(rig):
    rig.witness.argv.append("2")
    rig.witness.restart()
    load = rig.start()
    early = call(ADMISSIBLE, "early", f'{{"text":"{"x" * 4_000_000}"}}')
    for _ in range(ROUNDS):
        # A lull that is longer than the upstream's patience, and shorter than the gateway's usual.
        with stalled(load):
            time.sleep(2.2)
        rig.all_are_served()
        assert {answer(rig.post(ADMISSIBLE, early)) for _ in range(PEERS)} == {413}
    load.finish(rig.witness)
    assert rig.witness.arrivals().count(ADMISSIBLE) == ROUNDS * PEERS


def test_a_full_disk_costs_only_audit_lines_and_the_trail_marks_the_gap(rig):
    load = rig.start()
    trail = rig.gateway.directory / "audit.jsonl"
    trail.unlink()
    trail.symlink_to("/dev/full")
    rig.gateway.send(signal.SIGHUP)
    wait_until(lambda: rig.gauge("audit_lines_lost_total") > 0, "lines to be lost")
    rig.all_are_served()

    trail.unlink()
    rig.gateway.send(signal.SIGHUP)
    wait_until(lambda: trail.exists() and b'"lost":' in trail.read_bytes(), "the gap's mark")
    load.finish(rig.witness)


def test_a_reload_during_the_providers_outage_keeps_its_callers_and_can_grant_grace(rig):
    load = rig.start(oidc='cache_ttl = "1s"\ntimeout = "60s"')
    rig.provider.kill()
    load.sees("provider-unavailable", "opaque")
    config = rig.gateway.config.read_text().replace("cache_ttl", 'stale_grace = "1h"\ncache_ttl')
    route = f'[[route]]\npath = "/new"\nupstream = "{rig.witness.url}"\n'
    draft = rig.gateway.config.with_suffix(".new")
    draft.write_text(config + route)
    draft.replace(rig.gateway.config)
    rig.gateway.send(signal.SIGHUP)
    rig.all_are_served()
    tally = load.finish(rig.witness, "provider-unavailable")
    assert sources_with("provider-unavailable", tally) == {"opaque"}


def test_a_rotation_lets_running_calls_finish_unless_their_seat_is_then_revoked(rig):
    load = rig.start()
    kept, revoked = (
        HTTPResponse(rig.post(ADMISSIBLE, call(ADMISSIBLE, "held"), seat)) for seat in OUTSIDERS[:2]
    )
    kept.begin(), revoked.begin()
    listening = HTTPResponse(rig.connect(rig.head(ADMISSIBLE, 0, OUTSIDERS[0], "GET")))
    listening.begin()
    rig.gateway.run("seat", "rotate")
    listening.read()
    assert answer(rig.post(INADMISSIBLE, call(INADMISSIBLE, "echo"))) == "stale-generation"
    rig.all_are_served()

    rig.gateway.run("seat", "revoke", OUTSIDERS[1])
    assert b"call-interrupted" in revoked.read()
    rig.witness.send(signal.SIGUSR2)
    assert f'"stamp":"seat-token seat.{OUTSIDERS[0]} '.encode() in kept.read()
    tally = load.finish(rig.witness, "stale-generation")
    assert sources_with("stale-generation", tally) == {"seat"}


def test_a_soak_with_reloads_keeps_memory_and_descriptors_flat(rig):
    seconds, requests = (300, 1_000_000) if FULL else (3, 3000)
    load = rig.start()
    samples = []
    began = time.monotonic()
    while time.monotonic() - began < seconds or load.tally().total() < requests:
        assert load.running
        time.sleep(seconds / 100)
        samples.append((memory(rig.gateway), descriptors(rig.gateway)))
        if len(samples) % 10 == 0:
            rig.gateway.send(signal.SIGHUP)
    elapsed = time.monotonic() - began

    tally = load.finish(rig.witness)
    assert {kind.case for kind in tally} == set(CASES)
    assert rig.gauge("config_reloads_total") > 0
    # The first quarter warms caches and pools.
    quarter = len(samples) // 4
    (early_memory, early_open), (late_memory, late_open) = (
        map(median, zip(*part, strict=True))
        for part in (samples[quarter : 2 * quarter], samples[-quarter:])
    )
    print(f"in {elapsed:.0f} s, MiB went from {early_memory:.1f} to {late_memory:.1f}")
    print(f"and descriptors from {early_open} to {late_open}")
    assert late_memory < early_memory + (4 if FULL else 16)
    assert late_open < early_open + 32
    if not FULL:
        rig.witness.kill()  # Spares the wait for pooled connections to expire.
    wait_until(lambda: descriptors(rig.gateway) < 24, "every connection to be closed")


@contextmanager
def stalled(server):
    server.send(signal.SIGSTOP)
    try:
        yield
    finally:
        server.send(signal.SIGCONT)


@contextmanager
def killed(server):
    server.kill()
    yield
    server.start()


def sources_with(outcome, tally):
    """Of the requests that carry their caller's own token."""
    borrowed = ("revoked-seat", "bad-signature")
    return {kind.source for kind in tally if kind.outcome == outcome and kind.case not in borrowed}


def send(rig, serial, length, parts):
    peer = rig.connect(rig.head(serial, length))
    with suppress(ConnectionError):
        for part in parts:
            peer.sendall(part)
    return peer
