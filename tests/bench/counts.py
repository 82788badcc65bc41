"""Instructions, allocations and system calls per warm request, which a busy machine hardly changes.

Requests go one at a time on one connection, so that no two share a wake-up. Under full load they do, and there are
fewer calls of `epoll_wait`. Every thread counts.

Callgrind counts the instructions outside the kernel, from a zeroing after the warm-up to a dump after the last request.
Its processor has no SHA or AVX-512 instructions. An allocation is a call from outside the allocator to one of
mimalloc's or libc's functions that allocate or reallocate; what nginx and HAProxy take from their own pools is not
one. System calls are those that `strace -c` sees in a second process, to which it attaches after the warm-up.
"""

import contextlib
import functools
import re
import signal
import subprocess
from collections.abc import Callable
from pathlib import Path

from case import Case
from cases import floor, started
from stage import Stage
from traffic import Client

ROWS = [["haproxy-cached", "jwt", "rules"], ["haproxy-events", "events"]]
WARM_UP = 200
ALLOCATES = re.compile(
    r"(mi_)?(malloc|calloc|zalloc|realloc|rezalloc|memalign|posix_memalign|aligned_alloc)(_aligned)?"
)

#: Takes the program to run the proxy under.
Start = Callable[[tuple[str, ...]], contextlib.AbstractContextManager[Client]]


def report(stage: Stage, cases: dict[str, Case], requests: int) -> None:
    print("| Per request | Instructions | Allocations | System calls | Which |\n|---|---|---|---|---|")
    for names in ROWS:
        traffic = cases[names[0]].traffic
        for name in ["nginx-events" if traffic.events else "nginx", *names]:
            side = stage.aside(f"counts-{name}")
            start: Start = functools.partial(floor, side, traffic, options=("-g", "master_process off;"))
            if name in cases:
                start = functools.partial(started, side, cases[name])
            instructions, allocations, has_mimalloc = read_profile(profile(side, start, requests))
            is_blind = "nginx" not in name and "haproxy" not in name and not has_mimalloc
            calls = system_calls(side, start, requests)
            common = [f"{call} {count / requests:.2f}" for call, count in calls.items() if count >= requests / 20]
            cells = [name, f"{instructions / requests:,.0f}"]
            cells.append("Needs a binary with symbols" if is_blind else f"{allocations / requests:.1f}")
            cells += [f"{sum(calls.values()) / requests:.2f}", ", ".join(common)]
            print("|", " | ".join(cells), "|", flush=True)


def profile(stage: Stage, start: Start, requests: int) -> Path:
    """Start-up runs without instrumentation, which is several times faster."""
    out, pipes = stage.folder / "callgrind", f"--vgdb-prefix={stage.folder}/vgdb"
    options = ("--instr-atstart=no", "--compress-strings=no", f"--callgrind-out-file={out}", pipes)
    with start(("valgrind", "--tool=callgrind", *options)) as client:

        def tell(*words: str) -> None:
            command = ["vgdb", pipes, f"--pid={client.proxy.pids[0]}", *words]
            subprocess.run(command, check=True, capture_output=True, timeout=120)

        tell("instrumentation", "on")
        client.one_by_one(WARM_UP)
        tell("zero")
        client.one_by_one(requests)
        tell("dump")
    return out.with_suffix(".1")


def read_profile(path: Path) -> tuple[int, int, bool]:
    """The instructions, the allocations, and whether mimalloc's functions have names in it."""
    instructions, allocations, has_mimalloc = 0, 0, False
    caller = callee = ""
    for line in path.read_text(errors="replace").splitlines():
        key, _, value = line.partition("=")
        # Callgrind marks a recursive call with an apostrophe, and a symbol's version with an at sign.
        name = re.split("['@]", value)[0]
        if key == "fn":
            caller = name
        elif key == "cfn":
            callee = name
        elif key == "calls" and ALLOCATES.fullmatch(callee):
            has_mimalloc |= callee.startswith("mi_")
            if not ALLOCATES.fullmatch(caller) and not caller.startswith(("mi_", "_mi_")):
                allocations += int(value.split()[0])
        elif line.startswith("totals:"):
            instructions = int(line.split()[1])
    if not instructions:
        raise SystemExit(f"callgrind counted nothing for {path.parent.name}")
    return instructions, allocations, has_mimalloc


def system_calls(stage: Stage, start: Start, requests: int) -> dict[str, int]:
    """By name, the commonest first."""
    out = stage.folder / "strace"
    with start(()) as client:
        client.one_by_one(WARM_UP)
        summary = ["-c", "-U", "name,calls", "-S", "calls", "-o", str(out)]
        command = ["taskset", "-c", "0", "strace", "-f", *summary, "-p", str(client.proxy.pids[0])]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as strace:
            try:
                assert strace.stderr
                if "attached" not in (said := strace.stderr.readline()):
                    raise SystemExit(f"strace may not attach; see kernel.yama.ptrace_scope: {said}")
                client.one_by_one(requests)
            finally:
                strace.send_signal(signal.SIGINT)
                strace.communicate()
    rows = re.findall(r"^(\w+) +(\d+)$", out.read_text(), re.MULTILINE)
    return {name: int(count) for name, count in rows if name != "total"}
