"""Unmodified servers do real work for two callers, confined, as a user other than root.

Every site and registry is the test's own, in a network that has only loopback.
"""

import http.server
import io
import json
import os
import ssl
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from support import go_sdk, install, process, reference_servers
from support.certificates import Certificates
from support.confinement import PRIVATE, PUBLIC, NameServer, give_to_user, home_of, serving
from support.stdio_route import stdio_route

#: A server small enough to publish here. It answers every call with its user and home.
NODE_SERVER = """#!/usr/bin/env node
require("readline").createInterface({ input: process.stdin }).on("line", (line) => {
  const { id } = JSON.parse(line);
  const result = {
    protocolVersion: "2025-06-18", capabilities: {}, serverInfo: { name: "a", version: "1" },
    content: [], structuredContent: { user: process.env.SEATGATE_USER, home: process.cwd() },
  };
  process.memoryUsage();
  if (id !== undefined) console.log(JSON.stringify({ jsonrpc: "2.0", id, result }));
});
"""
PYTHON_SERVER = """
import json, os, sys
def main():
    result = {"protocolVersion": "2025-06-18", "capabilities": {}, "content": []}
    result["serverInfo"] = {"name": "a", "version": "1"}
    result["structuredContent"] = {"user": os.environ["SEATGATE_USER"], "home": os.getcwd()}
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"""


@pytest.fixture(scope="module")
def venv():
    servers = ["mcp-server-git==2026.10.19", "mcp-server-fetch==2026.10.24"]
    return install.pip("git-and-fetch", *servers, "uv==0.14.0")


@pytest.fixture(scope="module")
def sqlite_server():
    # It does not start on version 2 of the SDK.
    venv = install.pip("sqlite-server", "mcp-server-sqlite==2025.4.25", "mcp==1.30.0")
    return venv / "bin/mcp-server-sqlite"


@pytest.fixture(scope="module")
def filesystem_server():
    return reference_servers.command("filesystem")


@pytest.fixture(scope="module")
def node():
    return install.node()


@pytest.fixture(scope="module")
def go_server():
    return go_sdk.program("server")


class Web(http.server.ThreadingHTTPServer):
    """Serves `pages` on every address. A page that is a string is a redirect."""

    def __init__(self, port, pages, certificates=None):
        super().__init__(("0.0.0.0", port), Page)
        self.pages, self.reached = pages, set()
        if certificates:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificates.certificate, certificates.key)
            self.socket = context.wrap_socket(self.socket, server_side=True)


class Page(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.reached.add(self.connection.getsockname()[0])
        page = self.server.pages.get(self.path)
        self.send_response({str: 302, bytes: 200}.get(type(page), 404))
        if isinstance(page, str):
            self.send_header("Location", page)
        body = page if isinstance(page, bytes) else b""
        self.send_header("Content-Type", "text/html" if self.path.endswith("/") else "text/plain")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


def text(client, tool, arguments, *, fails=False):
    result = client.call(tool, arguments)
    assert bool(result.get("isError")) == fails, result
    return result["content"][0]["text"]


def assert_each_has_their_own(gateway, clients):
    for name, client in zip(("alice", "bob"), clients, strict=True):
        assert client.data("whoami") == {"user": name, "home": str(home_of(gateway, name))}


def test_the_filesystem_server_stays_in_the_home_though_it_is_allowed_everything(
    filesystem_server, user_gateway
):
    route = stdio_route([*filesystem_server, ".", "/"], home="homes")
    alice, bob = user_gateway.serve(route)
    for name, client in [("alice", alice), ("bob", bob)]:
        note = str(home_of(user_gateway, name) / "note")
        text(client, "write_file", {"path": note, "content": f"{name}'s"})
        edits = [{"oldText": "'s", "newText": "'s plan"}]
        text(client, "edit_file", {"path": note, "edits": edits})
        assert text(client, "read_text_file", {"path": note}) == f"{name}'s plan"

    alices = home_of(user_gateway, "alice")
    for path in (alices / "note", user_gateway.token_file("alice"), user_gateway.config):
        assert "EACCES" in text(bob, "read_text_file", {"path": str(path)}, fails=True)
    for path in (alices, user_gateway.directory):
        assert "EACCES" in text(bob, "list_directory", {"path": str(path)}, fails=True)


def test_the_git_server_commits_in_each_home(venv, user_gateway):
    clients = user_gateway.serve(stdio_route([venv / "bin/mcp-server-git"]))
    for name, client in zip(("alice", "bob"), clients, strict=True):
        home = home_of(user_gateway, name)
        process.run(["git", "init", "--quiet", "work"], home)
        (home / "work/plan").write_text(name)
        (home / ".gitconfig").write_text(f"[user]\nname = {name}\nemail = {name}@example.com\n")
        give_to_user(home)
        work = {"repo_path": str(home / "work")}
        text(client, "git_add", {**work, "files": ["plan"]})
        text(client, "git_commit", {**work, "message": f"{name}'s plan"})
        assert f"{name}'s plan" in text(client, "git_log", work)
    alices = {"repo_path": str(home_of(user_gateway, "alice") / "work")}
    assert "alice's plan" not in text(clients[1], "git_log", alices, fails=True)


def test_the_sqlite_server_keeps_a_database_in_each_home(sqlite_server, user_gateway):
    alice, bob = user_gateway.serve(stdio_route([sqlite_server, "--db-path", "notes.db"]))
    for name, client in [("alice", alice), ("bob", bob)]:
        text(client, "create_table", {"query": "CREATE TABLE notes (text)"})
        text(client, "write_query", {"query": f"INSERT INTO notes VALUES ('{name}')"})
    for name, client in [("alice", alice), ("bob", bob)]:
        rows = text(client, "read_query", {"query": "SELECT text FROM notes"})
        assert rows == str([{"text": name}])


def test_the_fetch_server_reaches_the_web_and_no_internal_address(venv, user_gateway, tmp_path):
    certificates = Certificates(tmp_path / "tls", "www.example.org")
    user_gateway.env["SSL_CERT_FILE"] = str(certificates.ca)
    pages = {
        "/news": b"today's news",
        "/by-name": "http://inside.example.org/news",
        "/by-address": f"http://{PRIVATE}/news",
    }
    names = NameServer({"www.example.org": [PUBLIC], "inside.example.org": [PRIVATE]})
    plain, secure = Web(80, pages), Web(443, pages, certificates)
    # The server's own guard is off, so that each refusal is the gateway's.
    command = [venv / "bin/mcp-server-fetch", "--allow-private-ips"]
    audit = '[audit]\npath = "audit.jsonl"'
    with serving(names), serving(plain), serving(secure):
        alice, bob = user_gateway.serve(stdio_route(command, network=["*"]), audit)
        for client, scheme in [(alice, "https"), (bob, "http")]:
            site = f"{scheme}://www.example.org"
            assert "today's news" in text(client, "fetch", {"url": f"{site}/news"})
            for path in ("/by-name", "/by-address"):
                assert "403" in text(client, "fetch", {"url": site + path}, fails=True)
    assert plain.reached == secure.reached == {PUBLIC}

    user_gateway.stop()
    found = user_gateway.run("audit", "--json").stdout.splitlines()
    refused = [line for line in map(json.loads, found) if line.get("event") == "connection"]
    assert [(line["caller"], line["host"]) for line in refused] == [
        (name, host) for name in ("alice", "bob") for host in ("inside.example.org", PRIVATE)
    ]


def test_a_go_binary_needs_only_command(go_server, user_gateway):
    alice, bob = user_gateway.serve(stdio_route([go_server]))
    kept = [client.data("keep")["kept"] for client in (alice, bob, alice)]
    assert kept == ["alice", "bob", "alicealice"]


@pytest.mark.parametrize("network", ["https", ["registry.example.com"]], ids=str)
def test_npx_works_without_a_passwd_entry_and_behind_a_private_ca(
    network, node, user_gateway, tmp_path
):
    package = {"name": "notes-server", "version": "1.0.0", "bin": {"notes-server": "main.js"}}
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for name, content in [("package.json", json.dumps(package)), ("main.js", NODE_SERVER)]:
            entry = tarfile.TarInfo(f"package/{name}")
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content.encode()))
    version = {**package, "dist": {"tarball": "https://registry.example.com/notes.tgz"}}
    listing = {"dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}, **package}
    pages = {"/notes-server": json.dumps(listing).encode(), "/notes.tgz": archive.getvalue()}

    certificates = Certificates(tmp_path / "tls", "registry.example.com")
    user_gateway.env["NODE_EXTRA_CA_CERTS"] = str(certificates.ca)
    user_gateway.env["PATH"] = f"{node.parent}{os.pathsep}{os.defpath}"
    command = ["npx", "-y", "--registry=https://registry.example.com", "notes-server"]
    route = stdio_route(command) if network == "https" else stdio_route(command, network=network)
    names = NameServer({"registry.example.com": [PRIVATE]})
    with serving(names), serving(Web(443, pages, certificates)):
        assert_each_has_their_own(user_gateway, user_gateway.serve(route))


def test_uvx_needs_only_command(venv, user_gateway, tmp_path):
    archive, info = io.BytesIO(), "notes_server-1.0.dist-info"
    with zipfile.ZipFile(archive, "w") as wheel:
        wheel.writestr("notes_server.py", PYTHON_SERVER)
        wheel.writestr(
            f"{info}/METADATA", "Metadata-Version: 2.1\nName: notes-server\nVersion: 1.0"
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        scripts = "[console_scripts]\nnotes-server = notes_server:main"
        wheel.writestr(f"{info}/entry_points.txt", scripts)
        wheel.writestr(f"{info}/RECORD", "")
    name = "notes_server-1.0-py3-none-any.whl"
    listing = f'<a href="/{name}">{name}</a>'.encode()
    pages = {"/notes-server/": listing, f"/{name}": archive.getvalue()}

    # As its installer leaves it: two programs in a folder, and Python elsewhere.
    (tmp_path / "bin").mkdir()
    for program in ("uv", "uvx"):
        (tmp_path / "bin" / program).write_bytes((venv / "bin" / program).read_bytes())
        (tmp_path / "bin" / program).chmod(0o755)
    folders = [tmp_path / "bin", Path(sys.base_prefix, "bin"), os.defpath]
    user_gateway.env["PATH"] = os.pathsep.join(map(str, folders))
    certificates = Certificates(tmp_path / "tls", "index.example.com")
    user_gateway.env["SSL_CERT_FILE"] = str(certificates.ca)
    route = stdio_route(["uvx", "--default-index", "https://index.example.com", "notes-server"])
    names = NameServer({"index.example.com": [PRIVATE]})
    with serving(names), serving(Web(443, pages, certificates)):
        assert_each_has_their_own(user_gateway, user_gateway.serve(route))
