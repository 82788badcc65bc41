"""When the sandbox stops a server, `doctor` and the log name the key that lets it run.

The errors are those that the real Node.js and Python print.
"""

import json
import socket
import sys
from pathlib import Path

import pytest

from support import install
from support.confinement import PUBLIC, NameServer, serving
from support.gateway import SEATS
from support.mcp_client import McpClient
from support.process import wait_until
from support.stdio_route import stdio_route

#: Each takes the step that a test puts in place of STEP, and then answers.
SERVERS = {
    "node": """
const fs = require("fs"), net = require("net"), dns = require("dns");
const readline = require("readline");
const answer = (line) => {
  const { id } = JSON.parse(line);
  if (id !== undefined) console.log(JSON.stringify({ jsonrpc: "2.0", id, result: RESULT }));
};
const serve = () => readline.createInterface({ input: process.stdin }).on("line", answer);
STEP
""",
    "python": """
import http.client, json, multiprocessing, os, socket, sys, urllib.request
STEP
for request in map(json.loads, sys.stdin):
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": RESULT}), flush=True)
""",
}
RESULT = {"protocolVersion": "2025-06-18", "capabilities": {}, "tools": []}
RESULT["serverInfo"] = {"name": "a", "version": "1"}
ELSEWHERE, DATABASE = "../elsewhere", 27017
TUNNEL = f"""
proxy = http.client.HTTPConnection(os.environ["HTTPS_PROXY"].removeprefix("http://"))
proxy.set_tunnel("db.example.com", {DATABASE})
proxy.connect()
"""
NONE, ANY, LISTED = {"network": "none"}, {"network": "any"}, {"network": ["db.example.com"]}
READ, WRITE, PORTS = {"read": [ELSEWHERE]}, {"write": [ELSEWHERE]}, {"ports": [DATABASE]}
#: The runtime, its step, the settings that stop it, words of the fix, and the settings that let it.
CASES = {
    "node reads": ("node", "fs.readFileSync(process.env.NOTE); serve()", {}, "`read`", READ),
    "node connects": ("node", f"net.connect({DATABASE}, '{PUBLIC}', serve)", {}, "`ports`", PORTS),
    "node listens": ("node", "net.createServer().listen(3003, serve)", {}, '"any"', ANY),
    "node looks up": (
        "node",
        "dns.promises.lookup('db.example.com').then(serve)",
        NONE,
        "`network`",
        {},
    ),
    "python writes": ("python", "open(os.environ['NOTE'], 'a')", {}, "`write`", WRITE),
    "python connects": (
        "python",
        f"socket.create_connection(('{PUBLIC}', {DATABASE}))",
        {},
        "`ports`",
        PORTS,
    ),
    "python listens": ("python", "socket.create_server(('', 3003))", {}, '"any"', ANY),
    "python locks": ("python", "multiprocessing.Lock()", {}, "/dev/shm", {"write": ["/dev/shm"]}),
    "python tunnels": ("python", TUNNEL, {"network": []}, "add it to `network`", LISTED),
    "python ignores the proxy": (
        "python",
        "socket.gethostbyname('db.example.com')",
        LISTED,
        '"https"',
        {},
    ),
}


@pytest.fixture(scope="module")
def runtimes():
    return {"node": [install.node(), "-e"], "python": [Path(sys.executable).resolve(), "-ISc"]}


def upstream_check(gateway):
    checks = json.loads(gateway.run("doctor", "--json", check=False).stdout)["checks"]
    (found,) = [check for check in checks if check["check"] == "upstream"]
    return found


@pytest.mark.parametrize("case", CASES)
def test_the_fix_names_the_key_that_lets_the_server_start(case, runtimes, user_gateway):
    runtime, step, closed, fix, opened = CASES[case]
    source = SERVERS[runtime].replace("STEP", step).replace("RESULT", json.dumps(RESULT))
    note = (user_gateway.directory / ELSEWHERE / "note").resolve()
    note.parent.mkdir()
    note.touch()
    command, env = [*runtimes[runtime], source], {"NOTE": str(note)}
    names = NameServer({"db.example.com": [PUBLIC]})
    with serving(names), socket.create_server((PUBLIC, DATABASE)):
        user_gateway.configure(stdio_route(command, env=env, **closed), SEATS)
        token = user_gateway.mint("alice")["alice"]
        assert fix in upstream_check(user_gateway)["fix"]

        user_gateway.start()
        McpClient(f"{user_gateway.url}/mcp", token).initialize()
        wait_until(lambda: fix in user_gateway.log().replace('\\"', '"'), "the fix to be logged")

        user_gateway.configure(stdio_route(command, env=env, **opened), SEATS)
        found = upstream_check(user_gateway)
        assert found["status"] == "ok", found
