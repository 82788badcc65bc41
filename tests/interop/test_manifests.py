"""The chart and the Kustomize base on a real API server, and their settings in a real gateway."""

import tomllib

import pytest

from support.deployment import CHART, DEPLOY, deployed_memory_core, node_probe_passes
from support.docs import block
from support.mcp_client import MODERN, McpClient, refusal_of
from support.pod import Pod
from support.process import answers, wait_until

EXAMPLES = ["memory-core", "oidc", "replicas", "routes", "sign-in", "stdio", "team"]
OVERLAYS_REDIS = "redis://mcp-redis:6379"
TRAIL = "/var/lib/seatgate/audit.jsonl"
SELECTOR = ["app.kubernetes.io/name", "app.kubernetes.io/instance"]
GENERIC = {"backend": {"kind": "generic"}}
SHARED = {"replicas": 2, "persistence": {"enabled": False}, **GENERIC}
REDIS = {"redis": {"url": OVERLAYS_REDIS}}


@pytest.fixture
def token(seat_secret):
    return seat_secret["alice"]


def test_every_example_of_the_chart_is_tested_here_or_in_pods():
    assert sorted(each.name for each in (CHART / "ci").iterdir()) == [
        f"{name}-values.yaml" for name in EXAMPLES
    ]


def test_the_kustomize_base_protects_memory_core_and_serves_a_seat(restricted, token):
    restricted.kubectl("apply", "--server-side", "-k", DEPLOY / "kustomize/base")
    pod = sound_pod(restricted)
    assert restricted.get("deployment/mcp")["spec"]["strategy"] == {"type": "Recreate"}

    gateway = pod.gateway()
    gateway.run("check", "--offline")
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
    gateway.run("check", "--offline")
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

    gateways[0].run("check", "--offline")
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


def test_the_overlay_fronts_another_backend(restricted, token, whoami_server, redis):
    restricted.kubectl("apply", "--server-side", "-k", DEPLOY / "kustomize/any-backend")
    pod = sound_pod(restricted)
    assert restricted.get("service/mcp")["spec"]["sessionAffinity"] == "ClientIP"
    assert restricted.get("persistentvolumeclaims")["items"] == []
    assert pod.environment(pod.backend) == {"PORT": "8000"}
    assert volume_at(pod, "/var/lib/seatgate") is None

    gateway = pod.gateway()
    gateway.run("check", "--offline")
    addresses = {"http://127.0.0.1:8000/mcp": whoami_server.url, OVERLAYS_REDIS: redis.url}
    with gateway.on_loopback(addresses):
        alice = McpClient(f"{gateway.url}/mcp", token, revision=MODERN)
        assert alice.data("whoami")["headers"]["x-auth-user"] == "alice"


@pytest.mark.parametrize("setup", ["helm-replicas", "base", "any-backend"])
def test_the_operators_commands_in_the_docs_work_and_a_block_lasts(
    restricted, seat_secret, whoami_server, redis, setup
):
    if setup == "helm-replicas":
        restricted.install("memory-core", {**SHARED, "config": REDIS})
    else:
        restricted.kubectl("apply", "--server-side", "-k", DEPLOY / "kustomize" / setup)
    addresses = {f"http://127.0.0.1:{8000 if 'any' in setup else 3001}/mcp": whoami_server.url}
    is_shared = setup in ("helm-replicas", "any-backend")
    if is_shared:
        addresses[OVERLAYS_REDIS] = redis.url
    pod = Pod(restricted)
    commands = block("deploy.md", "## Operating", "sh")
    search = block("deploy.md", "### The audit trail", "sh")
    assert ",".join(f"{key}={pod.labels[key]}" for key in SELECTOR) in search
    commands += search if is_shared else "gw audit --user alice"

    with pod.gateway().on_loopback(addresses) as gateway:
        McpClient(f"{gateway.url}/mcp", seat_secret["alice"]).connect()
        trail = gateway.log_path if is_shared else gateway.files.path(TRAIL)
        wait_until(lambda: '"initialize"' in trail.read_text(), "the call's audit line")
        printed = gateway.shell(commands)
        for expected in ["LAST CALL", 'Blocked "alice"', "1 in force", "initialize"]:
            assert expected in printed.stdout
        wait_until(lambda: '"event":"user-block"' in trail.read_text(), "the block's audit line")

    if is_shared:
        gateway = Pod(restricted).gateway().on_loopback(addresses)
    else:
        assert gateway.files.path("/var/lib/seatgate/blocks.json").exists()
        assert "persistentVolumeClaim" in volume_at(pod, "/var/lib/seatgate")
    with gateway:
        alice, bob = (McpClient(f"{gateway.url}/mcp", each) for each in seat_secret.values())
        bob.connect()
        assert refusal_of(alice.initialize()) == (403, "user-blocked")


def test_backup_and_restore_take_blocks_from_the_volume_to_redis(
    restricted, seat_secret, whoami_server, redis
):
    addresses = {"http://127.0.0.1:3001/mcp": whoami_server.url}
    restricted.install("memory-core", GENERIC)
    backup = restricted.directory / "backup"
    alone = Pod(restricted).gateway().on_loopback(addresses)
    alone.shell(f"seatgate user block alice; seatgate backup - > {backup}")

    restricted.install("memory-core", {**SHARED, "config": REDIS})
    with Pod(restricted).gateway().on_loopback({**addresses, OVERLAYS_REDIS: redis.url}) as replica:
        replica.shell(f"seatgate restore - < {backup}")
        alice = McpClient(f"{replica.url}/mcp", seat_secret["alice"])
        wait_until(lambda: refusal_of(alice.initialize()) == (403, "user-blocked"), "the block")


def test_the_secret_is_rotated_with_no_restart_and_no_lost_session(
    restricted, token, whoami_server
):
    restricted.install("memory-core", SHARED)
    before = restricted.pod_template()
    addresses = {"http://127.0.0.1:3001/mcp": whoami_server.url}
    first, second = (Pod(restricted).gateway().on_loopback(addresses) for _ in range(2))

    def step(key, previous, *replicas):
        keys = {"key": key, "previousKey": previous}
        restricted.install("memory-core", {**SHARED, "sharedSecret": keys})
        assert restricted.pod_template() == before
        for replica in replicas:
            replica.reconfigure(restricted.get("configmap/mcp")["data"]["seatgate.toml"])

    def status(client, replica):
        client.url = f"{replica.url}/mcp"
        return client.try_call("whoami").status_code

    with first, second:
        old = McpClient(f"{first.url}/mcp", token).connect()
        step("gateway.secret", "next.secret", first, second)
        # The kubelets do not deliver a change at the same time.
        step("next.secret", "gateway.secret", first)
        new = McpClient(f"{first.url}/mcp", token).connect()
        assert {status(client, each) for client in (old, new) for each in (first, second)} == {200}
        step("next.secret", "", first)
        assert (status(old, first), status(new, first)) == (404, 200)


def test_new_rules_restart_no_pod_and_gain_no_blanket_allowance(restricted, token):
    notes = restricted.install("memory-core")
    assert f"http://mcp.{restricted.name}.svc:8080/mcp" in notes
    assert "needs --allow-http" in notes
    sound_pod(restricted)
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
    assert pod.sidecar["lifecycle"]["preStop"]["exec"]["command"] == ["seatgate", "drain"]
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
    assert pod.shared_with_gateway(pod.backend) == []

    service = namespace.get("service/mcp")
    assert service["spec"]["selector"].items() <= pod.labels.items()
    assert [port["targetPort"] for port in service["spec"]["ports"]] == [8080]
    policy = namespace.get("networkpolicy/mcp")["spec"]
    assert policy["podSelector"]["matchLabels"].items() <= pod.labels.items()
    assert policy["policyTypes"] == ["Ingress"]
    admitted = [port["port"] for rule in policy["ingress"] for port in rule["ports"]]
    assert admitted == list(admitted_ports)
    return pod
