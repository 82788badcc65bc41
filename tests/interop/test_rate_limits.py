"""Rate limits that two gateways share through the real Redis."""

import itertools
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.gateway import SEATS
from support.mcp_client import MODERN, McpClient, refusal_of
from support.process import free_port, wait_until
from support.redis import Redis

#: Seats to poll with, since a caller who is over a limit never gets as far as Redis.
SPARES = [f"spare-{number}" for number in range(21)]
LIMITS = """
    [[route.limit]]
    requests = 10
    per = "10h"

    [[route.limit]]
    tools = ["costly"]
    requests = 2
    per = "10h"
"""


@pytest.fixture
def redis(request, tmp_path):
    """A single server, or with the parameter `cluster` a cluster of one node."""
    is_cluster = getattr(request, "param", None) == "cluster"
    settings = f"cluster-enabled yes\ncluster-port {free_port()}" if is_cluster else ""
    with Redis(tmp_path / "redis", settings=settings) as server:
        if is_cluster:
            server.cli("CLUSTER", "ADDSLOTSRANGE", "0", "16383")
            wait_until(lambda: "cluster_state:ok" in server.cli("CLUSTER", "INFO"), "the cluster")
        yield server


@pytest.fixture
def replicas(new_gateway, redis, whoami_server):
    """Two gateways that know the same seats, and a function that calls through either."""
    config = [whoami_server.route(), LIMITS, SEATS, f'[redis]\nurl = "{redis.url}"']
    gateways = [new_gateway().configure(*config) for _ in range(2)]
    tokens = gateways[0].mint("alice", "bob", "carol", *SPARES)
    shutil.copy(gateways[0].directory / "registry.json", gateways[1].directory)

    def call(index, seat, tool="whoami"):
        client = McpClient(f"{gateways[index].url}/mcp", tokens[seat], revision=MODERN)
        return client.try_call(tool)

    return [each.start() for each in gateways], call


def served(replies):
    verdicts = [refusal_of(reply) for reply in replies]
    assert {reason for _, reason in verdicts} <= {None, "rate-limited"}
    return sum(reason is None for _, reason in verdicts)


@pytest.mark.parametrize("redis", ["single", "cluster"], indirect=True)
def test_two_gateways_share_one_limit(replicas, redis, whoami_server):
    gateways, call = replicas
    before = whoami_server.requests()
    with ThreadPoolExecutor(8) as pool:
        assert served(pool.map(lambda number: call(number % 2, "alice"), range(30))) == 10
    assert whoami_server.requests() - before == 10

    # A new process has counted nothing, so only Redis can refuse.
    gateways[1].restart()
    refused = call(1, "alice")
    assert refusal_of(refused) == (429, "rate-limited")
    assert 3000 < int(refused.headers["retry-after"]) <= 3600

    # Calls that one limit refuses use up nothing of the other.
    assert served(call(number % 2, "bob", "costly") for number in range(6)) == 2
    assert served(call(number % 2, "bob") for number in range(12)) == 8

    keys = redis.cli("KEYS", "*").split()
    assert len(keys) == 3 and "alice" not in "".join(keys)
    assert all(0 < int(redis.cli("TTL", key)) <= 36_000 for key in keys)


@pytest.mark.parametrize("outage", ["crash", "hang"])
def test_each_gateway_limits_by_itself_while_redis_is_down(replicas, redis, outage):
    gateways, call = replicas
    assert served(call(0, "alice") for _ in range(4)) == 4
    wait_until(lambda: gateways[1].run("ready", check=False).returncode == 0, "the idle gateway")

    if outage == "crash":
        redis.kill()
    else:
        redis.send(signal.SIGSTOP)
    assert served(call(0, "alice") for _ in range(12)) == 6
    assert served(call(1, "alice") for _ in range(12)) == 10
    assert all(
        each.log().count("each replica counts rate limits by itself") == 1 for each in gateways
    )

    redis.kill()
    redis.start()

    def both_are_back():
        for index in range(2):
            call(index, next(spares))
        return all("shared through Redis again" in each.log() for each in gateways)

    spares = itertools.cycle(SPARES)
    wait_until(both_are_back, "the gateways to use Redis again")
    assert served(call(number % 2, "carol") for number in range(20)) == 10
