"""Builds the images under deploy/ with no registry to pull from or push to.

The base images are stand-ins with the official ones' layout: the real Node.js, Python and busybox
of this machine. A push writes an archive, which a node can load.
"""

import re
import shlex
import shutil
import ssl
import sys
import sysconfig
from pathlib import Path

from support import install, memory_core, node, process
from support.buildah import Buildah, release_binary
from support.deployment import DEPLOY, REPOSITORY

NODE_IMAGE = "node:24-bookworm-slim"
PYTHON_IMAGE = "python:3.13-slim-bookworm"
_ROOTS = "/etc/ssl/certs/ca-certificates.crt"


class Images:
    """A store of images, and `docker`: shell functions that stand in for that command."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.buildah = Buildah(directory, layered=True)
        self._pushed = directory / "pushed"
        self._pushed.mkdir()
        self._bases()
        rootfs = directory / "rootfs"
        process.run([DEPLOY / "collect-rootfs", release_binary(), rootfs], directory)
        # The stages that compile are replaced by their results.
        self.docker = f"""
            buildah() {{
                env {shlex.join(f"{name}={value}" for name, value in self.buildah.env.items())} \\
                    {shlex.join(map(str, self.buildah.command))} "$@"
            }}
            docker() {{ "docker_$1" "${{@:2}}"; }}
            POLICY=--signature-policy={self.buildah.policy}
            LIMITS=(--ulimit=nofile=1024:1024 --ulimit=nproc=1024:1024)
            docker_build() {{
                buildah build --quiet --pull=never $POLICY --network=host "${{LIMITS[@]}}" \\
                    --build-context=rootfs={rootfs} --build-context=build={self._memory_core()} "$@"
            }}
            docker_push() {{
                local file={self._pushed}/${{1//[:\\/]/-}}
                buildah push --quiet $POLICY "$1" "docker-archive:$file:$1"
            }}
            docker_run() {{
                [[ "$1 $2 $4" == "--rm -u -v" ]]
                local container=$(buildah from --pull=never $POLICY "${{LIMITS[@]}}" "$6")
                buildah run --network=host --user "$3" -v "$5" $container -- seatgate "${{@:7}}"
            }}
        """
        self.shell(f"docker push {node.PAUSE_IMAGE}")

    def shell(self, script: str) -> None:
        """Runs `docker` commands in the repository's root."""
        argv = ["bash", "-euo", "pipefail", "-c", f"cd {REPOSITORY}\n{self.docker}\n{script}"]
        process.run(argv, self.directory, timeout=900)

    def pushed(self) -> list[Path]:
        """Returns the archives."""
        return sorted(self._pushed.iterdir())

    def discard(self) -> None:
        """Deletes the store, which takes gigabytes."""
        shutil.rmtree(self.directory)

    def _bases(self) -> None:
        pause = self.directory / "pause"
        _busybox(pause)
        self._from_folder(pause, node.PAUSE_IMAGE, 'USER 65535\nCMD ["/bin/sleep", "86400"]')

        prefix = install.node().parent.parent
        with_node = self._system("node", install.node())
        shutil.copy(install.node(), with_node / "usr/local/bin")
        npm = "lib/node_modules/npm"
        shutil.copytree(prefix / npm, with_node / "usr/local" / npm)
        self._from_folder(with_node, NODE_IMAGE)

        # The official Node.js is one file, and this one needs its libraries on any base.
        python, library = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
        with_python = self._system("python", install.node(), python, *library.glob("*/*.so"))
        shutil.copy(python, with_python / "usr/local/bin/python3")
        unused = shutil.ignore_patterns("test", "site-packages", "config-*", "idlelib", "*.opt-*")
        shutil.copytree(library, with_python / "usr/local/lib" / library.name, ignore=unused)
        # npm and pip trust what this machine trusts, which matters behind a mirror.
        trust = f"ENV NODE_EXTRA_CA_CERTS={_ROOTS} PIP_CERT={_ROOTS}"
        self._from_folder(with_python, PYTHON_IMAGE, trust)

    def _system(self, name: str, *programs: Path) -> Path:
        """Makes a root with a shell, CA roots and the libraries that `programs` load."""
        root = self.directory / name
        _busybox(root)
        for folder in ["usr/local/bin", "usr/bin", "usr/lib", "etc/ssl/certs", "tmp", "root"]:
            (root / folder).mkdir(parents=True, exist_ok=True)
        (root / "usr/bin/env").symlink_to("/bin/busybox")
        (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
        shutil.copy(ssl.get_default_verify_paths().cafile or _ROOTS, f"{root}{_ROOTS}")
        tool = shutil.copy("/usr/bin/install", root / "usr/bin")
        # Wheels from PyPI may need these parts of the C library.
        for part in ["librt.so.1", "libutil.so.1", "libdl.so.2", "libpthread.so.0"]:
            shutil.copy(next(Path("/usr/lib").glob(f"*-linux-gnu/{part}")), root / "usr/lib")
        listed = process.run(["ldd", *programs, tool], self.directory, check=False).stdout
        # Where two programs bring a library of one name, the first one's is the newer.
        for wanted, found in re.findall(r"^\t(?:(\S+) => )?(/\S+)", listed, re.MULTILINE):
            copy = root / (f"usr/lib/{wanted}" if wanted else found.lstrip("/"))
            if not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(found, copy)
        return root

    def _from_folder(self, root: Path, name: str, more: str = "") -> None:
        recipe = self.directory / "Containerfile"
        recipe.write_text(f"FROM scratch\nCOPY . /\nENV PATH=/usr/local/bin:/usr/bin:/bin\n{more}")
        self.buildah.offline("build", "--file", recipe, "--tag", name, root)
        shutil.rmtree(root)

    def _memory_core(self) -> Path:
        """Returns what the first stage of deploy/memory-core/Containerfile leaves."""
        stage = self.directory / "memory-core"
        target = stage / "opt/memory-core"
        unused = shutil.ignore_patterns(".neo-ai-data", "obj.target")
        shutil.copytree(memory_core.package().parent, target, symlinks=True, ignore=unused)
        (target / "package/.neo-ai-data").symlink_to("/data")
        return stage


def _busybox(root: Path) -> None:
    (root / "bin").mkdir(parents=True)
    shutil.copy(next(node.debian().glob("**/bin/busybox")), root / "bin")
    for name in ["sh", "sleep", "ln", "rm", "cat", "uname"]:
        (root / "bin" / name).symlink_to("busybox")
