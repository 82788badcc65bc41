"""The examples in the docs, so that a test runs what a reader would copy.

Needs only the standard library, so that tests/install/run can run the tutorial with any binary:

    python3 tests/interop/support/docs.py SEATGATE EMPTY-FOLDER
"""

import difflib
import os
import re
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[3]

_FENCE = re.compile(r"^( *)```(\S*)[^\n]*\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)
_TUTORIAL_ADDRESS = "127.0.0.1:8080"
#: What differs from run to run in the tutorial's output.
_VARYING = {
    r"\d{4}-\d\d-\d\dT[\d:.]+Z": "TIME",
    r"\b[0-9a-f]{32}\b": "ID",
}


@dataclass(frozen=True)
class Block:
    """A fenced block of a page."""

    page: Path
    line: int
    language: str
    text: str

    def __str__(self) -> str:
        return f"{self.page.relative_to(ROOT)}:{self.line}"


def blocks(page: Path) -> list[Block]:
    """Returns every fenced block of a page, indented ones too."""
    text = page.read_text()
    found = [
        Block(page, text.count("\n", 0, fence.start()) + 1, fence[2], fence[3])
        for fence in _FENCE.finditer(text)
    ]
    assert 2 * len(found) == text.count("```"), f"{page} has a fence that is not understood"
    return found


def prose(page: Path) -> str:
    """Returns a page without its fenced blocks."""
    return _FENCE.sub("", page.read_text())


def block(page: str, heading: str, language: str) -> str:
    """Returns the first fenced block in `language` after the line `heading` of `docs/<page>`."""
    text = f"\n{(ROOT / 'docs' / page).read_text()}".partition(f"\n{heading}\n")[2]
    found = re.search(f"^```{language}\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)
    assert found, f"docs/{page} has no {language} block after {heading!r}"
    return found[1]


def steps(page: str, heading: str) -> list[str]:
    """Returns the `sh` blocks between the line `heading` of `docs/<page>` and the next heading."""
    text = (ROOT / "docs" / page).read_text().partition(f"\n{heading}\n")[2].partition("\n##")[0]
    found = [fence[3] for fence in _FENCE.finditer(text) if fence[2] == "sh"]
    assert found, f"docs/{page} has no commands under {heading!r}"
    return found


def localised(example: str, addresses: Mapping[str, str]) -> str:
    """Puts a test's own addresses into an example, and fails if a made-up host is left."""
    for theirs, ours in addresses.items():
        assert theirs in example, f"{theirs} is no longer in:\n{example}"
        example = example.replace(theirs, ours)
    assert not re.search(r"^[^#\n]*\.(example\.com|internal)", example, re.MULTILINE), example
    return example


def run_tutorial(seatgate: Path, home: Path, page: str = "tutorial.md") -> None:
    """Types the page's `sh` blocks into one shell, and fails unless each prints what is shown.

    That is the `text` block after it, or nothing if there is none.
    """
    steps: list[tuple[Block, str]] = []
    for found in blocks(ROOT / "docs" / page):
        if found.language == "sh":
            steps.append((found, ""))
        else:
            assert found.language == "text" and not steps[-1][1], f"{found} would not be checked"
            steps[-1] = (steps[-1][0], found.text)
    assert steps, "the tutorial has no commands"

    printed = _type_in([step.text for step, _ in steps], seatgate, home)
    for (step, shown), output in zip(steps, printed, strict=True):
        lines = _comparable(shown), _comparable(output)
        difference = "\n".join(difflib.unified_diff(*lines, "shown", "printed", lineterm=""))
        assert not difference, f"{step} printed something else:\n{step.text}\n{difference}"


def _type_in(commands: list[str], seatgate: Path, home: Path) -> list[str]:
    """Returns what each of `commands` printed, with the page's address in place of a free one."""
    (home / "bin").mkdir()
    (home / "bin/seatgate").symlink_to(seatgate.resolve())
    outputs = [home / f"step-{number}.txt" for number in range(len(commands))]
    # A reader is slower than this script, and a test machine busier than theirs.
    script = 'sleep() { command sleep "$(($1 * 3))"; }\n'
    for command, output in zip(commands, outputs, strict=True):
        output.touch()
        script += f'exec >"$HOME/{output.name}" 2>&1\n{command}'
    env = {"PATH": f"{home}/bin:{os.environ['PATH']}", "HOME": str(home), "USER": "you"}

    # Bound but not listening, which keeps the port from others and not from the gateway.
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        address = f"127.0.0.1:{holder.getsockname()[1]}"
        argv = ["sh", "-c", script.replace(_TUTORIAL_ADDRESS, address)]
        shell = subprocess.Popen(argv, cwd=home, env=env, stdin=subprocess.DEVNULL, process_group=0)
        try:
            shell.wait(timeout=300)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
            shell.wait()
    return [output.read_text().replace(address, _TUTORIAL_ADDRESS) for output in outputs]


def _comparable(output: str) -> list[str]:
    for pattern, name in _VARYING.items():
        output = re.sub(pattern, name, output)
    # Columns are as wide as their values.
    return [" ".join(line.split()) for line in output.strip().splitlines()]


if __name__ == "__main__":
    run_tutorial(Path(sys.argv[1]), Path(sys.argv[2]).resolve())
