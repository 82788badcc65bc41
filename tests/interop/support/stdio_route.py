"""Routes whose upstream is a process."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path


def stdio_route(
    command: Sequence[str | Path],
    *,
    path: str = "/mcp",
    keys: str = "",
    env: Mapping[str, str] | None = None,
    **process: object,
) -> str:
    """Returns a `[[route]]` with more `keys`. `env` and `process` fill its `[route.process]`."""
    lines = ["[[route]]", f'path = "{path}"', f"command = {json.dumps(list(map(str, command)))}"]
    lines += [keys, "[route.process]", *_pairs(process), "[route.process.env]", *_pairs(env or {})]
    return "\n".join(lines) + "\n"


def _pairs(table: Mapping[str, object]) -> list[str]:
    return [f"{key} = {json.dumps(value)}" for key, value in table.items()]
