"""A network namespace that has loopback and nothing else. Needs root."""

import ctypes
import fcntl
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager

_CLONE_NEWNET = 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


@contextmanager
def only_loopback() -> Iterator[None]:
    """Moves this thread, and so each program that it starts, into a new namespace.

    Nothing can be installed in there, and servers that were started outside are out of reach.
    """
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as outside:
        _check(libc.unshare(_CLONE_NEWNET), "cannot make a network namespace, which takes root")
        try:
            with socket.socket() as control:
                fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
            yield
        finally:
            _check(libc.setns(outside.fileno(), _CLONE_NEWNET), "cannot leave the namespace")


def _check(status: int, failure: str) -> None:
    if status != 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{failure}: {os.strerror(number)}")
