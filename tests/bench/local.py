"""What `seatgate stdio` and `seatgate connect` add to a call, for a small message and for large ones.

Each is compared with the same call without it: straight to the server, or straight to the gateway. The server sends
the call's text back, so request and reply have the same size.
"""

import contextlib
import json
import statistics

import replies
from stage import Running, Stage
from stdio import QUERY, SERVER, Call, piped, session, timed

#: The text of each size, and how many calls a turn has.
SIZES = {"180 B": (QUERY, 200), "64 KiB": (replies.prose(64 << 10), 40), "1 MiB": (replies.prose(1 << 20), 5)}


def report(stage: Stage, rounds: int) -> None:
    stage = stage.aside("local")
    (token,) = stage.mint("seats", ["alice"])
    serve = stage.seatgate_with(f"command = {json.dumps(SERVER)}", "seats")
    guard = ["env", "NEO_AGENT_IDENTITY=alice", "SEATGATE_LOG=warn", stage.gateway, "stdio", "--", *SERVER]
    connect = [stage.gateway, "connect", f"http://{stage.proxy}/mcp", "--token-file"]
    connect.append(str(stage.folder / "tokens/alice.token"))

    print("| Command | Message | Without it | With it | Its CPU | Its memory |\n|---|---|---|---|---|---|")
    with stage.run(serve) as gateway:
        for size, (query, calls) in SIZES.items():
            with contextlib.ExitStack() as stack:
                direct, _ = stack.enter_context(piped(SERVER, query))
                guarded, process = stack.enter_context(piped(guard, query))
                print(f"| `stdio` | {size} | {compare(direct, guarded, process, rounds, calls)} |", flush=True)
                direct = session(stack.enter_context(gateway.connect()), token, query=query)
                relayed, process = stack.enter_context(piped(connect, query))
                print(f"| `connect` | {size} | {compare(direct, relayed, process, rounds, calls)} |", flush=True)


def compare(without: Call, through: Call, process: Running, rounds: int, calls: int) -> str:
    """The two ways take turns, so that a machine's changing speed falls on both."""
    timed(without, calls)
    timed(through, calls)
    before = process.cpu_seconds()
    plain: list[float] = []
    added: list[float] = []
    for _ in range(rounds):
        plain += timed(without, calls)
        added += timed(through, calls)
    times = [statistics.median(plain), statistics.median(added), (process.cpu_seconds() - before) / len(added)]
    return " | ".join([*(f"{time * 1e6:,.0f} µs" for time in times), f"{process.memory('VmHWM') / (1 << 20):.0f} MiB"])
