"""Records replies of real servers, which the backend then serves. Nothing of them is kept."""

import json
import subprocess
from pathlib import Path

import npm
import stdio
from stage import Stage

NOTION = "@notionhq/notion-mcp-server@2.5.2"
PLAYWRIGHT = "@playwright/mcp@0.0.88"
FILESYSTEM = "@modelcontextprotocol/server-filesystem@2026.8.31"


def record(stage: Stage) -> None:
    """Two lists of tools, and the result of reading a file of source code. None of them needs the network."""
    filesystem = npm.install(FILESYSTEM)
    script = filesystem / "dist/index.js"
    read: dict[str, object] = {"name": "read_text_file", "arguments": {"path": str(script)}}
    replies = {
        "notion": ask([npm.install(NOTION) / "bin/cli.mjs"], "tools/list", {}),
        "playwright": ask([npm.install(PLAYWRIGHT) / "cli.js"], "tools/list", {}),
        "filesystem": ask([script, filesystem], "tools/call", read),
    }
    for name, reply in replies.items():
        stage.write_event(name, reply)


def ask(script: list[Path], method: str, params: dict[str, object]) -> str:
    pipe = subprocess.PIPE
    with subprocess.Popen(["node", *script], stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as server:
        reply = stdio.speak_to(server)(stdio.request(method, params)).decode().strip()
        server.kill()
    if "result" not in json.loads(reply):
        raise SystemExit(f"{script[0]} did not answer {method}: {reply[:500]}")
    return reply
