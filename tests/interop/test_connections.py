"""People who signed in at the real Keycloak connect their own accounts, in a real browser.

The third parties are the real Gitea, and a remote server on the official Python SDK.
"""

import json
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.parse import urlsplit

import httpx
import pytest

from support import docs, install, python_sdk
from support.gateway import SEATS
from support.gitea import Gitea
from support.keycloak_realm import CLIENT_SECRET, PASSWORD
from support.mcp_client import MODERN, McpClient, refusal_of, result_of
from support.process import Process, free_port, listening, wait_until
from support.signing_in import BareClient, configure, poster
from support.stdio_route import stdio_route
from support.web import WebServer

SERVED = (200, None)
NOT_CONNECTED = (200, "not-connected")


class Remote(Process):
    """The SDK's server, whose tokens are due for a refresh after `lifetime` seconds."""

    def __init__(self, directory, lifetime):
        port = free_port()
        script = install.SCRIPTS / "authorizing_server.py"
        argv = [python_sdk.python(), script, str(port), str(lifetime)]
        super().__init__("remote", argv, directory, ready=lambda: listening(port))
        example = docs.block("connections.md", "## Connect by OAuth", "toml")
        addresses = {"https://mcp.notes.example.com": f"http://127.0.0.1:{port}"}
        self.route = docs.localised(example, addresses)

    def refreshes(self):
        return re.findall(r"^refresh (\w+)$", self.log(), re.MULTILINE)


@pytest.fixture
def serve(keycloak):
    """Starts gateways as one application at Keycloak. The first one's URL is the public one."""

    def start(gateways, *parts):
        url, realm = gateways[0].url, keycloak.realm
        application = realm.add_client("seatgate", f"{url}/oauth/callback", secret=CLIENT_SECRET)
        top = f'public_url = "{url}"\nallowed_hosts = ["127.0.0.1"]'
        for gateway in gateways:
            source = f'[[oidc]]\nissuer = "{realm.issuer}"'
            configure(gateway, application, top, *parts, source).start()
        return realm

    return start


@pytest.fixture
def new_client():
    with WebServer() as application:
        yield lambda url: BareClient(url, poster(url), "Editor", f"{application.url}/callback")


def allow(tab, link, user=None):
    """Allows a client's request, up to the page that asks for the third party's account."""
    tab.open(link)
    tab.press("Allow")
    if user:
        tab.log_in(user)
    assert tab.heading.startswith("Connect your account at"), tab.text


def test_two_people_act_at_gitea_by_key_and_by_oauth(
    serve, gateway, new_client, chromium, tmp_path
):
    with Gitea(tmp_path / "gitea") as gitea:
        redirect_uri = f"{gateway.url}/oauth/connected/by-oauth"
        client_id, gateway.env["GITEA_SECRET"] = gitea.add_application(redirect_uri)
        tables = {
            "/by-key": 'kind = "key"\nlabel = "Gitea token"',
            "/by-oauth": f'kind = "oauth"\nissuer = "{gitea.url}"\nscopes = ["read:user"]\n'
            f'client_id = "{client_id}"\nclient_secret_env = "GITEA_SECRET"',
        }
        command = [python_sdk.python(), install.SCRIPTS / "gitea_server.py", gitea.url]
        routes = [
            stdio_route(command, path=path, ports=[urlsplit(gitea.url).port])
            + f'[route.upstream_token]\nenv = "GITEA_TOKEN"\n{table}'
            for path, table in tables.items()
        ]
        realm = serve([gateway], *routes)
        assert f"redirect URI: {redirect_uri}" in gateway.run("doctor", check=False).stdout
        client = new_client(gateway.url)

        callers, keys = [], []
        for name in ("alice", "bob"):
            login = f"{name}-at-gitea"
            gitea.add_user(login)
            keys.append(gitea.personal_token(login))
            with chromium.tab() as tab:
                url = f"{gateway.url}/by-key"
                allow(tab, client.link(resource=url), realm.add_user(name).name)
                assert tab.do("audit") == []
                tab.do("fill", "secret", keys[-1])
                tab.do("leaveByKey", "Enter")
                callers.append((login, McpClient(url, client.redeem(tab)["access_token"])))

                url = f"{gateway.url}/by-oauth"
                allow(tab, client.link(resource=url))
                tab.press("Connect")
                tab.do("fill", "user_name", login)
                tab.do("fill", "password", PASSWORD)
                tab.do("leaveByKey", "Enter")
                tab.press("Authorize Application")
                callers.append((login, McpClient(url, client.redeem(tab)["access_token"])))

                tab.open(f"{gateway.url}/oauth/account")
                assert tab.text.count("Connected since") == 2
                assert tab.do("audit") == []

        for login, caller in callers:
            assert caller.connect().data("account") == {"login": login, "token": "[redacted]"}
        assert not [secret for secret in [*keys, "eyJ"] if secret in gateway.log()]


def test_a_server_on_the_sdk_is_connected_by_discovery_alone(
    serve, gateway, new_client, tab, tmp_path
):
    with Remote(tmp_path / "remote", lifetime=3600) as remote:
        realm = serve([gateway], remote.route)
        url, client = f"{gateway.url}/notes", new_client(gateway.url)
        alice = realm.add_user("alice").name
        allow(tab, client.link(resource=url), alice)
        tab.press("Not now")
        caller = McpClient(url, client.redeem(tab)["access_token"]).connect()
        assert result_of(caller.request("tools/list")) == {"tools": []}
        reply = caller.try_call("account")
        assert refusal_of(reply) == NOT_CONNECTED

        (page,) = re.findall(r"http\S+", result_of(reply)["content"][0]["text"])
        tab.open(page)
        tab.press("Connect Notes")
        assert "Notes is connected." in tab.text
        assert refusal_of(caller.try_call("account")) == (404, "unknown-session")
        assert caller.connect().data("account") == {"login": "account-1"}

        gateway.run("user", "block", alice)
        assert "revoked account-1" in remote.log()


def test_no_refresh_token_is_spent_twice_though_a_replica_is_killed(
    serve, new_gateway, new_client, redis, tab, tmp_path
):
    with Remote(tmp_path / "remote", lifetime=2) as remote, ThreadPoolExecutor(8) as pool:
        survivor, victim = replicas = [new_gateway(), new_gateway()]
        realm = serve(replicas, 'state = "redis"', f'[redis]\nurl = "{redis.url}"', remote.route)
        client = new_client(survivor.url)
        allow(tab, client.link(resource=f"{survivor.url}/notes"), realm.add_user("alice").name)
        tab.press("Connect")
        token = client.redeem(tab)["access_token"]

        def call(replica):
            with suppress(httpx.TransportError):
                caller = McpClient(f"{replica.url}/notes", token, revision=MODERN)
                return refusal_of(caller.try_call("account"))

        def all_call():
            verdicts = set(pool.map(call, replicas * 4))
            assert SERVED in verdicts and NOT_CONNECTED not in verdicts
            return len(remote.refreshes()) >= 3

        wait_until(all_call, "three refreshes")
        hold = remote.directory / "hold"
        hold.touch()
        wait_until(lambda: pool.submit(call, victim) and "holding" in remote.log(), "a refresh")
        victim.kill()
        hold.unlink()

        # The new tokens went to the dead replica, so the person has to connect again.
        wait_until(lambda: call(survivor) == NOT_CONNECTED, "the lock to lapse")
        tab.open(f"{survivor.url}/oauth/account")
        tab.press("Replace your connection")
        assert call(survivor) == SERVED
        sent = remote.refreshes()
        assert len(sent) == len(set(sent))


def test_the_guides_commands_give_a_seat_its_key(gateway, whoami_server):
    example = docs.block("connections.md", "## Connect by key", "toml")
    addresses = {
        "https://mcp.tracker.example.com/mcp": whoami_server.url,
        "https://tracker.example.com": gateway.url,
    }
    gateway.configure(docs.localised(example, addresses), SEATS)
    token = gateway.mint("ci")["ci"]
    caller = McpClient(f"{gateway.start().url}/tracker", token, revision=MODERN)
    lines = docs.block("connections.md", "## Give a seat a key", "sh").splitlines()
    store, show, remove = (shlex.split(line.partition("<")[0])[1:] for line in lines)

    gateway.run(*store, stdin="key-of-ci\r\n")
    assert caller.data("whoami")["headers"]["authorization"] == "Bearer key-of-ci"
    assert json.loads(gateway.run(*show).stdout)["connections"][0]["status"] == "connected"
    gateway.run(*remove)
    wait_until(lambda: refusal_of(caller.try_call("whoami")) == NOT_CONNECTED, "the removal")
