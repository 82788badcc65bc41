"""Runs a command as an ordinary user, with a view of the machine that a test has arranged.

    as_user.py SETTINGS COMMAND...

It needs root. SETTINGS is a JSON object:

- `uid`: the user, who needs no passwd entry.
- `expose`: paths that the user must reach, though a folder above them is root's alone.
- `replace`: for a file such as /etc/hosts, the file to show in its place.
- `read_only`: folders to mount read-only.
- `landlock`: the version of Landlock that the kernel is to report, with 0 for none.

The gateway has no setting that lowers its protection to an older kernel's. So the kernel's answer
to the question for Landlock's version is replaced here, through a seccomp listener.
"""

import ctypes
import errno
import fcntl
import json
import os
import platform
import signal
import stat
import struct
import sys
from contextlib import suppress
from pathlib import Path

CLONE_NEWNS = 0x20000
MS_RDONLY, MS_REMOUNT, MS_BIND, MS_REC, MS_PRIVATE = 1, 32, 0x1000, 0x4000, 0x40000
PR_SET_PDEATHSIG, PR_SET_NO_NEW_PRIVS = 1, 38
SYS_SECCOMP = {"x86_64": 317, "aarch64": 277}[platform.machine()]
SYS_LANDLOCK_CREATE_RULESET = 444
NOTIF_RECV, NOTIF_SEND = 0xC0502100, 0xC0182101

libc = ctypes.CDLL(None, use_errno=True)


def checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def mount(source: str, target: str | Path, flags: int, kind: bytes | None = None) -> None:
    checked(libc.mount(source.encode(), os.fsencode(target), kind, ctypes.c_ulong(flags), None))


def expose(paths: list[Path]) -> None:
    """Covers each closed folder above `paths` with an open one that holds only them."""
    hidden = {}
    for path in sorted(paths):
        closed = [above for above in path.parents if not above.stat().st_mode & stat.S_IXOTH]
        if closed:
            hidden[path] = (closed[-1], os.open(path, os.O_PATH))
    for folder in {folder for folder, _ in hidden.values()}:
        mount("tmpfs", folder, 0, b"tmpfs")
        folder.chmod(0o755)
    for path, (_, descriptor) in hidden.items():
        source = f"/proc/self/fd/{descriptor}"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.mkdir() if os.path.isdir(source) else path.touch()
            mount(source, path, MS_BIND)


def report_landlock(version: int) -> None:
    """Makes this process and all that it starts find `version` when they ask the kernel."""
    load, jump_if_equal, leave = 0x20, 0x15, 0x06
    instructions = [
        (load, 0, 0, 0),  # the call's number
        (jump_if_equal, 0, 3, SYS_LANDLOCK_CREATE_RULESET),
        (load, 0, 0, 32),  # its third argument
        (jump_if_equal, 0, 1, 1),  # LANDLOCK_CREATE_RULESET_VERSION
        (leave, 0, 0, 0x7FC00000),  # ask the listener
        (leave, 0, 0, 0x7FFF0000),  # allow
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *i) for i in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    checked(libc.prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    set_filter, new_listener = 1, 8
    listener = checked(libc.syscall(SYS_SECCOMP, set_filter, new_listener, program))
    if os.fork():
        os.close(listener)
        return
    libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    error = 0 if version else -errno.ENOSYS
    while True:
        # The asking process may have ended meanwhile.
        with suppress(FileNotFoundError):
            (question,) = struct.unpack_from("Q", fcntl.ioctl(listener, NOTIF_RECV, bytes(80)))
            fcntl.ioctl(listener, NOTIF_SEND, struct.pack("QqiI", question, version, error, 0))


def main() -> None:
    settings, command = json.loads(sys.argv[1]), sys.argv[2:]
    working_folder = os.getcwd()
    os.umask(0o022)
    checked(libc.unshare(CLONE_NEWNS))
    mount("none", "/", MS_REC | MS_PRIVATE)
    for target, source in settings["replace"].items():
        mount(source, target, MS_BIND)
    expose([Path(path) for path in settings["expose"]])
    for folder in settings["read_only"]:
        mount(folder, folder, MS_BIND)
        mount("none", folder, MS_BIND | MS_REMOUNT | MS_RDONLY)
    os.chdir(working_folder)
    os.setgroups([])
    os.setgid(settings["uid"])
    os.setuid(settings["uid"])
    if settings["landlock"] is not None:
        report_landlock(settings["landlock"])
    os.execv(command[0], command)


main()
