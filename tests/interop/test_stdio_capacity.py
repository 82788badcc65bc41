"""Many callers share a bounded number of real stdio servers, and keep their sessions and data.

With `-s`, the tests print the figures of the section on sizing in docs/stdio-servers.md.
"""

import json
import os
import re
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from support import install, reference_servers
from support.gateway import SEATS, Gateway
from support.mcp_client import LEGACY, McpClient
from support.memory import MIB, PeakMemory, descendants, memory_of
from support.process import PATIENCE, free_port, wait_until
from support.stdio_route import stdio_route

README = Path(__file__).parents[2] / "README.md"
MEMORY_FILE = {"MEMORY_FILE_PATH": "{home}/memory.jsonl"}


def sqlite_server():
    # It does not start on version 2 of the SDK.
    venv = install.pip("sqlite-server", "mcp-server-sqlite==2025.4.25", "mcp==1.30.0")
    return venv / "bin/mcp-server-sqlite"


def memory_route():
    return stdio_route(reference_servers.command("memory"), env=MEMORY_FILE, home="homes")


def start(gateway, count, *parts, wrapper=()):
    """Starts `gateway` with `count` seats. Returns their clients, and a reader of its metrics.

    `wrapper` is a command that runs the gateway.
    """
    admin = f"127.0.0.1:{free_port()}"
    gateway.configure(f'admin_listen = "{admin}"', *parts, SEATS)
    tokens = gateway.mint(*(f"user{number}" for number in range(count)))
    gateway.argv = [*wrapper, *gateway.argv]
    gateway.start()

    def metric(name):
        text = httpx.get(f"http://{admin}/metrics", timeout=PATIENCE, trust_env=False).text
        values = re.findall(rf"^seatgate_{re.escape(name)}(?:{{.*}})? (\d+)$", text, re.MULTILINE)
        assert values, f"there is no {name}"
        return sum(map(int, values))

    return [McpClient(f"{gateway.url}/mcp", token) for token in tokens.values()], metric


def in_namespaces(flags, setup=":"):
    """Returns a wrapper that enters new namespaces, and first runs the shell command `setup`."""
    unshare = ["unshare", "--user", "--map-root-user", *flags]
    return [*unshare, "sh", "-ec", f'{setup}; exec "$@"', "sh"]


def remember(client, name):
    entity = {"name": name, "entityType": "note", "observations": []}
    client.data("create_entities", {"entities": [entity]})


def remembered(client):
    return [entity["name"] for entity in client.data("read_graph")["entities"]]


def failures(metric):
    causes = ["crashed", "start-failed", "out-of-memory"]
    return [metric(f'process_stops_total{{route="/mcp",cause="{cause}"}}') for cause in causes]


def test_200_callers_use_one_node_server_in_turn_within_1_gib(gateway):
    limits = '[limits]\nprocess_memory = "896MiB"'
    clients, metric = start(gateway, 200, memory_route(), limits)
    with PeakMemory(gateway.pid) as peak:
        for number, client in enumerate(clients):
            remember(client.connect(), f"note {number}")
        # A notification needs a live session, but does not cost the start of a process.
        for client in clients:
            reply = client.post({"jsonrpc": "2.0", "method": "notifications/initialized"})
            assert reply.status_code == 202
        # Every tenth caller works on in the same session, although its process is long gone.
        for number in range(0, 200, 10):
            assert remembered(clients[number]) == [f"note {number}"]

    starts, running = metric("process_starts_total"), metric("processes")
    print(f"\n200 callers: peak {peak.bytes // MIB} MiB, {running} processes, {starts} starts")
    assert 512 * MIB < peak.bytes < 1024 * MIB
    assert starts > 210 and failures(metric) == [0, 0, 0]


def test_64_node_servers_stay_within_the_memory_limit_of_the_charts_cgroup(tmp_path):
    # The limit is only shown to the gateway, so that the test needs no right to make a cgroup.
    limits = f"echo {512 * MIB} | tee memory.max > memory/memory.limit_in_bytes"
    setup = f"mount -t tmpfs none /sys/fs/cgroup; (cd /sys/fs/cgroup; mkdir memory; {limits})"
    gateway = Gateway(tmp_path / "gateway")
    wrapper = in_namespaces(["--mount"], setup)
    try:
        clients, metric = start(gateway, 64, memory_route(), wrapper=wrapper)
        with PeakMemory(gateway.pid) as peak, ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda client: remember(client.connect(), "note"), clients))
            assert remembered(clients[0]) == ["note"]
        print(f"\n64 callers: peak {peak.bytes // MIB} MiB, {metric('processes')} processes")
        assert peak.bytes < 512 * MIB
        assert metric("process_memory_limit_bytes") <= 384 * MIB
        assert failures(metric) == [0, 0, 0]
    finally:
        gateway.kill()


@pytest.mark.parametrize("name", ["server-memory", "server-filesystem", "mcp-server-sqlite"])
def test_the_gateway_counts_about_the_memory_that_servers_take(gateway, name):
    commands = {
        "server-memory": lambda: reference_servers.command("memory"),
        "server-filesystem": lambda: [*reference_servers.command("filesystem"), "."],
        "mcp-server-sqlite": lambda: [sqlite_server()],
    }
    clients, metric = start(gateway, 8, stdio_route(commands[name]()))
    seconds = []
    for client in clients:
        began = time.monotonic()
        client.connect()
        seconds.append(time.monotonic() - began)

    def agrees():
        real = sum(map(memory_of, descendants(gateway.pid)))
        return 0.8 < metric("process_memory_bytes") / real < 1.25

    wait_until(agrees, "the gateway's count to be near the kernel's")
    each = metric("process_memory_bytes") / len(clients) / MIB
    print(f"\n{name}: {each:.0f} MiB each, and a start takes {statistics.median(seconds):.2f} s")


def test_as_process_1_the_gateway_reaps_what_servers_leave_behind(tmp_path):
    gateway = Gateway(tmp_path / "gateway")
    wrapper = in_namespaces(["--pid", "--fork", "--kill-child", "--mount-proc"])
    leave_a_child = ["sh", "-c", '(sleep 600 &); exec "$@"', "sh"]
    route = stdio_route([*leave_a_child, *reference_servers.command("memory")], idle="1s")
    try:
        clients, _ = start(gateway, 3, route, wrapper=wrapper)
        for client in clients:
            assert remembered(client.connect()) == []
        # The gateway itself is left, and the process that ends its servers if it is killed.
        wait_until(lambda: len(descendants(gateway.pid)) == 2, "all else to be gone")
    finally:
        gateway.kill()


def test_the_readmes_example_keeps_every_write_from_two_sessions_of_one_person(gateway):
    example = README.read_text().split("### A stdio server for a team")[1]
    route = example[example.index("[[route]]") : example.index("[gitlab]")]
    gateway.env["PATH"] = f"{sqlite_server().parent}{os.pathsep}{os.environ['PATH']}"
    (first,), metric = start(gateway, 1, route)
    sessions = [first.connect(), McpClient(first.url, first.token).connect()]
    first.call("create_table", {"query": "CREATE TABLE notes (number)"})

    def write(number):
        query = {"query": f"INSERT INTO notes VALUES ({number})"}
        reply = sessions[number % 2].call("write_query", query)
        assert reply["content"][0]["text"] == "[{'affected_rows': 1}]"

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(write, range(80)))
    count = first.call("read_query", {"query": "SELECT count(DISTINCT number) AS n FROM notes"})
    assert count["content"][0]["text"] == "[{'n': 80}]"
    assert metric("process_starts_total") == 1


def test_a_root_that_a_client_announces_does_not_widen_the_filesystem_server(gateway, tmp_path):
    share, private = tmp_path / "share", tmp_path / "private"
    for folder in [share, private]:
        folder.mkdir()
        (folder / "note").write_text(f"the {folder.name} note")
    # With the sandbox off, only the withheld roots stand in the way.
    command = [*reference_servers.command("filesystem"), share]
    (bob,), _ = start(gateway, 1, stdio_route(command, sandbox="off"))
    hello = {"protocolVersion": LEGACY, "clientInfo": {"name": "editor", "version": "1"}}
    reply = bob.request("initialize", {**hello, "capabilities": {"roots": {"listChanged": True}}})
    bob.session = reply.headers["mcp-session-id"]

    roots = {"roots": [{"uri": private.as_uri()}]}
    for number, method in enumerate(["initialized", "roots/list_changed"]):
        bob.post({"jsonrpc": "2.0", "method": f"notifications/{method}"})
        bob.request("ping")
        bob.post({"jsonrpc": "2.0", "id": number, "result": roots})
    assert "the share note" in json.dumps(bob.call("read_text_file", {"path": f"{share}/note"}))
    assert bob.call("read_text_file", {"path": f"{private}/note"})["isError"]
