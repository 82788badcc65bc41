"""The official conformance suite, run directly and through the gateway, check by check."""

import json
import re
from collections import Counter
from pathlib import Path
from textwrap import dedent

import pytest

from support import install, process
from support.gateway import SEATS, Gateway
from support.process import Process, free_port, listening
from support.python_sdk import EverythingServer

PACKAGE = "@modelcontextprotocol/conformance@0.2.0-alpha.12"

#: The seat that the suite calls as.
SEAT = "conformance"
#: How many checks the pinned server passes directly. The rest need the tasks extension.
PASSING = 207
#: A check that the server fails and the gateway passes, as it refuses unknown task ids itself.
GAINED = "tasks-dispatch-and-envelope/sep-2663-tasks-get-invalid-task-id-32602#1"

#: Each check's status and error message, by scenario and check id.
Checks = dict[str, tuple[str, str]]


def assert_conforms(
    gateway: Gateway, direct: Checks, *, top: str = "", route: str = "", tables: str = ""
) -> None:
    """Fails unless each check but `GAINED` ends through `gateway` as it does in `direct`.

    The gateway is configured here with one seat and one route to a new everything-server. `top`
    adds top-level keys, `route` adds keys and tables of that route, and `tables` adds other
    tables; it directly follows `[seats]`.
    """
    server = EverythingServer(gateway.directory / "server")
    with server:
        routes = f'[[route]]\npath = "/mcp"\nupstream = "{server.url}"\n{dedent(route)}'
        through = checks_through(gateway, routes, top=top, tables=tables)
    found = differences({**direct, GAINED: ("SUCCESS", "")}, through)
    assert not found, "\n".join(["These checks end differently through the gateway:", *found])


def checks_through(
    gateway: Gateway, route: str, *, top: str = "", tables: str = "", modern_seat: str = SEAT
) -> Checks:
    """Starts `gateway` with `route`, whose path is `/mcp`, and runs the suite as the seat `SEAT`.

    Requests of revision 2026-07-28 come from `modern_seat`.
    """
    hop_port = free_port()
    # One scenario sends the address that it called as `Origin`, and expects success.
    gateway.configure(f'public_url = "http://127.0.0.1:{hop_port}"', top, route, SEATS, tables)
    tokens = gateway.mint(*{SEAT, modern_seat})
    gateway.start()
    with bearer_hop(gateway.directory, hop_port, gateway.port, tokens[SEAT], tokens[modern_seat]):
        return run_suite(f"http://127.0.0.1:{hop_port}/mcp", gateway.directory / "suite")


def differences(direct: Checks, through: Checks) -> list[str]:
    """Describes each check whose status differs, or that only one run has."""
    absent = ("ABSENT", "")
    pairs = {key: (direct.get(key, absent), through.get(key, absent)) for key in direct | through}
    return [
        f"{key}: directly {expected}, through the gateway {got}"
        for key, (expected, got) in sorted(pairs.items())
        if expected[0] != got[0]
    ]


def run_suite(url: str, directory: Path) -> Checks:
    """Runs every server scenario against `url`."""
    directory.mkdir(parents=True)
    suite = install.npm("conformance", PACKAGE) / "node_modules/.bin/conformance"
    arguments = ["server", "--url", url, "--suite", "all", "--output-dir", "results"]
    # It exits with 1 when any check fails, and some do even directly.
    done = process.run([install.node(), suite, *arguments], directory, check=False, timeout=600)

    checks: Checks = {}
    for file in directory.glob("results/*/checks.json"):
        scenario = re.sub(r"^server-|-\d{4}-\d\d-\d\dT.*", "", file.parent.name)
        seen: Counter[str] = Counter()
        for check in json.loads(file.read_text()):
            seen[check["id"]] += 1
            key = f"{scenario}/{check['id']}#{seen[check['id']]}"
            checks[key] = (check["status"], check.get("errorMessage", ""))
    assert checks, f"the suite wrote no results:\n{done.stdout}{done.stderr}"
    return checks


def bearer_hop(
    directory: Path, port: int, target_port: int, token: str, modern_token: str
) -> Process:
    """Returns a streaming proxy between two loopback ports that adds a bearer token."""
    return Process(
        "bearer-hop",
        [install.node(), install.SCRIPTS / "bearer_hop.mjs"],
        directory,
        env={
            "PORT": str(port),
            "TARGET_PORT": str(target_port),
            "TOKEN": token,
            "MODERN_TOKEN": modern_token,
        },
        ready=lambda: listening(port),
    )


@pytest.fixture(scope="session")
def direct_checks(tmp_path_factory: pytest.TempPathFactory) -> Checks:
    """The suite's results without a gateway, to pass to `assert_conforms`."""
    directory = tmp_path_factory.mktemp("conformance")
    with EverythingServer(directory) as server:
        checks = run_suite(server.url, directory / "suite")
    # Two broken runs would also agree with each other.
    statuses = Counter(status for status, _ in checks.values())
    assert statuses["SUCCESS"] == PASSING, f"the direct run is not as pinned: {statuses}"
    return checks
