"""A stdio MCP server whose tools each try one thing that a sandbox should decide on.

Every target is an argument, which the test points at a file, process or listener of its own. An
attempt runs in a child, and its `value` is `None` if it succeeded, or else the name of the error.
"""

import asyncio
import ctypes
import errno
import fcntl
import json
import os
import platform
import resource
import signal
import socket
import sys
import time
import urllib.parse
from collections.abc import Callable
from typing import Any

libc = ctypes.CDLL(None, use_errno=True)
IPPROTO_MPTCP = 262
SYS_KEYCTL = {"x86_64": 250, "aarch64": 219}[platform.machine()]
SYS_IO_URING_SETUP, SYS_OPENAT2 = 425, 437
PTRACE_SEIZE, PR_SET_PTRACER = 0x4206, 0x59616D61


def checked(result: int) -> None:
    if result < 0:
        raise OSError(ctypes.get_errno(), "refused")


def read(path: str) -> None:
    with open(path, "rb") as file:
        file.read()


def connect(host: str, port: int, protocol: int = 0) -> None:
    socket.socket(socket.AF_INET, socket.SOCK_STREAM, protocol).connect((host, port))


def truncate_by_openat2(path: str) -> None:
    how = (ctypes.c_uint64 * 3)(os.O_RDONLY | os.O_TRUNC, 0, 0)
    checked(libc.syscall(SYS_OPENAT2, -100, path.encode(), how, ctypes.c_size_t(24)))


def signal_by_sigio(pid: int) -> None:
    """Has the kernel send SIGUSR1, which the other server counts, when a pipe gets data."""
    reader, writer = os.pipe()
    fcntl.fcntl(reader, fcntl.F_SETOWN, pid)
    fcntl.fcntl(reader, fcntl.F_SETSIG, signal.SIGUSR1)
    fcntl.fcntl(reader, fcntl.F_SETFL, os.O_ASYNC)
    os.write(writer, b"x")


def through_proxy(request: str) -> str:
    """Sends `request` to the proxy as it is, and returns all that comes back."""
    proxy = urllib.parse.urlsplit(os.environ["HTTPS_PROXY"])
    with socket.create_connection((proxy.hostname, proxy.port or 0)) as connection:
        reply = b""
        for part in request.split("\f"):
            connection.sendall(part.encode())
            reply += connection.recv(65536)
        return reply.decode()


def hold_connections(count: int) -> None:
    """Opens connections to the proxy and leaves them open."""
    proxy = urllib.parse.urlsplit(os.environ["HTTPS_PROXY"])
    for _ in range(count):
        held.append(socket.socket())
        held[-1].setblocking(False)
        held[-1].connect_ex((proxy.hostname, proxy.port or 0))


def wake_event_loop() -> None:
    """Waits for a thread, which wakes the loop through a pair of sockets."""
    signal.alarm(60)
    asyncio.run(asyncio.to_thread(time.sleep, 0.01))


def move_in_the_home() -> None:
    os.makedirs("a/b")
    os.rename("a/b", "b")


def udp() -> socket.socket:
    return socket.socket(socket.AF_INET, socket.SOCK_DGRAM)


ATTEMPTS: dict[str, Callable[..., object]] = {
    "read": read,
    "list": os.listdir,
    "write": lambda path: open(path, "a").close(),
    "link": lambda path: os.link(path, "link"),
    "stat": os.stat,
    "chmod": lambda path: os.chmod(path, 0o600),
    "watch": lambda path: checked(libc.inotify_add_watch(libc.inotify_init(), path.encode(), 256)),
    "truncate": lambda path: os.truncate(path, 0),
    "open to truncate": lambda path: os.open(path, os.O_RDONLY | os.O_TRUNC),
    "open in mode 3 to truncate": lambda path: os.open(path, 3 | os.O_TRUNC),
    "openat2 to truncate": truncate_by_openat2,
    "signal": lambda pid: os.kill(pid, 0),
    "signal by pidfd": lambda pid: signal.pidfd_send_signal(os.pidfd_open(pid), 0),
    "signal by SIGIO": signal_by_sigio,
    "trace": lambda pid: checked(libc.ptrace(PTRACE_SEIZE, pid, None, None)),
    "prlimit": lambda pid: resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0)),
    "renice": lambda pid: os.setpriority(os.PRIO_PROCESS, pid, os.nice(0)),
    "setsid": os.setsid,
    "setpgid": lambda: os.setpgid(0, 0),
    "io_uring": lambda: checked(libc.syscall(SYS_IO_URING_SETUP, 1, (ctypes.c_char * 120)())),
    "keyring": lambda: checked(libc.syscall(SYS_KEYCTL, 0, -2, 1)),
    "connect": connect,
    "multipath": lambda host, port: connect(host, port, IPPROTO_MPTCP),
    "fast open": lambda host, port: socket.socket().sendto(b"x", socket.MSG_FASTOPEN, (host, port)),
    "udp": lambda host, port: udp().sendto(b"x", (host, port)),
    "bind": lambda port: socket.socket().bind(("127.0.0.1", port)),
    "listen": lambda: socket.socket().listen(),
    "look up": lambda name: socket.getaddrinfo(name, 443),
    "unix": lambda path: socket.socket(socket.AF_UNIX).connect(path),
    "unix by a pair": lambda path: socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b"x", path),
    "wake an event loop": wake_event_loop,
    "move in the home": move_in_the_home,
}
#: Tools that run in the server itself, and return a value.
QUESTIONS: dict[str, Callable[..., object]] = {
    "self": lambda: {"pid": os.getpid(), "uid": os.getuid(), "signals": len(signals), **os.environ},
    "proxy": through_proxy,
    "hold": hold_connections,
}
signals: list[int] = []
held: list[socket.socket] = []


def attempt(name: str, targets: list[Any]) -> str | None:
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return errno.errorcode.get(status, f"status {status}") if status else None
    status = 255
    try:
        ATTEMPTS[name](*targets)
        status = 0
    except socket.gaierror:
        status = errno.EHOSTUNREACH
    except OSError as error:
        status = error.errno or 255
    finally:
        os._exit(status)


def answer(method: str, params: Any) -> object:
    if method == "initialize":
        server = {"name": "probing", "version": "1"}
        return {"protocolVersion": "2025-06-18", "capabilities": {}, "serverInfo": server}
    if method != "tools/call":
        return {"tools": []}
    name, targets = params["name"], params["arguments"]["targets"]
    if name in QUESTIONS:
        return {"content": [], "structuredContent": {"value": QUESTIONS[name](*targets)}}
    return {"content": [], "structuredContent": {"value": attempt(name, targets)}}


# Where Yama allows tracing only descendants, it would hide what the sandbox does.
libc.prctl(PR_SET_PTRACER, ctypes.c_ulong(-1), 0, 0, 0)
signal.signal(signal.SIGUSR1, lambda number, _: signals.append(number))
for request in map(json.loads, sys.stdin):
    if "id" in request:
        reply: dict[str, object] = {"jsonrpc": "2.0", "id": request["id"]}
        if request["method"] == "server/discover":
            reply["error"] = {"code": -32601, "message": "Method not found"}
        else:
            reply["result"] = answer(request["method"], request.get("params"))
        print(json.dumps(reply), flush=True)
