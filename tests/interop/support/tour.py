"""The official clients on a tour of `server-everything`, with progress, sampling and forms."""

import json
from pathlib import Path

from support import install, process, python_sdk
from support.mcp_client import Json
from support.official_clients import PACKAGES, OfficialClient

#: The tools that a client calls, in this order, with their arguments.
CALLS: Json = {
    "echo": {"message": "two\nlines ✓"},
    "get-structured-content": {"location": "Chicago"},
    "get-tiny-image": {},
    "get-sum": {"a": "no number", "b": 1},
    "trigger-long-running-operation": {"duration": 0.3, "steps": 3},
    "trigger-sampling-request": {"prompt": "Say hello"},
    "trigger-elicitation-request": {},
}


def tour(client: OfficialClient, directory: Path, token: str, *urls: str) -> list[Json]:
    """Returns what `client` saw at each URL.

    That is its `revision`, the `tools`, a `prompt` and a `resource`, and for each of `calls` its
    `result`, its `progress` and what the server `asked`.
    """
    command: list[str | Path]
    if client.sdk == "python":
        command = [python_sdk.python(), install.SCRIPTS / "touring_client.py"]
    else:
        packages = install.npm("typescript-clients", *PACKAGES)
        script = install.node_script(install.SCRIPTS / "touring_client.mjs", packages, directory)
        command = [*script, client.sdk.removeprefix("typescript-")]
    argv = [*command, client.mode, json.dumps(CALLS), *urls]
    output = process.run(argv, directory, env={"TOKEN": token}).stdout
    reports = (line for line in output.split("\n") if line.startswith("report "))
    return [json.loads(line.removeprefix("report ")) for line in reports]
