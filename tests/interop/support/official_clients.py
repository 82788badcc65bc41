"""The official TypeScript, Python and Go clients. Each lists the tools, calls one and leaves."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import httpx

from support import go_sdk, install, process, python_sdk
from support.mcp_client import LEGACY, MODERN, Json
from support.process import PATIENCE, Process, free_port

PACKAGES = ["@modelcontextprotocol/sdk@1.32.3", "@modelcontextprotocol/client@2.6.0"]


@dataclass(frozen=True)
class OfficialClient:
    """An SDK in one mode of version negotiation. Its calls return `tools` and `result`."""

    sdk: Literal["typescript-v1", "typescript-v2", "python", "go"]
    mode: Literal["legacy", "auto"]

    def __str__(self) -> str:
        return f"{self.sdk}-{self.mode}"

    @property
    def revision(self) -> str:
        """What the client settles on with a server that speaks every revision."""
        return LEGACY if self.mode == "legacy" else MODERN

    def call(
        self, directory: Path, url: str, tool: str, token: str, arguments: Json | None = None
    ) -> Json:
        """Calls `tool` with a bearer token."""
        argv = [*self._command(directory), url, tool, json.dumps(arguments or {})]
        return _report(process.run(argv, directory, env={"TOKEN": token}).stdout)

    def sign_in_and_call(
        self, directory: Path, url: str, tool: str, consent: Callable[[str], str]
    ) -> Json:
        """Calls `tool` knowing only `url`. For the TypeScript clients.

        `consent` takes the authorization request, and returns where the browser is sent back to.
        """
        client: Process = Process(
            str(self),
            [*self._command(directory), url, tool],
            directory,
            env={"REDIRECT_PORT": str(free_port())},
            ready=lambda: _printed("authorize", client.log()),
        )
        with client:
            redirect = consent(_printed("authorize", client.log()))
            httpx.get(redirect, timeout=PATIENCE, trust_env=False)
            assert client.wait() == 0, client.tail()
        return _report(client.log())

    def _command(self, directory: Path) -> list[str | Path]:
        if self.sdk == "go":
            return [go_sdk.program("client"), self.mode]
        if self.sdk == "python":
            return [python_sdk.python(), install.SCRIPTS / "python_client.py", self.mode]
        packages = install.npm("typescript-clients", *PACKAGES)
        script = install.node_script(install.SCRIPTS / "typescript_client.mjs", packages, directory)
        return [*script, self.sdk.removeprefix("typescript-"), self.mode]


TYPESCRIPT_CLIENTS = [
    OfficialClient("typescript-v1", "legacy"),
    OfficialClient("typescript-v2", "legacy"),
    OfficialClient("typescript-v2", "auto"),
]
PYTHON_CLIENTS = [OfficialClient("python", "legacy"), OfficialClient("python", "auto")]
GO_CLIENTS = [OfficialClient("go", "legacy"), OfficialClient("go", "auto")]
CLIENTS = TYPESCRIPT_CLIENTS + PYTHON_CLIENTS + GO_CLIENTS


def _report(output: str) -> Json:
    report: Json = json.loads(_printed("report", output))
    return report


def _printed(word: str, output: str) -> str:
    line = re.search(f"^{word} (.*)\n", output, re.MULTILINE)
    return line[1] if line else ""
