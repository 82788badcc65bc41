"""The chart's schema and its messages for values that cannot work."""

import secrets
import textwrap
import tomllib

import pytest

from support.deployment import CHART, DeployedGateway, Files, helm

BASE = CHART / "ci/memory-core-values.yaml"
SIGN_IN = CHART / "ci/sign-in-values.yaml"
REDIS = {"redis": {"url": "redis://redis:6379"}}
GENERIC = {"kind": "generic"}
NO_VOLUME = {"persistence": {"enabled": False}}
REPLICAS = {"replicas": 2, "backend": GENERIC, **NO_VOLUME}
PROVIDER = {"gitlab": {"url": "https://git.example.com"}}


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
    assert gateway["env"] == [{"name": "OTEL_BSP_EXPORT_TIMEOUT", "value": "1000000"}]
    assert "/run/secrets/a.dotted.name" in [each["mountPath"] for each in gateway["volumeMounts"]]
    assert backend["args"] == ["--flag"]
    assert {"name": "NEO_TRANSPORT", "value": "streamable-http"} in backend["env"]
    assert {"name": "KEY", **key} in backend["env"]
    assert backend["volumeMounts"][-1]["mountPath"] == "/run/secrets/models"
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
    DeployedGateway(files, ["serve"]).run("check")

    only = "--show-only=templates/ingress.yaml"
    ingress = helm(tmp_path, "template", "mcp", CHART, "-f", SIGN_IN, only).stdout
    assert "- path: /\n            pathType: Prefix\n" in ingress
