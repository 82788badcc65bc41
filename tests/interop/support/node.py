"""A real kubelet, containerd and kube-proxy, in namespaces that nothing leaves.

The namespaces' root is an unprivileged user outside, so the kernel itself refuses the kubelet's
writes to `vm.overcommit_memory` and its like. It needs root and cgroup v1.
"""

import ctypes
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from support import install, process
from support.process import Process, wait_until

PACKAGES = ["kubernetes-node=1.34.3", "runc=1.4.1", "cni-plugins=1.3.0"]
#: Unpacked and not installed, since containerd's package would start a service.
DEBIAN_PACKAGES = [
    *["containerd", "busybox-static", "iptables", "libip4tc2", "libip6tc2", "libxtables12"],
    *["libmnl0", "libnetfilter-conntrack3", "libnfnetlink0", "libnftnl11"],
]

#: These addresses exist only in the node's network namespace.
ADDRESS = "10.200.0.1"
SERVICES = "10.96.0.0/16"
PODS = "10.244.0.0/24"
PAUSE_IMAGE = "localhost/pause:1"

_FIRST_ID, _IDS = 200_000, 65_536
_CLONE_NEWNET = 0x40000000
#: What a kubelet or kube-proxy sets if it can.
_KERNEL_PARAMETERS = [
    *["vm/overcommit_memory", "vm/panic_on_oom", "kernel/panic", "kernel/panic_on_oops"],
    *["kernel/keys/root_maxkeys", "kernel/keys/root_maxbytes", "kernel/hostname"],
    *["net/ipv4/ip_forward", "net/ipv4/conf/all/route_localnet", "net/netfilter/nf_conntrack_max"],
]


class Node(Process):
    """Starts with its network and containerd. `join` starts the kubelet."""

    def __init__(self, directory: Path, cgroups: dict[str, Path]) -> None:
        binds = {directory / "conda": programs(), directory / "debian": debian()}
        for folder in [*binds, *(directory / name for name in ["log", "bin", "cni"])]:
            folder.mkdir()
        self.socket = directory / "containerd.sock"
        _write_settings(directory, self.socket)
        shutil.copy(install.SCRIPTS / "node.sh", directory)
        for name in ["iptables", "iptables-save", "iptables-restore"]:
            (directory / "bin" / name).symlink_to("../debian/usr/sbin/xtables-nft-multi")
        plan = {
            "first_id": _FIRST_ID,
            "ids": _IDS,
            "cgroups": [str(group) for group in cgroups.values()],
            "binds": {str(target): str(source) for target, source in binds.items()},
            "command": ["bash", "node.sh"],
        }
        (directory / "plan.json").write_text(json.dumps(plan))
        _hand_over(directory, *directory.iterdir())

        (extensions,) = debian().glob("usr/lib/*/xtables")
        libraries = directory / "debian" / extensions.parent.relative_to(debian())
        folders = [directory / name for name in ["bin", "conda/bin", "debian/usr/bin"]]
        env = {
            "PATH": ":".join([*map(str, folders), "/usr/sbin:/usr/bin:/sbin:/bin"]),
            "LD_LIBRARY_PATH": str(libraries),
            "XTABLES_LIBDIR": str(libraries / "xtables"),
            "HIERARCHIES": " ".join(cgroups),
            "ADDRESS": ADDRESS,
            "SERVICES": SERVICES,
        }
        argv: list[str | Path] = [sys.executable, install.SCRIPTS / "enter_namespaces.py"]
        ready = (directory / "network-ready").exists
        super().__init__("node", [*argv, "plan.json"], directory, env=env, ready=ready)

    def join(self, kubeconfig: str) -> None:
        """Starts the kubelet and kube-proxy for this API server."""
        draft = self.directory / "kubeconfig.new"
        draft.write_text(kubeconfig)
        _hand_over(draft)
        draft.rename(self.directory / "kubeconfig.json")

    def load(self, archive: Path) -> None:
        """Gives containerd an image, in place of a pull."""
        wait_until(self.socket.exists, "containerd")
        argv: list[str | Path] = [debian() / "usr/bin/ctr", f"--address={self.socket}"]
        argv += ["--namespace=k8s.io", "images", "import", archive]
        process.run(argv, self.directory, timeout=600)

    def folder(self, name: str) -> Path:
        """Makes a folder for a `local` volume."""
        folder = self.directory / f"volume-{name}"
        folder.mkdir()
        _hand_over(folder)
        return folder

    @contextmanager
    def network(self) -> Iterator[None]:
        """Moves this thread, and the threads and programs that it starts, to the node's network."""
        with open("/proc/thread-self/ns/net") as ours, open(f"/proc/{self.pid}/ns/net") as nodes:
            _enter_network(nodes.fileno())
            try:
                yield
            finally:
                _enter_network(ours.fileno())


@contextmanager
def running() -> Iterator[Node]:
    """Runs a node, and afterwards fails if it has changed the machine or left anything behind."""
    assert os.geteuid() == 0, "the node's user ids are mapped by root: run this scenario as root"
    before = _machine()
    with ExitStack() as stack:
        # Not below pytest's folder, which only root can open.
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="seatgate-node-")))
        directory.chmod(0o711)
        cgroups = {}
        for hierarchy, parent in _own_cgroups().items():
            cgroups[hierarchy] = stack.enter_context(_cgroup(parent / directory.name))
        yield stack.enter_context(Node(directory, cgroups))
    assert _machine() == before


def programs() -> Path:
    """Returns the prefix of the kubelet, kube-proxy, runc and the network plugins."""
    return install.conda("kubelet", *PACKAGES)


def debian() -> Path:
    """Returns a root folder with containerd, iptables and a static busybox."""

    def unpack(folder: Path) -> None:
        install.step(["apt-get", "download", "-qq", *DEBIAN_PACKAGES], folder)
        for package in list(folder.glob("*.deb")):
            install.step(["dpkg", "--extract", package, folder], folder)
            package.unlink()

    return install.cached("node-debian", DEBIAN_PACKAGES, unpack)


def _write_settings(directory: Path, socket: Path) -> None:
    plugins = next(programs().rglob("host-local")).parent.relative_to(programs())
    (directory / "containerd.toml").write_text(f"""
        version = 2
        [grpc]
        address = "{socket}"
        [plugins."io.containerd.internal.v1.opt"]
        path = "/var/lib/opt"
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{PAUSE_IMAGE}"
        restrict_oom_score_adj = true
        disable_apparmor = true
        disable_hugetlb_controller = true
        cni.bin_dir = "{directory / "conda" / plugins}"
        cni.conf_dir = "{directory / "cni"}"
    """)
    bridge = {
        "type": "bridge",
        "isDefaultGateway": True,
        "hairpinMode": True,
        "ipam": {"type": "host-local", "subnet": PODS},
    }
    network = {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}
    (directory / "cni/pods.conflist").write_text(json.dumps(network))
    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "featureGates": {"KubeletInUserNamespace": True},
        "containerRuntimeEndpoint": f"unix://{socket}",
        "cgroupDriver": "cgroupfs",
        "failSwapOn": False,
        "oomScoreAdj": 0,
        "volumePluginDir": "/var/lib/volume-plugins",
        "resolvConf": "",
        # How full the machine's disk is must not matter.
        "evictionHard": {"nodefs.available": "0%", "imagefs.available": "0%"},
        "imageGCHighThresholdPercent": 100,
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
    }
    (directory / "kubelet.json").write_text(json.dumps(kubelet))


def _own_cgroups() -> dict[str, Path]:
    """Returns this process's group in each v1 hierarchy."""
    groups = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, hierarchy, path = line.split(":", 2)
        if hierarchy:
            groups[hierarchy] = Path(f"/sys/fs/cgroup/{hierarchy.removeprefix('name=')}{path}")
    assert "memory" in groups, "the node needs cgroup v1, and this machine has only v2"
    return groups


@contextmanager
def _cgroup(group: Path) -> Iterator[Path]:
    """Makes a group for the node. The kernel lets it be removed only when no process is left."""
    group.mkdir()
    try:
        for name in ["cpuset.cpus", "cpuset.mems"]:
            if (group / name).exists():
                (group / name).write_text((group.parent / name).read_text())
        _hand_over(group, *group.iterdir())
        yield group
    finally:
        wait_until(lambda: _remove_cgroup(group), f"the processes in {group} to end")


def _remove_cgroup(group: Path) -> bool:
    for folder, _, _ in os.walk(group, topdown=False):
        with suppress(OSError):
            os.rmdir(folder)
    return not group.exists()


def _hand_over(*paths: Path) -> None:
    for path in paths:
        os.chown(path, _FIRST_ID, _FIRST_ID, follow_symlinks=False)


def _enter_network(namespace: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(namespace, _CLONE_NEWNET) != 0:
        raise OSError(ctypes.get_errno(), "cannot enter the network namespace")


def _machine() -> dict[str, object]:
    """Returns what a node would change if it could."""
    files = [Path("/proc/sys", name) for name in _KERNEL_PARAMETERS]
    files += [Path("/proc/thread-self", name) for name in ["net/route", "net/ip_tables_names"]]
    found: dict[str, object] = {str(file): file.read_text() for file in files if file.exists()}
    found["mounts"] = Path("/proc/self/mounts").read_text()
    found["links"] = sorted(os.listdir("/sys/class/net"))
    folders = ["/var/lib/kubelet", "/var/lib/containerd", "/var/log/pods", "/run/containerd"]
    found["folders"] = [name for name in [*folders, "/etc/cni", "/opt/cni"] if os.path.exists(name)]
    return found
