"""A stdio MCP server on the official Python SDK that acts at the Gitea whose URL it is given."""

import json
import os
import sys
from typing import Any
from urllib.request import Request, urlopen

from mcp.server.mcpserver import MCPServer

server = MCPServer("gitea")


@server.tool()
def account() -> dict[str, Any]:
    """Returns the login of the token in GITEA_TOKEN, and that token."""
    token = os.environ["GITEA_TOKEN"]
    request = Request(f"{sys.argv[1]}/api/v1/user", headers={"Authorization": f"Bearer {token}"})
    with urlopen(request, timeout=60) as reply:
        return {"login": json.load(reply)["login"], "token": token}


server.run(transport="stdio")
