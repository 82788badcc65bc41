"""A gateway that runs as an ordinary user, in a network of the test's own. Needs root."""

import hashlib
import json
import os
import socket
import socketserver
import struct
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import pytest

from support import install, process
from support.gateway import SEATS, Gateway, binary
from support.mcp_client import McpClient
from support.network import only_loopback

#: A user without a passwd entry, as a pod's often is.
UID = 54321
#: The version of Landlock in each of these releases of Linux.
LANDLOCK = {"5.15": 1, "6.1": 2, "6.8": 4, "6.12": 6}
#: Addresses that `own_network` puts on loopback. The first is from a range for documentation.
PUBLIC, PRIVATE = "203.0.113.7", "10.99.0.7"


class UserGateway(Gateway):
    """A gateway of the user `UID`, who owns `directory`. Set the attributes before a start."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        self._serve = self.argv
        #: The version of Landlock that the kernel reports; `None` leaves its own.
        self.landlock: int | None = None
        self.read_only: list[Path] = []
        #: Paths that the user can reach, whatever the modes of the folders above them.
        self.exposed = [directory.parent, binary(), install.cache(), install.SCRIPTS]
        self.exposed.append(Path(sys.base_prefix))
        self._resolver = directory / "resolv.conf"
        self._resolver.write_text("nameserver 127.0.0.1\n")

    def start(self) -> Self:
        self.argv = self._as_user(self._serve)
        return super().start()

    def run(
        self, *args: str | Path, stdin: str = "", check: bool = True
    ) -> subprocess.CompletedProcess[str]:
        argv = self._as_user([binary(), *args, "--config", self.config])
        return process.run(argv, self.directory, stdin=stdin, env=self.env, check=check)

    def serve(self, *parts: str) -> tuple[McpClient, McpClient]:
        """Starts with this configuration, and returns sessions of the seats alice and bob."""
        tokens = self.configure(*parts, SEATS).mint("alice", "bob")
        self.start()
        alice, bob = (McpClient(f"{self.url}/mcp", token).connect() for token in tokens.values())
        return alice, bob

    def _as_user(self, command: Sequence[str | Path]) -> list[str | Path]:
        give_to_user(self.directory.parent)
        settings = {
            "uid": UID,
            "expose": [str(path.resolve()) for path in self.exposed],
            "replace": {"/etc/resolv.conf": str(self._resolver)},
            "read_only": list(map(str, self.read_only)),
            "landlock": self.landlock,
        }
        script = install.SCRIPTS / "as_user.py"
        return [sys.executable, "-I", "-S", script, json.dumps(settings), *command]


class NameServer(socketserver.UDPServer):
    """Answers for IPv4 on loopback. A name with several addresses gets the next each time."""

    def __init__(self, addresses: Mapping[str, Sequence[str]]) -> None:
        super().__init__(("127.0.0.1", 53), _Question)
        self.addresses = {name: list(each) for name, each in addresses.items()}
        self.asked: list[str] = []


class _Question(socketserver.BaseRequestHandler):
    server: NameServer

    def handle(self) -> None:
        packet, connection = self.request
        labels, offset = [], 12
        while length := packet[offset]:
            labels.append(packet[offset + 1 : offset + 1 + length].decode())
            offset += 1 + length
        name, wants_ipv4 = ".".join(labels), packet[offset + 1 : offset + 3] == b"\0\1"
        self.server.asked.append(name)
        addresses, answer = self.server.addresses.get(name), b""
        if addresses and wants_ipv4:
            address = addresses.pop(0) if len(addresses) > 1 else addresses[0]
            answer = struct.pack("!HHHIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(address)
        flags = 0x8180 if addresses else 0x8183
        head = packet[:2] + struct.pack("!5H", flags, 1, bool(answer), 0, 0)
        connection.sendto(head + packet[12 : offset + 5] + answer, self.client_address)


@contextmanager
def serving(server: socketserver.BaseServer) -> Iterator[None]:
    """Runs `server` in a thread."""
    with server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


def home_of(gateway: Gateway, user: str) -> Path:
    """Returns the home that `user` already has at the only stdio route of `gateway`."""
    name = hashlib.sha256(user.encode()).hexdigest()[:32]
    (home,) = (gateway.directory / "homes").rglob(name)
    return home


def give_to_user(folder: Path) -> None:
    """Makes the user `UID` the owner of all that is in `folder`."""
    for path in [folder, *folder.rglob("*")]:
        if path.lstat().st_uid != UID:
            os.lchown(path, UID, UID)


@pytest.fixture
def user_gateway(tmp_path: Path) -> Iterator[UserGateway]:
    """A gateway in a network that has only loopback, with the addresses `PUBLIC` and `PRIVATE`.

    Install programs in a fixture of wider scope, because no registry can be reached from there.
    """
    with only_loopback(PUBLIC, PRIVATE):
        gateway = UserGateway(tmp_path / "gateway")
        yield gateway
        if gateway.running:
            assert gateway.stop() == 0
