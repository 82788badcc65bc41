"""The gateway's image, built by buildah from the release binary."""

import json
import os
import signal
from pathlib import Path

import pytest

from support import process
from support.buildah import Buildah, release_binary
from support.deployment import DEPLOY, REPOSITORY
from support.mcp_client import McpClient, refusal_of
from support.process import Process, free_port, listening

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


def test_the_image_serves_a_call_as_a_user_other_than_root(buildah, tmp_path, whoami_server):
    port = free_port()
    # By name, so that the image's resolver has to work.
    route = whoami_server.route().replace("127.0.0.1", "localhost")
    seats = '[seats]\nregistry = "/var/lib/seatgate/r.json"\ntokens_dir = "/var/lib/seatgate"'
    container = Container(buildah, tmp_path, f'listen = "127.0.0.1:{port}"\n{route}{seats}')
    assert container.settings["User"] == f"{USER}:{USER}"
    buildah.run(*container.args, "seat", "mint", "alice")
    token = (container.root / "var/lib/seatgate/alice.token").read_text().strip()

    argv = [*buildah.command, *container.args, *container.settings["Cmd"]]
    with Process("image", argv, tmp_path, env=buildah.env, ready=lambda: listening(port)) as outer:
        pid = innermost(outer.pid)
        try:
            status = Path(f"/proc/{pid}/status").read_text()
            assert "Name:\tseatgate\n" in status
            assert f"Uid:\t{USER}\t{USER}\t{USER}\t{USER}\n" in status
            assert "CapEff:\t0000000000000000\n" in status

            url, before = f"http://127.0.0.1:{port}/mcp", whoami_server.requests()
            assert refusal_of(McpClient(url).initialize()) == (401, "missing-token")
            assert whoami_server.requests() == before
            headers = McpClient(url, token).connect().data("whoami")["headers"]
            assert headers["x-auth-user"] == "alice"
        finally:
            os.kill(pid, signal.SIGTERM)
        assert outer.wait() == 0


def test_the_image_has_ca_roots_no_other_program_and_one_writable_folder(buildah, tmp_path):
    # `check` refuses an https upstream when there is no CA to trust.
    route = '[[route]]\npath = "/mcp"\nupstream = "https://127.0.0.1/mcp"\n'
    container = Container(buildah, tmp_path, f"{route}[seats]")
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


def innermost(pid):
    """Returns the last of the processes that `buildah run` nests."""
    threads = Path(f"/proc/{pid}/task").iterdir()
    children = [child for task in threads for child in (task / "children").read_text().split()]
    return innermost(int(children[0])) if children else pid
