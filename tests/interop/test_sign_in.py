"""Clients that are given only the URL sign people in with Chromium, and reach Memory Core."""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from support.forges import APPLICATION, GitHubApp, GitHubOAuthApp, GitLab
from support.keycloak_realm import CLIENT_SECRET
from support.mcp_client import McpClient, refusal_of
from support.process import wait_until
from support.signing_in import CLIENTS, BareClient, SigningInClient, configure, poster
from support.web import Balancer, WebServer

TTL = 2
SHORT_TOKENS = f'token_ttl = "{TTL}s"\n'
SERVED = (200, None)


@pytest.fixture
def at_keycloak(keycloak, memory_core):
    """Configures gateways as one application of a realm at which no client can register."""
    realm = keycloak.realm
    assert realm.register({"redirect_uris": ["http://127.0.0.1/callback"]}).status_code == 403

    def prepare(url, gateways, *parts, keys=""):
        application = realm.add_client("seatgate", f"{url}/oauth/callback", secret=CLIENT_SECRET)
        parts = [f'public_url = "{url}"', memory_core.route(), *parts]
        for gateway in gateways:
            source = f'[[oidc]]\nissuer = "{realm.issuer}"'
            configure(gateway, application, *parts, source, keys=keys).start()
        return realm

    return prepare


@pytest.fixture
def replicas(new_gateway):
    return [new_gateway(), new_gateway()]


@pytest.fixture
def balancer(replicas):
    with Balancer([each.port for each in replicas]) as server:
        yield server


@pytest.fixture
def bare_client():
    """Registers a client of the gateway whose public URL is `url`."""
    with WebServer() as application:
        yield lambda url, post=None: BareClient(
            url, post or poster(url), "Bare client", f"{application.url}/callback"
        )


def let_tokens_expire():
    # An expiry is rounded up to a whole second.
    expired = time.monotonic() + TTL + 1
    wait_until(lambda: time.monotonic() > expired, "the token to expire")


def outlive_a_token(client, user):
    let_tokens_expire()
    assert client.identity() == f"@{user}"


def loses_access(client):
    wait_until(lambda: client.identity() is None, "the client to ask for another login")


def verdict(gateway, tokens):
    return refusal_of(McpClient(f"{gateway.url}/mcp", tokens["access_token"]).whoami())


def on(redis):
    return f'[redis]\nurl = "{redis.url}"\ntimeout = "30s"'


@pytest.mark.parametrize("kind", CLIENTS)
def test_one_login_lasts_until_the_person_is_disabled(kind, at_keycloak, gateway, tab, tmp_path):
    realm = at_keycloak(gateway.url, [gateway], keys=SHORT_TOKENS)
    alice = realm.add_user("alice")

    with SigningInClient(kind, tmp_path, f"{gateway.url}/mcp") as client:
        assert client.sign_in(tab, alice.name) == f"@{alice.name}"
        outlive_a_token(client, alice.name)
        gateway.restart()
        let_tokens_expire()
        assert client.recover() == f"@{alice.name}"

        realm.disable(alice)

        loses_access(client)


def test_a_person_is_the_same_with_keycloaks_own_token(
    at_keycloak, keycloak, gateway, bare_client, tab
):
    realm = at_keycloak(gateway.move_to(keycloak.gateway_port).url, [gateway])
    gateway.run("doctor")
    alice = realm.add_user("alice")
    tokens = [bare_client(gateway.url).sign_in(tab, alice.name)["access_token"], realm.token(alice)]

    ours, theirs = callers = [McpClient(f"{gateway.url}/mcp", each).connect() for each in tokens]

    assert {each.data("list_permissions")["identity"] for each in callers} == {f"@{alice.name}"}
    for key in ("userId", "issuer", "subject"):
        assert ours.whoami().json()[key] == theirs.whoami().json()[key]


@pytest.mark.parametrize("provider", [GitLab, GitHubApp, GitHubOAuthApp])
def test_one_login_at_a_forge_lasts_until_it_is_revoked_there(
    provider, gateway, memory_core, tab, tmp_path
):
    user, url = provider.__name__.lower(), f"{gateway.url}/mcp"
    with provider() as forge, SigningInClient("typescript-v2", tmp_path, url) as client:
        forge.callback = f"{gateway.url}/oauth/callback"
        source = f'{forge.source()}allow_users = ["{user}"]'
        configure(gateway, APPLICATION, memory_core.route(), source, keys=SHORT_TOKENS).start()

        assert client.sign_in(tab, user) == f"@{user}"
        outlive_a_token(client, user)
        gateway.kill()
        gateway.start()
        let_tokens_expire()
        assert client.recover() == f"@{user}"
        assert forge.refreshes >= 2 or provider is GitHubOAuthApp

        forge.revoke(user)

        loses_access(client)


def test_each_step_may_reach_another_replica(at_keycloak, replicas, balancer, redis, tab, tmp_path):
    realm = at_keycloak(balancer.url, replicas, on(redis), keys=f'{SHORT_TOKENS}store = "redis"')
    alice = realm.add_user("alice")

    with SigningInClient("python", tmp_path, f"{balancer.url}/mcp") as client:
        assert client.sign_in(tab, alice.name) == f"@{alice.name}"
        outlive_a_token(client, alice.name)

        steps = balancer.steps[:6]
        assert [f"{method} {path}" for method, path, _ in steps] == [
            "POST /oauth/register",
            "GET /oauth/authorize",
            "POST /oauth/authorize",
            "GET /oauth/callback",
            *["POST /oauth/token"] * 2,
        ]
        assert all(one != other for one, other in pairwise(port for *_, port in steps))
        realm.disable(alice)
        loses_access(client)


@pytest.mark.parametrize("by", ["client", "operator"])
def test_a_revocation_ends_a_stream_on_the_other_replica(
    by, at_keycloak, replicas, balancer, redis, bare_client, tab
):
    realm = at_keycloak(balancer.url, replicas, on(redis), keys='store = "redis"')
    one, other = replicas
    client = bare_client(balancer.url, poster(one.url))
    alice = realm.add_user("alice")
    tokens = client.sign_in(tab, alice.name)
    assert [verdict(each, tokens) for each in replicas] == [SERVED, SERVED]

    with McpClient(f"{other.url}/mcp", tokens["access_token"]).connect().listen() as stream:
        assert stream.status_code == 200
        if by == "client":
            client.send("revoke", token=tokens["refresh_token"]).raise_for_status()
        else:
            one.run("grant", "revoke", "--user", alice.name)
        revoked = time.monotonic()
        stream.read()
        print(f"the stream ended {time.monotonic() - revoked:.3f} s after the revocation")
        # A second is promised. The rest is for a loaded machine.
        assert time.monotonic() - revoked < 5

    assert [verdict(each, tokens)[0] for each in replicas] == [401, 401]
    assert client.refresh(tokens).json()["error"] == "invalid_grant"


def test_refreshes_at_once_on_two_replicas_keep_gitlabs_only_refresh_token(
    replicas, balancer, redis, memory_core, bare_client, tab
):
    with GitLab() as gitlab, ThreadPoolExecutor(6) as pool:
        gitlab.callback = f"{balancer.url}/oauth/callback"
        parts = [f'public_url = "{balancer.url}"', memory_core.route(), gitlab.source(), on(redis)]
        for each in replicas:
            configure(each, APPLICATION, *parts, keys='store = "redis"').start()
        client = bare_client(balancer.url)
        tokens = client.sign_in(tab, "carol")

        # It is a race, so once shows little.
        for rounds in range(1, 11):
            replies = list(pool.map(client.refresh, [tokens] * 6))

            assert [reply.status_code for reply in replies] == [200] * 6
            assert gitlab.refreshes == rounds
            pairs = [reply.json() for reply in replies]
            assert {verdict(each, pair) for each in replicas for pair in pairs} == {SERVED}
            tokens = pairs[0]


@pytest.mark.parametrize("store", ["sqlite", "redis"])
def test_a_grant_and_its_end_survive_a_kill(store, at_keycloak, gateway, bare_client, tab, request):
    victims, parts, keys = [gateway], [], ""
    if store == "redis":
        redis = request.getfixturevalue("redis")
        victims, parts, keys = [redis, gateway], [on(redis)], 'store = "redis"'
    realm = at_keycloak(gateway.url, [gateway], *parts, keys=keys)
    client = bare_client(gateway.url)

    def crash():
        for each in reversed(victims):
            each.kill()
        for each in victims:
            each.start()

    tab.sign_in(client.link(), realm.add_user("alice").name)
    crash()
    tokens = client.redeem(tab)
    for _ in range(2):
        crash()
        assert verdict(gateway, tokens) == SERVED
        tokens = client.refresh(tokens).raise_for_status().json()

    client.send("revoke", token=tokens["refresh_token"]).raise_for_status()
    crash()
    assert verdict(gateway, tokens)[0] == 401
    assert client.refresh(tokens).json()["error"] == "invalid_grant"
