"""The real Keycloak, started once with the realm file that users import."""

import json
import shutil
import signal
import tarfile
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import pytest

from support import install
from support.docs import ROOT
from support.keycloak_realm import ADMIN_CLIENT, CLIENT_SECRET, Realm
from support.process import Process, answers, free_port

VERSION = "26.7.3"
JAVA = "openjdk=25.0.2"
MAVEN_PLUGIN = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1"
REALM_FILE = ROOT / "examples/keycloak/realm.json"


class Keycloak(Process):
    """Keycloak at `url`, with its data in memory. It has imported `realm`.

    A realm's audience is fixed, so a gateway that is to take its tokens listens on `gateway_port`.
    """

    def __init__(self, directory: Path) -> None:
        port, self.gateway_port = free_port(), free_port()
        self.url = f"http://127.0.0.1:{port}"
        self._variables = {
            "MCP_URL": f"http://127.0.0.1:{self.gateway_port}/mcp",
            "GATEWAY_CLIENT_SECRET": CLIENT_SECRET,
        }
        self._copies = count(1)
        self.realm = Realm(self.url, "neo")

        # Keycloak keeps its data beside its script, and runs share the install.
        for folder in ("bin", "conf", "data/import"):
            (directory / folder).mkdir(parents=True)
        shutil.copy(distribution() / "bin/kc.sh", directory / "bin")
        shutil.copy(REALM_FILE, directory / "data/import")
        (directory / "lib").symlink_to(distribution() / "lib")

        argv: list[str | Path] = [directory / "bin/kc.sh", "start", "--optimized", "--import-realm"]
        argv += ["--http-enabled=true", "--http-host=127.0.0.1", f"--http-port={port}"]
        # Without health checks and metrics it opens no management port, and without a cluster
        # no port for its caches.
        argv += [f"--hostname={self.url}", "--cache=local"]
        admin = {
            "KC_BOOTSTRAP_ADMIN_CLIENT_ID": ADMIN_CLIENT,
            "KC_BOOTSTRAP_ADMIN_CLIENT_SECRET": CLIENT_SECRET,
        }
        super().__init__(
            "keycloak",
            argv,
            directory,
            env={**_java(), **admin, **self._variables},
            ready=lambda: answers(f"{self.realm.issuer}/.well-known/openid-configuration"),
        )

    def kill(self) -> None:
        """Sends SIGTERM first, which the script passes on. SIGKILL would leave Java running."""
        try:
            if self.running:
                self.send(signal.SIGTERM)
                self.wait()
        finally:
            super().kill()

    def new_realm(self) -> Realm:
        """Imports the file under another name, for a test that changes a realm's settings."""
        text = REALM_FILE.read_text()
        for name, value in self._variables.items():
            text = text.replace(f"${{{name}}}", value)
        realm = Realm(self.url, f"neo-{next(self._copies)}")
        realm.create(json.loads(text))
        return realm

    def plain_realm(self) -> Realm:
        """Creates a realm that has only Keycloak's default settings."""
        realm = Realm(self.url, f"plain-{next(self._copies)}")
        realm.create({"enabled": True})
        return realm


def distribution() -> Path:
    """Returns the folder of Keycloak, built to start with `--optimized`."""
    _java()
    return install.cached("keycloak", [JAVA, VERSION], _build) / f"keycloak-{VERSION}"


@pytest.fixture(scope="session")
def keycloak(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Keycloak]:
    """One Keycloak for the whole run."""
    with Keycloak(tmp_path_factory.mktemp("keycloak")) as server:
        yield server


def _java() -> dict[str, str]:
    return {
        "JAVA_HOME": str(install.conda("java", JAVA) / "lib/jvm"),
        # A short run does not repay the optimising compiler.
        "JAVA_OPTS": "-Xms256m -Xmx1g -XX:+UseSerialGC -XX:TieredStopAtLevel=1",
    }


def _build(folder: Path) -> None:
    # The user's own Maven and Java, which know the mirrors and their certificates.
    maven = ["mvn", "--batch-mode", "--quiet", f"-Dmaven.repo.local={folder / 'repository'}"]
    artifact = f"-Dartifact=org.keycloak:keycloak-quarkus-dist:{VERSION}:tar.gz"
    install.step([*maven, f"{MAVEN_PLUGIN}:copy", artifact, f"-DoutputDirectory={folder}"], folder)
    shutil.rmtree(folder / "repository")
    (archive,) = folder.glob("*.tar.gz")
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="data")
    archive.unlink()
    script = folder / f"keycloak-{VERSION}/bin/kc.sh"
    install.step([script, "build", "--db=dev-mem"], folder, _java())
