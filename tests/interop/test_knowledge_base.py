"""In front of the real Knowledge Base and Chroma, one tenant tries every tool on another's ids."""

import http.server
import json
import re
import threading
from pathlib import Path

import pytest

from support.gateway import SEATS, Gateway
from support.mcp_client import McpClient, refusal_of, result_of
from support.memory_core import KnowledgeBase, with_memories

DOCS = Path(__file__).parents[2] / "docs/knowledge-base.md"
#: In all that Bob uploads, and in nothing that Alice sends.
SECRET = "vault-4711"
CROSSES = (200, "crosses-tenants")


class Echo(http.server.BaseHTTPRequestHandler):
    """A chat model that answers with its prompt."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        message = {"role": "assistant", "content": json.dumps(request["messages"])}
        reply = json.dumps({"choices": [{"message": message, "delta": message}]})
        if request.get("stream"):
            reply = f"data: {reply}\n\ndata: [DONE]\n\n"
        self.send_response(200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply.encode())


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with http.server.HTTPServer(("127.0.0.1", 0), Echo) as model:
        threading.Thread(target=model.serve_forever, daemon=True).start()
        env = {
            "NEO_KB_ASK_PROVIDER": "openAiCompatible",
            "NEO_KB_ASK_BASE_URL": f"http://127.0.0.1:{model.server_port}",
        }
        with with_memories(tmp_path_factory.mktemp("server"), env, KnowledgeBase) as server:
            yield server
        model.shutdown()


@pytest.fixture(scope="module")
def client(server, tmp_path_factory):
    """Makes a client of `/mcp`, which has only the profile, or of `/shared`."""
    gateway = Gateway(tmp_path_factory.mktemp("gateway"))
    gateway.configure(server.route(), server.route("/shared"), 'tenants = "shared"', SEATS)
    tokens = gateway.mint("alice", "bob", "carol", "neo-shared")
    with gateway:
        yield lambda name, path="/mcp": McpClient(gateway.url + path, tokens[name])


def test_every_tool_and_argument_of_the_server_has_been_judged(server, client):
    alice = client("alice").connect()
    served, listed = tools(server.direct("alice")), tools(alice)
    assert served.keys() == tools(client("alice", "/shared").connect()).keys()
    assert listed.keys() == documented("Passed")
    assert served.keys() - listed.keys() == documented("Refused")
    for tool in served.keys() - listed.keys():
        for name in tool, f"healthcheck__{tool}":
            reply = alice.try_call(name)
            assert refusal_of(reply) == CROSSES
            assert "not known" not in reply.text, f"{tool} has no verdict"
    for tool, schema in listed.items():
        for argument in schema.get("properties", {}):
            assert "is not known" not in alice.try_call(tool, {argument: None}).text, argument
        assert "`includeMetadata` is not known" in alice.try_call(tool, {"includeMetadata": 1}).text


def test_no_tool_reaches_another_tenant_by_any_id(server, client):
    alice, bob = client("alice").connect(), client("bob").connect()
    path = f"notes/{SECRET}.md"
    upload(bob, {"sourcePath": path, "content": SECRET}, {"sourcePath": "a.md", "content": SECRET})
    upload(alice, {"sourcePath": "own.md", "content": "hers"})
    before = bob.data("list_documents")
    ids = [document["id"] for document in before["documents"]]
    assert len(ids) == 2
    assert SECRET in json.dumps(bob.data("get_document_by_id", {"id": ids[0]}))
    assert path in json.dumps(bob.data("query_documents", {"query": "notes"}))

    needed = {"query": "notes", "id": ids[0], "root": "Neo", "toolId": "healthcheck"}
    for tool, schema in tools(alice).items():
        properties = schema.get("properties", {})
        usual = {key: value for key, value in needed.items() if key in properties}
        texts = [key for key, kind in properties.items() if kind.get("type") == "string"]
        attempts = [{key: value} for key in texts for value in ["bob", "@bob", "neo-shared", *ids]]
        for arguments in [{}, *attempts]:
            assert SECRET not in alice.try_call(tool, usual | arguments).text, (tool, arguments)

    # She names his tenant, repository and path wherever an upload has room for them.
    his = {"tenantId": "bob", "repoSlug": "neo", "sourcePath": "a.md"}
    chunk = his | {"schemaVersion": "1.0.0", "rootKind": "external-source", "content": "forged"}
    chunk |= {"hashInputs": ["tenantId"], "parserId": "a", "parserVersion": "1.0.0"}
    upload(alice, {"parsedChunks": [chunk | {"kind": "doc-section", "name": "a.md"}]})
    hers = alice.data("list_documents")["documents"]
    assert {document["metadata"]["tenantId"] for document in hers} == {"alice"}
    wipe = {"files": [], "deleted": [his], "manifestSnapshot": his | {"pathsAfterPush": []}}
    assert alice.data("ingest_source_files", wipe)["deleted"] == len(hers) == 2
    assert refusal_of(alice.try_call("ingest_source_files", wipe | {"tenantId": "bob"}))[1]
    assert refusal_of(alice.try_call("manage_knowledge_base", {"action": "delete"})) == CROSSES
    assert bob.data("list_documents") == before


def test_the_refused_tools_do_cross_tenants_without_the_profile(server, client, tmp_path):
    carol, unguarded = client("carol").connect(), client("carol", "/shared").connect()
    upload(client("bob").connect(), {"sourcePath": "b.md", "content": "b", "repoSlug": SECRET})
    assert SECRET in unguarded.try_call("get_ingestion_progress").text

    # The answer is made from the file that an upload gives as the path of its base class.
    (tmp_path / "file").write_text(SECRET)
    base = {"sourcePath": str(tmp_path / "file"), "className": "Base"}
    child = {"sourcePath": "child", "className": "Child", "extends": "Base"}
    upload(carol, *(each | {"kind": "module-context", "content": "a"} for each in (base, child)))
    carol.data("ingest_source_files", {"files": [], "deleted": [base]})
    question = {"query": "child", "type": "all"}
    assert SECRET in unguarded.try_call("ask_knowledge_base", question).text
    assert refusal_of(carol.try_call("ask_knowledge_base", question)) == CROSSES


def test_nobody_is_the_tenant_whose_documents_everyone_reads(client):
    assert refusal_of(client("neo-shared").initialize()) == (403, "unusable-identity")


def upload(client, *files):
    summary = client.data("ingest_source_files", {"files": list(files)})
    assert (summary["ingested"], summary["errors"]) == (len(files), [])


def tools(client):
    listed = result_of(client.request("tools/list"))["tools"]
    return {tool["name"]: tool["inputSchema"] for tool in listed}


def documented(heading):
    section = DOCS.read_text().split(f"\n## {heading} tools\n")[1].split("\n#")[0]
    return set(re.findall(r"`(\w+)`", "".join(re.findall(r"(?m)^\|(.*?)\|", section))))
