"""`connect`, `login` and `stdio` with the official Python SDK and the real `oidc-provider`."""

import json
import os
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest

from support import install, process, python_sdk
from support.certificates import Certificates
from support.gateway import SEATS, binary
from support.local import Agent, Login
from support.oidc_provider import LOGIN_CLIENT
from support.process import PATIENCE, wait_until

both_eras = pytest.mark.parametrize("mode", ["legacy", "auto"])
ROUTE = '[[route]]\npath = "/mcp"\nupstream = "{}"\n'
STDIO_SERVER = install.SCRIPTS / "stdio_server.py"


def on_path(folder, name, script):
    (folder / "bin").mkdir()
    (folder / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / "bin" / name).chmod(0o755)
    return {"PATH": f"{folder / 'bin'}:{os.environ['PATH']}"}


def seated(gateway, route, mode, home):
    gateway.configure(route, SEATS).mint("alice")
    gateway.start()
    entry = gateway.run("seat", "config", "alice", "--client", "claude-code").stdout
    return Agent(home, mode, *json.loads(entry)["mcpServers"]["seatgate-alice"]["args"])


@both_eras
def test_calls_go_on_across_rotations(gateway, whoami_server, mode, tmp_path):
    with seated(gateway, whoami_server.route(), mode, tmp_path) as agent:
        seen = [agent.headers()]
        with ThreadPoolExecutor(1) as pool:
            for generation in ("2", "3", "4"):
                rotation = pool.submit(gateway.run, "seat", "rotate")
                cut = 0
                while seen[-1]["x-auth-generation"] != generation:
                    try:
                        seen.append(agent.headers())
                    except AssertionError as failure:
                        # On a slow machine the rotation can catch one call while it runs.
                        cut += 1
                        assert cut == 1 and "may have taken effect" in str(failure), failure
                    assert not (rotation.done() and rotation.exception())
    assert {headers["x-auth-user"] for headers in seen} == {"alice"}
    assert len({headers.get("mcp-session-id") for headers in seen}) == 1


def rotate(gateway):
    gateway.run("seat", "rotate")
    wait_until(lambda: "ended an open response" in gateway.log(), "the listening stream to end")


def test_a_session_has_elicitation_and_resumption_after_a_rotation(
    gateway, everything_server, tmp_path
):
    with seated(gateway, ROUTE.format(everything_server.url), "legacy", tmp_path) as agent:
        assert "from the client" in agent.text("test_elicitation", message="?")
        rotate(gateway)
        assert "from the client" in agent.text("test_elicitation", message="?")
        assert agent.text("test_reconnection")


def test_a_modern_client_has_mirrored_arguments_and_keeps_its_subscription(
    gateway, everything_server, tmp_path
):
    with seated(gateway, ROUTE.format(everything_server.url), "auto", tmp_path) as agent:
        assert "zürich" in agent.text("test_x_mcp_header", region="zürich")

        def heard(count):
            line = "heard notifications/tools/list_changed"
            wait_until(lambda: agent.log().count(line) == count, f"notification {count}")

        agent.text("test_trigger_tool_change")
        heard(1)
        rotate(gateway)
        heard(2)  # From `connect`, for whatever it missed.
        agent.text("test_trigger_tool_change")
        heard(3)


@pytest.mark.parametrize("flow", ["browser", "device"])
def test_clients_share_a_login_across_its_tokens_expiry(
    gateway, whoami_server, oidc_provider, flow, tmp_path
):
    url, lifetime = f"{gateway.url}/mcp", 4
    route = whoami_server.route() + 'required_scopes = ["mcp:tools"]\n'
    gateway.configure(route, oidc_provider.source(introspect=True)).start()
    oidc_provider.issue_for(url, "jwt" if flow == "device" else "opaque", lifetime=lifetime)

    argv = ["login", url, "--client-id", LOGIN_CLIENT]
    argv += ["--device"] if flow == "device" else []
    env, opened = on_path(tmp_path, "browser", 'echo "$1" > opened'), tmp_path / "opened"
    env["BROWSER"] = "browser"
    with Login(tmp_path, *argv, env=env) as login:
        if flow == "browser":
            page = f"{login.page}\n"
            wait_until(lambda: opened.exists() and opened.read_text() == page, "the browser")
        login.finish(partial(oidc_provider.consent, user="alice"))
    assert " as alice." in login.log()

    stored = login.stored()
    assert stored.stat().st_mode & 0o777 == 0o600
    first = json.loads(stored.read_text())["access_token"]

    def first_token_is_refused():
        headers = {"Authorization": f"Bearer {first}"}
        reply = httpx.get(f"{url}/whoami", headers=headers, timeout=PATIENCE, trust_env=False)
        return reply.status_code == 401

    with ExitStack() as stack:
        agents = [
            stack.enter_context(Agent(tmp_path, mode, "connect", url))
            for mode in ("legacy", "auto")
        ]

        def renewed_twice():
            assert [agent.headers()["x-auth-user"] for agent in agents] == ["alice", "alice"]
            return oidc_provider.requests("/token").count("POST 200 refresh_token") >= 2

        wait_until(lambda: renewed_twice() and first_token_is_refused(), "the token to expire")
        assert renewed_twice()
    # This provider ends the login if a refresh token is used twice.
    assert "POST 400 refresh_token" not in oidc_provider.requests("/token")


def test_a_token_goes_over_https_only_to_a_trusted_certificate(tmp_path):
    certificates, tokens = Certificates(tmp_path / "trusted"), []
    answer = b'{"jsonrpc":"2.0","id":1,"result":{}}'

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            tokens.append(self.headers["authorization"])
            self.send_response(200)
            self.send_header("content-length", str(len(answer)))
            self.end_headers()
            self.wfile.write(answer)

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificates.certificate, certificates.key)
    (tmp_path / "token").write_text("secret\n")

    def ping(ca):
        argv = [binary(), "connect", f"https://127.0.0.1:{server.server_port}/", "--token-file"]
        line = '{"jsonrpc":"2.0","id":1,"method":"ping"}\n'
        done = process.run([*argv, "token"], tmp_path, stdin=line, env={"SSL_CERT_FILE": str(ca)})
        return json.loads(done.stdout)

    with HTTPServer(("127.0.0.1", 0), Handler) as server, ThreadPoolExecutor(1) as pool:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        pool.submit(server.serve_forever)
        try:
            refused = ping(Certificates(tmp_path / "other").ca)
            assert "certificate" in refused["error"]["message"] and tokens == []
            assert ping(certificates.ca).get("result") == {} and tokens == ["Bearer secret"]
        finally:
            server.shutdown()


@both_eras
def test_stdio_guards_a_real_server(mode, tmp_path):
    env = on_path(tmp_path, "gh", """echo '{"login": "octo"}'""")
    with Agent(tmp_path, mode, "stdio", "--", python_sdk.python(), STDIO_SERVER, env=env) as agent:
        refused = agent.call("whoami", sender="bob")
        assert refused["isError"] and "spoof rejected: 'sender'" in refused["content"][0]["text"]
        assert json.loads(agent.text("whoami")) == {"user": "octo", "source": "gh-cli", "calls": 1}


def test_stdio_starts_a_real_server_when_gh_is_signed_out(tmp_path):
    env = on_path(tmp_path, "gh", "exit 4")
    argv = ["stdio", "--", python_sdk.python(), STDIO_SERVER]
    with Agent(tmp_path, "legacy", *argv, env=env) as agent:
        assert json.loads(agent.text("whoami"))["source"] == "unresolved"
