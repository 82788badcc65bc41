"""Installs programs from npm, beside our Python packages."""

import shutil
import subprocess
import sys
from pathlib import Path


def install(package: str) -> Path:
    """Takes `name@version`, and returns the package's folder."""
    if not shutil.which("npm"):
        raise SystemExit(f"npm is missing; {package} needs it, and Node.js 20 or later")
    prefix = Path(sys.prefix, package)
    folder = prefix / "node_modules" / package.rpartition("@")[0]
    if not folder.exists():
        flags = ["--silent", "--ignore-scripts", "--no-audit", "--no-fund"]
        subprocess.run(["npm", "install", "--prefix", prefix, *flags, package], check=True)
    return folder
