"""A primary and a replica of the real Redis, watched by three real Sentinels."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import pytest

from support.process import wait_until
from support.redis import Redis

NAME = "registry"
PASSWORD = "of-the-servers"
SENTINEL_PASSWORD = "of-the-sentinels"

_SERVER = f"masterauth {PASSWORD}\nappendfsync always\nrepl-diskless-sync-delay 0"


class Watched:
    """The sentinels know the replica and each other. None starts a failover before `be_alert`."""

    def __init__(self, directory: Path, stack: ExitStack) -> None:
        self._directory, self._stack = directory, stack
        self.primary = stack.enter_context(
            Redis(directory / "primary", password=PASSWORD, settings=_SERVER)
        )
        self.replica = self.add_replica("replica")
        self.sentinels = [self._sentinel(f"sentinel-{n}") for n in range(3)]
        wait_until(lambda: self.all_say("num-other-sentinels", "2"), "the sentinels to meet")
        wait_until(lambda: self.all_say("num-slaves", "1"), "the sentinels to find the replica")

    def add_replica(self, name: str) -> Redis:
        """Starts a replica of the first primary, and waits until it is in step."""
        settings = f"{_SERVER}\nreplicaof 127.0.0.1 {self.primary.port}"
        replica = Redis(self._directory / name, password=PASSWORD, settings=settings)
        self._stack.enter_context(replica)
        wait_until(lambda: follows(replica, self.primary), f"{name} to be in step")
        return replica

    def all_say(self, key: str, value: str) -> bool:
        """Tells whether every sentinel has this in its account of the primary."""
        accounts = (each.cli("SENTINEL", "MASTER", NAME) for each in self.sentinels)
        return all(f"\n{key}\n{value}\n" in account for account in accounts)

    def be_alert(self) -> None:
        """From now on, a silent primary is soon replaced. On a busy machine, so is a slow one."""
        for each in self.sentinels:
            each.cli("SENTINEL", "SET", NAME, "down-after-milliseconds", "1000")
            each.cli("SENTINEL", "SET", NAME, "failover-timeout", "3000")

    def _sentinel(self, name: str) -> Redis:
        settings = [
            f"sentinel monitor {NAME} 127.0.0.1 {self.primary.port} 2",
            f"sentinel auth-pass {NAME} {PASSWORD}",
        ]
        sentinel = Redis(
            self._directory / name,
            password=SENTINEL_PASSWORD,
            persistent=False,
            settings="\n".join(settings),
        )
        sentinel.argv.append("--sentinel")
        self._stack.enter_context(sentinel)
        # The usual 2 and 10 s would only make the tests longer.
        sentinel.cli("SENTINEL", "DEBUG", "PUBLISH-PERIOD", "200", "INFO-PERIOD", "500")
        return sentinel


def follows(replica: Redis, primary: Redis) -> bool:
    """Tells whether both servers take the link between them for working."""
    is_listed = f"port={replica.port},state=online" in primary.cli("INFO", check=False)
    return is_listed and "master_link_status:up" in replica.cli("INFO", check=False)


@pytest.fixture
def watched(tmp_path: Path) -> Iterator[Watched]:
    """Servers with one password, and sentinels with another."""
    with ExitStack() as stack:
        yield Watched(tmp_path, stack)
