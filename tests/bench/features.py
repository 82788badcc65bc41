"""Cases that each change one thing about the small call: its message, its reply, its connection or a feature."""

import dataclasses
import json
from pathlib import Path

import lister
import replies
import sign_in
from case import Case
from stage import Stage, tool_call
from traffic import Traffic

LIST = b'{"jsonrpc":"2.0","id":1,"method":"tools/list"}'
BY_NAME = '[[route.rule]]\neffect = "allow"\n[[route.rule]]\neffect = "deny"\ntools = ["tool_1?"]\n'
WITHOUT_SOME = '[[route.rule]]\neffect = "allow"\n[[route.rule]]\neffect = "deny"\ntools = ["*delete*", "*upload*"]\n'
BY_ARGUMENT = '[[route.rule]]\neffect = "allow"\nwhen = \'args.path.startsWith("/notes/")\'\n'
AUDIT = '[audit]\npath = "audit.jsonl"\n'


def feature_cases(stage: Stage) -> dict[str, Case]:
    plain = Traffic(stage.backend)
    listing = Traffic(stage.large["list"], LIST, events=True, expects='"tool_99"')
    result = Traffic(stage.large["result"], events=True, expects=replies.LARGE["result"])
    notion = Traffic(stage.large["notion"], LIST, events=True, expects='"API-post-search"')
    playwright = Traffic(stage.large["playwright"], LIST, events=True, expects='"browser_click"')
    source_code = Traffic(stage.large["filesystem"], events=True, expects="registerTool")
    writing = Traffic(stage.backend, tool_call({"path": "/notes/a.txt", "text": replies.prose(8 << 10)}, "write"))
    recalling = Traffic(stage.events, tool_call({"query": "x" * 180}, "query_raw_memories"), events=True)
    secure = dataclasses.replace(plain, upstream=stage.secure_backend, secure_upstream=True)
    limit = f'[[route.limit]]\nrequests = 1000000\nper = "1s"\n[redis]\nurl = "redis://{stage.redis}"\n'
    collector = f"OTEL_EXPORTER_OTLP_ENDPOINT=http://{stage.collector}"
    https = f'upstream = "https://{stage.secure_backend}/mcp"\nupstream_ca_file = "{stage.certificate}"'

    def one(*_: object) -> list[str]:
        return [stage.issuer.token("alice")]

    def gateway(traffic: Traffic, more: str = "") -> Case:
        return Case(traffic, lambda at: at.seatgate(more=more, upstream=traffic.upstream), one)

    return {
        "everything": Case(plain, everything, lambda _, proxy: [sign_in.token(proxy)]),
        "limit-in-redis": gateway(plain, limit),
        "users-20000": Case(plain, many_users, one),
        "graph": gateway(plain, '[graph]\npath = "graph.sqlite"\n'),
        "tracing": Case(plain, lambda at: ["env", collector, *at.seatgate()], one),
        "memory-core": gateway(recalling, 'profile = "memory-core"\n'),
        "list-100-filtered": gateway(listing, BY_NAME),
        "result-64k": gateway(result),
        "result-64k-rules": gateway(result, BY_NAME),
        "result-64k-audit": gateway(result, AUDIT),
        "real-list-notion": gateway(notion, WITHOUT_SOME),
        "real-list-playwright": gateway(playwright, WITHOUT_SOME),
        "real-result-rules": gateway(source_code, WITHOUT_SOME),
        "arguments-8k-rules": gateway(writing, BY_NAME),
        "arguments-8k-condition": gateway(writing, BY_ARGUMENT),
        "new-connection": gateway(dataclasses.replace(plain, closes=True)),
        "https-upstream": Case(secure, lambda at: at.seatgate_with(https), one),
    }


def everything(stage: Stage) -> list[str]:
    """Sign-in, rules, a lock, audit, and the person's own key for the upstream."""
    stage.write("tools.json", json.dumps({"version": 1, "tools": lister.TOOLS}))
    route = f'upstream = "http://{stage.backend}/locked"\ntools_lock = "tools.json"\n'
    return sign_in.command(stage, f'{route}upstream_token = {{ kind = "key" }}\n{BY_NAME}{AUDIT}')


def many_users(stage: Stage) -> list[str]:
    """The allowlist and an allow rule name 20,000 users. `deny_users` and a deny rule name 20,000 others."""
    users = json.dumps([*(f"user{index}" for index in range(19_999)), "alice"])
    others = json.dumps([f"other{index}" for index in range(20_000)])
    rules = f'[[route.rule]]\neffect = "allow"\nusers = {users}\n[[route.rule]]\neffect = "deny"\nusers = {others}\n'
    serve = stage.seatgate(more=rules)
    config = Path(serve[-1])
    config.write_text(config.read_text().replace("[[oidc]]", f"deny_users = {others}\n[[oidc]]\nallow_users = {users}"))
    return serve
