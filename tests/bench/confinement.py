"""What confinement adds to starting a stdio server, and to a call."""

import json
import statistics
import time

from stage import Stage
from stdio import SERVER, TURN, WARM_UP, session, timed

STARTS_PER_ROUND = 10
CALL_TURNS_PER_ROUND = 5
ROUTES = {"/mcp": 'sandbox = "off"', "/default": "", "/hosts": 'network = ["api.example.com"]'}


def report(stage: Stage, rounds: int) -> None:
    """One gateway has a route for each setting. They take turns, so that a machine's changing speed falls on all."""
    token = stage.issuer.token("alice")
    most = rounds * STARTS_PER_ROUND + 1
    process = f'[route.process]\nper = "session"\nmax = {most}\nmax_per_caller = {most}'
    config = ""
    for path, setting in ROUTES.items():
        if config:
            config += f'[[route]]\npath = "{path}"\naudiences = ["{stage.issuer.audience}"]\n'
        config += f"command = {json.dumps(SERVER)}\n{process}\n{setting}\n"

    calls: dict[str, list[float]] = {path: [] for path in ROUTES}
    starts: dict[str, list[float]] = {path: [] for path in ROUTES}
    with stage.run(stage.seatgate_with(config)) as gateway, gateway.connect() as connection:
        sessions = {path: session(connection, token, path) for path in ROUTES}
        for call in sessions.values():
            timed(call, WARM_UP)
        for _ in range(rounds * CALL_TURNS_PER_ROUND):
            for path, call in sessions.items():
                calls[path] += timed(call, TURN)
        for _ in range(rounds * STARTS_PER_ROUND):
            for path in ROUTES:
                began = time.perf_counter()
                session(connection, token, path)
                starts[path].append(time.perf_counter() - began)

    print("| Setting | Start | Added (target: under 5 ms) | Call | Added (target: under 5%) |\n|---|---|---|---|---|")
    unconfined_start, unconfined_call = statistics.median(starts["/mcp"]), statistics.median(calls["/mcp"])
    for path, setting in ROUTES.items():
        start, call_time = statistics.median(starts[path]), statistics.median(calls[path])
        cells = [f"`{setting}`" if setting else "The default", f"{start * 1e3:.1f} ms"]
        cells += [f"{(start - unconfined_start) * 1e3:.1f} ms", f"{call_time * 1e6:.0f} µs"]
        print("|", " | ".join([*cells, f"{call_time / unconfined_call - 1:.1%}"]), "|", flush=True)
