"""Proxy CPU per request under full load, for each peer and kind of credential.

All proxies that get the same traffic run at once, and are loaded one at a time. In a round each has one turn, and
nginx has one after every second of them. A turn is divided by the mean of the nginx turns before and after it, so
that a machine's changing speed cancels out. Against its peer, a case is compared by those ratios, round by round.
"""

import contextlib
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import real
from case import Case
from cases import floor, started
from stage import Stage
from traffic import Client

MIB = 1 << 20


@dataclass
class Turn:
    cpu: float
    memory: list[int]
    nginx: float = 0.0

    @property
    def ratio(self) -> float:
        return self.cpu / self.nginx


def report(stage: Stage, cases: dict[str, Case], names: list[str], rounds: int, seconds: int) -> None:
    """Of the cases in `names` and their peers, or else of all."""
    wanted = {*names, *(cases[name].peer for name in names)} or set(cases)
    if any(name.startswith("real-") for name in wanted):
        real.record(stage)
    print("| Case | CPU | nginx | Ratio (quartiles) | Peer | Against it | Resident | Of that, not files | Peak |")
    print("|---|---|---|---|---|---|---|---|---|")
    for traffic in dict.fromkeys(case.traffic for name, case in cases.items() if name in wanted):
        group = {name: case for name, case in cases.items() if name in wanted and case.traffic == traffic}
        with contextlib.ExitStack() as stack:
            nginx = stack.enter_context(floor(stage.aside(f"nginx-for-{next(iter(group))}"), traffic))
            nginx.warm_up()
            takers = {name: prepare(stack, stage.aside(name), case, seconds) for name, case in group.items()}
            turns = take_turns(takers, nginx, rounds, seconds)
        for name, case in group.items():
            print("|", " | ".join(row(name, case.peer, turns)), "|", flush=True)


def prepare(stack: contextlib.ExitStack, stage: Stage, case: Case, seconds: int) -> Callable[[], Turn]:
    """Warms a proxy up, and returns what takes its turn."""
    client = stack.enter_context(running := contextlib.ExitStack()).enter_context(started(stage, case))
    client.warm_up()
    if not case.once:
        return lambda: measure(client, seconds)
    # A token is new only to a new process. The first one has pinned the users, so that no turn waits for the disk.
    tokens = case.tokens(stage, client.proxy)
    running.close()

    def afresh() -> Turn:
        with started(stage, case, only_one=True) as fresh:
            fresh.warm_up()
            return measure(fresh, seconds, tokens)

    return afresh


def take_turns(
    takers: dict[str, Callable[[], Turn]], nginx: Client, rounds: int, seconds: int
) -> dict[str, list[Turn]]:
    names = list(takers)
    turns: dict[str, list[Turn]] = {name: [] for name in names}
    before = measure(nginx, seconds).cpu
    for _ in range(rounds):
        for first in range(0, len(names), 2):
            pair = {name: takers[name]() for name in names[first : first + 2]}
            after = measure(nginx, seconds).cpu
            for name, turn in pair.items():
                turn.nginx = (before + after) / 2
                turns[name].append(turn)
            before = after
    return turns


def measure(client: Client, seconds: int, new_tokens: list[str] | None = None) -> Turn:
    before = client.proxy.cpu_seconds()
    requests = client.for_seconds(seconds, new_tokens)
    cpu = (client.proxy.cpu_seconds() - before) / requests
    return Turn(cpu, [client.proxy.memory(field) for field in ("VmRSS", "RssAnon", "VmHWM")])


def row(name: str, peer: str, turns: dict[str, list[Turn]]) -> list[str]:
    own = turns[name]
    times = [statistics.median(turn.cpu for turn in own), statistics.median(turn.nginx for turn in own)]
    cells = [name, *(f"{time * 1e6:.1f} µs" for time in times), quartiles([turn.ratio for turn in own])]
    if peer in turns:
        cells += [peer, quartiles([ours.ratio / theirs.ratio for ours, theirs in zip(own, turns[peer], strict=True)])]
    else:
        cells += ["", ""]
    return cells + [f"{max(sizes) / MIB:.1f} MiB" for sizes in zip(*(turn.memory for turn in own), strict=True)]


def quartiles(values: list[float]) -> str:
    low, median, high = statistics.quantiles(values, method="inclusive")
    return f"{median:.2f} ({low:.2f} to {high:.2f})"
