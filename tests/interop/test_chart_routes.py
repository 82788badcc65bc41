"""The chart with several routes, under a path, with an autoscaler, and twice in one release."""

import json
import re
import shutil
import tomllib

import httpx
import pytest

from support.deployment import CHART
from support.ingress import Router, rules_of
from support.mcp_client import McpClient, refusal_of
from support.pod import Pod

pytestmark = pytest.mark.usefixtures("gateway_api")

ISSUER = "https://auth.example.com/realms/agents"
HTTP_ROUTE = {"httpRoute": {"enabled": True, "parentRefs": [{"name": "public"}]}}
INGRESS = {"httpRoute": {"enabled": False}, "ingress": {"enabled": True}}


def fetch(router, url):
    """Gets a public URL through the router."""
    assert url.startswith("https://example.com/")
    reply = httpx.get(url.replace("https://example.com", router.url), trust_env=False)
    assert reply.status_code == 200, url
    return reply.json()


def unrouted(router, path):
    return httpx.get(router.url + path, trust_env=False).status_code == Router.UNROUTED


@pytest.mark.parametrize(
    ("kind", "values"),
    [("httproute", {}), ("ingress", INGRESS), ("httproute", {"ingress": {"enabled": True}})],
    ids=["httproute", "ingress", "httproute-beside-an-ingress"],
)
def test_three_routes_and_their_metadata_are_served_under_a_path(
    restricted, seat_secret, oidc_provider, whoami_server, redis, kind, values
):
    notes = restricted.install("routes", values)
    assert re.findall(r"The server of (\S+) cannot tell", notes) == ["/wiki"]
    servers = ["http://127.0.0.1:8001", "http://wiki:8000", "https://tickets.example.com"]
    addresses = {f"{server}/mcp": whoami_server.url for server in servers}
    addresses |= {ISSUER: oidc_provider.issuer, "redis://redis:6379": redis.url}
    gateway = Pod(restricted).gateway().on_loopback(addresses)
    rules = rules_of(restricted.get(f"{kind}/mcp"), {"mcp": gateway.port})

    with gateway, Router("example.com", rules) as router:
        for path in ["/tools/search", "/tools/wiki", "/tools/tickets"]:
            resource = f"https://example.com{path}"
            assert f"Clients connect to {resource}\n" in notes
            client = McpClient(router.url + path)
            challenge = client.initialize().headers["www-authenticate"]
            named = re.search('resource_metadata="(.*?)"', challenge)[1]
            for url in [named, f"https://example.com/.well-known/oauth-protected-resource{path}"]:
                assert fetch(router, url)["resource"] == resource

            client.token = oidc_provider.token(resource)
            headers = client.connect().data("whoami")["headers"]
            assert any("assertion" in name for name in headers) == (path == "/tools/tickets")
            denied = refusal_of(client.try_call("delete_page"))[1] == "denied-by-policy"
            assert denied == (path == "/tools/wiki")
        for path in ["/", "/toolshed", "/.well-known/oauth-protected-resource/other/mcp"]:
            assert unrouted(router, path)
        assert "client.agent" not in gateway.shell("seatgate user list --blocked").stdout
        assert "Blocked" in gateway.shell("seatgate user block agent").stdout


def test_sign_in_is_served_under_a_path(restricted, seat_secret, oidc_provider):
    secret = f"--from-file={oidc_provider.client_secret_file}"
    restricted.kubectl("create", "secret", "generic", "oidc", secret)
    base = "https://example.com/team/tools"
    restricted.install("sign-in", {"publicUrl": base, "ingress": {"enabled": False}, **HTTP_ROUTE})
    gateway = Pod(restricted).gateway().on_loopback({ISSUER: oidc_provider.issuer})
    rules = rules_of(restricted.get("httproute/mcp"), {"mcp": gateway.port})

    with gateway, Router("example.com", rules) as router:
        root = "https://example.com/.well-known"
        resource = fetch(router, f"{root}/oauth-protected-resource/team/tools/mcp")
        assert resource["authorization_servers"][0] == base
        server = fetch(router, f"{root}/oauth-authorization-server/team/tools")
        assert fetch(router, f"{base}/.well-known/openid-configuration")["issuer"] == base
        assert server["registration_endpoint"] == f"{base}/oauth/register"
        client = {"redirect_uris": ["http://127.0.0.1:1/"], "token_endpoint_auth_method": "none"}
        reply = httpx.post(f"{router.url}/team/tools/oauth/register", json=client, trust_env=False)
        assert reply.status_code == 201
        assert unrouted(router, "/oauth/register")


def test_an_httproute_has_no_timeout_unless_asked_and_gains_no_defaults(restricted):
    restricted.install("routes")
    stored = restricted.get("httproute/mcp")["spec"]
    assert [rule.get("timeouts") for rule in stored["rules"]] == [None, None]
    manifest = restricted.helm("get", "manifest", "mcp")
    (written,) = (each for each in manifest.split("\n---\n") if "kind: HTTPRoute" in each)
    parsed = restricted.kubectl("create", "--dry-run=client", "-ojson", "-f-", stdin=written)
    assert json.loads(parsed.stdout)["spec"] == stored

    for timeout, expected in [("1h30m", {"request": "1h30m"}), ("0s", {"request": "0s"})]:
        restricted.install("routes", {"httpRoute": {"timeout": timeout}})
        assert restricted.get("httproute/mcp")["spec"]["rules"][0].get("timeouts") == expected


def test_an_upgrade_leaves_the_autoscalers_number_alone(restricted):
    restricted.install("routes")
    scaler = restricted.get("horizontalpodautoscaler/mcp")["spec"]
    assert (scaler["scaleTargetRef"]["name"], scaler["maxReplicas"]) == ("mcp", 6)
    assert restricted.get("poddisruptionbudget/mcp")
    restricted.kubectl("scale", "deployment/mcp", "--replicas=5")

    restricted.install("routes", {"gateway": {"image": "new:1"}, "autoscaling": {"external": True}})
    assert restricted.get("deployment/mcp")["spec"]["replicas"] == 5
    assert restricted.get("horizontalpodautoscalers")["items"] == []


def test_a_server_in_the_namespace_is_closed_to_all_but_the_gateway(restricted):
    restricted.install("routes")
    _, policy = (each["spec"] for each in restricted.get("networkpolicies")["items"])
    assert policy["podSelector"] == {"matchLabels": {"app": "wiki"}}
    selector = restricted.get("deployment/mcp")["spec"]["selector"]
    assert policy["ingress"] == [{"from": [{"podSelector": selector}]}]


def test_a_gateway_alone_in_its_pod_drains_by_itself(restricted, seat_secret, whoami_server):
    routes = [{"path": "/wiki", "upstream": "http://wiki:8000/mcp"}]
    restricted.install("memory-core", {"backend": {"enabled": False}, "routes": routes})
    pod = Pod(restricted)
    assert pod.spec["containers"] == [pod.sidecar]
    assert "restartPolicy" not in pod.sidecar
    with pod.gateway().on_loopback({"http://wiki:8000/mcp": whoami_server.url}) as gateway:
        limits = tomllib.loads(gateway.config.read_text())["limits"]
        assert limits == {"shutdown_delay": "5s", "shutdown_timeout": "20s"}
        assert pod.spec["terminationGracePeriodSeconds"] > 25
        McpClient(f"{gateway.url}/wiki", seat_secret["alice"]).connect().data("whoami")


def umbrella(folder, aliases):
    """Writes a chart that depends on this one under each alias."""
    shutil.copytree(CHART, folder / "charts/seatgate")
    dependencies = [
        {"name": "seatgate", "version": "*", "alias": alias, "condition": f"{alias}.enabled"}
        for alias in aliases
    ]
    chart = {"apiVersion": "v2", "name": "team", "version": "1.0.0", "dependencies": dependencies}
    (folder / "Chart.yaml").write_text(json.dumps(chart))
    return folder


def alias_values(path):
    return {
        "enabled": True,
        "publicUrl": f"https://example.com{path}",
        "gateway": {"image": "seatgate:1", "secrets": ["seatgate"]},
        "backend": {"kind": "generic", "image": "server:1"},
        "config": {
            "seats": {"plane": "production", "registry": "/run/secrets/seatgate/registry.json"}
        },
        **HTTP_ROUTE,
    }


def test_two_aliases_share_a_release_and_a_host(restricted, seat_secret, whoami_server, tmp_path):
    chart = umbrella(tmp_path / "team", ["wiki", "issueTracker", "unused"])
    values = {"wiki": alias_values("/wiki"), "issueTracker": alias_values("/issues")}
    restricted.helm("install", "mcp", chart, values={**values, "unused": {"enabled": False}})

    names = ["mcp-issue-tracker", "mcp-wiki"]
    pods = {name: Pod(restricted, name) for name in names}
    for kind in ["deployments", "services", "networkpolicies", "persistentvolumeclaims"]:
        assert [each["metadata"]["name"] for each in restricted.get(kind)["items"]] == names
    for name in names:
        for selector in [
            restricted.get(f"service/{name}")["spec"]["selector"],
            restricted.get(f"deployment/{name}")["spec"]["selector"]["matchLabels"],
            restricted.get(f"networkpolicy/{name}")["spec"]["podSelector"]["matchLabels"],
        ]:
            assert [each for each in names if selector.items() <= pods[each].labels.items()] == [
                name
            ]

    addresses = {"http://127.0.0.1:3001/mcp": whoami_server.url}
    issues, wiki = (pods[name].gateway().on_loopback(addresses) for name in names)
    ports = dict(zip(names, [issues.port, wiki.port], strict=True))
    routes = restricted.get("httproutes")["items"]
    rules = [rule for route in routes for rule in rules_of(route, ports)]
    assert len({rule.path for rule in rules}) == len(rules)
    wiki.run("user", "block", "--unseen", "carol")
    with issues, wiki, Router("example.com", rules) as router:
        McpClient(f"{router.url}/issues/mcp", seat_secret["alice"]).connect()
        McpClient(f"{router.url}/wiki/mcp", seat_secret["bob"]).connect()
        for gateway, users in [(issues, ["alice"]), (wiki, ["bob"])]:
            callers = json.loads(gateway.run("who", "--json").stdout)["callers"]
            assert [each["user"] for each in callers] == users
        assert "carol" not in issues.run("user", "list").stdout


def test_long_names_that_differ_only_at_the_end_stay_apart(restricted, tmp_path):
    aliases = ["a_very_long_alias_one", "a_very_long_alias_two"]
    chart = umbrella(tmp_path / "team", aliases)
    values = {alias: alias_values(f"/{alias}") for alias in aliases}
    restricted.helm("install", "r" * 53, chart, values=values)
    assert len(restricted.get("services")["items"]) == 2
