"""The chart and the Kustomize base on a real API server, and their settings in a real gateway."""

import secrets
import tomllib

import pytest

from support.deployment import CHART, DEPLOY, deployed_memory_core, node_probe_passes
from support.gateway import Gateway
from support.mcp_client import MODERN, McpClient, refusal_of
from support.pod import Pod
from support.process import answers

EXAMPLES = ["memory-core", "oidc", "replicas", "sign-in"]


@pytest.fixture
def token(restricted, tmp_path):
    """Makes the Secret `seatgate` as docs/deploy.md does, and returns Alice's seat token."""
    seats = Gateway(tmp_path / "seats").configure('[seats]\nplane = "production"')
    token = seats.mint("alice")["alice"]
    (seats.directory / "gateway.secret").write_text(secrets.token_hex(32) + "\n")
    files = [f"--from-file={seats.directory / f}" for f in ("registry.json", "gateway.secret")]
    restricted.kubectl("create", "secret", "generic", "seatgate", *files)
    return token


def test_every_example_of_the_chart_is_tested_here():
    assert sorted(each.name for each in (CHART / "ci").iterdir()) == [
        f"{name}-values.yaml" for name in EXAMPLES
    ]


@pytest.mark.parametrize("tool", ["helm", "kustomize"])
def test_memory_core_is_protected_and_serves_a_seat(restricted, token, tool):
    if tool == "helm":
        assert f"http://mcp.{restricted.name}.svc:8080/mcp" in restricted.install("memory-core")
    else:
        restricted.kubectl("apply", "--server-side", "-k", DEPLOY / "kustomize/base")
    pod = sound_pod(restricted)
    assert restricted.get("deployment/mcp")["spec"]["strategy"] == {"type": "Recreate"}

    gateway = pod.gateway()
    gateway.run("check")
    files, env = pod.mount(pod.backend), pod.environment(pod.backend)
    assert env["NEO_MEMORY_SHARING_DEFAULT_POLICY"] == "private"
    assert env["NEO_MAILBOX_DEFAULT_REPLY_POLICY"] == "blocked"
    assert env["NEO_MCP_LISTEN_HOST"] == "127.0.0.1"
    core = deployed_memory_core(files, env)
    probe = pod.backend["readinessProbe"]["exec"]["command"]
    assert not node_probe_passes(probe, core)

    with gateway.on_loopback({f"http://127.0.0.1:{env['MCP_HTTP_PORT']}/mcp": core.url}), core:
        assert node_probe_passes(probe, core)
        for name in ["startupProbe", "readinessProbe", "livenessProbe"]:
            assert answers(gateway.admin + pod.sidecar[name]["httpGet"]["path"])
        alice = McpClient(f"{gateway.url}/mcp", token, headers={"Host": "mcp:8080"}).connect()
        assert alice.data("list_permissions")["identity"] == "@alice"
        assert files.path("/data/graph.sqlite").exists()
        assert '"alice"' in gateway.run("identity", "pins").stdout
        assert "persistentVolumeClaim" in volume_at(pod, "/var/lib/seatgate")

        wider = alice.try_call("query_raw_memories", {"query": "x", "memorySharing": "team"})
        assert refusal_of(wider) == (200, "crosses-tenants")
        stranger = McpClient(alice.url, headers={"X-Preferred-Username": "alice"})
        assert refusal_of(stranger.initialize()) == (401, "missing-token")
        assert (core.stop(), gateway.stop()) == (0, 0)


def test_the_oidc_example_serves_a_token_for_its_public_url(
    restricted, token, oidc_provider, memory_core
):
    secret = f"--from-file={oidc_provider.client_secret_file}"
    restricted.kubectl("create", "secret", "generic", "oidc", secret)
    restricted.install("oidc")
    pod = sound_pod(restricted, admitted_ports=[8080, 9090])
    assert all(rule["from"] for rule in restricted.get("networkpolicy/mcp")["spec"]["ingress"])
    (rule,) = restricted.get("ingress/mcp")["spec"]["rules"]
    assert rule["host"] == "mcp.example.com"

    gateway = pod.gateway()
    gateway.run("check")
    addresses = {
        "https://auth.example.com/realms/agents": oidc_provider.issuer,
        "http://127.0.0.1:3001/mcp": memory_core.url,
    }
    resource = "https://mcp.example.com/mcp"
    oidc_provider.issue_for(resource, "opaque")
    with gateway.on_loopback(addresses):
        headers = {"Host": rule["host"]}
        agent = McpClient(f"{gateway.url}/mcp", oidc_provider.token(resource), headers=headers)
        assert agent.connect().data("list_permissions")["identity"] == "@client.agent"
        assert '"client.agent"' in gateway.run("identity", "pins").stdout


def test_replicas_accept_each_others_sessions_for_a_service_account(
    restricted, token, kubernetes, whoami_server, redis
):
    restricted.install("replicas")
    gateways = [sound_pod(restricted).gateway(), Pod(restricted).gateway()]
    assert restricted.get("service/mcp")["spec"]["sessionAffinity"] == "ClientIP"
    assert restricted.get("poddisruptionbudget/mcp")["spec"]["maxUnavailable"] == 1

    gateways[0].run("check")
    addresses = {
        "https://kubernetes.default.svc.cluster.local": kubernetes.issuer,
        "https://kubernetes.default.svc": kubernetes.url,
        "http://127.0.0.1:8000/mcp": whoami_server.url,
        "redis://redis:6379": redis.url,
    }
    first, second = (gateway.on_loopback(addresses) for gateway in gateways)
    with first, second:
        indexer = kubernetes.token("indexer", "mcp", "agents")
        client = McpClient(f"{first.url}/mcp", indexer).connect()
        assert client.session
        client.url = f"{second.url}/mcp"
        user = client.data("whoami")["headers"]["x-auth-user"]
        assert user == "system:serviceaccount:agents:indexer"
        assert redis.cli("HEXISTS", "seatgate:v1:pins", f"name:{user}") == "1"


def test_the_overlay_fronts_another_backend(restricted, token, whoami_server):
    restricted.kubectl("apply", "--server-side", "-k", DEPLOY / "kustomize/any-backend")
    pod = sound_pod(restricted)
    assert restricted.get("service/mcp")["spec"]["sessionAffinity"] == "ClientIP"
    assert restricted.get("persistentvolumeclaims")["items"] == []
    assert pod.environment(pod.backend) == {"PORT": "8000"}
    assert volume_at(pod, "/var/lib/seatgate") is None

    gateway = pod.gateway()
    gateway.run("check")
    with gateway.on_loopback({"http://127.0.0.1:8000/mcp": whoami_server.url}):
        alice = McpClient(f"{gateway.url}/mcp", token, revision=MODERN)
        assert alice.data("whoami")["headers"]["x-auth-user"] == "alice"


def test_new_rules_restart_no_pod_and_gain_no_blanket_allowance(restricted, token):
    restricted.install("memory-core")
    before = restricted.pod_template()
    own = {"effect": "allow", "tools": ["list_*"]}
    restricted.install("memory-core", {"route": {"rule": [own]}})

    assert restricted.pod_template() == before
    (route,) = tomllib.loads(restricted.get("configmap/mcp")["data"]["seatgate.toml"])["route"]
    assert route["rule"] == [own]


def test_an_uninstall_keeps_the_data_and_the_policy_and_a_new_install_adopts_them(restricted):
    restricted.install("memory-core")
    claim = restricted.get("persistentvolumeclaim/mcp")["metadata"]["uid"]
    restricted.helm("uninstall", "mcp")
    left = restricted.get("deployments,services,networkpolicies,persistentvolumeclaims")["items"]
    assert [each["kind"] for each in left] == ["NetworkPolicy", "PersistentVolumeClaim"]

    restricted.install("memory-core")
    assert restricted.get("persistentvolumeclaim/mcp")["metadata"]["uid"] == claim


def test_the_namespace_refuses_a_pod_that_is_not_restricted(restricted):
    restricted.install("memory-core")
    pod = restricted.pod_template()
    del pod["spec"]["initContainers"][0]["securityContext"]
    assert 'violates PodSecurity "restricted' in restricted.create(pod, check=False).stderr


def volume_at(pod, path):
    names = [each["name"] for each in pod.sidecar["volumeMounts"] if each["mountPath"] == path]
    return next((volume for volume in pod.spec["volumes"] if volume["name"] in names), None)


def sound_pod(namespace, admitted_ports=(8080,)):
    """Has the API server admit the pod, and checks what every way to deploy promises."""
    pod = Pod(namespace)
    assert pod.sidecar["restartPolicy"] == "Always"
    drain = pod.backend["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert 0 < drain < pod.spec["terminationGracePeriodSeconds"]
    assert pod.spec["automountServiceAccountToken"] is False
    for container in [pod.sidecar, pod.backend]:
        assert {"startupProbe", "readinessProbe", "livenessProbe"} <= container.keys()
        assert container["resources"]["requests"].keys() == {"cpu", "memory"}
        assert container["securityContext"]["readOnlyRootFilesystem"]
        assert all(
            each["name"] == "data" for each in container["volumeMounts"] if "subPath" in each
        )
    assert [mount["name"] for mount in pod.backend["volumeMounts"]] == ["data", "tmp"]

    (service,) = namespace.get("services")["items"]
    assert service["spec"]["selector"].items() <= pod.labels.items()
    assert [port["targetPort"] for port in service["spec"]["ports"]] == [8080]
    policy = namespace.get("networkpolicy/mcp")["spec"]
    assert policy["podSelector"]["matchLabels"].items() <= pod.labels.items()
    assert policy["policyTypes"] == ["Ingress"]
    admitted = [port["port"] for rule in policy["ingress"] for port in rule["ports"]]
    assert admitted == list(admitted_ports)
    return pod
