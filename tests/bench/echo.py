"""A stdio MCP server that does next to nothing: each call gets its own `query` back."""

import json
import sys

for request in map(json.loads, sys.stdin):
    if "id" not in request:
        continue
    params = request["params"]
    if request["method"] == "initialize":
        server = {"name": "echo", "version": "1"}
        result = {"protocolVersion": params["protocolVersion"], "capabilities": {"tools": {}}, "serverInfo": server}
    else:
        result = {"content": [{"type": "text", "text": params["arguments"]["query"]}]}
    print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
