"""User pins that two gateways share through the real Redis."""

import base64
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from support.deployment import REPOSITORY
from support.mcp_client import MODERN, McpClient, refusal_of
from support.process import free_port, wait_until

FIXTURE = REPOSITORY / "middleware/src/identity/pins/tests/fixtures/redis-1.json"
KEY = "seatgate:v1:pins"
TAKEN = (403, "identity-collision")
DENIED = (403, "not-admitted")


def encode(data):
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


class Site:
    """Two gateways that deny `eve`, and an issuer whose key they have in a file."""

    def __init__(self, new_gateway, redis, upstream):
        self.key = Ed25519PrivateKey.generate()
        self.issuer = f"http://127.0.0.1:{free_port()}"
        point = encode(self.key.public_key().public_bytes_raw())
        public = {"kty": "OKP", "crv": "Ed25519", "kid": "1", "x": point}
        source = f'[[oidc]]\nissuer = "{self.issuer}"\njwks_file = "keys.json"'
        route = f'deny_users = ["eve"]\n{upstream.route()}\naudiences = ["mcp"]'
        self.gateways = [new_gateway(), new_gateway()]
        for gateway in self.gateways:
            (gateway.directory / "keys.json").write_text(json.dumps({"keys": [public]}))
            gateway.configure(route, source, f'[redis]\nurl = "{redis.url}"').start()

    def client(self, index, subject, name):
        claims = {"iss": self.issuer, "aud": "mcp", "sub": subject, "preferred_username": name}
        parts = [{"alg": "EdDSA", "kid": "1"}, {**claims, "exp": int(time.time()) + 600}]
        signed = ".".join(encode(json.dumps(part).encode()) for part in parts)
        token = f"{signed}.{encode(self.key.sign(signed.encode()))}"
        return McpClient(f"{self.gateways[index].url}/mcp", token, revision=MODERN)

    def verdict(self, *caller):
        return refusal_of(self.client(*caller).try_call("whoami"))

    def user(self, *caller):
        return self.client(*caller).data("whoami")["headers"]["x-auth-user"]


@pytest.fixture
def site(new_gateway, redis, whoami_server):
    return Site(new_gateway, redis, whoami_server)


def test_replicas_that_race_for_a_name_agree(site, whoami_server):
    before = whoami_server.requests()
    with ThreadPoolExecutor(8) as pool:
        for name in ["ada", "bob", "cyd"]:
            callers = [(number % 2, f"{name}-{number}", name) for number in range(8)]
            verdicts = list(pool.map(lambda caller: site.verdict(*caller), callers))
            assert sorted(verdicts) == [(200, None)] + [TAKEN] * 7
    assert whoami_server.requests() - before == 3


def test_an_id_and_a_denial_follow_the_subject_to_the_other_replica(site):
    assert site.user(0, "1", "alice") == site.user(1, "1", "alicia") == "alice"
    assert site.verdict(0, "2", "eve") == site.verdict(1, "2", "eva") == DENIED


def test_unpin_reaches_every_running_replica(site):
    assert site.user(0, "1", "alice") == site.user(1, "1", "alice") == "alice"
    site.gateways[0].run("identity", "unpin", "alice")
    assert site.user(0, "2", "alice") == "alice"
    wait_until(
        lambda: site.verdict(0, "1", "alice") == site.verdict(1, "1", "alice") == TAKEN, "the unpin"
    )


def test_an_outage_admits_nobody_new_and_serves_known_callers(site, redis):
    assert site.user(0, "1", "alice") == "alice"
    redis.kill()
    wait_until(lambda: "only known callers are served" in site.gateways[0].log(), "a warning")
    assert site.user(0, "1", "alice") == "alice"
    assert (
        site.verdict(0, "2", "alice") == site.verdict(1, "3", "bob") == (503, "store-unavailable")
    )
    redis.restart()
    wait_until(lambda: site.verdict(0, "2", "alice") == TAKEN, "Redis")


def test_format_1_opens_whole_and_a_newer_one_admits_nobody(site, redis):
    fields = json.loads(FIXTURE.read_text().replace("https://sso.example", site.issuer))[KEY]
    redis.cli("HSET", KEY, *[text for pair in fields.items() for text in pair])
    assert site.user(0, "id-carol", "caroline") == "Carol"
    assert site.verdict(0, "other", "carol") == TAKEN
    assert site.verdict(0, "id-eve", "eva") == DENIED

    redis.cli("HSET", KEY, "format", "2")
    assert site.verdict(1, "1", "alice") == (503, "store-unavailable")
    assert "upgrade to a newer release" in site.gateways[0].run("doctor", check=False).stdout
