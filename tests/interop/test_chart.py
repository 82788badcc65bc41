"""The chart's schema and its messages for values that cannot work."""

import secrets
import textwrap
import tomllib

import pytest

from support.deployment import CHART, DeployedGateway, Files, helm
from support.pod import Pod

BASE = CHART / "ci/memory-core-values.yaml"
SIGN_IN = CHART / "ci/sign-in-values.yaml"
REDIS = {"redis": {"url": "redis://redis:6379"}}
GENERIC = {"kind": "generic"}
NO_VOLUME = {"persistence": {"enabled": False}}
REPLICAS = {"replicas": 2, "backend": GENERIC, **NO_VOLUME}
PROVIDER = {"gitlab": {"url": "https://git.example.com"}}
ROUTES = CHART / "ci/routes-values.yaml"
SCALED = {"autoscaling": {"enabled": True}}
OTHER = {"name": "other", "image": "other:1"}
SEES_DATA = {**OTHER, "volumeMounts": [{"name": "data", "mountPath": "/mnt/"}]}
STDIO = {"command": ["server"], "process": {"home": "/tmp/homes"}}
PERSONAL_KEYS = {"upstream_token": {"kind": "key"}}
TRAIL = "/var/lib/seatgate/audit.jsonl"


def route(**keys):
    return {"routes": [{"path": "/other", **keys}]}


@pytest.mark.parametrize("example", sorted((CHART / "ci").iterdir()), ids=lambda path: path.name)
def test_the_examples_pass_the_linter(tmp_path, example):
    assert "0 chart(s) failed" in helm(tmp_path, "lint", "--strict", CHART, "-f", example).stdout


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"gateway": {"image": ""}}, "build deploy/Containerfile"),
        ({"backend": {"image": ""}}, "backend.image is empty"),
        ({"config": {"seats": None}}, "no credential source"),
        ({"config": {"listen": "0.0.0.0:1"}}, "set gateway.port instead"),
        ({"route": {"upstream": "http://other/mcp"}}, "set backend.port and backend.path"),
        ({"backend": {"port": 8080}}, "make them all different"),
        ({"backend": {"env": {"NEO_AUTH_MODE": "oidc"}}}, "refuse the gateway's requests"),
        ({"replicas": 2}, "would split users' data"),
        ({"replicas": 2, "backend": GENERIC, "sharedSecret": {"name": ""}}, "sharedSecret.name"),
        ({"replicas": 2, "backend": GENERIC}, "cannot share the chart's volume"),
        ({**REPLICAS, "config": PROVIDER}, "that every replica shares"),
        ({**NO_VOLUME, "config": PROVIDER}, "a place that lasts"),
        ({**REPLICAS, "config": {"user_pins": "/x/pins.sqlite"}}, "cannot share a file"),
        ({"config": {"user_pins": False}}, "put it in quotes"),
        ({"ingress": {"enabled": True}}, "the Ingress needs a host"),
        (SCALED, "with autoscaling off"),
        ({**SCALED, "backend": GENERIC}, "cannot share the chart's volume"),
        ({**SCALED, **NO_VOLUME, "backend": GENERIC}, "user blocks need a place"),
        ({**REPLICAS, "config": {**PROVIDER, "user_pins": "off"}}, "user blocks need a place"),
        ({**REPLICAS, "config": {"user_blocks": "/x/b.json"}}, "a file of user blocks"),
        ({"config": {"user_blocks": False}}, "user_blocks must be text"),
        ({"config": {"user_blocks": "redis"}}, "add config.redis"),
        ({"config": {"user_blocks": "blocks.json"}}, "user_blocks is on no volume"),
        ({"config": {"audit": {"path": "audit.jsonl"}}}, "audit.path is on no volume"),
        ({"sharedSecret": {"previousKey": "gateway.secret"}}, "is the key in use"),
        ({"sharedSecret": {"name": "", "previousKey": "old"}}, "set sharedSecret.name"),
        ({"backend": {"enabled": False}}, "there is no route"),
        (route(), "either upstream or command"),
        ({**NO_VOLUME, **route(command=["a"]), "config": {"user_blocks": "off"}}, "process.home"),
        ({**NO_VOLUME, **route(command=["a"], process={"home": "homes"})}, "are on no volume"),
        (route(command=["a"], process={"home": "/homes"}), "are on no volume"),
        ({**REPLICAS, **route(**STDIO)}, "set callerAffinity"),
        ({**REPLICAS, "config": {"state": "state"}}, "cannot share a folder of state"),
        ({"config": {"state": "/etc/seatgate"}}, "config.state is on no volume"),
        ({"config": {"state": "redis"}}, "config.state names Redis"),
        ({**REPLICAS, "config": {"agents": {}}}, "agents' tokens need a place"),
        ({**REPLICAS, "route": {"rule": [{"effect": "approve"}]}}, "approvals need a place"),
        ({**NO_VOLUME, "route": PERSONAL_KEYS}, "connections need a place"),
        (
            {**NO_VOLUME, "route": PERSONAL_KEYS, "config": REDIS, "sharedSecret": {"name": ""}},
            "a secret that outlasts the pod",
        ),
        ({"route": {"tools_lock": "a.json"}}, r"--set-file 'files.a\.json=FILE'"),
        ({"files": {"seatgate.toml": ""}}, "seatgate.toml"),
        (route(path="/mcp/", upstream="http://a/mcp"), "two routes have the path /mcp"),
        (route(upstream="http://localhost:9090/mcp"), "leads back to the gateway"),
        (route(upstream="http://127.0.0.1:8001/mcp"), "nothing in the pod serves"),
        (route(upstream="wiki:8000"), "/routes/0/upstream"),
        ({"pod": {"containers": [{**OTHER, "name": "backend"}]}}, "two containers are named"),
        ({"pod": {"containers": [{**OTHER, "ports": [{"containerPort": 3001}]}]}}, "is taken"),
        ({"pod": {"initContainers": [{**SEES_DATA, "restartPolicy": "Always"}]}}, "would see the"),
        ({"pod": {"volumes": [{"name": "data"}]}}, "has a volume named data"),
        ({"serviceAccount": {"create": False}}, "set serviceAccount.name"),
        ({"networkPolicy": {"upstreams": [{}]}}, "/networkPolicy/upstreams/0"),
        ({"podMonitor": {"enabled": True}}, "networkPolicy.metricsFrom"),
        ({"networkPolicy": {"enable": False}}, "'enable' not allowed"),
        ({"networkPolicy": {"enabled": None}}, "missing property 'enabled'"),
        ({"publicUrl": "mcp.example.com"}, "/publicUrl"),
        ({"backend": {"kind": "memorycore"}}, "/backend/kind"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_values_that_cannot_work_are_refused_with_the_cause(tmp_path, values, message):
    done = helm(tmp_path, "template", "mcp", CHART, "-f", BASE, values=values, check=False)
    assert done.returncode != 0
    assert message in done.stderr


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"sharedSecret": {"name": ""}}, "set sharedSecret.name"),
        ({"config": {"redis": None}}, "add config.redis"),
        ({"autoscaling": {"minReplicas": 7}}, "raise autoscaling.maxReplicas"),
        ({"pod": {"containers": [OTHER]}}, "set resources.requests.cpu on other"),
        ({"route": {"rule": [{"effect": "deny"}]}}, "would guard nothing"),
        ({"networkPolicy": {"enabled": False}}, "would protect nothing"),
        ({"publicUrl": ""}, "the HTTPRoute needs a host"),
        ({"publicUrl": "https://192.0.2.1/tools"}, "the HTTPRoute needs a host"),
        ({"publicUrl": "https://example.com/a/../b"}, "cannot match publicUrl's path"),
        ({"httpRoute": {"parentRefs": []}}, "name your Gateway"),
        ({"httpRoute": {"timeout": "9m59s"}}, "would cut streams"),
        ({"httpRoute": {"timeout": "1 hour"}}, "/httpRoute/timeout"),
        ({"httpRoute": {"filters": [{"type": "URLRewrite"}]}}, "rewrites the URL itself"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_routing_and_scaling_that_cannot_work_are_refused(tmp_path, values, message):
    done = helm(tmp_path, "template", "mcp", CHART, "-f", ROUTES, values=values, check=False)
    assert done.returncode != 0
    assert message in done.stderr


def test_no_other_container_sees_the_gateways_state(restricted):
    again = [{"name": "data", "mountPath": "/again", "subPath": "."}]
    values = {"backend": {"volumeMounts": again}, "pod": {"containers": [SEES_DATA]}}
    restricted.install("memory-core", values)

    pod = Pod(restricted)
    state = {"name": "data", "mountPath": "/var/lib/seatgate", "subPath": "seatgate"}
    assert state in pod.sidecar["volumeMounts"]
    for name, paths in [("backend", ["/data", "/again"]), ("other", ["/mnt"])]:
        container = pod.containers[name]
        assert pod.shared_with_gateway(container) == []
        masks = [each["mountPath"] for each in container["volumeMounts"] if each.get("readOnly")]
        assert masks == [f"{path}/seatgate" for path in paths]


def test_the_usual_values_reach_the_pod(restricted):
    source = [{"secretRef": {"name": "settings"}}]
    role = {"eks.amazonaws.com/role-arn": "arn:aws:iam::1:role/mcp"}
    own = {"readOnlyRootFilesystem": False}
    values = {
        "serviceAccount": {"name": "identity", "annotations": role},
        "deploymentAnnotations": {"team": "agents"},
        "gateway": {"envFrom": source, "volumeMounts": [{"name": "big", "mountPath": "/tmp"}]},
        "backend": {"envFrom": source},
        "pod": {
            "volumes": [{"name": "big", "emptyDir": {}}],
            "initContainers": [{**OTHER, "name": "prepare"}],
            "containers": [{**OTHER, "securityContext": own}],
        },
    }
    restricted.install("memory-core", values)

    pod = Pod(restricted)
    assert list(pod.containers) == ["prepare", "gateway", "backend", "other"]
    assert pod.sidecar["envFrom"] == pod.backend["envFrom"] == source
    assert pod.containers["other"]["securityContext"].items() >= own.items()
    assert pod.containers["other"]["lifecycle"] == pod.backend["lifecycle"]
    assert pod.spec["serviceAccountName"] == "identity"
    for name, wanted in [("serviceaccount/identity", role), ("deployment/mcp", {"team": "agents"})]:
        assert restricted.get(name)["metadata"]["annotations"].items() >= wanted.items()


@pytest.mark.parametrize(
    ("audit", "written"),
    [
        (None, {"path": TRAIL}),
        (True, {"path": TRAIL}),
        (False, None),
        ({"arguments": ["query"]}, {"path": TRAIL, "arguments": ["query"]}),
        ({"path": "-"}, {"path": "-"}),
    ],
)
def test_audit_is_on_unless_it_is_turned_off(tmp_path, audit, written):
    values = None if audit is None else {"config": {"audit": audit}}
    assert tomllib.loads(sign_in_settings(tmp_path, values)).get("audit") == written


@pytest.mark.parametrize(
    ("values", "state"),
    [
        ({"config": {"state": "state"}}, "/var/lib/seatgate/state"),
        ({"config": {"state": "/var/lib/seatgate"}}, "/var/lib/seatgate"),
        ({"config": {"state": "redis", **REDIS}}, "redis"),
        ({**REPLICAS, "config": {"state": "redis", **REDIS}}, "redis"),
    ],
)
def test_state_is_the_one_place_of_every_store(tmp_path, values, state):
    settings = tomllib.loads(sign_in_settings(tmp_path, values))
    assert settings["state"] == state
    assert not {"user_pins", "user_blocks"} & settings.keys()
    assert "store" not in settings["sign_in"]


@pytest.mark.parametrize("values", [NO_VOLUME, {**REPLICAS, "callerAffinity": True}])
def test_an_old_and_a_new_pod_never_write_homes_at_once(tmp_path, values):
    values = {**values, **route(**STDIO)}
    text = helm(tmp_path, "template", "mcp", CHART, "-f", BASE, values=values).stdout
    assert "type: Recreate\n" in text


def test_the_check_of_an_upgrade_takes_no_claim_and_no_traffic(tmp_path):
    only = "--show-only=templates/check.yaml"
    text = helm(tmp_path, "template", "mcp", CHART, "-f", BASE, only).stdout
    assert "kind: Job" in text
    assert "persistentVolumeClaim" not in text
    assert "app.kubernetes.io/name: seatgate-check\n" in text
    off = helm(tmp_path, "template", "mcp", CHART, "-f", BASE, values={"checkUpgrades": False})
    assert "kind: Job" not in off.stdout


def test_a_second_route_to_memory_core_gets_its_profile_too(tmp_path):
    text = sign_in_settings(tmp_path, route(upstream="http://localhost:3001/mcp"))
    assert [each["profile"] for each in tomllib.loads(text)["route"]] == ["memory-core"] * 2


def test_replicas_for_seats_alone_need_no_redis_and_say_what_they_lack(restricted):
    assert "`seatgate user block` is off" in restricted.install("memory-core", REPLICAS)


def test_nginx_gets_the_gateways_limits_unless_it_is_given_others(tmp_path):
    annotations = {"nginx.ingress.kubernetes.io/proxy-body-size": "9m"}
    values = {"ingress": {"className": "nginx", "annotations": annotations}}
    text = helm(tmp_path, "template", "mcp", CHART, "-f", SIGN_IN, values=values).stdout
    assert 'proxy-read-timeout: "600"' in text
    assert "proxy-body-size: 9m" in text


def test_optional_values_reach_the_pod(restricted):
    key = {"valueFrom": {"secretKeyRef": {"name": "models", "key": "api-key"}}}
    probe = {"httpGet": {"path": "/health", "port": 3001}}
    values = {
        "gateway": {"env": {"OTEL_BSP_EXPORT_TIMEOUT": 1000000}, "secrets": ["a.dotted.name"]},
        "backend": {
            "args": ["--flag"],
            "env": {"NEO_TRANSPORT": "streamable-http", "KEY": key},
            "secrets": ["models"],
            "probes": {"livenessProbe": probe},
        },
        "networkPolicy": {"enabled": False},
        "persistence": {"existingClaim": "old"},
        "pod": {
            "labels": {"team": "agents", "app.kubernetes.io/name": "other"},
            "nodeSelector": {"disk": "ssd"},
            "securityContext": {"runAsUser": None},
        },
    }
    assert "any pod can reach" in restricted.install("memory-core", values)

    pod = restricted.pod_template()
    restricted.create(pod)
    (gateway,), (backend,) = pod["spec"]["initContainers"], pod["spec"]["containers"]
    assert {"name": "OTEL_BSP_EXPORT_TIMEOUT", "value": "1000000"} in gateway["env"]
    assert "/run/secrets/a.dotted.name" in [each["mountPath"] for each in gateway["volumeMounts"]]
    assert backend["args"] == ["--flag"]
    assert {"name": "NEO_TRANSPORT", "value": "streamable-http"} in backend["env"]
    assert {"name": "KEY", **key} in backend["env"]
    assert "/run/secrets/models" in [each["mountPath"] for each in backend["volumeMounts"]]
    assert "exec" not in backend["livenessProbe"]
    assert {"name": "data", "persistentVolumeClaim": {"claimName": "old"}} in pod["spec"]["volumes"]
    assert pod["metadata"]["labels"]["team"] == "agents"
    assert pod["metadata"]["labels"]["app.kubernetes.io/name"] == "seatgate"
    assert pod["spec"]["nodeSelector"] == {"disk": "ssd"}
    assert "runAsUser" not in pod["spec"]["securityContext"]
    assert restricted.get("networkpolicies,persistentvolumeclaims")["items"] == []


def test_a_team_that_shares_memories_gets_shared_tenants(tmp_path):
    values = {"backend": {"privateMemories": False}}
    text = helm(tmp_path, "template", "mcp", CHART, "-f", BASE, values=values).stdout
    assert 'tenants = "shared"' in text


def test_the_pod_monitor_scrapes_the_admin_port(tmp_path):
    values = {
        "podMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
        "networkPolicy": {"metricsFrom": [{"podSelector": {}}]},
    }
    only = "--show-only=templates/podmonitor.yaml"
    text = helm(tmp_path, "template", "mcp", CHART, "-f", BASE, only, values=values).stdout
    assert "\n    release: prometheus\n" in text
    assert "- port: admin" in text


def sign_in(**keys):
    return {"config": {"sign_in": keys}}


def sign_in_settings(tmp_path, values=None):
    only = "--show-only=templates/configmap.yaml"
    text = helm(tmp_path, "template", "mcp", CHART, "-f", SIGN_IN, only, values=values).stdout
    return textwrap.dedent(text.split("seatgate.toml: |", 1)[1].split("\n", 1)[1])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"config": {"oidc": [], "seats": {"plane": "a"}}}, "no provider to sign in at"),
        ({"publicUrl": ""}, "set publicUrl to its https URL"),
        ({"publicUrl": "http://localhost.example.com"}, "its https URL"),
        ({"publicUrl": "https://example.com/tools"}, "set ingress.stripsPrefix"),
        ({"sharedSecret": {"name": ""}}, "would sign everyone out"),
        (sign_in(client_secret_file=""), "needs the application's secret"),
        ({"gateway": {"secrets": []}}, "add oidc to gateway.secrets"),
        (NO_VOLUME, "grants need a place that lasts"),
        (REPLICAS, "grants need a place"),
        (sign_in(store="redis"), "add config.redis"),
        ({**REPLICAS, **sign_in(store="/x/grants.sqlite")}, "cannot share a file of grants"),
        (sign_in(store="/var/lib/seatgate/../grants.sqlite"), "is on no volume"),
        (sign_in(store="grants.sqlite"), "/config/sign_in/store"),
        (sign_in(client_id=12345), "/config/sign_in/client_id"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_sign_in_that_cannot_work_is_refused_with_the_cause(tmp_path, values, message):
    done = helm(tmp_path, "template", "mcp", CHART, "-f", SIGN_IN, values=values, check=False)
    assert done.returncode != 0
    assert message in done.stderr


@pytest.mark.parametrize(
    ("values", "store"),
    [
        ({}, "/var/lib/seatgate/grants.sqlite"),
        ({**REPLICAS, "config": REDIS}, "redis"),
        ({"config": {**REDIS, "sign_in": {"store": "redis"}}}, "redis"),
    ],
)
def test_grants_are_on_the_volume_or_in_redis(tmp_path, values, store):
    assert tomllib.loads(sign_in_settings(tmp_path, values))["sign_in"]["store"] == store


def test_the_gateway_takes_the_sign_in_example_and_the_ingress_routes_all_paths(tmp_path):
    mounts = ["/etc/seatgate", "/var/lib/seatgate", "/run/secrets/seatgate", "/run/secrets/oidc"]
    files = Files(tmp_path / "pod", mounts)
    files.path("/etc/seatgate/seatgate.toml").write_text(sign_in_settings(tmp_path))
    for name in ["seatgate/gateway.secret", "oidc/client.secret"]:
        secret = files.path(f"/run/secrets/{name}")
        secret.touch(0o600)
        secret.write_text(secrets.token_hex(32))
    DeployedGateway(files, ["serve"]).run("check", "--offline")

    only = "--show-only=templates/ingress.yaml"
    ingress = helm(tmp_path, "template", "mcp", CHART, "-f", SIGN_IN, only).stdout
    assert "- path: /\n            pathType: Prefix\n" in ingress
