"""Runs a command as process 1 of new namespaces, whose root is an unprivileged user outside.

Its argument is a JSON file with `first_id`, `ids`, `cgroups`, `binds` and `command`. Root starts
it. If this process or its parent is killed, the kernel kills every process in the namespaces.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

CLONE_NEWNS = 0x00020000
CLONE_NEWUSER = 0x10000000
PR_SET_PDEATHSIG = 1

libc = ctypes.CDLL(None, use_errno=True)


def unshare(flag: int) -> None:
    if libc.unshare(flag) != 0:
        sys.exit(f"the kernel refuses a new namespace: {os.strerror(ctypes.get_errno())}")


def become_unprivileged_root(first_id: int, ids: int) -> None:
    """Enters a user namespace. Only a process that stays outside may write its maps."""
    assert first_id > 0, "the real root could change the kernel's parameters"
    entered, tell = os.pipe()
    pid = os.getpid()
    if (helper := os.fork()) == 0:
        os.close(tell)
        if os.read(entered, 1):
            for name in ["uid_map", "gid_map"]:
                Path(f"/proc/{pid}/{name}").write_text(f"0 {first_id} {ids}\n")
        os._exit(0)
    unshare(CLONE_NEWUSER)
    os.write(tell, b".")
    assert os.waitpid(helper, 0)[1] == 0, "the ids could not be mapped"
    os.setgroups([])
    os.setresgid(0, 0, 0)
    os.setresuid(0, 0, 0)


def main() -> None:
    plan = json.loads(Path(sys.argv[1]).read_text())
    for group in plan["cgroups"]:
        Path(group, "cgroup.procs").write_text(str(os.getpid()))

    # The programs are in a cache that only root can open.
    unshare(CLONE_NEWNS)
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    for target, source in plan["binds"].items():
        subprocess.run(["mount", "--no-mtab", "--bind", "-o", "ro", source, target], check=True)

    become_unprivileged_root(plan["first_id"], plan["ids"])
    libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    kinds = ["--mount", "--net", "--pid", "--cgroup", "--uts", "--ipc"]
    os.execv("/usr/bin/unshare", ["unshare", *kinds, "--kill-child", *plan["command"]])


main()
