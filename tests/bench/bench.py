"""Measure the gateway beside nginx and HAProxy, and print Markdown tables. Needs two quiet cores."""

import argparse
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import cost
import neighbours
import shapes
import stdio
from stage import Stage


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "only", nargs="*", help="cases of the first table, or cost, latency, bodies, streams, neighbours or stdio"
    )
    parser.add_argument("--gateway", required=True)
    parser.add_argument("--rounds", type=int, default=11, choices=range(2, 101), metavar="2..100")
    parser.add_argument("--seconds", type=int, default=1, help="of each turn under load")
    args = parser.parse_args()
    os.sched_setaffinity(0, {1})
    with tempfile.TemporaryDirectory() as folder:
        stage = Stage(Path(folder), str(Path(args.gateway).resolve()))
        cases = [name for name in args.only if name in cost.cases(stage)]
        parts: dict[str, Callable[[], None]] = {
            "cost": lambda: cost.report(stage, cases, args.rounds, args.seconds),
            "latency": lambda: shapes.latency(stage),
            "bodies": lambda: shapes.bodies(stage),
            "streams": lambda: shapes.streams(stage),
            "neighbours": lambda: neighbours.report(stage),
            "stdio": lambda: stdio.report(stage, args.rounds),
        }
        if unknown := set(args.only) - {*parts, *cases}:
            parser.error(f"unknown: {', '.join(unknown)}; choose among {', '.join([*parts, *cost.cases(stage)])}")
        with stage.run(stage.backend_command(), cores="1", address=stage.backend):
            for name, part in parts.items():
                if not args.only or name in args.only or (name == "cost" and cases):
                    part()
                    print(flush=True)


if __name__ == "__main__":
    main()
