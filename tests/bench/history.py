"""A long audit trail, with what a search and a replay of it must find.

A real gateway is sent seeded calls of 300 callers to 40 tools on 3 routes, and writes their lines. The long trail
draws from those at random, and gives each a new time and request id. The rules are also evaluated here, in Python,
which says what each call's verdict was and what it becomes under the changed rules.
"""

import json
import random
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from stage import Stage, tool_call

SEED, CALLERS, MOST_CALLS = 1, 300, 6000
ROUTES = ["/mcp", "/internal", "/partners"]
AREAS = ["billing", "calendar", "code", "crm", "docs", "mail", "tickets", "wiki"]
VERBS = {"search": 45, "get": 35, "update": 12, "export": 4, "delete": 4}
WORDS = [
    "quarterly",
    "invoice",
    "roadmap",
    "outage",
    "customer",
    "renewal",
    "draft",
    "résumé",
    '"exact phrase"',
    "2026",
]
#: Of the long trail, in seconds since 1970 and in milliseconds.
START, BETWEEN_CALLS = 1_790_000_000, 250


@dataclass
class Call:
    user: str
    groups: list[str]
    tool: str
    owner: str
    limit: int


@dataclass
class Rule:
    effect: str
    tools: list[str]
    group: str = ""
    when: str = ""
    holds: Callable[[Call], bool] = lambda _: True

    def toml(self) -> str:
        keys = {"effect": self.effect, "tools": self.tools, "groups": self.group and [self.group], "when": self.when}
        return "[[route.rule]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items() if value)

    def applies(self, call: Call) -> bool:
        is_about = any(fnmatchcase(call.tool, glob) for glob in self.tools)
        return is_about and (not self.group or self.group in call.groups) and self.holds(call)


def rules(changed: bool) -> list[Rule]:
    """Twenty, half with a condition. The change lowers a limit, and lets contractors export all but billing."""
    most, foreign = 50 if changed else 100, "args.owner != caller.user"
    return [
        *(Rule("allow", [f"{area}_*"], area) for area in AREAS),
        Rule("allow", ["*"], "admins"),
        Rule("allow", ["*_search", "*_get"], "staff", f"args.limit <= {most}", lambda call: call.limit <= most),
        *(Rule("deny", [f"{area}_delete"], "", foreign, lambda call: call.owner != call.user) for area in AREAS),
        Rule("deny", ["*_export"], "", "args.limit > 100", lambda call: call.limit > 100),
        Rule("deny", ["billing_export" if changed else "*_export"], "contractors"),
    ]


def allows(among: list[Rule], call: Call) -> bool:
    return {rule.effect for rule in among if rule.applies(call)} == {"allow"}


def command(stage: Stage, changed: bool) -> list[str]:
    """Each route has all the rules."""
    route = f'upstream = "http://{stage.backend}/fallible"\n' + "".join(rule.toml() for rule in rules(changed))
    audiences = f'audiences = ["{stage.issuer.audience}"]'
    others = "".join(f'[[route]]\npath = "{path}"\n{audiences}\n{route}' for path in ROUTES[1:])
    return stage.seatgate_with(f'{route}{others}[audit]\npath = "recorded.jsonl"\narguments = ["*"]')


@dataclass
class Recorded:
    user: str
    #: The count of a replay's report that it belongs to.
    fate: str
    #: Its line and perhaps an outcome's, each as what stands around its time and its request id.
    lines: list[list[str]]


def record(stage: Stage, count: int, chance: random.Random) -> list[Recorded]:
    """One call in a hundred has an expired token, and the tool of three in a hundred fails."""
    people = {}
    for index in range(CALLERS):
        groups = [*chance.sample(AREAS, 3), *chance.choices(["staff", "contractors", "admins"], [80, 17, 3])]
        people[f"person{index:03}"] = groups
    tokens = {user: stage.issuer.token(user, groups=groups) for user, groups in people.items()}
    before, after, sent = rules(changed=False), rules(changed=True), {}
    with stage.run(command(stage, changed=False)) as gateway, gateway.connect() as connection:
        for user in chance.choices(list(people), k=count):
            area = chance.choice(people[user][:3] if chance.random() < 0.7 else AREAS)
            tool = f"{area}_{chance.choices(list(VERBS), list(VERBS.values()))[0]}"
            owner = user if chance.random() < 0.8 else chance.choice(list(people))
            call = Call(user, people[user], tool, owner, chance.choice([10, 10, 10, 20, 20, 50, 100, 500]))
            is_expired = chance.random() < 0.01
            token = stage.issuer.token(user, exp=int(time.time()) - 3600) if is_expired else tokens[user]
            headers = {"Content-Type": "application/json", "Authorization": f"Bearer {token}"}
            headers |= {"X-Fail": "yes"} if chance.random() < 0.03 else {}
            query = " ".join(chance.choices(WORDS, k=chance.randint(1, 8)))
            body = tool_call({"query": query, "owner": owner, "limit": call.limit}, tool)
            connection.request("POST", chance.choices(ROUTES, [6, 3, 1])[0], body, headers)
            response = connection.getresponse()
            response.read()
            was, now = allows(before, call), allows(after, call)
            fate = "skipped" if is_expired else "unchanged" if was == now else "lose" if was else "gain"
            sent[response.getheader("X-Request-Id", "")] = user, fate, "allow" if was and not is_expired else "deny"
    lines, verdicts = defaultdict(list), {}
    for line in (stage.folder / "recorded.jsonl").read_text().splitlines():
        fields = json.loads(line)
        lines[fields["request_id"]].append(
            line.replace(fields["time"], fields["request_id"]).split(fields["request_id"])
        )
        if "event" not in fields:
            verdicts[fields["request_id"]] = fields["verdict"]
    if any(verdicts.get(request) != verdict for request, (_, _, verdict) in sent.items()):
        raise SystemExit("the gateway did not record the verdicts that its rules call for")
    return [Recorded(user, fate, lines[request]) for request, (user, fate, _) in sent.items()]


def write(stage: Stage, path: Path, lines: int) -> tuple[Counter[str], Counter[str]]:
    """Returns the lines about each user, and the calls of each fate. The last call's outcome may be one line more."""
    chance = random.Random(SEED)
    calls = record(stage, min(MOST_CALLS, lines), chance)
    users, fates, written = Counter[str](), Counter[str](), 0
    with path.open("w", buffering=1 << 20) as out:
        for index, call in enumerate(chance.choices(calls, k=lines)):
            if written >= lines:
                break
            second, milliseconds = divmod(index * BETWEEN_CALLS, 1000)
            if second % 60 == 0:
                minute = time.strftime("%Y-%m-%dT%H:%M", time.gmtime(START // 60 * 60 + second))
            when, request = f"{minute}:{second % 60:02}.{milliseconds:03}Z", f"4c6fac8b31e256ae{index:016x}"
            for start, middle, end in call.lines:
                out.write(f"{start}{when}{middle}{request}{end}\n")
            written += len(call.lines)
            users[call.user] += len(call.lines)
            fates[call.fate] += 1
    return users, fates
