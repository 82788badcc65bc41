"""What it costs that a connection to the upstream serves one caller, as more callers take turns.

The callers go round in order, which is the worst case for the pool: once they outnumber its places, every call
opens a connection.
"""

import statistics
import threading
from pathlib import Path

from case import Case
from cases import MIB, started
from stage import Stage
from traffic import Client, Traffic

#: Fewer than a route's idle connections.
FEW = 200


def report(stage: Stage, most: int, rounds: int, seconds: int) -> None:
    tokens = [stage.issuer.token(f"user{index}") for index in range(most)]
    print("| Callers | `share_connections` | CPU per call | Most descriptors | Resident |")
    print("|---|---|---|---|---|")
    for count in dict.fromkeys((1, min(FEW, most), most)):
        for shared in ("false", "true"):
            with started(stage.aside(f"callers-{count}-{shared}"), case(stage, tokens[:count], shared)) as client:
                client.warm_up()
                cpu = statistics.median(cpu_per_call(client, seconds) for _ in range(rounds))
                descriptors = most_descriptors(client, seconds)
                resident = client.proxy.memory() / MIB
            print(f"| {count:,} | `{shared}` | {cpu * 1e6:.1f} µs | {descriptors} | {resident:.1f} MiB |", flush=True)


def case(stage: Stage, tokens: list[str], shared: str) -> Case:
    return Case(Traffic(stage.backend), lambda at: at.seatgate(more=f"share_connections = {shared}"), lambda *_: tokens)


def cpu_per_call(client: Client, seconds: int) -> float:
    before = client.proxy.cpu_seconds()
    calls = client.for_seconds(seconds)
    return (client.proxy.cpu_seconds() - before) / calls


def most_descriptors(client: Client, seconds: int) -> int:
    """The most files and sockets that the gateway had open during a turn of its own, since looking slows the load."""
    folder = Path(f"/proc/{client.proxy.pids[0]}/fd")
    counts = [0]
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.05):
            counts.append(len(list(folder.iterdir())))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        client.for_seconds(seconds)
    finally:
        done.set()
        watcher.join()
    return max(counts)
