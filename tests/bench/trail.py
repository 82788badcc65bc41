"""Time and memory of `seatgate audit` and `check --replay` on a long audit trail, and on ten times as much.

Each command runs once on core 0, and reads from the page cache. For ten times as much, the file is named ten times.
The time is by the clock, and the peak of resident memory is GNU time's. A search must print as many lines as the
trail has of that user, and a replay must count what `history` worked out. The listing that goes to /dev/null is
counted in a run of its own.
"""

import json
import os
import subprocess
import time
from pathlib import Path

import history
from stage import Stage

MIB = 1 << 20


def report(stage: Stage, lines: int) -> None:
    stage = stage.aside("trail")
    path, out = stage.folder / "long.jsonl", stage.folder / "out"
    users, fates = history.write(stage, path, lines)
    # Or the kernel would write it out during a measurement.
    with path.open() as file:
        os.fsync(file.fileno())
    user, config = users.most_common(1)[0][0], history.command(stage, changed=True)[-1]
    print(f"{users.total():,} lines, {path.stat().st_size / MIB:.0f} MiB. ", end="")
    print(f"{users[user]:,} are of the user; a replay loses {fates['lose']:,} calls and gains {fates['gain']:,}.\n")

    def check_search(times: int) -> None:
        found = out.read_text().splitlines()[1:]
        expect("lines of the user", [len(found), sum(user in line for line in found)], [users[user] * times] * 2)

    def check_listing(times: int) -> None:
        if times == 1:
            with subprocess.Popen([stage.gateway, "audit", path], stdout=subprocess.PIPE) as listing:
                count = int(subprocess.check_output(["wc", "-l"], stdin=listing.stdout))
            expect("lines listed", count - 1, users.total())

    def check_replay(times: int) -> None:
        counted = {fate: count for fate, count in json.loads(out.read_text())["calls"].items() if count}
        expect("calls replayed", counted, {fate: count * times for fate, count in fates.items()})

    print("| Command | Time | Peak | At ten times the lines | Peak | Against a tenth |\n|---|---|---|---|---|---|")
    for name, arguments, output, check in [
        ("audit --user", ["audit", "--user", user], out, check_search),
        ("audit", ["audit"], Path(os.devnull), check_listing),
        ("check --replay", ["check", "--config", config, "--json", "--replay"], out, check_replay),
    ]:
        cells, seconds = [f"`{name}`"], []
        for times in (1, 10):
            taken, peak = timed(stage, [*arguments, *[str(path)] * times], output)
            check(times)
            seconds.append(taken)
            cells += [f"{taken:.2f} s", f"{peak / MIB:.1f} MiB"]
        print("|", " | ".join(cells), f"| {seconds[1] / seconds[0]:.1f} |", flush=True)
    path.unlink()


def timed(stage: Stage, arguments: list[str], output: Path) -> tuple[float, int]:
    """Seconds and bytes. The peak that Python gets for its own child would include Python's memory before `exec`."""
    peak = stage.folder / "peak"
    command = ["taskset", "-c", "0", "time", "-f", "%M", "-o", str(peak), stage.gateway, *arguments]
    with output.open("w") as sink:
        start = time.perf_counter()
        done = subprocess.run(command, stdout=sink, stderr=subprocess.PIPE, text=True, check=False)
        seconds = time.perf_counter() - start
    if done.returncode:
        raise SystemExit(f"seatgate {arguments[0]} failed:\n{done.stderr}")
    return seconds, int(peak.read_text()) * 1024


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise SystemExit(f"{what}: {found}, where it should be {wanted}")
