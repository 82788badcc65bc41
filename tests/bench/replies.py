"""Replies of the size and shape that real servers send. The backend serves each as an event stream."""

import json

PROSE = 'The second line of a file says "hello",\tand then it ends.\n'


def result(members: dict[str, object]) -> str:
    return json.dumps({"jsonrpc": "2.0", "id": 1, "result": members})


def prose(size: int) -> str:
    """Text with four escapes in each line."""
    return PROSE * (size // len(PROSE))


def tool(name: str) -> dict[str, object]:
    fields = {f"field_{index}": {"type": "string", "description": "What to look for."} for index in range(6)}
    return {"name": name, "description": PROSE * 3, "inputSchema": {"type": "object", "properties": fields}}


LARGE = {
    "list": result({"tools": [tool(f"tool_{index}") for index in range(100)]}),
    "result": result({"content": [{"type": "text", "text": prose(64 << 10)}]}),
}
#: The replies that `real.record` gets from real servers.
REAL = ["notion", "playwright", "filesystem"]
