"""CPU per request of the layers in an axum service, which is `axum-mount` of examples/mounts.

Its routes take turns under full load. The one without a layer shows what axum itself takes.
"""

import statistics
import subprocess
from pathlib import Path

import replies
from stage import BODY, Running, Stage, tool_call
from traffic import answered_by_h2load

#: The path of each row, and the body that is posted to it.
ROWS = {
    "A GET with no layer": ("/health", b""),
    "A GET through `SeatTokenLayer`": ("/profile", b""),
    "A small call through a gate": ("/mcp", BODY),
    "8 KiB of arguments through a gate": ("/mcp", tool_call({"text": replies.prose(8 << 10)})),
    "256 KiB of arguments through a gate": ("/mcp", tool_call({"text": replies.prose(256 << 10)})),
}


def report(stage: Stage, rounds: int, seconds: int) -> None:
    program = Path(stage.gateway).with_name("axum-mount")
    if not program.exists():
        raise SystemExit(f"{program} is missing: build it with `cargo build --release -p seatgate-mounts`")
    # The example is ended by a signal, and would leave its temporary folder behind.
    command = ["env", f"TMPDIR={stage.folder}", "taskset", "-c", "0", str(program)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            service = Running(process.stdout.readline().split("/")[2], [process.pid])
            token = Path(process.stdout.readline().strip()).read_text().strip()
            if service.post("sgs_wrong")[0] != 401:
                raise SystemExit("axum-mount did not refuse a bad token")
            taken: dict[str, list[float]] = {name: [] for name in ROWS}
            for _ in range(rounds):
                for name, (path, body) in ROWS.items():
                    before = service.cpu_seconds()
                    requests = load(stage, f"http://{service.address}{path}", token, body, seconds)
                    taken[name].append((service.cpu_seconds() - before) / requests)
        finally:
            process.terminate()
    print("| Request | CPU |\n|---|---|")
    for name, times in taken.items():
        print(f"| {name} | {statistics.median(times) * 1e6:.1f} µs |")


def load(stage: Stage, url: str, token: str, body: bytes, seconds: int) -> int:
    """Returns how many requests were answered. One failed request ends the run."""
    command = ["h2load", "--h1", f"-D{seconds}", "-c16", "-H", f"Authorization: Bearer {token}"]
    if body:
        command += ["-H", "Content-Type: application/json", "-d", stage.write("body.json", body)]
    output = subprocess.check_output([*command, url], text=True, timeout=600)
    return answered_by_h2load(url, output)
