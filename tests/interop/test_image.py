"""The gateway's image, built by buildah from the release binary. test_pods.py runs it."""

import json
import os
from pathlib import Path

import pytest

from support import process
from support.buildah import Buildah, release_binary
from support.deployment import DEPLOY, REPOSITORY

USER = 65532


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    """A store that holds the image `seatgate`."""
    buildah = Buildah(tmp_path_factory.mktemp("image"))
    rootfs = buildah.directory / "rootfs"
    process.run([DEPLOY / "collect-rootfs", release_binary(), rootfs], buildah.directory)
    flags = ["--tag=seatgate", f"--build-context=rootfs={rootfs}"]
    buildah.offline("build", "--file", DEPLOY / "Containerfile", *flags, REPOSITORY)
    return buildah


class Container:
    """A container of the image, with `config` mounted where the image looks for it."""

    def __init__(self, buildah, directory, config):
        image = json.loads(buildah.run("inspect", "--type=image", "seatgate").stdout)
        self.settings = image["OCIv1"]["config"]
        # buildah's own limits are higher than many hosts allow.
        limits = ["--ulimit=nofile=1024:1024", "--ulimit=nproc=1024:1024"]
        name = buildah.offline("from", *limits, "seatgate")
        self.root = Path(buildah.run("mount", name).stdout.strip())
        folder = directory / "config"
        folder.mkdir()
        (folder / "seatgate.toml").write_text(config)
        for path in [folder, folder / "seatgate.toml"]:
            os.chown(path, USER, USER)
        flags = ["--network=host", "--cap-drop=ALL", f"--volume={folder}:/etc/seatgate:ro"]
        self.args = ["run", *flags, name, "--", *self.settings["Entrypoint"]]


def test_the_image_has_ca_roots_no_other_program_and_one_writable_folder(buildah, tmp_path):
    # `check` refuses an https upstream when there is no CA to trust.
    route = '[[route]]\npath = "/mcp"\nupstream = "https://127.0.0.1/mcp"\n'
    container = Container(buildah, tmp_path, f"{route}[seats]")
    assert container.settings["User"] == f"{USER}:{USER}"
    files = {str(path.relative_to(container.root)): path for path in container.root.rglob("*")}
    assert [name for name in files if "bin/" in name] == ["usr/local/bin/seatgate"]
    owned = [name for name, path in files.items() if path.stat().st_uid != 0]
    assert owned == ["var/lib/seatgate"]
    assert [name for name, path in files.items() if path.stat().st_mode & 0o022] == []

    assert "is valid" in buildah.run(*container.args, "check", "--offline").stdout
    files["etc/ssl/certs/ca-certificates.crt"].unlink()
    assert (
        "no CA to trust" in buildah.run(*container.args, "check", "--offline", check=False).stderr
    )


def test_the_image_does_not_keep_user_pins_where_they_would_be_lost(buildah, tmp_path):
    route = '[[route]]\npath = "/mcp"\nupstream = "http://127.0.0.1:1/mcp"\n'
    container = Container(buildah, tmp_path, f'{route}[gitlab]\nurl = "http://127.0.0.1:1"')
    done = buildah.run(*container.args, "check", "--offline", check=False)
    assert "mount a volume at /var/lib/seatgate" in done.stderr
