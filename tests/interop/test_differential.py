"""Node, Python and Go read every admitted body as the gateway did. See tests/ROBUSTNESS.md.

The gateway shows its reading of the method and tool in the audit trail. It shows its reading of
the arguments' keys through one route for each key, whose guard refuses that key alone.
"""

import json
import os
from base64 import b64encode
from collections import Counter
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from support import go_sdk, install, process
from support.bodies import KEYS, bodies
from support.gateway import SEATS
from support.load import FULL

SEED = int(os.environ.get("SEATGATE_SEED", "1"))
COUNT = 20_000 if FULL else 1000
GUARDED = {
    *("userId", "agentId", "agentIdentityNodeId", "githubLogin"),
    *("from", "sender", "authorLogin", "agent.authorLogin"),
}


class Recorder(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.server.bodies.append(self.rfile.read(int(self.headers["content-length"])))
        self.wfile.write(b"HTTP/1.1 202 Accepted\r\ncontent-length: 0\r\n\r\n")


@pytest.fixture
def upstream():
    with ThreadingHTTPServer(("127.0.0.1", 0), Recorder) as server:
        server.bodies = []
        Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_node_python_and_go_see_what_the_gateway_saw(gateway, upstream, tmp_path):
    def route(path):
        return f'[[route]]\npath = "{path}"\nupstream = "http://127.0.0.1:{upstream.server_port}"\n'

    probes = [route(f"/{n}") + f'guard.keys = ["{key}"]' for n, key in enumerate(KEYS)]
    gateway.configure(route("/mcp"), *probes, SEATS, '[audit]\npath = "audit.jsonl"')
    token = gateway.mint("alice")["alice"]
    headers = {"authorization": f"Bearer {token}", "content-type": "application/json"}
    gateway.start()

    outcomes, readable = Counter(), []
    with closing(HTTPConnection("127.0.0.1", gateway.port, timeout=process.PATIENCE)) as connection:

        def refusal(path, body):
            upstream.bodies.clear()
            connection.request("POST", path, body, headers)
            with connection.getresponse() as response:
                response.read()
            reason = response.getheader("x-seatgate-reason")
            assert upstream.bodies == ([] if reason else [body])
            return reason

        for body in bodies(SEED, COUNT):
            reason = refusal("/mcp", body)
            outcomes[reason or "admitted"] += 1
            if reason != "malformed-message":
                seen = {key for n, key in enumerate(KEYS) if refusal(f"/{n}", body)}
                readable.append((body, reason, seen))
    assert gateway.stop() == 0
    print(f"\nseed {SEED}: {dict(outcomes)}")
    assert set(outcomes) == {"admitted", "identity-spoof", "malformed-message"}
    assert min(outcomes.values()) > COUNT / 10

    trail = map(json.loads, lines((gateway.directory / "audit.jsonl").read_text()))
    calls = (line for line in trail if "event" not in line and line["route"] == "/mcp")
    ours = [line for line in calls if line["reason"] != "malformed-message"]
    stdin = "\n".join(b64encode(body).decode() for body, _, _ in readable)
    node = process.run([install.node(), install.SCRIPTS / "read_bodies.mjs"], tmp_path, stdin=stdin)
    nodes = map(json.loads, lines(node.stdout))
    go = process.run([go_sdk.program("readbodies")], tmp_path, stdin=stdin)
    gos, folded = map(json.loads, lines(go.stdout)), 0

    for (body, reason, seen), our, node, go in zip(readable, ours, nodes, gos, strict=True):
        method, tool, arguments = read(body)
        for reader in (our, node, go["map"], go["struct"]):
            assert (reader["method"], reader["tool"]) == (method, tool), body
        assert sorted(node["keys"]) == sorted(go["map"]["keys"]) == sorted(arguments), body
        fields = set(go["struct"]["keys"])
        assert fields <= seen and (reason or GUARDED.isdisjoint(fields)), body
        folded += any(key not in arguments and "." not in key for key in fields)
        arguments, is_certain = with_strings_decoded(arguments)
        # JavaScript knows one spelling of `__proto__`. The guard may see through the others too.
        least, most = (set(paths(arguments, spelling)) for spelling in (str, fold))
        for keys, refused in [(GUARDED, reason), *(([key], key in seen) for key in KEYS)]:
            if refused:
                assert not is_certain or not most.isdisjoint(map(fold, keys)), body
            else:
                assert least.isdisjoint(map(fold, keys)), body
        assert reason or GUARDED.isdisjoint([*node["keys"], *node["inherited"]]), body
    assert folded, "no field of Go's struct took a key in another case"


def lines(text):
    """JSON may hold the other characters at which `splitlines` would split."""
    return text.rstrip("\n").split("\n")


def read(body):
    message = json.loads(body)
    if message.get("method") != "tools/call":
        return message.get("method"), None, {}
    return "tools/call", message["params"]["name"], message["params"].get("arguments") or {}


def with_strings_decoded(arguments):
    """As the Python SDK does. The guard is free to refuse what only looks like JSON."""
    decoded, is_certain = dict(arguments), True
    for key, value in arguments.items():
        if fold(key) == "agent" and isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
            try:
                decoded[key] = json.loads(value)
            except ValueError:
                is_certain = False
    return decoded, is_certain


def paths(value, spelling, above=""):
    """The dotted keys in a value, where arrays and `__proto__` are no level."""
    for element in value if isinstance(value, list) else []:
        yield from paths(element, spelling, above)
    for key, member in value.items() if isinstance(value, dict) else []:
        if spelling(key) == "__proto__":
            yield from paths(member, spelling, above)
        else:
            yield above + fold(key)
            yield from paths(member, spelling, f"{above}{fold(key)}.")


def fold(key):
    return key.partition("\0")[0].replace("\u0130", "i").replace("\u0131", "i").casefold()
