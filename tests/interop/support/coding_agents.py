"""Claude Code, Codex and Gemini CLI, as far as they go without an account.

Each puts an entry of `seat config` where docs/clients.md says, connects to it, and returns what it
shows its user. They call their makers if they can, so run them in `network.only_loopback`.
"""

import json
import subprocess
from abc import ABC, abstractmethod
from pathlib import Path
from threading import Timer

from support import install, process
from support.mcp_client import Json
from support.process import PATIENCE


class CodingAgent(ABC):
    """One client, installed when this is made, whose user has `home` and works in `project`."""

    #: Its name for `seat config --client`.
    name: str
    package: str

    def __init__(self, home: Path) -> None:
        self.home = home
        self.project = home / "project"
        self.project.mkdir(parents=True)
        self._modules = install.npm(self.name, self.package) / "node_modules"

    @abstractmethod
    def connects(self, entry: str, server: str) -> bool:
        """Configures `entry`, and tells whether the client shows `server` as working."""

    def _write(self, path: Path, content: str | Json) -> None:
        path.parent.mkdir(exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))

    def _line_about(self, server: str, argv: list[str | Path]) -> str:
        done = process.run(argv, self.project, env={"HOME": str(self.home)})
        output = done.stdout + done.stderr
        print(output)
        (line,) = (line for line in output.splitlines() if f"{server}: " in line and " - " in line)
        return line


class ClaudeCode(CodingAgent):
    name = "claude-code"
    package = "@anthropic-ai/claude-code@2.1.358"

    def connects(self, entry: str, server: str) -> bool:
        self._write(self.project / ".mcp.json", entry)
        # The answers to its questions about a new folder and a new server.
        answers = {"hasTrustDialogAccepted": True, "enabledMcpjsonServers": [server]}
        self._write(self.home / ".claude.json", {"projects": {str(self.project): answers}})
        (program,) = self._modules.glob("@anthropic-ai/claude-code-*/claude")
        return self._line_about(server, [program, "mcp", "list"]).endswith(" Connected")


class Gemini(CodingAgent):
    name = "gemini"
    package = "@google/gemini-cli@0.72.0"

    def connects(self, entry: str, server: str) -> bool:
        self._write(self.project / ".gemini/settings.json", entry)
        # The answer to its question about a new folder.
        self._write(self.home / ".gemini/trustedFolders.json", {str(self.project): "TRUST_FOLDER"})
        script = self._modules / "@google/gemini-cli/bundle/gemini.js"
        line = self._line_about(server, [install.node(), script, "mcp", "list"])
        return line.endswith(" Connected")


class Codex(CodingAgent):
    name = "codex"
    package = "@openai/codex@0.177.3"

    def connects(self, entry: str, server: str) -> bool:
        self._write(self.home / ".codex/config.toml", entry)
        (status,) = (each for each in self._statuses() if each["name"] == server)
        print(status)
        return bool(status["tools"])

    def _statuses(self) -> list[Json]:
        """`codex mcp list` only reads the file. The server behind its editor extension connects."""
        (program,) = self._modules.glob("@openai/codex-*/vendor/*/bin/codex")
        with subprocess.Popen(
            [program, "app-server"],
            cwd=self.project,
            env=process.environment(self.home),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as server:

            def ask(method: str, params: Json) -> Json:
                assert server.stdin and server.stdout
                request = {"id": method, "method": method, "params": params}
                print(json.dumps(request), file=server.stdin, flush=True)
                for message in map(json.loads, server.stdout):
                    if message.get("id") == method:
                        assert "result" in message, message
                        result: Json = message["result"]
                        return result
                raise AssertionError(f"Codex ended without an answer to {method}")

            deadline = Timer(PATIENCE, server.kill)
            deadline.start()
            try:
                ask("initialize", {"clientInfo": {"name": "seatgate-interop", "version": "1"}})
                statuses: list[Json] = ask("mcpServerStatus/list", {})["data"]
                return statuses
            finally:
                deadline.cancel()
                server.kill()


AGENTS: list[type[CodingAgent]] = [ClaudeCode, Codex, Gemini]
