"""One password connects three clients to five routes, on two replicas, at each kind of provider."""

import json
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import product
from pathlib import Path

import httpx
import pytest

from support.forges import APPLICATION, Authorization, GitHubApp, GitHubOAuthApp, GitLab
from support.gitea import Gitea
from support.keycloak_realm import CLIENT_SECRET, PASSWORD
from support.mcp_client import McpClient, refusal_of
from support.process import free_port, wait_until
from support.signing_in import BareClient, configure, poster
from support.web import Balancer, WebServer

FIXTURES = Path(__file__).parent / "fixtures"
PATHS = ["/mcp", "/notes", "/tracker", "/wiki", "/builds"]
TTL = 10
SERVED = (200, None)


class Site:
    """Two replicas on Redis behind a balancer, with a route at each of `PATHS`."""

    def __init__(self, replicas, balancer, redis, application):
        self.replicas, self.url, self._redis = replicas, balancer.url, redis
        self.callback = f"{self.url}/oauth/callback"
        self._redirect = f"{application.url}/callback"
        self.passwords = 0

    def serve(self, source, client_id, secret=CLIENT_SECRET, keys=""):
        upstream = f"http://127.0.0.1:{free_port()}/mcp"
        routes = [f'[[route]]\npath = "{path}"\nupstream = "{upstream}"' for path in PATHS]
        parts = [f'public_url = "{self.url}"', *routes, source]
        parts.append(f'[redis]\nurl = "{self._redis.url}"\ntimeout = "30s"')
        for replica in self.replicas:
            configure(
                replica, client_id, *parts, keys=f'store = "redis"\ntoken_ttl = "{TTL}s"\n{keys}'
            )
            (replica.directory / "sign-in.secret").write_text(secret)
            replica.start()

    def client(self, name):
        return BareClient(self.url, poster(self.url), name, self._redirect)

    def connect(self, tab, client, path, user):
        """Does what each page asks for, and returns the tokens and the number of clicks."""
        tab.open(client.link(resource=self.url + path))
        for clicks in range(6):
            if tab.url.startswith(self._redirect):
                return client.redeem(tab), clicks
            if tab.url.startswith(self.url):
                tab.press("Allow")
            elif "Authorize Application" in tab.text:
                tab.press("Authorize Application")
            else:
                self.passwords += 1
                is_gitea = "/user/login" in tab.url
                tab.do("fill", "user_name" if is_gitea else "username", user)
                tab.do("fill", "password", PASSWORD)
                tab.do("leaveByKey", "Enter")
        raise AssertionError(f"the sign-in does not end; it is at {tab.url}: {tab.text}")

    def verdicts(self, path, tokens):
        callers = [McpClient(each.url + path, tokens["access_token"]) for each in self.replicas]
        return {refusal_of(caller.whoami()) for caller in callers}


@pytest.fixture
def site(new_gateway, redis):
    replicas = [new_gateway(), new_gateway()]
    with Balancer([each.port for each in replicas]) as balancer, WebServer() as application:
        yield Site(replicas, balancer, redis, application)


def one_password_then_disabled(site, tab, user, disable):
    grants, clicks = [], []
    for client, path in product([site.client(name) for name in ("Editor", "Chat", "CLI")], PATHS):
        tokens, count = site.connect(tab, client, path, user)
        assert site.verdicts(path, tokens) == {SERVED}
        grants.append((client, path, tokens))
        clicks.append(count)
    assert (site.passwords, clicks[1:]) == (1, [1] * 14)

    def renewed(grant):
        client, path, tokens = grant
        tokens = client.refresh(tokens).raise_for_status().json()
        assert tokens["expires_in"] <= TTL
        assert site.verdicts(path, tokens) == {SERVED}
        return client, path, tokens

    with ThreadPoolExecutor(len(grants)) as pool:
        grants = list(pool.map(renewed, grants))

    disable()
    # An expiry is rounded up to a whole second.
    deadline = time.monotonic() + TTL + 1
    wait_until(lambda: time.monotonic() > deadline, "token_ttl to pass")
    for _, path, tokens in grants:
        assert {status for status, _ in site.verdicts(path, tokens)} == {401}
    for client, _, tokens in grants:
        assert client.refresh(tokens).json()["error"] == "invalid_grant"
    assert json.loads(site.replicas[0].run("grant", "list", "--json").stdout)["grants"] == []
    tab.open(site.client("Another").link())
    assert user not in tab.text, "the browser still has its session"


def test_keycloak_with_its_default_settings(site, keycloak, tab):
    realm = keycloak.plain_realm()
    application = realm.add_client("seatgate", site.callback, secret=CLIENT_SECRET)
    site.serve(f'[[oidc]]\nissuer = "{realm.issuer}"', application)
    alice = realm.add_user("alice")

    one_password_then_disabled(site, tab, alice.name, lambda: realm.disable(alice))


def test_a_busy_person_outlasts_keycloaks_idle_time_without_an_offline_token(site, keycloak, tab):
    realm = keycloak.plain_realm()
    realm.admin("PUT", "", {"ssoSessionIdleTimeout": TTL})
    application = realm.add_client("seatgate", site.callback, secret=CLIENT_SECRET)
    site.serve(f'[[oidc]]\nissuer = "{realm.issuer}"', application, keys='scopes = ["openid"]')
    client = site.client("Editor")
    tokens, _ = site.connect(tab, client, "/mcp", realm.add_user("alice").name)

    for _ in range(3):
        assert tokens["expires_in"] <= TTL / 2
        expiry = time.monotonic() + tokens["expires_in"]
        wait_until(lambda end=expiry: time.monotonic() > end, "the token to expire")
        tokens = client.refresh(tokens).raise_for_status().json()


def test_gitea(site, tab, tmp_path):
    with Gitea(tmp_path / "gitea") as gitea:
        gitea.add_user("alice")
        site.serve(f'[[oidc]]\nissuer = "{gitea.url}"', *gitea.add_application(site.callback))
        assert (
            "the provider takes the application"
            in site.replicas[0].run("doctor", check=False).stdout
        )

        one_password_then_disabled(site, tab, "alice", lambda: gitea.disable("alice"))


@pytest.mark.parametrize("provider", [GitLab, GitHubApp, GitHubOAuthApp])
def test_a_forge(provider, site, tab):
    with provider() as forge:
        forge.callback = site.callback
        site.serve(forge.source(), APPLICATION)

        one_password_then_disabled(site, tab, "alice", lambda: forge.revoke("alice"))


@pytest.mark.parametrize("provider", [GitLab, GitHubOAuthApp])
def test_the_forges_token_is_revoked_with_the_last_client_and_session(provider, site, tab):
    with provider() as forge:
        forge.callback = site.callback
        site.serve(forge.source(), APPLICATION)
        client = site.client("Editor")
        tokens, _ = site.connect(tab, client, "/mcp", "alice")
        tab.open(f"{site.url}/oauth/account")
        tab.press("Sign out")
        tokens = client.refresh(tokens).raise_for_status().json()
        assert len(forge.live_tokens("alice")) == 1

        client.send("revoke", token=tokens["refresh_token"]).raise_for_status()

        wait_until(lambda: not forge.live_tokens("alice"), "the token to be revoked")


@pytest.mark.parametrize("store", ["sqlite", "redis"])
def test_grants_of_format_1_go_on_working_and_come_to_share_one_login(store, gateway, request):
    """The fixture has three grants of one person, which the first release made at GitLab.

    Their expiries were moved far ahead, and the same texts were put into that release's Redis keys.
    """
    with GitLab() as gitlab:
        text = (FIXTURES / "grants-1.json").read_text()
        saved = json.loads(text.replace(json.loads(text)["provider"], gitlab.url))
        gitlab.callback = f"{saved['public_url']}/oauth/callback"
        # The person has since revoked the third grant's token at GitLab.
        for access, refresh in saved["provider_tokens"][:2]:
            gitlab.remember(Authorization("alice", {"scope": "read_user"}, "", access, refresh))
        parts = [f'public_url = "{saved["public_url"]}"\nallowed_hosts = ["127.0.0.1"]']
        parts += [f'[[route]]\npath = "/mcp"\nupstream = "http://127.0.0.1:{free_port()}/mcp"']
        parts += [gitlab.source()]
        if store == "redis":
            redis = request.getfixturevalue("redis")
            for command in saved["redis"]:
                redis.cli(*command)
            parts.append(f'[redis]\nurl = "{redis.url}"\ntimeout = "30s"')
        else:
            with closing(sqlite3.connect(gateway.directory / "grants.sqlite")) as database:
                database.executescript("\n".join(saved["sqlite"]))
        keys = 'store = "redis"' if store == "redis" else ""
        configure(gateway, APPLICATION, *parts, keys=keys).start()

        def refresh(tokens) -> httpx.Response:
            form = {"grant_type": "refresh_token", "refresh_token": tokens["refresh_token"]}
            form["client_id"] = saved["client_id"]
            return poster(gateway.url)("/oauth/token", data=form)

        def verdict(tokens):
            return refusal_of(McpClient(f"{gateway.url}/mcp", tokens["access_token"]).whoami())

        *alive, dead = saved["tokens"]
        assert [verdict(each) for each in saved["tokens"]] == [SERVED] * 3
        alive = [refresh(each).raise_for_status().json() for each in alive]
        assert refresh(dead).json()["error"] == "invalid_grant"
        before = gitlab.live_tokens("alice")
        assert len(before) == 2, "the migration has revoked a token"

        gateway.restart()
        refreshes = gitlab.refreshes
        alive = [refresh(each).raise_for_status().json() for each in alive]

        assert [verdict(each) for each in alive] == [SERVED] * 2
        assert gitlab.refreshes == refreshes + 2
        assert len(set(before) & set(gitlab.live_tokens("alice"))) == 1, "they share no login"
