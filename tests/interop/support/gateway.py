"""The program under test: the `seatgate` binary, configured and driven as a user would."""

import os
import subprocess
import tomllib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from textwrap import dedent
from typing import Self

import pytest

from support import process
from support.process import Process, free_port, listening

#: A seat source, ready to append to a configuration.
SEATS = """
[seats]
plane = "local"
registry = "registry.json"
tokens_dir = "tokens"
"""


class Gateway(Process):
    """`seatgate serve` in a folder of its own. Its `url` is known before it is configured."""

    def __init__(self, directory: Path, env: Mapping[str, str] | None = None) -> None:
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.config = directory / "seatgate.toml"
        self.program = binary()
        argv: list[str | Path] = [self.program, "serve", "--config", self.config]
        super().__init__("seatgate", argv, directory, env=env, ready=lambda: listening(self.port))

    def move_to(self, port: int) -> Self:
        """Takes a port that a provider already knows, before `configure`."""
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        return self

    def use(self, program: Path) -> Self:
        """Takes another executable, such as an earlier release, for commands and the next start."""
        self.program = self.argv[0] = program
        return self

    def configure(self, *parts: str) -> Self:
        """Writes the configuration: a `listen` line, then these pieces of TOML."""
        listen = f'listen = "127.0.0.1:{self.port}"'
        self.config.write_text("\n".join([listen, *map(dedent, parts)]) + "\n")
        return self

    def run(
        self, *args: str | Path, stdin: str = "", check: bool = True
    ) -> subprocess.CompletedProcess[str]:
        """Runs another subcommand with this gateway's `--config`."""
        argv = [self.program, *args, "--config", self.config]
        return process.run(argv, self.directory, stdin=stdin, env=self.env, check=check)

    def mint(self, *names: str) -> dict[str, str]:
        """Mints seats and returns their tokens by name."""
        self.run("seat", "mint", *names)
        return {name: self.token_file(name).read_text().strip() for name in names}

    def token_file(self, name: str) -> Path:
        """Returns where `seat mint` and `seat rotate` put a seat's token."""
        seats = tomllib.loads(self.config.read_text())["seats"]
        return Path(self.directory, seats.get("tokens_dir", "tokens"), f"{name}.token")


def binary(name: str = "seatgate") -> Path:
    """Returns the gateway's executable, or another one built beside it (`memory-service`)."""
    gateway = Path(os.environ["SEATGATE_BIN"]).absolute()
    path = gateway if name == "seatgate" else gateway.with_name(name)
    assert path.is_file(), f"{path} does not exist; build it, or correct SEATGATE_BIN"
    return path


@pytest.fixture
def new_gateway(tmp_path: Path) -> Iterator[Callable[[], Gateway]]:
    """Makes gateways that are not yet started. Those left running must exit cleanly on SIGTERM."""
    made: list[Gateway] = []

    def make() -> Gateway:
        made.append(Gateway(tmp_path / f"gateway-{len(made)}"))
        return made[-1]

    yield make
    try:
        assert [status for each in made if each.running and (status := each.stop())] == []
    finally:
        for each in made:
            each.kill()


@pytest.fixture
def gateway(new_gateway: Callable[[], Gateway]) -> Gateway:
    """One gateway, to `configure` and `start`."""
    return new_gateway()
