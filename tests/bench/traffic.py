"""The load on a proxy: what is sent, a check that it is answered as it should be, and the programs that send it."""

import http.client
import json
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from stage import BODY, REPLY, Running, Stage

REVISION = "2025-11-25"
HELLO = {"protocolVersion": REVISION, "capabilities": {}, "clientInfo": {"name": "bench", "version": "1"}}
INITIALIZE = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": HELLO}).encode()
STREAMS_PER_CONNECTION = 8


@dataclass(frozen=True)
class Traffic:
    upstream: str
    body: bytes = BODY
    in_flight: int = 64
    #: The calls belong to a session, and the upstream answers each with an event stream.
    events: bool = False
    #: HTTP/2 over TLS 1.3 in place of plain HTTP/1.1. The upstream is reached as before.
    tls: bool = False
    secure_upstream: bool = False
    #: Each call has a connection of its own.
    closes: bool = False
    #: What the reply must contain.
    expects: str = REPLY


class Client:
    """Sends `traffic` to one proxy from core 1, with each of `tokens` in turn. One failed request ends the run."""

    def __init__(self, stage: Stage, proxy: Running, traffic: Traffic, tokens: list[str]) -> None:
        self.proxy, self._traffic, self._tokens = proxy, traffic, tokens
        self._stage, self._body = stage, stage.write("body.json", traffic.body)
        self._url = f"{'https' if traffic.tls else 'http'}://{proxy.address}/mcp"
        self._headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
        if traffic.events:
            session = self._call(INITIALIZE)[0].getheader("Mcp-Session-Id", "")
            self._headers |= {"Mcp-Session-Id": session, "MCP-Protocol-Version": REVISION}
        response, body = self._call(traffic.body)
        is_stream = response.getheader("Content-Type") == "text/event-stream"
        if response.status != 200 or traffic.expects not in body or (traffic.events and not is_stream):
            raise SystemExit(f"{stage.folder.name} did not pass the reply on: {response.status} {body[:500]}")

    def for_seconds(self, seconds: int, new_tokens: list[str] | None = None) -> int:
        """Full load, and the number of requests answered. Each of `new_tokens` is sent at most once."""
        if self._traffic.tls:
            connections = self._traffic.in_flight // STREAMS_PER_CONNECTION
            return self._h2load(f"-D{seconds}", f"-c{connections}", f"-m{STREAMS_PER_CONNECTION}")
        tokens = self._stage.write("tokens.txt", "\n".join(new_tokens or self._tokens))
        script = str(Path(__file__).with_name("load.lua"))
        wrk = ["wrk", "-t1", f"-c{self._traffic.in_flight}", f"-d{seconds}s", "--timeout", "30s", "-s", script]
        if self._traffic.closes:
            wrk += ["-H", "Connection: close"]
        output = self._run(wrk, "--", tokens, self._body, "once" if new_tokens else "again")
        return checked(self._stage.folder.name, *map(int, output.split("RESULT")[1].split()))

    def one_by_one(self, requests: int) -> None:
        """Exactly so many with the first token, on one connection."""
        self._h2load(f"-n{requests}", "-c1")

    def warm_up(self) -> None:
        """Fills the proxy's caches with every token, and its pool with connections to the upstream."""
        if len(self._tokens) == 1:
            self._h2load(f"-n{self._traffic.in_flight * 16}", f"-c{self._traffic.in_flight}")
            return
        # Each run of wrk begins with the first token.
        seconds = 1
        while self.for_seconds(seconds) < len(self._tokens) + self._traffic.in_flight:
            seconds *= 2

    def _call(self, body: bytes) -> tuple[http.client.HTTPResponse, str]:
        with self.proxy.connect() as connection:
            connection.request("POST", "/mcp", body, self._headers | {"Authorization": f"Bearer {self._tokens[0]}"})
            response = connection.getresponse()
            return response, response.read().decode()

    def _h2load(self, *options: str) -> int:
        protocol = "--tls13-ciphers=TLS_AES_128_GCM_SHA256" if self._traffic.tls else "--h1"
        token = f"Authorization: Bearer {self._tokens[0]}"
        output = self._run(["h2load", protocol, *options, "-d", self._body, "-H", token])
        if self._traffic.tls and not ("Application protocol: h2" in output and "TLSv1.3" in output):
            raise SystemExit(f"{self._stage.folder.name} did not speak HTTP/2 over TLS 1.3:\n{output}")
        return answered_by_h2load(self._stage.folder.name, output)

    def _run(self, program: list[str], *after_url: str) -> str:
        headers = [part for name, value in self._headers.items() for part in ("-H", f"{name}: {value}")]
        command = ["taskset", "-c", "1", *program, *headers, self._url, *after_url]
        return subprocess.check_output(command, text=True, timeout=600)


def answered_by_h2load(name: str, output: str) -> int:
    """The number of requests that h2load's `output` reports as answered."""
    return checked(name, *map(int, re.findall(r"(\d+) succeeded, (\d+) failed", output)[0]))


def checked(name: str, requests: int, failed: int) -> int:
    if failed or not requests:
        raise SystemExit(f"{name}: {failed} requests failed under load, of {requests}")
    return requests
