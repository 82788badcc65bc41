"""A real kube-apiserver on etcd. It validates objects and issues tokens; cluster.py adds a node."""

import json
import secrets
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest
import trustme

from support import install, process
from support.certificates import Certificates
from support.go_sdk import GO
from support.process import Process, answers, free_port

PACKAGES = ["kubernetes-server=1.34.3", "kubernetes-client=1.34.3", "etcd=3.4.16"]
GATEWAY_API = "sigs.k8s.io/gateway-api@v1.4.0"


class Etcd(Process):
    """A one-member etcd."""

    def __init__(self, directory: Path) -> None:
        self.url = f"http://127.0.0.1:{free_port()}"
        peer = f"http://127.0.0.1:{free_port()}"
        argv: list[str | Path] = [
            program("etcd"),
            f"--data-dir={directory / 'etcd'}",
            f"--listen-client-urls={self.url}",
            f"--advertise-client-urls={self.url}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        ]
        super().__init__("etcd", argv, directory, ready=lambda: answers(f"{self.url}/health"))


class Kubernetes(Process):
    """An API server with RBAC, which is its own token issuer at `url`.

    `ca` is its certificate authority, and `kubeconfig` names an administrator. As in a real
    cluster, discovery and the key set need a service account's token.
    """

    def __init__(self, directory: Path, etcd: Etcd, *flags: str) -> None:
        port = free_port()
        self.url = self.issuer = f"https://127.0.0.1:{port}"
        certificates = Certificates(directory)
        self.ca = certificates.ca
        self.kubeconfig = directory / "kubeconfig.json"

        admin_token = secrets.token_hex(16)
        self.kubeconfig.write_text(_kubeconfig(self.url, self.ca, admin_token))
        self.kubeconfig.chmod(0o600)
        users = directory / "users.csv"
        users.write_text(f"{admin_token},admin,admin,system:masters\n")
        signing_key = directory / "service-accounts.pem"
        trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem.write_to_path(signing_key)

        argv: list[str | Path] = [
            program("kube-apiserver"),
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={port}",
            # The reconciler refuses to publish a loopback address.
            "--endpoint-reconciler-type=none",
            f"--etcd-servers={etcd.url}",
            f"--tls-cert-file={certificates.certificate}",
            f"--tls-private-key-file={certificates.key}",
            "--authorization-mode=RBAC",
            f"--token-auth-file={users}",
            "--service-cluster-ip-range=10.96.0.0/16",
            f"--service-account-issuer={self.issuer}",
            f"--service-account-key-file={signing_key}",
            f"--service-account-signing-key-file={signing_key}",
            *flags,
        ]
        super().__init__("kube-apiserver", argv, directory, ready=self._serves)

    def kubectl(
        self, *args: str | Path, stdin: str = "", check: bool = True
    ) -> subprocess.CompletedProcess[str]:
        """Runs kubectl as the administrator."""
        env = {"KUBECONFIG": str(self.kubeconfig)}
        argv = [program("kubectl"), *args]
        return process.run(argv, self.directory, stdin=stdin, env=env, check=check)

    def token(self, account: str, audience: str | None = None, namespace: str = "default") -> str:
        """Returns a service account's token, by default for the API server itself.

        The account and its namespace are created if they do not exist.
        """
        items = [
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}},
            {
                "apiVersion": "v1",
                "kind": "ServiceAccount",
                "metadata": {"name": account, "namespace": namespace},
            },
        ]
        objects = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
        self.kubectl("apply", "--server-side", "--validate=false", "-f", "-", stdin=objects)
        flags = [f"--namespace={namespace}", *([f"--audience={audience}"] if audience else [])]
        return self.kubectl("create", "token", account, *flags).stdout.strip()

    def _serves(self) -> bool:
        return (
            answers(f"{self.url}/readyz")
            and self.kubectl("get", "namespace", "default", check=False).returncode == 0
        )


@pytest.fixture(scope="session")
def kubernetes(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Kubernetes]:
    """One cluster for the whole run: give each test a namespace of its own."""
    directory = tmp_path_factory.mktemp("kubernetes")
    with Etcd(directory) as etcd, Kubernetes(directory, etcd) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def gateway_api(kubernetes: Kubernetes) -> None:
    """Teaches the cluster the HTTPRoute of Gateway API's standard channel, with its validation."""

    def download(folder: Path) -> None:
        go = install.conda("go", GO) / "bin/go"
        env = {"GOMODCACHE": str(folder), "GOFLAGS": "-modcacherw", "GOROOT": "", "GOWORK": "off"}
        install.step([go, "mod", "download", GATEWAY_API], folder, env)

    module = install.cached("gateway-api", [GATEWAY_API], download) / GATEWAY_API
    definition = module / "config/crd/standard/gateway.networking.k8s.io_httproutes.yaml"
    kubernetes.kubectl("apply", "--server-side", "-f", definition)
    kubernetes.kubectl("wait", "--for=condition=Established", "-f", definition)


def program(name: str) -> Path:
    """Returns one of Kubernetes' programs, or etcd."""
    return install.conda("kubernetes", *PACKAGES) / "bin" / name


def _kubeconfig(server: str, ca: Path, token: str) -> str:
    cluster = {"server": server, "certificate-authority": str(ca)}
    return json.dumps(
        {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "current-context": "test",
        }
    )
