"""A network namespace that has loopback and nothing else. Needs root."""

import ctypes
import fcntl
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager

_CLONE_NEWNET = 0x40000000
_SIOCSIFFLAGS, _SIOCSIFADDR, _IFF_UP = 0x8914, 0x8916, 1


@contextmanager
def only_loopback(*addresses: str) -> Iterator[None]:
    """Moves this thread, and so each program that it starts, into a new namespace.

    Nothing can be installed in there, and servers that were started outside are out of reach.
    Loopback also gets these IPv4 `addresses`.
    """
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as outside:
        _check(libc.unshare(_CLONE_NEWNET), "cannot make a network namespace, which takes root")
        try:
            with socket.socket() as control:
                fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
                for number, address in enumerate(addresses):
                    alias, packed = f"lo:{number}".encode(), socket.inet_aton(address)
                    request = struct.pack("16sH2x4s16x", alias, socket.AF_INET, packed)
                    fcntl.ioctl(control, _SIOCSIFADDR, request)
            yield
        finally:
            _check(libc.setns(outside.fileno(), _CLONE_NEWNET), "cannot leave the namespace")


def _check(status: int, failure: str) -> None:
    if status != 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{failure}: {os.strerror(number)}")
