"""The two places of a gateway's state, files and Redis, with the ways in which each loses data."""

import shutil
import socket
import sqlite3
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from tempfile import mkdtemp
from threading import Thread
from typing import Protocol, Self

from support.process import PATIENCE, wait_until
from support.redis import Redis


class Storage(Protocol):
    """What the state of a `Site` is kept in."""

    def place(self, file: str) -> str:
        """Returns the value of a store's key, given the name that its file would have."""

    def table(self) -> str:
        """Returns any table that the configuration needs."""

    def snapshot(self) -> None:
        """Copies the data aside, as a volume's or a server's own backup does."""

    def roll_back(self) -> None:
        """Puts the latest snapshot in place of the data."""

    def flush(self) -> None:
        """Loses all data."""


class Files:
    """State in the folder `state`."""

    def __init__(self, directory: Path) -> None:
        self.folder = directory / "state"
        self._saved = directory / "snapshot"
        self.folder.mkdir(parents=True)

    def place(self, file: str) -> str:
        return str(self.folder / file)

    def table(self) -> str:
        return ""

    def snapshot(self) -> None:
        shutil.rmtree(self._saved, ignore_errors=True)
        self._saved.mkdir()
        for path in self.folder.glob("*.json"):
            shutil.copy(path, self._saved)
        # A plain copy of an open SQLite file would miss what is still in its log.
        for path in self.folder.glob("*.sqlite"):
            with (
                closing(sqlite3.connect(path, timeout=PATIENCE)) as live,
                closing(sqlite3.connect(self._saved / path.name)) as copy,
            ):
                live.backup(copy)

    def roll_back(self) -> None:
        self._replace(shutil.copytree(self._saved, self.folder.with_name("next")))

    def flush(self) -> None:
        empty = self.folder.with_name("next")
        empty.mkdir()
        self._replace(empty)

    def _replace(self, folder: Path) -> None:
        """Swaps the folder. A gateway may make a new one in between, to record the loss."""

        def has_moved() -> bool:
            self.folder.rename(mkdtemp(prefix="old-", dir=self.folder.parent))
            with suppress(OSError):
                folder.rename(self.folder)
            return not folder.exists()

        wait_until(has_moved, "the folder to be replaced")


class Server(Redis):
    """A Redis that syncs replicas at once, and takes quick commands without redis-cli."""

    def __init__(self, directory: Path, settings: str = "") -> None:
        settings = f"repl-diskless-sync no\nhz 50\n{settings}"
        super().__init__(directory, persistent=False, settings=settings)

    def ask(self, command: str) -> str:
        """Sends one inline command and returns the raw reply; fails if that is an error."""
        with socket.create_connection(("127.0.0.1", self.port), PATIENCE) as connection:
            connection.sendall(f"{command}\r\nQUIT\r\n".encode())
            reply = connection.makefile(errors="replace").read()
        assert not reply.startswith("-"), f"{command}: {reply}"
        return reply


class Replicated:
    """A primary with `count` replicas, behind an address that follows the primary.

    `settings` are further lines of the primary's redis.conf.
    """

    def __init__(self, directory: Path, count: int = 2, settings: str = "") -> None:
        self._saved = directory / "snapshot.rdb"
        self.primary = Server(directory / "redis-0", settings)
        self.replicas = [Server(directory / f"redis-{n + 1}") for n in range(count)]
        #: The replica that is cut off, with the data that it had then.
        self.lost: Server | None = None
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._connections: list[socket.socket] = []
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.callback(self._close)
            for server in (self.primary, *self.replicas):
                stack.enter_context(server)
            self._sync()
            self._stack = stack.pop_all()
        Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def place(self, file: str) -> str:
        return "redis"

    def table(self) -> str:
        port = self._listener.getsockname()[1]
        return f'[redis]\nurl = "redis://127.0.0.1:{port}"\ntimeout = "30s"\n'

    def snapshot(self) -> None:
        self.primary.ask("SAVE")
        shutil.copy(self.primary.directory / "dump.rdb", self._saved)

    def roll_back(self) -> None:
        """Restarts the primary from the snapshot. Every replica then takes its data."""
        for replica in self.replicas:
            replica.ask("REPLICAOF NO ONE")
        self.primary.kill()
        shutil.copy(self._saved, self.primary.directory / "dump.rdb")
        self.primary.start()
        self._sync()

    def flush(self) -> None:
        self.primary.ask("FLUSHALL")

    def lose_replica(self) -> None:
        """Cuts one replica off, once it has all that the primary has."""
        self._settle()
        self.lost = self.replicas[-1]
        self.lost.ask("REPLICAOF NO ONE")
        wait_until(lambda: not self._is_online(self.replicas[-1]), "the replica to be missed")

    def regain_replica(self) -> None:
        self._sync()

    def fail_over(self) -> None:
        """Promotes the replica that is cut off, which loses later changes, or else another."""
        self._settle()
        old = self.primary
        self.primary = self.lost or self.replicas[0]
        self.primary.ask("REPLICAOF NO ONE")
        self.replicas = [old if each is self.primary else each for each in self.replicas]
        self._hang_up()
        self._sync()

    def _sync(self) -> None:
        self.lost = None
        for replica in self.replicas:
            replica.ask(f"REPLICAOF 127.0.0.1 {self.primary.port}")
        wait_until(lambda: all(map(self._is_online, self.replicas)), "the replicas to sync")
        wait_until(lambda: all(map(_is_linked, self.replicas)), "the replicas' links")

    def _settle(self) -> None:
        """Waits until every replica that is not cut off has all that the primary has."""
        count = len(self.replicas) - (self.lost is not None)
        self.primary.ask(f"SET settled 1 EX 1\r\nWAIT {count} 0")

    def _is_online(self, replica: Server) -> bool:
        return f"port={replica.port},state=online" in self.primary.ask("INFO replication")

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                try:
                    far = socket.create_connection(("127.0.0.1", self.primary.port))
                except OSError:
                    near.close()
                    continue
                self._connections += [near, far]
                for ends in ((near, far), (far, near)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    Thread(target=_copy, args=ends, daemon=True).start()

    def _hang_up(self) -> None:
        connections, self._connections = self._connections, []
        for connection in connections:
            with connection, suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _close(self) -> None:
        with self._listener, suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._hang_up()


def _is_linked(replica: Server) -> bool:
    return "master_link_status:up" in replica.ask("INFO replication")


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
