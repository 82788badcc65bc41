"""The Compose file as Docker Compose reads it, and its settings in the real programs."""

import json
import re
import secrets
import shutil

import pytest

from support.deployment import (
    DEPLOY,
    DeployedGateway,
    Files,
    compose,
    deployed_memory_core,
    node_probe_passes,
)
from support.docs import block
from support.mcp_client import McpClient, refusal_of
from support.memory_core import DEPENDENCIES, PACKAGE
from support.process import wait_until

FILE = DEPLOY / "compose/compose.yaml"


@pytest.fixture
def services(tmp_path):
    (tmp_path / "env").write_text("SEATGATE_USER=1000:1000\n")
    flags = ["--file", FILE, "--env-file=env", "--profile=tools"]
    done = compose(tmp_path, *flags, "config", "--format=json")
    assert done.stderr == ""
    return json.loads(done.stdout)["services"]


def test_only_the_gateway_is_published_and_only_the_tools_see_tokens(services):
    ports = [
        (name, port["host_ip"], port["target"])
        for name, service in services.items()
        for port in service.get("ports", [])
    ]
    assert ports == [("gateway", "127.0.0.1", 8080)]
    assert services["memory-core"]["networks"].keys() == {"backend"}
    assert services["chroma"]["networks"].keys() == {"backend"}
    assert all(service["cap_drop"] == ["ALL"] for service in services.values())
    mount, state = services["gateway"]["volumes"]
    assert (mount["source"], mount["read_only"]) == (str(DEPLOY / "compose/config"), True)
    assert state["source"] == str(DEPLOY / "compose/state")


def test_a_missing_user_is_refused_with_the_fix(tmp_path):
    (tmp_path / "env").touch()
    done = compose(tmp_path, "--file", FILE, "--env-file=env", "config", check=False)
    assert done.returncode != 0
    assert "write SEATGATE_USER=" in done.stderr


def test_its_settings_protect_memory_core_and_serve_a_seat(services, tmp_path):
    def mounts(*names):
        targets = [each["target"] for name in names for each in services[name]["volumes"]]
        return Files(tmp_path / names[0], targets)

    files = mounts("seat", "gateway")
    shutil.copy(DEPLOY / "compose/config/seatgate.toml", files.path("/etc/seatgate"))
    secret = files.path("/etc/seatgate/gateway.secret")
    secret.touch(0o600)
    secret.write_text(secrets.token_hex(32))
    gateway = DeployedGateway(files, ["serve"])
    gateway.run(*services["seat"]["entrypoint"][1:], "mint", "alice")
    gateway.run("check", "--offline")
    token = files.path("/var/lib/seatgate/tokens/alice.token").read_text().strip()

    backend = services["memory-core"]
    env = {name: value for name, value in backend["environment"].items() if value is not None}
    assert env["NEO_MAILBOX_DEFAULT_REPLY_POLICY"] == "blocked"
    core = deployed_memory_core(mounts("memory-core"), env)
    host = f"memory-core:{env['MCP_HTTP_PORT']}"
    addresses = {f"http://{host}/mcp": core.url, '"http://127.0.0.1:8080"': f'"{gateway.url}"'}
    health = services["gateway"]["healthcheck"]["test"][2:]
    with gateway.on_loopback(addresses), core:
        assert node_probe_passes(backend["healthcheck"]["test"][1:], core)
        gateway.run(*health)
        alice = McpClient(f"{gateway.url}/mcp", token).connect()
        assert alice.data("list_permissions")["identity"] == "@alice"
        assert files.path("/var/lib/seatgate/state/pins.sqlite").exists()
        wider = alice.try_call("query_raw_memories", {"query": "x", "memorySharing": "team"})
        assert refusal_of(wider) == (200, "crosses-tenants")
        # Between containers, the gateway calls it by the service's name.
        by_name = McpClient(core.url, headers={"Host": host, "X-Preferred-Username": "alice"})
        assert by_name.initialize().status_code == 200

        core.stop()
        assert gateway.run("doctor", check=False).returncode == 1
        gateway.run(*health)
    assert gateway.run(*health, check=False).returncode == 1


def test_the_operators_commands_in_the_docs_work(services, tmp_path, whoami_server):
    admin = services["admin"]
    assert admin["network_mode"] == "service:gateway"
    assert not any(each.get("read_only") for each in admin["volumes"])
    files = Files(tmp_path / "admin", [*(v["target"] for v in admin["volumes"]), *admin["tmpfs"]])
    shutil.copy(DEPLOY / "compose/config/seatgate.toml", files.path("/etc/seatgate"))
    files.path("/etc/seatgate/gateway.secret").write_text(secrets.token_hex(32))
    gateway = DeployedGateway(files, ["serve"])
    gateway.run("seat", "mint", "alice")
    token = files.path("/var/lib/seatgate/tokens/alice.token").read_text().strip()

    with gateway.on_loopback({"http://memory-core:3001/mcp": whoami_server.url}):
        alice = McpClient(f"{gateway.url}/mcp", token).connect()
        wait_until(lambda: '"initialize"' in gateway.log(), "the call's audit line")
        commands = block("deploy.md", "### Operating it", "sh")
        printed = gateway.shell(commands).stdout
        for expected in ["LAST CALL", "revoked the seat", "1 in force", "initialize"]:
            assert expected in printed
        wait_until(lambda: '"event":"user-block"' in gateway.log(), "the block's audit line")
        assert files.path("/var/lib/seatgate/state/blocks.json").exists()
        wait_until(lambda: alice.initialize().is_client_error, "the block")


def test_the_commented_lines_turn_sign_in_on_with_grants_on_the_state_volume(services, tmp_path):
    targets = [each["target"] for name in ["seat", "gateway"] for each in services[name]["volumes"]]
    files = Files(tmp_path / "gateway", targets)
    text = (DEPLOY / "compose/config/seatgate.toml").read_text()
    text = re.sub(r"(?m)^# (?=\[|\w+ = )", "", text)
    files.path("/etc/seatgate/seatgate.toml").write_text(text)
    for name in ["gateway.secret", "sign-in.secret"]:
        secret = files.path(f"/etc/seatgate/{name}")
        secret.touch(0o600)
        secret.write_text(secrets.token_hex(32))
    gateway = DeployedGateway(files, ["serve"])
    gateway.run("seat", "mint", "alice")
    gateway.run("check", "--offline")
    assert json.loads(gateway.run("grant", "list", "--json").stdout) == {"grants": []}
    # Revoking opens the store for writing, as serving does.
    assert "no grant matches" in gateway.run("grant", "revoke", "--user=bob", check=False).stderr
    assert files.path("/var/lib/seatgate/state/grants.sqlite").exists()


def test_memory_cores_image_has_the_versions_that_these_tests_run():
    folder = DEPLOY / "memory-core"
    pinned = json.loads((folder / "package.json").read_text())["dependencies"]
    assert [f"{name}@{version}" for name, version in pinned.items()] == DEPENDENCIES
    assert PACKAGE in (folder / "Containerfile").read_text()
