"""The commands that run on a caller's machine: `login`, and a stdio client that starts others."""

import json
import re
import socket
from collections.abc import Mapping
from contextlib import chdir
from pathlib import Path
from typing import Protocol

import httpx

from support import install, python_sdk
from support.gateway import binary
from support.mcp_client import LEGACY, MODERN, Json
from support.process import PATIENCE, Process, wait_until


class Agent(Process):
    """The Python client, connected to `seatgate ARGS` for as long as it runs."""

    def __init__(
        self, home: Path, mode: str, *args: str | Path, env: Mapping[str, str] | None = None
    ) -> None:
        name = f"agent-{mode}"
        script = install.SCRIPTS / "stdio_client.py"
        argv = [python_sdk.python(), script, mode, f"{name}.sock", binary(), *args]
        revision = LEGACY if mode == "legacy" else MODERN
        super().__init__(
            name, argv, home, env=env, ready=lambda: f"revision {revision}" in self.log()
        )

    def attempt(self, tool: str, **arguments: object) -> Json:
        """Calls a tool, and returns its result or the client's `exception`."""
        with socket.socket(socket.AF_UNIX) as line:
            line.settimeout(PATIENCE)
            # A socket's path may be only about 100 bytes long.
            with chdir(self.directory):
                line.connect(f"{self.name}.sock")
            line.sendall(json.dumps({"tool": tool, "arguments": arguments}).encode() + b"\n")
            result: Json = json.loads(line.makefile().readline())
        return result

    def call(self, tool: str, **arguments: object) -> Json:
        """Calls a tool and returns its result, which may have `isError` set."""
        result = self.attempt(tool, **arguments)
        assert "exception" not in result, result
        return result

    def text(self, tool: str, **arguments: object) -> str:
        """Calls a tool that must succeed, and returns its first text."""
        result = self.call(tool, **arguments)
        assert not result["isError"], result
        text: str = result["content"][0]["text"]
        return text

    def headers(self) -> dict[str, str]:
        """Returns the headers that a `whoami` tool saw."""
        headers: dict[str, str] = json.loads(self.text("whoami"))["headers"]
        return headers


class Consent(Protocol):
    """A person at a provider's pages, who returns the address that the browser ends at."""

    def __call__(self, url: str, /, *, user_code: str = "") -> str: ...


class Login(Process):
    """`seatgate ARGS`, a `login` that is ready once it shows the `page` to open."""

    def __init__(self, home: Path, *args: str, env: Mapping[str, str] | None = None) -> None:
        env = {"BROWSER": "true", **(env or {})}
        super().__init__("login", [binary(), *args], home, env=env, ready=lambda: self.page)

    @property
    def page(self) -> str:
        return self._shown(r"  (http\S+)\n")

    def finish(self, consent: Consent) -> None:
        """Does the person's part of either flow, and expects the command to succeed."""
        if "--device" in self.argv:
            code = wait_until(lambda: self._shown(r"the code (\S+)\n"), "the code")
            consent(self.page, user_code=code)
        else:
            httpx.get(consent(self.page), timeout=PATIENCE, trust_env=False)
        assert self.wait() == 0, self.tail()

    def stored(self) -> Path:
        """Returns the file of the only login in this home."""
        (path,) = self.directory.glob(".local/state/seatgate/logins/*.json")
        return path

    def _shown(self, pattern: str) -> str:
        found = re.search(pattern, self.log())
        return found[1] if found else ""
