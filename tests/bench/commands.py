"""The time of the operator's commands and of the pages with many people, and with ten times as many.

Each person has a pin, a grant and a login, which are copies of one real sign-in. There are as many seats as people.
The configuration allows each person by name.
A command that takes names gets a tenth of them. The time is that on the clock, of one run on files or of a first visit.
"""

import hashlib
import json
import secrets
import sqlite3
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import sign_in
from issuer import b64
from stage import Running, Stage


def report(stage: Stage, people: int) -> None:
    few, many = (dict(measure(stage.aside(f"commands-{count}"), count)) for count in (people, people * 10))
    print(f"| Command or page | {people:,} people | {people * 10:,} people | Ratio |\n|---|---|---|---|")
    for name, seconds in few.items():
        print(f"| {name} | {seconds * 1e3:.1f} ms | {many[name] * 1e3:.1f} ms | {many[name] / seconds:.1f} |")


def measure(stage: Stage, count: int) -> Iterator[tuple[str, float]]:
    """Fills the stores, and yields each command with its seconds."""
    serve = sign_in.command(stage)
    with stage.run(serve) as gateway:
        sign_in.token(gateway)
    users = [f"user-{number}" for number in range(count)]
    config = Path(serve[-1]).read_text().replace('["alice"]', json.dumps(["alice", *users]))
    Path(serve[-1]).write_text(f'{config}\n[seats]\nuser_prefix = "seat:"\n[agents]\n[audit]\npath = "trail.jsonl"\n')

    def run(name: str, *arguments: str, prints: str = "") -> tuple[str, float]:
        """Runs a command, whose output must have the text `prints`."""
        began = time.perf_counter()
        command = [stage.gateway, *name.split(), *arguments, "--config", serve[-1]]
        done = subprocess.run(command, cwd=stage.folder, capture_output=True, text=True, check=False)
        seconds = time.perf_counter() - began
        # `doctor` fails because no gateway runs.
        if (done.returncode and name != "doctor") or prints not in done.stdout:
            raise SystemExit(f"seatgate {name} failed:\n{done.stdout[-1000:]}\n{done.stderr[-1000:]}")
        return f"`{name}`", seconds

    seats = [f"agent-{number}" for number in range(count)]
    tenth = count // 10
    yield run("seat mint", *seats, prints=seats[-1])
    run("backup", "all.backup")
    issuer = add_people(stage, users)
    yield run("identity pin", "pins.json", prints=f"accounts pinned: {count}")
    yield run("restore", "all.backup", prints=f"grants: {count} restored")
    yield run("backup", "later.backup")
    yield run("user list", prints=users[-1])
    yield run("grant list", prints=users[-1])
    yield run("seat list", prints=seats[-1])
    yield run("identity pins", prints=users[-1])
    yield run("check", prints=f"grants: {count + 1} in force")
    yield run("doctor", prints=f"{count + 1} are in force")
    yield run("explain --who --tool", "search", prints=users[-1])
    yield run("explain --as", users[-1], prints=users[-1])
    with stage.run(serve) as gateway:
        yield from pages(gateway)
        yield run("who")
    yield run("grant revoke --user", users[-1], prints="Revoked")
    yield run("user block", *users[:tenth], prints=f'revoked the grant of "{users[tenth - 1]}"')
    yield run("user unblock", users[0], prints="Unblocked")
    yield run("seat revoke", *seats[:tenth], prints=seats[tenth - 1])
    yield run("seat rotate", prints=seats[-1])
    yield run("identity unpin --issuer", issuer, prints=f"accounts unpinned: {count + 1}")


def pages(gateway: Running) -> Iterator[tuple[str, float]]:
    sign_in.token(gateway)
    # The first sign-in starts the store's housekeeping, which is waited for.
    before = 0.0
    while gateway.cpu_seconds() - before > 0.01:
        before = gateway.cpu_seconds()
        time.sleep(0.5)
    browser = sign_in.Browser(gateway)
    began = time.perf_counter()
    browser.sign_in()
    yield "A whole sign-in", time.perf_counter() - began
    for name, path, shows in [
        ("The consent page", browser.new_request(secrets.token_urlsafe(32))[1], "alice"),
        ("The account page", "/oauth/account", "bench"),
        ("The form for an agent's token", f"/oauth/agents?resource=http://{gateway.address}/mcp", 'agent-form"'),
    ]:
        began = time.perf_counter()
        if shows not in browser.visit(path)[0]:
            raise SystemExit(f"{name} does not show {shows}")
        yield name, time.perf_counter() - began


def add_people(stage: Stage, users: list[str]) -> str:
    """Puts a grant and a login for each user into all.backup and a pin into pins.json, and returns their issuer."""
    with closing(sqlite3.connect(stage.folder / "all.backup")) as backup, backup:
        manifest = json.loads(backup.execute("SELECT manifest FROM SeatgateBackup").fetchone()[0])
        real: dict[str, Any] = json.loads(manifest["grants"]["grants"][0])
        login: dict[str, Any] = json.loads(manifest["grants"]["logins"][0])
        issuer: str = real["person"]["issuer"]
        for user in users:
            person = real["person"] | {"subject": user, "login": user}
            owner = {"owner": b64(hashlib.sha256(f"{issuer}\0{user}".encode()).digest())}
            grant = {"id": secrets.token_urlsafe(16), "user": user, "person": person, "login": real["login"] | owner}
            manifest["grants"]["grants"].append(json.dumps(real | grant))
            manifest["grants"]["logins"].append(json.dumps(login | owner))
        backup.execute("UPDATE SeatgateBackup SET manifest = ?", [json.dumps(manifest)])
    stage.write("pins.json", json.dumps([{"name": user, "issuer": issuer, "subject": user} for user in users]))
    return issuer
