"""The files under deploy/, the tools that read them, and their containers as local processes."""

import json
import os
import re
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import httpx

from support import install, process
from support.gateway import binary
from support.memory_core import MemoryCore
from support.process import Process, answers, free_port

HELM = "kubernetes-helm=4.2.0"
COMPOSE = "docker-compose=5.5.1"

REPOSITORY = Path(__file__).resolve().parents[3]
DEPLOY = REPOSITORY / "deploy"
CHART = DEPLOY / "helm/seatgate"

#: Where Memory Core would look for other services. Tests keep these on ports of their own.
_OTHER_SERVICES = re.compile(r"NEO_(NL_PORT|CHROMA_(HOST|PORT)|(OPENAI_COMPATIBLE|OLLAMA)_HOST)")


class Files:
    """A container's mounts, as folders below `root`."""

    def __init__(self, root: Path, mounts: list[str], read_only: Sequence[str] = ()) -> None:
        self.root = root
        self.writable = [mount for mount in mounts if mount not in read_only]
        self._mounted = re.compile(rf"(?<![\w/])({'|'.join(map(re.escape, mounts))})(?!\w)")
        for mount in mounts:
            self.path(mount).mkdir(parents=True, exist_ok=True)

    def path(self, inside: str) -> Path:
        """Returns where a path of the container's is."""
        return self.root / inside.lstrip("/")

    def relocate(self, text: str) -> str:
        """Rewrites the paths in `text` that are on a mount. The image has no others."""
        return self._mounted.sub(lambda found: str(self.path(found[0])), text)


class DeployedGateway(Process):
    """The gateway on a container's /etc/seatgate/seatgate.toml, with only its paths changed."""

    def __init__(self, files: Files, args: list[str]) -> None:
        self.port, self.admin_port = free_port(), free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.admin = f"http://127.0.0.1:{self.admin_port}"
        self.files = files
        self.config = files.path("/etc/seatgate/seatgate.toml")
        self.config.write_text(files.relocate(self.config.read_text()))
        super().__init__(
            "seatgate",
            [binary(), *map(files.relocate, args)],
            files.root,
            env={
                "SEATGATE_CONFIG": str(self.config),
                "SEATGATE_STATE_VOLUME": str(files.path("/var/lib/seatgate")),
                "TMPDIR": str(files.path("/tmp")),
            },
            ready=lambda: answers(f"{self.admin}/readyz"),
        )

    def run(self, *args: str, check: bool = True) -> subprocess.CompletedProcess[str]:
        """Runs another subcommand, as `kubectl exec` would."""
        return process.run([binary(), *args], self.directory, env=self.env, check=check)

    def shell(self, script: str) -> subprocess.CompletedProcess[str]:
        """Runs a script from the docs. In it, kubectl and Compose reach this gateway and its log.

        As in the container, a command can write only to the mounts that are not read-only.
        """
        # Root would ignore the folders' modes.
        confined = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
        stand_ins = f"""
            seatgate() {{ {shlex.join([*confined, str(binary())])} "$@"; }}
            enter() {{
                case " $* " in *" logs "*) cat {shlex.quote(str(self.log_path))}; return;; esac
                while [[ $1 != seatgate && $1 != admin ]]; do shift; done
                seatgate "${{@:2}}"
            }}
            kubectl() {{ enter "$@"; }}
            docker() {{ enter "$@"; }}
        """
        home = self.directory.with_name(f"{self.directory.name}-operator")
        home.mkdir(exist_ok=True)
        writable = [self.files.path(mount) for mount in self.files.writable]
        folders = [self.directory, *filter(Path.is_dir, self.directory.rglob("*"))]
        locked = [each for each in folders if not any(map(each.is_relative_to, writable))]
        for folder in locked:
            folder.chmod(0o555)
        try:
            argv = ["bash", "-euo", "pipefail", "-c", stand_ins + script]
            return process.run(argv, home, env=self.env)
        finally:
            for folder in locked:
                folder.chmod(0o755)

    def reconfigure(self, text: str) -> None:
        """Delivers a new ConfigMap, and waits until it is in force."""
        before = self._reloads()
        self.config.write_text(self._moved(self.files.relocate(text)))
        process.wait_until(lambda: self._reloads() != before, "a reload")

    def _reloads(self) -> list[str]:
        metrics = httpx.get(f"{self.admin}/metrics", trust_env=False).text
        assert "\nseatgate_config_last_reload_successful 1\n" in metrics, self.tail()
        return re.findall(r"(?m)^seatgate_config_reloads_total.*", metrics)

    def on_loopback(self, addresses: Mapping[str, str]) -> Self:
        """Moves both listeners to loopback, and replaces `addresses`, so that it can be started."""
        self._addresses = addresses
        self.config.write_text(self._moved(self.config.read_text()))
        return self

    def _moved(self, text: str) -> str:
        listeners = {
            "0.0.0.0:8080": f"127.0.0.1:{self.port}",
            "0.0.0.0:9090": f"127.0.0.1:{self.admin_port}",
        }
        for old, new in {**listeners, **self._addresses}.items():
            assert old in text, f"{old} is not in the configuration:\n{text}"
            text = text.replace(old, new)
        return text


def deployed_memory_core(files: Files, env: Mapping[str, str]) -> MemoryCore:
    """Returns Memory Core as its image starts it, with a container's settings and no others."""
    core = MemoryCore(files.root)
    core.argv[2] = DEPLOY / "memory-core/preload.mjs"
    core.env = {
        **{name: files.relocate(value) for name, value in env.items()},
        **{name: value for name, value in core.env.items() if _OTHER_SERVICES.fullmatch(name)},
        "MCP_HTTP_PORT": str(core.port),
        "NEO_MCP_LISTEN_HOST": "127.0.0.1",
    }
    return core


def node_probe_passes(command: list[str], core: MemoryCore) -> bool:
    """Runs a container's `node` health check against `core`."""
    assert command[0] == "node"
    argv: list[str | Path] = [install.node(), *command[1:]]
    return process.run(argv, core.directory, env=core.env, check=False).returncode == 0


def helm(
    directory: Path,
    *args: str | Path,
    values: Mapping[str, object] | None = None,
    kubeconfig: Path | None = None,
    check: bool = True,
) -> subprocess.CompletedProcess[str]:
    """Runs Helm. `values` win over the files in `args`."""
    argv = [install.conda("helm", HELM) / "bin/helm", *args, *(["--values=-"] if values else [])]
    env = {"KUBECONFIG": str(kubeconfig)} if kubeconfig else {}
    return process.run(argv, directory, stdin=json.dumps(values), env=env, check=check)


def compose(
    directory: Path, *args: str | Path, check: bool = True
) -> subprocess.CompletedProcess[str]:
    """Runs Docker Compose, for the commands that need no engine."""
    program = install.conda("compose", COMPOSE) / "bin/docker-compose"
    return process.run([program, *args], directory, check=check)
