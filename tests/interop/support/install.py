"""Installs pinned programs into a cache outside the work tree, on first use.

Needs only the standard library: the runner calls it to install pytest itself.
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

NODE = "nodejs=24.16.0"
SCRIPTS = Path(__file__).parent / "scripts"

#: How long each install that this process made took.
SECONDS: dict[str, float] = {}


def conda(name: str, *specs: str) -> Path:
    """Returns the prefix of an environment with these conda-forge packages (`name=version`)."""

    def build(prefix: Path) -> None:
        create = ["micromamba", "create", "--yes", "--quiet", "--prefix", str(prefix)]
        prefix.rmdir()  # micromamba wants to make it
        step([*create, "--override-channels", "--channel", "conda-forge", *specs], prefix.parent)

    return cached(name, specs, build)


def pip(name: str, *requirements: str) -> Path:
    """Returns a virtual environment with these PyPI packages (`name==version`)."""

    def build(venv: Path) -> None:
        step([sys.executable, "-m", "venv", venv], venv)
        step([venv / "bin/pip", "install", "--quiet", "--no-compile", *requirements], venv)

    return cached(name, [sys.version, *requirements], build)


def npm(name: str, *packages: str) -> Path:
    """Returns a folder whose `node_modules` holds these packages (`name@version`)."""
    node()
    return cached(name, [NODE, *packages], lambda folder: npm_install(folder, packages))


def node() -> Path:
    """Returns the pinned Node.js executable."""
    return conda("node", NODE) / "bin/node"


def node_script(script: Path, packages: Path, directory: Path) -> list[str | Path]:
    """Returns a command that runs `script` with the packages from `npm`.

    Node resolves imports from the script's own folder, so a copy is staged below `directory`.
    """
    stage = directory / script.stem
    if not stage.exists():
        stage.mkdir(parents=True)
        (stage / "node_modules").symlink_to(packages / "node_modules")
        shutil.copy(script, stage)
    return [node(), stage / script.name]


def cached(name: str, pins: Sequence[str], build: Callable[[Path], None]) -> Path:
    """Returns the folder that `build` filled, and calls it only if these pins are new.

    The folder is built in place, because environments record their own path. A marker written
    last tells a finished install from an interrupted one.
    """
    digest = hashlib.sha256("\n".join(pins).encode()).hexdigest()[:12]
    folder = cache() / f"{name}-{digest}"
    marker = folder / ".installed"
    if marker.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not marker.exists():
            began = time.monotonic()
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
            SECONDS[name] = time.monotonic() - began
            marker.write_text("\n".join(pins) + "\n")
    return folder


def npm_install(folder: Path, packages: Sequence[str]) -> None:
    """Installs packages into `folder` without running their scripts, for a `build` function."""
    (folder / "package.json").write_text('{"private": true}\n')
    flags = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-package-lock"]
    node_step(["npm", "install", *flags, *packages], folder)


def node_step(argv: Sequence[str | Path], cwd: Path, env: Mapping[str, str] | None = None) -> None:
    """Runs `step` with the pinned Node.js and its npm first on the path."""
    path = f"{node().parent}{os.pathsep}{os.environ['PATH']}"
    step(argv, cwd, {"PATH": path, "NPM_CONFIG_UPDATE_NOTIFIER": "false", **(env or {})})


def step(argv: Sequence[str | Path], cwd: Path, env: Mapping[str, str] | None = None) -> None:
    """Runs one command of an install in the user's environment, where mirrors are configured."""
    environment = {**os.environ, **(env or {})}
    if not shutil.which(argv[0], path=environment["PATH"]):
        raise RuntimeError(f"{argv[0]} is not on PATH; tests/README.md lists what is needed")
    done = subprocess.run(
        argv,
        cwd=cwd,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        timeout=900,
    )
    if done.returncode != 0:
        raise RuntimeError(f"{' '.join(map(str, argv))} failed:\n{done.stdout[-8000:]}")


def cache() -> Path:
    """Returns the folder that holds every install."""
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("SEATGATE_INTEROP_CACHE") or base / "seatgate-interop").absolute()


if __name__ == "__main__":
    _lines = (Path(__file__).parent.parent / "requirements.txt").read_text().splitlines()
    print(pip("runner", *(line for line in _lines if line and not line.startswith("#"))))
