"""The official Python client, which knows only a URL, and stays connected.

Arguments: the URL, and a port to take orders on. An order is a line with the name of a tool.
"""

import asyncio
import json
import sys

import httpx2
from mcp import Client
from mcp.client.oauth import BrowserAuth
from mcp.client.streamable_http import streamable_http_client


async def show(url: str) -> None:
    print("authorize", url, flush=True)


async def main(url: str, port: str) -> None:
    orders: asyncio.Queue[tuple[str, asyncio.StreamWriter]] = asyncio.Queue()

    async def take(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if tool := (await reader.readline()).decode().strip():
            await orders.put((tool, writer))

    await asyncio.start_server(take, "127.0.0.1", int(port))
    tool, writer = await orders.get()
    async with (
        httpx2.AsyncClient(auth=BrowserAuth("Python client", open_url=show), timeout=120) as http,
        Client(streamable_http_client(url, http_client=http), mode="auto") as client,
    ):
        while True:
            try:
                answer = (await client.call_tool(tool, {})).model_dump(mode="json", by_alias=True)
            except Exception as error:
                answer = {"exception": repr(error)}
            writer.write(json.dumps(answer).encode() + b"\n")
            writer.close()
            tool, writer = await orders.get()


asyncio.run(main(*sys.argv[1:]))
