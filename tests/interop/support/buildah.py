"""The real buildah, with a store of its own. It needs root, and pulls nothing."""

import os
import subprocess
from pathlib import Path

from support import install, process
from support.deployment import REPOSITORY

PACKAGES = ["buildah=1.43.0", "netavark=1.17.2"]


class Buildah:
    """Builds and runs images with `chroot` isolation, which needs no container runtime.

    A `layered` store copies far less. Its mounts are each command's own, so `mount` is of no use.
    """

    def __init__(self, directory: Path, *, layered: bool = False) -> None:
        assert os.geteuid() == 0, "the image scenario changes user inside a chroot: run it as root"
        self.directory = directory
        prefix = install.conda("buildah", *PACKAGES)
        self.policy = prefix / "etc/containers/policy.json"
        # buildah wants its network helper at hand, even when it makes no network.
        (helper,) = prefix.glob("**/netavark")
        settings = directory / "containers.conf"
        settings.write_text(
            f'[engine]\nhelper_binaries_dir = ["{helper.parent}"]\n'
            f'[network]\nnetwork_config_dir = "{directory / "networks"}"\n'
        )
        self.env = {
            "CONTAINERS_CONF": str(settings),
            "BUILDAH_ISOLATION": "chroot",
            "TMPDIR": str(directory),
        }
        self.command: list[str | Path] = ["unshare", "--mount"] if layered else []
        self.command.append(prefix / "bin/buildah")
        self.command.append(f"--storage-driver={'overlay' if layered else 'vfs'}")
        self.command += [f"--root={directory / 'store'}", f"--runroot={directory / 'run'}"]

    def run(self, *args: str | Path, check: bool = True) -> subprocess.CompletedProcess[str]:
        """Runs a buildah command to its end."""
        return process.run([*self.command, *args], self.directory, env=self.env, check=check)

    def offline(self, command: str, *args: str | Path) -> str:
        """Runs `build` or `from` on local images alone, and returns what it printed."""
        flags = ["--pull=never", f"--signature-policy={self.policy}"]
        return self.run(command, *flags, *args).stdout.strip()


def release_binary() -> Path:
    """Returns `$SEATGATE_RELEASE_BIN`, or else builds the release binary."""
    if given := os.environ.get("SEATGATE_RELEASE_BIN"):
        return Path(given).absolute()
    # Not `install.step`, whose time limit a cold release build can exceed.
    subprocess.run(["cargo", "build", "--release", "--locked"], cwd=REPOSITORY, check=True)
    return REPOSITORY / os.environ.get("CARGO_TARGET_DIR", "target") / "release/seatgate"
