"""Measure the gateway beside nginx and HAProxy, and print Markdown tables. Needs two quiet cores."""

import argparse
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import callers
import commands
import confinement
import cost
import counts
import layers
import lister
import local
import neighbours
import shapes
import stdio
import trail
from cases import all_cases
from stage import Stage


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "only",
        nargs="*",
        help="cases of the first table, or cost, callers, counts, latency, bodies, streams, trail, neighbours, "
        "commands, stdio, confinement, layers or local",
    )
    parser.add_argument("--gateway", required=True)
    parser.add_argument("--rounds", type=int, default=7, choices=range(2, 101), metavar="2..100")
    parser.add_argument("--seconds", type=int, default=1, help="of each turn under load")
    parser.add_argument("--callers", type=int, default=10_000, help="of the cases with many tokens")
    parser.add_argument("--requests", type=int, default=2000, help="that each row of counts rests on")
    parser.add_argument("--mebibytes", type=int, default=70, help="sent for each row of bodies")
    parser.add_argument("--streams", type=int, default=10_000, help="to hold open, if descriptors allow")
    parser.add_argument("--idle", type=int, default=30, help="seconds for which the streams are watched")
    parser.add_argument("--lines", type=int, default=1_000_000, help="of the audit trail")
    parser.add_argument("--people", type=int, default=2000, help="in the smaller stores of the commands")
    args = parser.parse_args()
    # So that the servers are ended too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    os.sched_setaffinity(0, {1})
    with tempfile.TemporaryDirectory() as folder:
        stage = Stage(Path(folder), str(Path(args.gateway).resolve()))
        cases = all_cases(stage, args.callers)
        chosen = [name for name in args.only if name in cases]
        parts: dict[str, Callable[[], None]] = {
            "cost": lambda: cost.report(stage, cases, chosen, args.rounds, args.seconds),
            "callers": lambda: callers.report(stage, args.callers, args.rounds, args.seconds),
            "counts": lambda: counts.report(stage, cases, args.requests),
            "latency": lambda: shapes.latency(stage),
            "bodies": lambda: shapes.bodies(stage, args.mebibytes),
            "streams": lambda: shapes.streams(stage, args.streams, args.idle),
            "trail": lambda: trail.report(stage, args.lines),
            "commands": lambda: commands.report(stage, args.people),
            "neighbours": lambda: neighbours.report(stage),
            "stdio": lambda: stdio.report(stage, args.rounds),
            "confinement": lambda: confinement.report(stage, args.rounds),
            "layers": lambda: layers.report(stage, args.rounds, args.seconds),
            "local": lambda: local.report(stage, args.rounds),
        }
        if unknown := set(args.only) - {*parts, *cases}:
            parser.error(f"unknown: {', '.join(unknown)}; choose among {', '.join([*parts, *cases])}")
        backend = stage.run(stage.backend_command(), cores="1", address=stage.backend)
        with stage.run_redis(), lister.serving(stage.lister), backend:
            for name, part in parts.items():
                if not args.only or name in args.only or (name == "cost" and chosen):
                    # Or a part's alice would keep the name from the next part's, who has another issuer.
                    for pins in stage.folder.glob("pins.sqlite*"):
                        pins.unlink()
                    start = time.monotonic()
                    part()
                    print(flush=True)
                    print(f"{name} took {time.monotonic() - start:.0f} s\n", file=sys.stderr)


if __name__ == "__main__":
    main()
