"""The MCP project's reference servers on the TypeScript SDK."""

from pathlib import Path

from support import install
from support.process import Process, free_port, listening

VERSION = "2026.8.31"


class ReferenceServer(Process):
    """A server at `url`."""

    def __init__(
        self, name: str, argv: list[str | Path], directory: Path, port: int, path: str = "/mcp"
    ) -> None:
        self.url = f"http://127.0.0.1:{port}{path}"
        env = {"PORT": str(port)}
        super().__init__(name, argv, directory, env=env, ready=lambda: listening(port))

    def route(self, path: str = "/mcp") -> str:
        """Returns the gateway's `[[route]]` for this server; more keys may follow it."""
        return f'[[route]]\npath = "{path}"\nupstream = "{self.url}"\n'


def script(name: str) -> Path:
    """Returns the entry point of `server-<name>`."""
    package = f"@modelcontextprotocol/server-{name}"
    installed = install.npm(f"server-{name}", f"{package}@{VERSION}")
    return installed / "node_modules" / package / "dist/index.js"


def command(name: str) -> list[str | Path]:
    """Returns the command that runs `server-<name>` over stdio."""
    return [install.node(), script(name)]


def everything(directory: Path) -> ReferenceServer:
    """Returns `server-everything`, which has sessions, tasks and resumable streams."""
    return _everything(directory, "streamableHttp", "/mcp")


def everything_over_sse(directory: Path) -> ReferenceServer:
    """Returns `server-everything` on the transport of revision 2024-11-05."""
    return _everything(directory, "sse", "/sse")


def filesystem(directory: Path, root: Path) -> ReferenceServer:
    """Returns `server-filesystem` for the files below `root`."""
    port, bridge = free_port(), install.SCRIPTS / "stdio_over_http.mjs"
    argv: list[str | Path] = [install.node(), bridge, str(port), script("filesystem"), root]
    return ReferenceServer("server-filesystem", argv, directory, port)


def _everything(directory: Path, transport: str, path: str) -> ReferenceServer:
    loopback = ["--import", str(install.SCRIPTS / "listen_on_loopback.mjs")]
    argv: list[str | Path] = [install.node(), *loopback, script("everything"), transport]
    return ReferenceServer("server-everything", argv, directory, free_port(), path)
