"""Tours server-everything with the official Python client, presenting TOKEN.

Arguments: the connection mode, the calls as JSON, and the URLs. Each URL gets a report.
"""

import asyncio
import json
import os
import sys
from typing import Any

import httpx2
from mcp import Client, types
from mcp.client.streamable_http import streamable_http_client


async def tour(mode: str, calls: dict[str, Any], url: str) -> dict[str, Any]:
    seen: dict[str, Any] = {}

    async def sample(_context: object, params: Any) -> Any:
        seen["asked"].append([plain(each) for each in params.messages])
        text = types.TextContent(type="text", text="Hello ✓")
        return types.CreateMessageResult(role="assistant", model="stand-in", content=text)

    async def elicit(_context: object, params: Any) -> Any:
        seen["asked"].append(params.requested_schema)
        return types.ElicitResult(action="accept", content={"name": "Ada"})

    async def note(progress: float, total: float | None, _message: str | None) -> None:
        seen["progress"].append([progress, total])

    headers = {"Authorization": f"Bearer {os.environ['TOKEN']}"}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=120) as http,
        Client(
            streamable_http_client(url, http_client=http),
            mode=mode,
            sampling_callback=sample,
            elicitation_callback=elicit,
        ) as client,
    ):
        document = "demo://resource/static/document/features.md"
        report = {
            "revision": client.protocol_version,
            "tools": [plain(each) for each in (await client.list_tools()).tools],
            "prompt": plain(await client.get_prompt("args-prompt", {"city": "Oslo"})),
            "resource": plain(await client.read_resource(document)),
            "calls": {},
        }
        for name, arguments in calls.items():
            seen = report["calls"][name] = {"progress": [], "asked": []}
            seen["result"] = plain(await client.call_tool(name, arguments, progress_callback=note))
    return report


def plain(model: Any) -> Any:
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)


async def main(mode: str, calls: str, *urls: str) -> None:
    for url in urls:
        print("report", json.dumps(await tour(mode, json.loads(calls), url)))


asyncio.run(main(*sys.argv[1:]))
