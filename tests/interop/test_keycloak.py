"""The real Keycloak, with examples/keycloak/realm.json and the recipe in docs/providers.md."""

import json
import re
import shlex
from functools import partial

import pytest

from support import docs, process
from support.gateway import binary
from support.keycloak_realm import CLIENT_SECRET, LOGIN_CLIENT, PASSWORD
from support.local import Agent, Login
from support.mcp_client import MODERN, McpClient, refusal_of
from support.official_clients import TYPESCRIPT_CLIENTS
from support.process import free_port, wait_until

ADMITTED, DENIED, INVALID = (200, None), (200, "denied-by-policy"), (401, "invalid-token")
INTROSPECTION = ["validate", "client_id", "client_secret_file"]
CALLBACK = "http://127.0.0.1/callback"
RULE = '[[route.rule]]\neffect = "{}"\ngroups = ["{}"]\n'

both_checks = pytest.mark.parametrize("keys", [[], INTROSPECTION], ids=["jwt", "introspection"])
both_flows = pytest.mark.parametrize("flow", [[], ["--device"]], ids=["browser", "device"])


@pytest.fixture
def realm(keycloak):
    return keycloak.realm


@pytest.fixture(scope="module")
def staffed(keycloak):
    """The imported realm, with roles and groups."""
    realm = keycloak.realm
    realm.add_roles("staff", "suspended")
    realm.add_group("team", roles=["staff"])
    realm.add_group("guests")
    return realm


@pytest.fixture(scope="module")
def open_realm(keycloak):
    """A realm after the recipe's steps for clients that register themselves."""
    realm = keycloak.new_realm()
    changes = {
        "trusted-hosts": {
            "trusted-hosts": ["127.0.0.1", "localhost"],
            "host-sending-registration-request-must-match": ["false"],
        },
        "allowed-protocol-mappers": {"allowed-protocol-mapper-types": []},
    }
    for policy in realm.admin("GET", "/components"):
        if policy.get("subType") == "anonymous" and policy["providerId"] in changes:
            policy["config"] |= changes[policy["providerId"]]
            realm.admin("PUT", f"/components/{policy['id']}", policy)
    realm.grant(scope_mappings(realm), [f"default-roles-{realm.name}"])
    return realm


@pytest.fixture(scope="module")
def hidden_realm(keycloak):
    """A realm, and its issuer, at whose address nothing listens."""
    realm, public = keycloak.new_realm(), f"http://127.0.0.1:{free_port()}"
    realm.admin("PUT", body={"attributes": {"frontendUrl": public}})
    return realm, f"{public}/realms/{realm.name}"


@pytest.fixture
def url(gateway, keycloak):
    return f"{gateway.move_to(keycloak.gateway_port).url}/mcp"


@pytest.fixture
def serve(gateway, url, whoami_server):
    """Serves the recipe, with those `keys` that it has commented out, and then `more`."""

    def start(realm, keys=(), *more, upstream=whoami_server.url, route="", addresses=None):
        source = docs.block("providers.md", "## Keycloak", "toml")
        for key in keys:
            source, found = re.subn(f"^# (?={key} =)", "", source, flags=re.MULTILINE)
            assert found == 1, f"the recipe has no {key}"
        recipe = docs.block("providers.md", "# Identity providers", "toml") + route + source
        ours = {
            "https://mcp.example.com": gateway.url,
            "http://127.0.0.1:3001/mcp": upstream,
            "https://auth.example.com/realms/neo": realm.issuer,
        }
        (gateway.directory / "client.secret").touch(0o600)
        (gateway.directory / "client.secret").write_text(f"{CLIENT_SECRET}\n")
        gateway.configure(docs.localised(recipe, ours | (addresses or {})), *more).start()

    return start


@pytest.fixture
def outcome(url, whoami_server):
    """Calls a tool with a token, and checks that the server saw it only if it was admitted."""

    def call(token):
        before = whoami_server.requests()
        found = refusal_of(McpClient(url, token, revision=MODERN).try_call("whoami"))
        assert whoami_server.requests() == before + (found == ADMITTED)
        return found

    return call


@both_flows
def test_a_person_reaches_memory_core_by_the_commands_in_the_docs(
    flow, serve, gateway, url, realm, memory_core, tmp_path
):
    serve(realm, upstream=memory_core.url, route='profile = "memory-core"\n')
    alice = realm.add_user("alice")
    gateway.run("doctor")

    # The form for a client that is registered at the provider.
    _, command = docs.block("clients.md", "## `login`", "sh").splitlines()
    _, *args = shlex.split(docs.localised(command, {"https://mcp.example.com/mcp": url}))
    login = sign_in(realm, alice, tmp_path, *args, *flow)

    explained = gateway.run("explain", "--json", stdin=access_token(login)).stdout
    assert json.loads(explained)["userId"] == alice.name
    with Agent(tmp_path, "legacy", "connect", url) as agent:
        assert json.loads(agent.text("list_permissions"))["identity"] == f"@{alice.name}"


def test_memory_cores_variables_introspect_until_logout(gateway, url, realm, memory_core):
    ours = {
        "http://127.0.0.1:3001/mcp": memory_core.url,
        "https://mcp.example.com/mc": gateway.url,
        "https://auth.example.com/realms/neo": realm.issuer,
    }
    script = docs.localised(docs.block("drop-in.md", "# Memory Core's variables", "sh"), ours)
    gateway.env = {
        **dict(re.findall(r"^export (\w+)=(\S+)", script, re.MULTILINE)),
        "NEO_OAUTH_CLIENT_SECRET": CLIENT_SECRET,
        "SEATGATE_LISTEN": f"127.0.0.1:{gateway.port}",
    }
    process.run([binary(), "check"], gateway.directory, env=gateway.env)
    gateway.argv = [binary(), "serve"]
    gateway.start()
    alice = realm.add_user("alice")
    kept, ended = realm.sign_in(alice), realm.sign_in(alice)

    log_out(realm, ended)

    client = McpClient(url, kept["access_token"]).connect()
    assert client.data("list_permissions")["identity"] == f"@{alice.name}"
    # With Memory Core down, a request that was passed on would get 502.
    memory_core.stop()
    try:
        assert refusal_of(McpClient(url, ended["access_token"]).initialize()) == INVALID
    finally:
        memory_core.start()


@both_checks
def test_the_server_learns_who_called(keys, serve, gateway, url, realm):
    serve(realm, keys)
    alice = realm.add_user("alice")
    token = realm.token(alice)

    seen = McpClient(url, token, revision=MODERN).data("whoami")["headers"]

    assert (seen["x-auth-user"], seen["x-auth-subject"]) == (alice.name, alice.id)
    assert (seen["x-auth-issuer"], seen["x-auth-client"]) == (realm.issuer, LOGIN_CLIENT)
    assert "mcp" in seen["x-auth-scopes"].split(",")
    assert "default-roles-neo" in seen["x-auth-groups"].split(",")
    assert token not in str(seen) + gateway.log()


@both_checks
def test_only_an_access_token_with_the_scope_is_admitted(keys, serve, outcome, realm):
    serve(realm, keys)
    alice = realm.add_user("alice")
    tokens = realm.sign_in(alice)
    other = realm.add_client("other", CALLBACK, defaultClientScopes=["basic", "profile", "roles"])

    assert outcome(tokens["access_token"]) == ADMITTED
    assert outcome(tokens["id_token"]) == INVALID
    assert outcome(tokens["refresh_token"]) == INVALID
    # Keycloak tells a client that is not in `aud` only that the token is inactive.
    assert outcome(realm.token(alice, other)) == (INVALID if keys else (401, "wrong-audience"))


@both_checks
def test_keycloak_is_reached_under_an_internal_name(keys, serve, outcome, hidden_realm):
    realm, issuer = hidden_realm
    addresses = {
        "https://auth.example.com/realms/neo": issuer,
        "https://keycloak.internal:8443/realms/neo": realm.issuer,
    }
    serve(realm, [*keys, "discovery_url"], addresses=addresses)

    # There is no page to sign in at.
    client = realm.add_client("script", CALLBACK, directAccessGrantsEnabled=True)
    grant = {"grant_type": "password", "username": realm.add_user("alice").name}
    reply = realm.post("token", {**grant, "password": PASSWORD, "client_id": client})

    assert outcome(reply.json()["access_token"]) == ADMITTED


@both_checks
def test_rules_judge_roles(keys, serve, outcome, staffed):
    serve(staffed, keys, RULE.format("allow", "staff"), RULE.format("deny", "suspended"))

    def outcome_for(**memberships):
        return outcome(staffed.token(staffed.add_user("alice", **memberships)))

    assert outcome_for(roles=["staff"]) == ADMITTED
    assert outcome_for(groups=["team"]) == ADMITTED
    assert outcome_for() == DENIED
    assert outcome_for(groups=["team"], roles=["suspended"]) == DENIED


def test_rules_judge_groups(serve, outcome, staffed):
    rules = '[[route.rule]]\neffect = "allow"\n' + RULE.format("deny", "/guests")
    serve(staffed, [], rules, addresses={'"realm_access.roles"': '"groups"'})

    def outcome_for(*groups):
        return outcome(staffed.token(staffed.add_user("alice", groups=groups)))

    assert outcome_for("team") == ADMITTED
    assert outcome_for("team", "guests") == DENIED
    assert outcome_for() == DENIED, "Keycloak leaves out an empty claim, so nothing is known"


def test_the_realm_file_lets_no_client_register_itself(realm):
    assert realm.register({"redirect_uris": [CALLBACK]}).status_code == 403


@pytest.mark.parametrize(
    "name, verdict",
    [("realm", "refuses anonymous registration"), ("open_realm", "lets clients register")],
)
def test_doctor_says_whether_clients_can_register(name, verdict, serve, gateway, request):
    realm = request.getfixturevalue(name)
    serve(realm)
    clients = realm.admin("GET", "/clients")

    assert verdict in gateway.run("doctor", check=False).stdout
    assert len(realm.admin("GET", "/clients")) == len(clients)


@pytest.mark.parametrize("client", [TYPESCRIPT_CLIENTS[0], TYPESCRIPT_CLIENTS[-1]], ids=str)
def test_a_client_registers_itself_and_calls(client, serve, url, open_realm, tmp_path):
    realm = open_realm
    serve(realm)
    alice = realm.add_user("alice")

    report = client.sign_in_and_call(tmp_path, url, "whoami", partial(realm.consent, user=alice))

    seen = report["result"]["structuredContent"]["headers"]
    assert (seen["x-auth-user"], seen["x-auth-subject"]) == (alice.name, alice.id)
    (registered,) = realm.admin("GET", f"/clients?clientId={seen['x-auth-client']}")
    assert registered["consentRequired"]


def test_a_deny_rule_holds_for_a_self_registered_client_once_the_scope_has_its_role(
    serve, outcome, open_realm
):
    realm = open_realm
    realm.add_roles("suspended")
    serve(realm, [], '[[route.rule]]\neffect = "allow"\n', RULE.format("deny", "suspended"))
    alice, bob = realm.add_user("alice"), realm.add_user("bob", roles=["suspended"])
    # A client that names scopes gets none of the realm's defaults, such as `profile` and `roles`.
    metadata = {"token_endpoint_auth_method": "none", "scope": "mcp offline_access"}
    client = realm.register({**metadata, "redirect_uris": [CALLBACK]}).json()["client_id"]
    token = partial(realm.token, client=client, scope=metadata["scope"])
    assert outcome(token(bob)) == ADMITTED, "his token lists some roles, and looks whole"

    realm.grant(scope_mappings(realm), ["suspended"])

    assert outcome(token(bob)) == DENIED
    assert outcome(token(alice)) == ADMITTED


def test_a_self_registered_client_cannot_bring_a_mapper(open_realm):
    mapper = {
        "name": "name",
        "protocol": "openid-connect",
        "protocolMapper": "oidc-usermodel-property-mapper",
        "config": {"user.attribute": "firstName", "claim.name": "preferred_username"},
    }
    client = {"publicClient": True, "redirectUris": [CALLBACK]}

    assert open_realm.register(client, "default").status_code == 201
    assert (
        open_realm.register({**client, "protocolMappers": [mapper]}, "default").status_code == 403
    )


def test_key_rotation_needs_no_restart(serve, outcome, keycloak):
    realm = keycloak.new_realm()
    serve(realm, [], 'jwks_refresh = "1s"')
    alice = realm.add_user("alice")
    old = realm.token(alice)
    assert outcome(old) == ADMITTED
    (first,) = realm.admin("GET", "/components?name=rsa-generated")

    kind = {key: first[key] for key in ("providerId", "providerType", "parentId")}
    realm.admin("POST", "/components", {**kind, "name": "next", "config": {"priority": ["200"]}})
    new = realm.token(alice)
    assert (outcome(new), outcome(old)) == (ADMITTED, ADMITTED)

    realm.admin("DELETE", f"/components/{first['id']}")
    wait_until(lambda: outcome(old) == INVALID, "the old key to go")
    assert outcome(new) == ADMITTED


@pytest.mark.parametrize("end", ["logout", "disabled"])
def test_introspection_sees_a_session_end(end, serve, outcome, realm):
    serve(realm, INTROSPECTION, 'cache_ttl = "1s"')
    alice = realm.add_user("alice")
    tokens = realm.sign_in(alice)
    assert outcome(tokens["access_token"]) == ADMITTED

    if end == "logout":
        log_out(realm, tokens)
    else:
        realm.disable(alice)

    wait_until(lambda: outcome(tokens["access_token"]) == INVALID, "the token to stop")


def test_a_signature_does_not_show_a_logout(serve, outcome, realm):
    serve(realm)
    tokens = realm.sign_in(realm.add_user("alice"))
    log_out(realm, tokens)
    assert outcome(tokens["access_token"]) == ADMITTED


def test_connect_renews_a_login_until_its_grant_is_revoked(
    serve, url, outcome, keycloak, whoami_server, tmp_path
):
    realm = keycloak.new_realm()
    realm.admin("PUT", body={"accessTokenLifespan": 4, "revokeRefreshToken": True})
    serve(realm)
    alice = realm.add_user("alice")
    login = sign_in(realm, alice, tmp_path, "login", url, "--client-id", LOGIN_CLIENT)
    first, used = access_token(login), set()
    # The login is an offline session, which this leaves alone.
    for session in realm.admin("GET", f"/users/{alice.id}/sessions"):
        realm.admin("DELETE", f"/sessions/{session['id']}")

    with Agent(tmp_path, "auto", "connect", url) as agent:

        def renewed_twice():
            assert agent.headers()["x-auth-user"] == alice.name
            used.add(access_token(login))
            return len(used - {first}) >= 2

        wait_until(renewed_twice, "two renewals")
        assert outcome(first) == (401, "expired-token")

        realm.admin("DELETE", f"/users/{alice.id}/consents/{LOGIN_CLIENT}")
        wait_until(lambda: "exception" in agent.attempt("whoami"), "the last token to expire")
        before = whoami_server.requests()
        assert "seatgate login" in agent.attempt("whoami")["exception"]
        assert whoami_server.requests() == before


@both_flows
def test_login_works_with_a_client_that_requires_pkce(flow, serve, url, outcome, realm, tmp_path):
    serve(realm)
    attributes = {
        "pkce.code.challenge.method": "S256",
        "oauth2.device.authorization.grant.enabled": "true",
    }
    client = realm.add_client("strict", CALLBACK, attributes=attributes)

    args = ["login", url, "--client-id", client, *flow]
    login = sign_in(realm, realm.add_user("alice"), tmp_path, *args)

    assert outcome(access_token(login)) == ADMITTED


def sign_in(realm, user, home, *args):
    with Login(home, *args) as login:
        login.finish(partial(realm.consent, user=user))
    assert f" as {user.name}." in login.log()
    return login


def access_token(login):
    return json.loads(login.stored().read_text())["access_token"]


def log_out(realm, tokens):
    realm.post("logout", {"client_id": LOGIN_CLIENT, "refresh_token": tokens["refresh_token"]})


def scope_mappings(realm):
    (scope,) = (each for each in realm.admin("GET", "/client-scopes") if each["name"] == "mcp")
    return f"/client-scopes/{scope['id']}/scope-mappings"
