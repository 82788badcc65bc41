"""Measures the memory of a process and all below it, without relying on the gateway's own count."""

import threading
from contextlib import suppress
from pathlib import Path
from typing import Self

MIB = 1 << 20


def descendants(pid: int) -> list[int]:
    """Returns the ids of the children of `pid`, of their children, and so on."""
    found = []
    with suppress(OSError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                for child in map(int, (task / "children").read_text().split()):
                    found += [child, *descendants(child)]
    return found


def memory_of(pid: int) -> int:
    """Returns a process's proportional set size in bytes, which counts a shared page once in all.

    Only root can read that of the gateway. Others get its resident size, which is larger.
    """
    for name, field in [("smaps_rollup", "Pss:"), ("status", "VmRSS:")]:
        with suppress(OSError):
            for line in Path(f"/proc/{pid}/{name}").read_text().splitlines():
                if line.startswith(field):
                    return int(line.split()[1]) * 1024
    return 0


class PeakMemory:
    """While it is entered, follows the most bytes that `pid` and all below it take together."""

    def __init__(self, pid: int) -> None:
        self.bytes = 0
        self._pid = pid
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._follow)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def _follow(self) -> None:
        while not self._done.wait(0.5):
            tree = [self._pid, *descendants(self._pid)]
            self.bytes = max(self.bytes, sum(map(memory_of, tree)))
