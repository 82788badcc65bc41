"""docs/deploy.md by its own commands, in pods that a real kubelet runs."""

import json
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from support import cluster as clusters
from support import docs, install, node, oidc_provider, redis
from support.certificates import Certificates
from support.cluster import PATIENCE
from support.images import NODE_IMAGE, Images
from support.mcp_client import LEGACY, McpClient, refusal_of
from support.process import wait_until
from support.release import PUBLIC_HOST, REGISTRY, Outside, Release, browse, load
from support.signing_in import BareClient

PUBLIC_URL = f"https://{PUBLIC_HOST}"
REDIRECT = "http://127.0.0.1:1/callback"
BACKEND_IMAGE = f"{REGISTRY}/waiting:1"


def steps(heading):
    return docs.steps("deploy.md", heading)


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    images = Images(tmp_path_factory.mktemp("images"))
    recipe = images.directory / "waiting"
    recipe.write_text(
        f'FROM {NODE_IMAGE}\nCOPY waiting_server.mjs /\nENTRYPOINT ["node", "/waiting_server.mjs"]'
    )
    backend = f"docker build -f {recipe} -t {BACKEND_IMAGE} {install.SCRIPTS}\n"
    backend += f"docker push {BACKEND_IMAGE}"
    images.shell(steps("## Memory Core on Kubernetes")[0] + steps("### Stdio servers")[0] + backend)
    yield images
    images.discard()


@pytest.fixture(scope="module")
def cluster(images, tmp_path_factory):
    # Nothing can be installed from the node's network.
    install.conda("redis", redis.PACKAGE)
    install.npm("oidc-provider", oidc_provider.PACKAGE)
    with clusters.running(tmp_path_factory.mktemp("cluster"), images.pushed()) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def core(cluster, images):
    """Memory Core, as the page's first section installs it. That also makes the namespace."""
    release = Release(cluster, "mcp")
    cluster.add_volume("core")
    _, mint, install, _ = steps("## Memory Core on Kubernetes")
    release.shell(images.docker + mint + install)
    return release


def token(cluster, name):
    return (cluster.home / f"seatgate-seats/tokens/{name}.token").read_text().strip()


def test_memory_core_serves_a_seat_and_nobody_else(cluster, core):
    check = steps("## Memory Core on Kubernetes")[3]
    assert '"alice"' in core.shell(f"trap 'kill %1' EXIT\n{check}").stdout

    alice = core.client(token(cluster, "alice")).connect()
    assert alice.data("list_permissions")["identity"] == "@alice"
    stranger = core.client(None)
    stranger.headers["X-Preferred-Username"] = "alice"
    assert refusal_of(stranger.initialize()) == (401, "missing-token")
    (pod,) = core.pods()
    with pytest.raises(httpx.ConnectError):
        httpx.get(f"http://{pod['status']['podIP']}:3001/mcp", trust_env=False)
    state = (
        "kubectl -n mcp exec deploy/mcp -c backend -- sh -c 'echo /data/*.sqlite /data/seatgate/*'"
    )
    assert core.shell(state).stdout.split() == ["/data/graph.sqlite", "/data/seatgate/*"]


def test_a_load_balancer_probes_the_traffic_port_by_the_pods_address(core):
    (pod,) = core.pods()
    for path in ["healthz", "readyz"]:
        reply = httpx.get(f"http://{pod['status']['podIP']}:8080/{path}", trust_env=False)
        assert reply.status_code == 200


def test_a_client_in_another_pod_does_as_the_page_says(cluster, core):
    hello = {
        "protocolVersion": LEGACY,
        "capabilities": {},
        "clientInfo": {"name": "a", "version": "1"},
    }
    message = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello})
    core.shell("kubectl create secret generic seat --from-file=$SEATS/tokens/alice.token")
    container = {
        "name": "agent",
        "image": f"{REGISTRY}/seatgate-servers:0.3.0",
        "command": ["sleep", "3600"],
        "volumeMounts": [{"name": "seat", "mountPath": "/run/secrets/seat"}],
    }
    spec = {
        "containers": [container],
        "volumes": [{"name": "seat", "secret": {"secretName": "seat"}}],
        "automountServiceAccountToken": False,
        # The cluster has no DNS.
        "hostAliases": [
            {"ip": httpx.URL(core.client(None).url).host, "hostnames": ["mcp.mcp.svc"]}
        ],
    }
    cluster.create({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "agent"}, "spec": spec})
    core.shell(f"kubectl wait --for=condition=Ready pod/agent --timeout={PATIENCE}s")

    (command,) = steps("## Clients in the cluster")
    call = f"echo '{message}' | kubectl exec -i agent -- {command}"
    assert "serverInfo" in json.loads(core.shell(call).stdout)["result"]
    assert "--allow-http" in core.shell(call.replace("--allow-http", ""), check=False).stderr


def test_the_secret_is_updated_safely_after_a_rotation_added_a_key(cluster, core, images):
    session = core.client(token(cluster, "alice")).connect()
    core.shell("cd; openssl rand -hex 32 > next.secret; put next.secret")
    core.upgrade({"sharedSecret": {"key": "next.secret", "previousKey": "gateway.secret"}})

    seatgate = steps("## Memory Core on Kubernetes")[1].splitlines()[-1].partition(" seat ")[0]
    (update,) = steps("### Updating the Secret")
    core.shell(f"{images.docker}\n{seatgate} seat mint carol\n{update}{update}")
    keys = cluster.get("-nmcp", "secret/seatgate")["data"].keys()
    assert keys == {"registry.json", "gateway.secret", "next.secret"}
    core.deliver()
    carol = core.client(token(cluster, "carol"))
    wait_until(lambda: carol.whoami().status_code == 200, "the new seat")
    assert session.data("list_permissions")["identity"] == "@alice"
    assert restarts(core) == 0


def test_a_configuration_that_check_refuses_fails_the_upgrade(cluster, core):
    before = cluster.get("-nmcp", "configmap/mcp")["data"]
    done = core.upgrade({"route": {"rule": [{"effect": "alow"}]}}, check=False)
    assert done.returncode != 0
    assert "alow" in done.stdout + done.stderr
    assert cluster.get("-nmcp", "configmap/mcp")["data"] == before


def test_the_operators_commands_work_and_blocks_and_the_trail_outlast_the_pod(cluster, core):
    core.client(token(cluster, "alice")).connect()
    printed = core.shell("cd\n" + steps("## Operating")[0]).stdout
    for expected in ["LAST CALL", 'Blocked "alice"', "1 in force"]:
        assert expected in printed

    core.shell(f"kubectl -n mcp delete pod {core.pods()[0]['metadata']['name']} --grace-period=2")
    assert refusal_of(core.client(token(cluster, "alice")).initialize()) == (403, "user-blocked")
    assert (
        core.client(token(cluster, "bob")).connect().data("list_permissions")["identity"] == "@bob"
    )
    assert "list_permissions" in core.shell("gw audit --user alice").stdout
    assert restarts(core) == 0


def test_stdio_servers_run_confined_with_homes_that_outlast_the_pod(cluster, core):
    tools = Release(cluster, "tools")
    cluster.add_volume("tools")
    tools.shell(steps("### Stdio servers")[1])
    tools.shell("gw doctor")
    alice, bob = token(cluster, "alice"), token(cluster, "bob")
    now = tools.client(alice, "/time").connect().call("get_current_time", {"timezone": "UTC"})
    assert not now.get("isError"), now
    entity = {"name": "plan", "entityType": "note", "observations": []}
    tools.client(alice, "/memory").connect().data("create_entities", {"entities": [entity]})

    # The same image and user can read the secret, unless it is in the sandbox.
    peek = "require('fs').readFileSync('/run/secrets/seatgate/gateway.secret')"
    tools.shell(f'kubectl -n mcp exec deploy/mcp -- node -e "{peek}"')
    routes = json.loads(tools.shell("helm -n mcp get values tools -ojson").stdout)["routes"]
    routes.append({"path": "/peek", "command": ["node", "-e", peek], "process": {"home": "peek"}})
    tools.upgrade({"routes": routes, "pod": {"annotations": {"restarted": "yes"}}})
    assert tools.client(alice, "/peek").initialize().status_code == 502
    logs = "kubectl -n mcp logs deploy/mcp "
    wait_until(lambda: "EACCES" in tools.shell(logs).stdout, "the server's error")

    for caller, entities in [(alice, [entity]), (bob, [])]:
        assert tools.client(caller, "/memory").connect().data("read_graph")["entities"] == entities


@pytest.fixture(scope="module")
def team(cluster, core):
    """Two replicas behind Traefik, with a Redis and a provider on the node's address."""
    home: Path = cluster.home
    certificates = Certificates(home / "provider", node.ADDRESS)
    provider = oidc_provider.OidcProvider(home / "provider")
    provider.serve_pods(node.ADDRESS, certificates, f"{PUBLIC_URL}/oauth/callback")
    store = redis.Redis(
        home / "redis", settings=f"bind 127.0.0.1 {node.ADDRESS}\nprotected-mode no"
    )
    values = {
        "gateway": {"image": f"{REGISTRY}/seatgate:0.3.0"},
        "backend": {"image": BACKEND_IMAGE, "resources": {"requests": {"cpu": "10m"}}},
        "config": {
            "redis": {"url": f"redis://{node.ADDRESS}:{store.port}"},
            "oidc": [{"issuer": provider.issuer, "ca_file": "ca.pem", "user_prefix": "sso."}],
        },
        "files": {"ca.pem": certificates.ca.read_text()},
    }
    (home / "team.json").write_text(json.dumps(values))
    release = Release(cluster, "team")
    with provider, store:
        release.shell(f"""
            kubectl -n mcp create secret generic oidc --from-file={provider.client_secret_file}
            helm -n mcp install team deploy/helm/seatgate \\
                -f deploy/helm/seatgate/ci/team-values.yaml -f ~/team.json --wait
        """)
        yield release


@pytest.fixture(scope="module")
def carol(cluster, team):
    """A seat's token, minted in a pod."""
    team.shell("cd\n" + steps("### Replicas")[0])
    return (cluster.home / "carol.token").read_text().strip()


@pytest.fixture(scope="module")
def ada(team):
    """A client that Ada has signed in through Traefik, and its tokens."""
    with httpx.Client(transport=Outside(), base_url=PUBLIC_URL, timeout=PATIENCE) as browser:
        wait_until(lambda: browser.get("/readyz").is_success, "Traefik's route")
        client = BareClient(PUBLIC_URL, browser.post, "Editor", REDIRECT)
        back = browse(browser, client.link(), "ada", until=REDIRECT)
        yield SimpleNamespace(client=client, tokens=client.redeem(SimpleNamespace(url=back)))


def from_outside(token):
    return McpClient("https://127.0.0.1/mcp", token, headers={"Host": PUBLIC_HOST})


def test_each_replica_knows_a_seat_that_was_minted_in_a_pod_and_a_sign_in(team, carol, ada):
    assert len(team.pods()) == 2
    for pod in team.pods():
        url = f"http://{pod['status']['podIP']}:8080/mcp"
        for bearer, user in [(carol, "carol"), (ada.tokens["access_token"], "sso.ada")]:
            seen = McpClient(url, bearer, headers={"Host": PUBLIC_HOST}).data("wait")
            assert seen == {"user": user, "pod": pod["metadata"]["name"]}


def test_three_rolling_upgrades_under_load_lose_no_call(team, carol, ada):
    with load([team.client(carol), from_outside(ada.tokens["access_token"])]) as outcomes:
        team.replace_pods()
        for version in ["2", "3"]:
            team.upgrade({"backend": {"env": {"VERSION": version}}})
        wait_until(lambda: len(team.pods()) == 2, "the old pods to end", PATIENCE)

    print(outcomes)
    assert [outcome for outcome in outcomes if outcome.startswith("lost")] == []
    # The calls were answered by pods of all four generations.
    assert len({pod.rpartition("-")[0] for pod in outcomes}) == 4
    renewed = ada.client.refresh(ada.tokens).json()["access_token"]
    assert from_outside(renewed).data("wait")["user"] == "sso.ada"


def test_a_search_of_the_pods_output_says_which_period_it_read(team, carol):
    team.client(carol).data("wait")
    (search,) = steps("### The audit trail")
    wait_until(lambda: "wait" in team.shell(search.replace("alice", "carol")).stdout, "the line")
    assert "audit line(s), from 2" in team.shell(search).stderr


def test_agents_connections_approvals_and_locks_take_few_values_and_span_replicas(team, carol):
    pods = {pod["metadata"]["name"]: pod["status"]["podIP"] for pod in team.pods()}
    first, second = (f"http://{address}:8080" for address in pods.values())
    host = {"Host": PUBLIC_HOST}
    team.shell(steps("### Tool locks")[0])
    lock = json.loads((team.cluster.home / "tools.json").read_text())
    lock["tools"] = [tool for tool in lock["tools"] if tool["name"] != "unreviewed"]
    approve = {"effect": "approve", "tools": ["erase"], "approvers": {"groups": ["leads"]}}
    route = {
        "upstream_token": {"kind": "key", "label": "Key"},
        "rule": [{"effect": "allow"}, approve],
    }
    team.upgrade(
        {"config": {"agents": {}}, "route": route, "files": {"tools.json": json.dumps(lock)}}
    )
    team.deliver()
    for replica in [first, second]:
        client = McpClient(f"{replica}/mcp", carol, headers=host)
        wait_until(
            lambda it=client: refusal_of(it.try_call("wait"))[1] == "not-connected", "reload"
        )
    assert {pod["metadata"]["name"] for pod in team.pods()} == pods.keys()

    team.shell("echo carols-key | gw connection set --route /mcp --user carol")
    exchange = {
        "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
        "subject_token": carol,
        "subject_token_type": "urn:ietf:params:oauth:token-type:access_token",
        "resource": f"{PUBLIC_URL}/mcp",
        "name": "helper",
    }
    reply = httpx.post(f"{first}/oauth/token", data=exchange, headers=host, trust_env=False)
    assert reply.status_code == 200, reply.text
    helper = McpClient(f"{second}/mcp", reply.json()["access_token"], headers=host)
    wait_until(lambda: refusal_of(helper.try_call("wait")) == (200, None), "the other replica")
    seen = helper.data("wait")
    assert (seen["user"], seen["actor"]) == ("carol", "helper")
    assert seen["authorization"] == "Bearer carols-key"

    assert refusal_of(helper.try_call("unreviewed")) == (200, "tool-changed")
    waiting = helper.call("erase")["_meta"]["seatgate/approvalId"]
    called = team.shell("kubectl -n mcp logs -l app.kubernetes.io/instance=mcp -c backend").stdout
    assert "called wait" in called and "erase" not in called and "unreviewed" not in called
    team.shell(f"gw approval allow {waiting}")
    assert helper.data("erase")["user"] == "carol"


def restarts(release):
    (pod,) = release.pods()
    statuses = pod["status"]["initContainerStatuses"] + pod["status"]["containerStatuses"]
    return sum(status["restartCount"] for status in statuses)
