"""A stand-in for an ingress controller, which routes by the objects that the chart made."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from http.client import HTTPConnection
from typing import NamedTuple

from support.mcp_client import Json
from support.process import PATIENCE
from support.web import Exchange, WebServer


class Rule(NamedTuple):
    """Sends `path`, and unless `exact` all below it, to a loopback port."""

    path: str
    port: int
    strips: bool = False
    exact: bool = False

    def matches(self, path: str) -> bool:
        return path == self.path or (
            not self.exact and path.startswith(self.path.rstrip("/") + "/")
        )


def rules_of(item: Json, ports: Mapping[str, int]) -> list[Rule]:
    """Reads an Ingress or an HTTPRoute. `ports` says where each Service is."""
    if item["kind"] == "Ingress":
        return [
            Rule(
                each["path"],
                ports[each["backend"]["service"]["name"]],
                # The narrowest reading of ImplementationSpecific.
                exact=each["pathType"] != "Prefix",
            )
            for rule in item["spec"]["rules"]
            for each in rule["http"]["paths"]
        ]
    strip = {"path": {"type": "ReplacePrefixMatch", "replacePrefixMatch": "/"}}
    return [
        Rule(
            match["path"]["value"],
            ports[rule["backendRefs"][0]["name"]],
            strips=any(each.get("urlRewrite") == strip for each in rule.get("filters", [])),
            exact=match["path"]["type"] == "Exact",
        )
        for rule in item["spec"]["rules"]
        for match in rule["matches"]
    ]


class Router(WebServer):
    """Forwards by the longest rule that matches, as if it had been called as `host`."""

    #: Its answer where no rule matches.
    UNROUTED = 418

    def __init__(self, host: str, rules: Sequence[Rule]) -> None:
        super().__init__()
        self._host = host
        self._rules = sorted(rules, key=lambda rule: -len(rule.path))

    def answer(self, exchange: Exchange) -> None:
        path = exchange.path
        rule = next((each for each in self._rules if each.matches(path.partition("?")[0])), None)
        if not rule:
            return exchange.reply(self.UNROUTED)
        if rule.strips:
            path = "/" + path.removeprefix(rule.path).removeprefix("/")
        headers = {name.lower(): value for name, value in exchange.headers.items()}
        with closing(HTTPConnection("127.0.0.1", rule.port, PATIENCE)) as pod:
            pod.request(exchange.command, path, exchange.body, headers | {"host": self._host})
            reply = pod.getresponse()
            exchange.send_response_only(reply.status)
            for name, value in reply.getheaders():
                if name.lower() not in ("connection", "transfer-encoding"):
                    exchange.send_header(name, value)
            exchange.end_headers()
            while chunk := reply.read1():
                exchange.wfile.write(chunk)
