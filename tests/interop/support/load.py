"""Many callers at once, and an upstream that keeps evidence of what reached it.

Every request carries a serial number and the stamp that its token should get. The load notes how
each was answered and the witness notes each arrival, so the two can be compared one by one.
"""

import json
import os
from array import array
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from support import install
from support.process import Process, free_port, listening, wait_until

#: Whether to run at the size that tests/ROBUSTNESS.md reports, or at one that suits CI.
FULL = os.environ.get("SEATGATE_SIZE") == "full"

#: The serial numbers of a test's own requests, for those that may reach the upstream and the rest.
ADMISSIBLE, INADMISSIBLE = 2**32 - 2, 2**32 - 1

#: The kinds of request that load.mjs makes: how many in a hundred, and the right outcome.
CASES = {
    "plain": (34, "served"),
    "stream": (10, "served"),
    "metered": (5, "served"),
    "conditional": (5, "served"),
    "own-session": (10, "served"),
    "forged-stamp": (10, "served"),
    "abandoned": (2, "left"),
    "spoof": (4, "identity-spoof"),
    "denied": (3, "denied-by-policy"),
    "twin": (3, "malformed-message"),
    "batch": (2, "malformed-message"),
    "stolen-session": (4, "unknown-session"),
    "no-token": (3, "missing-token"),
    "revoked-seat": (3, "revoked-token"),
    "bad-signature": (2, "invalid-token"),
}
ARRIVED = {"served", "left"}
UPSTREAM_FAULTS = {"upstream-unavailable", "upstream-timeout", "broken"}
#: After these, a good request may or may not have arrived.
IN_DOUBT = {*UPSTREAM_FAULTS, "call-interrupted", "disconnected"}


class Kind(NamedTuple):
    """What requests are counted by."""

    source: str
    case: str
    outcome: str


class Witness(Process):
    """The upstream. Its tools `stream`, `hang`, `held` and `flood` answer with events, as does GET.

    `held` ends on SIGUSR2, `early` answers 413 without reading, and `tools/list` has 12 MiB.
    A further argument is the seconds after which it closes an idle connection.
    """

    def __init__(self, directory: Path) -> None:
        port = free_port()
        self.url = f"http://127.0.0.1:{port}/mcp"
        argv: list[str | Path] = [install.node(), install.SCRIPTS / "witness.mjs", str(port)]
        super().__init__("witness", argv, directory, ready=lambda: listening(port))

    def arrivals(self) -> "array[int]":
        """Returns the serial number of each request whose head arrived, in any of its lives."""
        return array("I", (self.directory / "arrivals").read_bytes())

    def wrong(self) -> list[str]:
        """Returns the requests with another caller's stamp, session or body, or a stray header."""
        return (self.directory / "wrong").read_text().splitlines()


class Load(Process):
    """Requests over HTTP/1.1 and HTTP/2 until `stop`, within a fixed count and time.

    `plan` has the gateway's `url`, the `callers` of each source, the `key` that signs the claims of
    those under `jwt`, and a `revoked` seat token. A seat reads its `file` when its token is stale.
    """

    def __init__(self, directory: Path, plan: Mapping[str, object]) -> None:
        argv: list[str | Path] = [install.node(), install.SCRIPTS / "load.mjs", "plan.json"]
        super().__init__("load", argv, directory, ready=(directory / "tally").exists)
        weights = {case: weight for case, (weight, _) in CASES.items()}
        size = {"workers": 64 if FULL else 16, "most": 50_000_000, "seconds": 3600}
        settings = {"seed": 1, "weights": weights, **size, **plan}
        (directory / "plan.json").write_text(json.dumps(settings))

    def tally(self) -> Counter[Kind]:
        """Returns how many requests of each kind have ended so far."""
        rows = json.loads((self.directory / "tally").read_text())
        return Counter({Kind(*label.split()): count for label, count in rows})

    def sees(self, outcome: str, *sources: str, times: int = 1000 if FULL else 50) -> None:
        """Waits until that many further requests of each source have ended in `outcome`."""
        before = self.tally()

        def has_seen() -> bool:
            assert self.running, "the load has ended"
            since = [(k, n) for k, n in (self.tally() - before).items() if k.outcome == outcome]
            return all(sum(n for k, n in since if k.source == each) >= times for each in sources)

        wait_until(has_seen, f"{outcome} for {sources}")

    def finish(self, witness: Witness, *excused: str) -> Counter[Kind]:
        """Stops, checks every request against the witness, and returns the tally.

        A request must have its case's outcome, or one of `excused`.
        """
        assert self.stop() == 0
        tally, kinds = self.tally(), list(self.tally())
        right = {case: {outcome, *excused} for case, (_, outcome) in CASES.items()}
        assert {k: n for k, n in tally.items() if k.outcome not in right[k.case]} == {}
        assert witness.wrong()[:5] == []

        arrivals = Counter(witness.arrivals())
        del arrivals[ADMISSIBLE]
        mismatches = []
        for serial, index in enumerate(array("H", (self.directory / "ledger").read_bytes())):
            kind, times = kinds[index], arrivals.pop(serial, 0)
            in_doubt = kind.outcome in IN_DOUBT and CASES[kind.case][1] in ARRIVED
            if times != (kind.outcome in ARRIVED) and not (in_doubt and times == 1):
                mismatches.append((serial, kind, times))
        assert mismatches[:5] == [], "these arrived a wrong number of times"
        assert not arrivals, "these arrived, and were never to"

        outcomes: Counter[str] = Counter()
        for kind, count in tally.items():
            outcomes[kind.outcome] += count
        print(f"\n{tally.total()} requests: {dict(outcomes.most_common())}")
        return tally


def memory(process: Process, field: str = "VmRSS") -> float:
    """Returns a process's resident memory in MiB, or its peak for `VmHWM`."""
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def descriptors(process: Process) -> int:
    """Returns how many files and sockets a process has open."""
    return len(os.listdir(f"/proc/{process.pid}/fd"))
