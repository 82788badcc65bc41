"""Gets delegated tokens for the sub-agents of one seat, each with a name and a tool list of its own."""

import json
from urllib.parse import urlencode

from stage import Running, Stage

FORM = "application/x-www-form-urlencoded"


def command(stage: Stage) -> list[str]:
    if not (stage.folder / "tokens").exists():
        stage.mint("seats", ["alice"])
    return stage.seatgate("seats", "[agents]")


def form(stage: Stage, name: str) -> str:
    """The request for a token for the sub-agent `name`."""
    fields = {
        "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
        "subject_token": (stage.folder / "tokens/alice.token").read_text().strip(),
        "subject_token_type": "urn:ietf:params:oauth:token-type:access_token",
        "resource": f"http://{stage.proxy}/mcp",
        "name": name,
        "tool": "search",
        "expires_in": "86400",
    }
    return urlencode(fields)


def tokens(stage: Stage, gateway: Running, count: int) -> list[str]:
    made = []
    with gateway.connect() as connection:
        for index in range(count):
            connection.request("POST", "/oauth/token", form(stage, f"agent{index}"), {"Content-Type": FORM})
            response = connection.getresponse()
            answer = json.loads(response.read())
            if response.status != 200:
                raise SystemExit(f"delegating failed with {response.status}: {answer}")
            made.append(answer["access_token"])
    return made
