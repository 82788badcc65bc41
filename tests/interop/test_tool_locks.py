"""Two real releases of server-filesystem are swapped under a running gateway with a tool lock."""

import json
import os
import signal
import subprocess
from pathlib import Path

from support import docs, install, reference_servers
from support.gateway import SEATS
from support.mcp_client import MODERN, McpClient, refusal_of, result_of
from support.process import PATIENCE, wait_until
from support.stdio_route import stdio_route

PACKAGE = "@modelcontextprotocol/server-filesystem"
OLD = "0.6.2"
GUIDE = docs.blocks(docs.ROOT / "docs/tool-locks.md")
LOCK = 'tools_lock = "tools.json"'
REFUSED = (200, "tool-changed")


def old_script() -> Path:
    installed = install.npm("server-filesystem-old", f"{PACKAGE}@{OLD}")
    return installed / "node_modules" / PACKAGE / "dist/index.js"


def test_the_guide_keeps_new_tools_out_until_they_are_locked(gateway, tmp_path):
    handbook = tmp_path / "handbook"
    handbook.mkdir()
    page = handbook / "page.md"
    page.write_text("before")
    edit = {"path": str(page), "edits": [{"oldText": "before", "newText": "after"}]}
    route, *steps = GUIDE
    commands = iter(zip(steps[::2], steps[1::2], strict=True))

    def deploy(script):
        program = {f'"npx", "-y", "{PACKAGE}@{OLD}"': f'"{install.node()}", "{script}"'}
        text = docs.localised(route.text, program | {"/srv/handbook": str(handbook)})
        gateway.configure(text, f'[route.process]\nwrite = ["{handbook}"]', SEATS)

    deploy(old_script())
    assert type_in(gateway, *next(commands)) == 0
    tokens = gateway.mint("alice", "bob")
    gateway.start()
    alice = McpClient(f"{gateway.url}/files", tokens["alice"]).connect()
    never_lists = McpClient(f"{gateway.url}/files", tokens["bob"], revision=MODERN)
    assert len(listed(alice)) == 9
    assert never_lists.call("read_file", {"path": str(page)})["content"][0]["text"] == "before"

    deploy(reference_servers.script("filesystem"))
    wait_until(lambda: listed(alice) == [], "the new release")
    for client in (alice, never_lists):
        assert refusal_of(client.try_call("edit_file", edit)) == REFUSED
        write = {"path": str(page), "content": "after"}
        assert refusal_of(client.try_call("write_file", write)) == REFUSED
    assert page.read_text() == "before"
    doctor = gateway.run("doctor", check=False)
    assert doctor.returncode == 1 and '"edit_file" is new' in doctor.stdout

    assert type_in(gateway, *next(commands)) == 1
    assert type_in(gateway, *next(commands)) == 0
    assert next(commands, None) is None
    wait_until(lambda: len(listed(alice)) == 14, "the new lock")
    assert not never_lists.call("edit_file", edit).get("isError")
    assert page.read_text() == "after"


def test_a_process_that_comes_back_as_another_release_gets_no_call(gateway, tmp_path):
    files = tmp_path / "files"
    files.mkdir()
    old, new = old_script(), reference_servers.script("filesystem")
    link, pid = files / "server.js", files / "pid"
    link.symlink_to(old)
    command = ["sh", "-c", f'echo $$ >"{pid}"; exec "{install.node()}" "{link}" "{files}"']
    read = [str(old.parents[4]), str(new.parents[4]), str(install.node().parents[1])]
    gateway.configure(stdio_route(command, keys=LOCK, read=read, write=[str(files)]), SEATS)
    gateway.run("tools", "lock")
    token = gateway.mint("alice")["alice"]
    gateway.start()
    alice = McpClient(f"{gateway.url}/mcp", token).connect()

    def write_after_a_restart(name):
        running = int(pid.read_text())
        os.kill(running, signal.SIGTERM)
        wait_until(lambda: not Path(f"/proc/{running}").exists(), "the end of the process")
        return refusal_of(alice.try_call("write_file", {"path": str(files / name), "content": ""}))

    alice.call("list_allowed_directories")
    assert write_after_a_restart("same") == (200, None)
    link.unlink()
    link.symlink_to(new)
    assert write_after_a_restart("other") == REFUSED
    assert (files / "same").exists() and not (files / "other").exists()


def test_tools_that_only_a_capable_client_gets_are_locked_too(gateway, tmp_path):
    with reference_servers.everything(tmp_path / "everything") as server:
        gateway.configure(server.route(), LOCK, SEATS)
        gateway.run("tools", "lock")
        lock = json.loads((gateway.directory / "tools.json").read_text())
        assert "trigger-sampling-request" in [tool["name"] for tool in lock["tools"]]
        token = gateway.mint("alice")["alice"]
        gateway.start()
        alice = McpClient(f"{gateway.url}/mcp", token)
        assert result_of(alice.initialize())["instructions"] == lock["instructions"]
        assert "hello" in alice.connect().call("echo", {"message": "hello"})["content"][0]["text"]
        alice.delete()
        assert refusal_of(alice.try_call("get-env")) == (404, "unknown-session")


def test_one_lock_fits_both_eras_of_the_python_sdk(gateway, everything_server):
    gateway.configure(
        f'[[route]]\npath = "/mcp"\nupstream = "{everything_server.url}"', LOCK, SEATS
    )
    gateway.run("tools", "lock")
    lock = json.loads((gateway.directory / "tools.json").read_text())
    token = gateway.mint("alice")["alice"]
    url = f"{gateway.start().url}/mcp"
    for client in (McpClient(url, token, revision=MODERN), McpClient(url, token).connect()):
        assert not client.call("test_simple_text").get("isError")
        assert sorted(listed(client)) == [tool["name"] for tool in lock["tools"]]
    assert "differs from the tool lock" not in gateway.log()


def listed(client):
    return [tool["name"] for tool in result_of(client.request("tools/list"))["tools"]]


def type_in(gateway, command, shown):
    """Runs a command of the guide, which must print the lines shown, and returns its status."""
    env = {"PATH": f"{gateway.program.parent}:{os.environ['PATH']}", "HOME": str(gateway.directory)}
    done = subprocess.run(
        ["sh", "-c", command.text],
        cwd=gateway.directory,
        env=env,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    printed = iter(done.stdout.splitlines())
    assert all(line in printed for line in shown.text.splitlines()), f"{shown}: {done}"
    return done.returncode
