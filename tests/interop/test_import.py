"""`seatgate import` moves real servers from a desktop client's file behind the gateway."""

import http.server
import json
import os
import tomllib

from support import docs, install, process, reference_servers
from support.confinement import serving
from support.gateway import SEATS, binary
from support.mcp_client import McpClient

SECRET = "vault-4711"


class Page(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/plain")
        self.end_headers()
        self.wfile.write(b"a page of our own")


def desktop_file(laptop):
    """Returns six servers as someone's Claude Desktop has them, with their data in `laptop`."""
    servers = ["mcp-server-git==2026.10.19", "mcp-server-fetch==2026.10.24"]
    venv = install.pip("git-and-fetch", *servers, "uv==0.14.0")
    sqlite = install.pip("sqlite-server", "mcp-server-sqlite==2025.4.25", "mcp==1.30.0")

    def entry(program, *args, **env):
        return json.dumps({"command": program, "args": args, "env": env}, default=str)

    node = reference_servers.command
    fetch = [venv / "bin/mcp-server-fetch", "--ignore-robots-txt", "--allow-private-ips"]
    return f"""{{
      // Edited by hand.
      "mcpServers": {{
        "filesystem": {entry(*node("filesystem"), laptop / "My Documents")},
        "memory": {entry(*node("memory"))},
        "everything": {entry(*node("everything"), TRACKER_API_KEY=SECRET)},
        "git": {entry(venv / "bin/mcp-server-git", "--repository", laptop / "work")},
        /* The robots file is not ours. */
        "fetch": {entry(*fetch)},
        "sqlite": {entry(sqlite / "bin/mcp-server-sqlite", "--db-path", laptop / "notes.db")},
      }},
    }}
    """


def test_six_servers_from_one_desktop_file_each_answer_a_call(gateway, tmp_path):
    laptop = tmp_path / "laptop"
    (laptop / "My Documents").mkdir(parents=True)
    (laptop / "My Documents/plan.txt").write_text("the plan")
    process.run(["git", "init", "--quiet", "--initial-branch=trunk", "work"], laptop)
    file, text, outputs = laptop / "claude_desktop_config.json", desktop_file(laptop), set()
    for saved in text, text.replace("\n", "\r\n"), f"\ufeff{text}":
        file.write_bytes(saved.encode())
        done = process.run([binary(), "import", file], gateway.directory)
        outputs.add((done.stdout, done.stderr))
    [(routes, notes)] = outputs
    assert "Imported 6 of 6" in notes
    assert SECRET not in routes + notes

    web = http.server.HTTPServer(("127.0.0.1", 0), Page)
    # The test's page is not on port 443.
    title = 'title = "fetch"\n'
    routes = routes.replace(title, f"{title}process.ports = [{web.server_port}]\n")
    tokens = gateway.configure(routes, SEATS).mint("alice", "bob")
    gateway.start()

    def call(server, tool, user="alice", **arguments):
        result = McpClient(f"{gateway.url}/{server}", tokens[user]).connect().call(tool, arguments)
        assert not result.get("isError"), result
        return json.dumps(result)

    plan = str(laptop / "My Documents/plan.txt")
    assert "the plan" in call("filesystem", "read_text_file", path=plan)
    assert "TRACKER_API_KEY" in call("everything", "get-env")
    assert "trunk" in call("git", "git_status", repo_path=str(laptop / "work"))
    with serving(web):
        url = f"http://127.0.0.1:{web.server_port}/"
        assert "a page of our own" in call("fetch", "fetch", url=url)
    call("sqlite", "create_table", query="CREATE TABLE plans (text)")
    assert "plans" in call("sqlite", "list_tables")
    assert not (laptop / "notes.db").exists()
    entity = {"name": "Plan", "entityType": "note", "observations": []}
    call("memory", "create_entities", entities=[entity])
    assert "Plan" in call("memory", "read_graph")
    assert "Plan" not in call("memory", "read_graph", user="bob")


def test_the_manuals_example_prints_what_it_shows(tmp_path):
    def block(language):
        return docs.block("import.md", "# Importing servers", language)

    (tmp_path / "mcp.json").write_text(block("json"))
    env = {"PATH": f"{binary().parent}:{os.environ['PATH']}"}
    process.run(["sh", "-ec", block("sh")], tmp_path, env=env)
    assert tomllib.loads((tmp_path / "seatgate.toml").read_text()) == tomllib.loads(block("toml"))
    assert (tmp_path / "secrets/tracker.Authorization").read_text() == "7fc3a9\n"
