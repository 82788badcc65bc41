"""The real Memory Core (npm `neo.mjs`), set up to trust the identity header of a proxy."""

import tarfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import pytest

from support import install
from support.mcp_client import McpClient
from support.process import Process, answers, free_port, listening

PACKAGE = "neo.mjs@13.1.0"
#: What the server imports. The package names them only among its many development dependencies.
DEPENDENCIES = [
    "@google/generative-ai@0.24.1",
    "@modelcontextprotocol/sdk@1.32.3",
    "acorn@8.19.2",
    "better-sqlite3@12.11.1",
    "chromadb@3.5.0",
    "commander@15.1.0",
    "dotenv@17.4.2",
    "fast-glob@3.3.3",
    "fs-extra@11.4.1",
    "gray-matter@4.0.3",
    "js-yaml@5.6.1",
    "semver@7.8.6",
    "ws@8.23.4",
    "zod@4.6.7",
]
CHROMA = "chromadb==1.5.9"


class MemoryCore(Process):
    """Memory Core at `url`, with its graph in `database`. `restart` keeps the data.

    `env` adds settings, such as `NEO_MAILBOX_DEFAULT_REPLY_POLICY` or
    `NEO_MEMORY_SHARING_DEFAULT_POLICY`. Mailbox and permission tools work as it is; memory tools
    need `with_memories`.
    """

    #: The server's folder in the package, which is also the name of its profile.
    PROFILE = "memory-core"

    def __init__(self, directory: Path, env: Mapping[str, str] | None = None) -> None:
        self.port, self.chroma_port, self.embedding_port = free_port(), free_port(), free_port()
        self.url = f"http://127.0.0.1:{self.port}/mcp"
        self.database = directory / "graph.sqlite"
        settings = {
            "NEO_TRANSPORT": "sse",
            "MCP_HTTP_PORT": str(self.port),
            "NEO_AUTH_TRUST_PROXY_IDENTITY": "true",
            "NEO_AUTH_AUTO_PROVISION_IDENTITY_SOURCES": "proxy-header",
            "NEO_MEMORY_DB_PATH": str(self.database),
            "NEO_MEMORY_WAL_DIR": str(directory / "wal"),
            "NEO_AI_DAEMON_DIR": str(directory / "wake"),
            "NEO_MEMORY_WAL_IN_PROCESS_DRAIN": "true",
            "NEO_MESSAGE_WAL_IN_PROCESS_DRAIN": "true",
            # Each service it may call gets a port of ours, lest it reach one of the developer's.
            "NEO_NL_AUTO_CONNECT": "false",
            "NEO_NL_PORT": str(free_port()),
            "NEO_CHROMA_HOST": "127.0.0.1",
            "NEO_CHROMA_PORT": str(self.chroma_port),
            "NEO_OPENAI_COMPATIBLE_HOST": f"http://127.0.0.1:{self.embedding_port}",
            "NEO_OLLAMA_HOST": f"http://127.0.0.1:{self.embedding_port}",
        }
        preload = install.SCRIPTS / "listen_on_loopback.mjs"
        super().__init__(
            self.PROFILE,
            [install.node(), "--import", preload, f"ai/mcp/server/{self.PROFILE}/mcp-server.mjs"],
            directory,
            cwd=package(),
            env={**settings, **(env or {})},
            ready=lambda: listening(self.port),
        )

    def route(self, path: str = "/mcp") -> str:
        """Returns the gateway's `[[route]]` for this server."""
        return f'[[route]]\npath = "{path}"\nupstream = "{self.url}"\nprofile = "{self.PROFILE}"\n'

    def direct(self, user: str) -> McpClient:
        """Opens a session as `user` without the gateway, to see what the server really holds."""
        return McpClient(self.url, headers={"X-Preferred-Username": user}).connect()


class KnowledgeBase(MemoryCore):
    """The package's other server, which takes the same settings. It needs `with_memories`."""

    PROFILE = "knowledge-base"


@contextmanager
def with_memories(
    directory: Path, env: Mapping[str, str] | None = None, kind: type[MemoryCore] = MemoryCore
) -> Iterator[MemoryCore]:
    """Runs the server with the real Chroma and the package's own stand-in embedding server."""
    core = kind(directory, env)
    # The server is the package's native module. Its many dependencies serve only the client.
    python = install.pip("chroma", "--no-deps", CHROMA) / "bin/python"
    main = "import sys, chromadb_rust_bindings as chroma; chroma.cli(sys.argv)"
    argv: list[str | Path] = [python, "-c", main]
    argv += ["run", "--host", "127.0.0.1", "--port", str(core.chroma_port), "--path", "chroma"]
    chroma = Process(
        "chroma",
        argv,
        directory,
        env={"ANONYMIZED_TELEMETRY": "False"},
        ready=lambda: answers(f"http://127.0.0.1:{core.chroma_port}/api/v2/heartbeat"),
    )
    embeddings = Process(
        "embeddings",
        [install.node(), package() / "ai/deploy/mock-openai-embedding-server.mjs"],
        directory,
        env={
            "NEO_TEST_EMBEDDING_HOST": "127.0.0.1",
            "NEO_TEST_EMBEDDING_PORT": str(core.embedding_port),
        },
        ready=lambda: listening(core.embedding_port),
    )
    with chroma, embeddings, core:
        yield core


def package() -> Path:
    """Returns the folder of the unpacked package, ready to run."""
    install.node()
    return install.cached("memory-core", [install.NODE, PACKAGE, *DEPENDENCIES], _build) / "package"


@pytest.fixture(scope="module")
def memory_core(tmp_path_factory: pytest.TempPathFactory) -> Iterator[MemoryCore]:
    """A Memory Core with default policies, shared by the tests of one file."""
    with MemoryCore(tmp_path_factory.mktemp("memory-core")) as server:
        yield server


def _build(folder: Path) -> None:
    install.npm_install(folder, DEPENDENCIES)
    install.node_step(["npm", "pack", "--silent", PACKAGE], folder)
    (archive,) = folder.glob("*.tgz")
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="data")
    archive.unlink()

    # Node's own headers spare a download, and SQLite compiles several times faster unoptimised.
    prefix = install.node().parent.parent
    gyp = prefix / "lib/node_modules/npm/node_modules/node-gyp/bin/node-gyp.js"
    install.node_step(
        ["node", gyp, "rebuild", "--release", "--jobs=max", f"--nodedir={prefix}"],
        folder / "node_modules/better-sqlite3",
        {"CFLAGS": "-O0", "CXXFLAGS": "-O0"},
    )
    install.node_step(["node", "ai/scripts/setup/initServerConfigs.mjs"], folder / "package")
