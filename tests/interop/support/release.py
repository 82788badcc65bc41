"""A release of the chart in the real cluster, as its operator and its callers reach it."""

import json
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import httpx

from support import docs
from support.browser import Form
from support.cluster import PATIENCE, Cluster, Json
from support.mcp_client import LEGACY, McpClient
from support.process import wait_until

REGISTRY = "registry.example.com/team"
PUBLIC_HOST = "mcp.example.com"


class Release:
    """The release `name`. Its scripts call it `mcp`, as docs/deploy.md does."""

    def __init__(self, cluster: Cluster, name: str) -> None:
        self.cluster = cluster
        self.name = name

    def shell(self, script: str, check: bool = True) -> subprocess.CompletedProcess[str]:
        """Runs a script that may use what the page has defined: its variables, `gw` and `put`."""
        gw = docs.steps("deploy.md", "## Operating")[0].splitlines()[0]
        put = docs.steps("deploy.md", "### Updating the Secret")[0].rpartition("put $")[0]
        script = f"REGISTRY={REGISTRY} SEATS=~/seatgate-seats\n{gw}\n{put}\n{script}"
        for place in ["deploy/mcp ", "upgrade mcp ", "instance=mcp "]:
            script = script.replace(place, place.replace("mcp", self.name))
        return self.cluster.shell(script, check)

    def upgrade(self, values: Json, check: bool = True) -> subprocess.CompletedProcess[str]:
        """Changes some values, and waits until Helm is done."""
        (self.cluster.home / "change.json").write_text(json.dumps(values))
        command = "helm -n mcp upgrade mcp deploy/helm/seatgate --reuse-values -f ~/change.json"
        return self.shell(f"{command} --wait", check)

    def deliver(self) -> None:
        """Has the kubelet update the pods' Secrets and ConfigMaps now, and not within a minute."""
        self.shell(f"kubectl -n mcp annotate pods -l {self._selector} --overwrite at={time.time()}")

    def pods(self) -> list[Json]:
        """Returns the Deployment's pods, with those that are stopping."""
        found: list[Json] = self.cluster.get("-nmcp", "pods", "-l", self._selector)["items"]
        return found

    def replace_pods(self) -> None:
        """Restarts the Deployment, and waits until the new pods are ready."""
        self.shell("kubectl -n mcp rollout restart deploy/mcp \n")
        self.shell("kubectl -n mcp rollout status deploy/mcp \n")

    def client(self, token: str | None, path: str = "/mcp") -> McpClient:
        """Returns a caller of the Service, once kube-proxy has a ready pod for it."""
        address = self.cluster.get("-nmcp", f"service/{self.name}")["spec"]["clusterIP"]
        host = {"Host": f"{self.name}.mcp.svc:8080"}
        wait_until(lambda: _is_ready(f"http://{address}:8080/readyz"), "the Service", PATIENCE)
        return McpClient(f"http://{address}:8080{path}", token, headers=host)

    @property
    def _selector(self) -> str:
        return f"app.kubernetes.io/name=seatgate,app.kubernetes.io/instance={self.name}"


class Outside(httpx.HTTPTransport):
    """Resolves the public host to Traefik, as DNS would."""

    def __init__(self) -> None:
        super().__init__(verify=False)

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        url = request.url
        if url.host == PUBLIC_HOST:
            url = url.copy_with(host="127.0.0.1")
        moved = httpx.Request(request.method, url, headers=request.headers, stream=request.stream)
        moved.extensions = request.extensions
        return super().handle_request(moved)


def browse(browser: httpx.Client, url: str, user: str, until: str) -> str:
    """Signs in and agrees on every page, and returns the first address that begins with `until`."""
    typed = {"login": f"id-{user}", "password": "any"}
    page = browser.get(url, headers={"Accept": "text/html"})
    for _ in range(20):
        if page.next_request:
            if str(page.next_request.url).startswith(until):
                return str(page.next_request.url)
            page = browser.send(page.next_request)
            continue
        form = Form(page.text)
        assert page.is_success and form.action is not None, f"{page.url}: {page.text}"
        fields = {name: typed.get(name, value or "") for name, value in form.fields.items()}
        origin = {"Origin": f"https://{page.url.netloc.decode()}"}
        page = browser.post(
            page.url.join(form.action), data={**fields, "decision": "allow"}, headers=origin
        )
    raise AssertionError(f"signing in never ended; the last page was {page.text}")


@contextmanager
def load(callers: Sequence[McpClient]) -> Iterator[Counter[str]]:
    """Keeps calls in flight on kept-alive connections, and counts them by pod or by failure.

    Each caller has four connections, with two-second calls or short ones and pauses between.
    Nothing is tried twice.
    """
    outcomes: Counter[str] = Counter()
    counting, done = threading.Lock(), threading.Event()
    deadline = time.monotonic() + 3 * PATIENCE

    def repeat(caller: McpClient, seconds: int, pause: float) -> None:
        headers = {**caller.headers, "Authorization": f"Bearer {caller.token}"}
        headers |= {"Accept": "application/json, text/event-stream", "MCP-Protocol-Version": LEGACY}
        params = {"name": "wait", "arguments": {"seconds": seconds}}
        call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        with httpx.Client(transport=Outside(), headers=headers, timeout=PATIENCE) as connection:
            while not done.wait(pause) and time.monotonic() < deadline:
                try:
                    reply = connection.post(caller.url, json=call)
                    outcome = f"lost: {reply.status_code} {reply.text}"
                    if '"pod"' in reply.text:
                        outcome = reply.json()["result"]["structuredContent"]["pod"]
                except httpx.HTTPError as error:
                    outcome = f"lost: {error!r}"
                with counting:
                    outcomes[outcome] += 1

    threads = [
        threading.Thread(target=repeat, args=(caller, seconds, pause))
        for caller in callers
        for seconds, pause in [(2, 0.0), (2, 0.1), (0, 0.1), (2, 1.0)]
    ]
    for thread in threads:
        thread.start()
    try:
        yield outcomes
    finally:
        done.set()
        for thread in threads:
            thread.join()


def _is_ready(url: str) -> bool:
    try:
        return httpx.get(url, timeout=2, trust_env=False).is_success
    except httpx.TransportError:
        return False
