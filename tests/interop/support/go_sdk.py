"""The programs in `scripts/go`: clients and a server on the official Go SDK, and a JSON reader."""

import json
from pathlib import Path
from typing import Literal

from support import install
from support.mcp_client import Json
from support.process import Process, free_port, listening

#: The SDK's version is in `go.mod`.
GO = "go-nocgo=1.26.3"
SOURCES = install.SCRIPTS / "go"


class GoServer(Process):
    """A server at `url` whose tools, `whoami` and `reset`, return `headers` and `revision`.

    The SDK serves the modern revision only if it is stateless.
    """

    def __init__(self, directory: Path, mode: Literal["sessions", "stateless"]) -> None:
        port = free_port()
        self.url = f"http://127.0.0.1:{port}/mcp"
        argv: list[str | Path] = [program("server"), str(port), mode]
        super().__init__("go-server", argv, directory, ready=lambda: listening(port))

    def route(self, path: str = "/mcp") -> str:
        """Returns the gateway's `[[route]]` for this server; more keys may follow it."""
        return f'[[route]]\npath = "{path}"\nupstream = "{self.url}"\n'

    def requests(self) -> list[Json]:
        """Returns the `headers` and the JSON-RPC or else HTTP `method` of each request so far."""
        lines = (line.partition(" ") for line in self.log().splitlines())
        return [json.loads(rest) for word, _, rest in lines if word == "request"]


def program(name: Literal["client", "machine", "server", "readbodies"]) -> Path:
    """Returns one of the executables, built anew when a source has changed."""
    go = install.conda("go", GO) / "bin/go"
    sources = [path.read_text() for path in sorted(SOURCES.rglob("*")) if path.is_file()]

    def build(folder: Path) -> None:
        env = {"CGO_ENABLED": "0", "GOROOT": "", "GOTOOLCHAIN": "local", "GOWORK": "off"}
        install.step([go, "build", "-buildvcs=false", "-o", folder, "./..."], SOURCES, env)

    return install.cached("go-programs", [GO, *sources], build) / name
