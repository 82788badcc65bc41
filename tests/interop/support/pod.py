"""A namespace under Pod Security `restricted`, and a stand-in for the kubelet's part in a pod."""

import base64
import json
import secrets
import subprocess
from pathlib import Path, PurePosixPath
from typing import Any

import pytest

from support.deployment import CHART, DeployedGateway, Files, helm
from support.gateway import Gateway
from support.kubernetes import Kubernetes

Json = dict[str, Any]


class Namespace:
    """A new namespace that refuses any pod which is not `restricted`."""

    def __init__(self, cluster: Kubernetes, directory: Path) -> None:
        self.cluster = cluster
        self.directory = directory
        self.name = f"test-{secrets.token_hex(4)}"
        labels = {
            f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")
        }
        metadata = {"name": self.name, "labels": labels}
        self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        # A cluster's controllers would make these two.
        self.kubectl("create", "serviceaccount", "default")
        self.kubectl("create", "configmap", "kube-root-ca.crt", f"--from-file=ca.crt={cluster.ca}")

    def kubectl(
        self, *args: str | Path, stdin: str = "", check: bool = True
    ) -> subprocess.CompletedProcess[str]:
        """Runs kubectl here. A warning, such as Pod Security's about a Deployment, fails it."""
        flags = [f"--namespace={self.name}", "--warnings-as-errors"]
        return self.cluster.kubectl(*flags, *args, stdin=stdin, check=check)

    def create(self, item: Json, check: bool = True) -> subprocess.CompletedProcess[str]:
        """Creates an object, and prints it as the API server stored it."""
        return self.kubectl("create", "-ojson", "-f-", stdin=json.dumps(item), check=check)

    def get(self, *what: str) -> Json:
        """Returns an object, or a list of them."""
        found: Json = json.loads(self.kubectl("get", "-ojson", *what).stdout)
        return found

    def helm(self, *args: str | Path, values: Json | None = None) -> str:
        """Runs Helm here, and returns what it printed."""
        flag = f"--namespace={self.name}"
        done = helm(self.directory, flag, *args, values=values, kubeconfig=self.cluster.kubeconfig)
        assert "warning" not in done.stderr.lower(), done.stderr
        return done.stdout

    def install(self, example: str, values: Json | None = None) -> str:
        """Installs or upgrades the release `mcp` with one of the chart's example values."""
        file = CHART / f"ci/{example}-values.yaml"
        # No kubelet would run the Job that checks an upgrade.
        flags = ["--install", "--no-hooks", f"--values={file}"]
        return self.helm("upgrade", "mcp", CHART, *flags, values=values)

    def pod_template(self, deployment: str = "mcp") -> Json:
        """Returns the pod that a Deployment asks for."""
        template = self.get(f"deployment/{deployment}")["spec"]["template"]
        metadata = {**template["metadata"], "generateName": "mcp-"}
        return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}


class Pod:
    """A pod of a Deployment that the API server has admitted. No container of it runs."""

    def __init__(self, namespace: Namespace, deployment: str = "mcp") -> None:
        admitted = json.loads(namespace.create(namespace.pod_template(deployment)).stdout)
        self.labels: Json = admitted["metadata"]["labels"]
        self.spec: Json = admitted["spec"]
        containers = [*self.spec.get("initContainers", []), *self.spec["containers"]]
        self.containers: dict[str, Json] = {each["name"]: each for each in containers}
        self.sidecar = self.containers["gateway"]
        self.backend = self.containers.get("backend", {})
        self._namespace = namespace
        self._directory = namespace.directory / admitted["metadata"]["name"]

    def gateway(self) -> DeployedGateway:
        """Returns the sidecar as a local process that is not yet started."""
        return DeployedGateway(self.mount(self.sidecar), self.sidecar["args"])

    def mount(self, container: Json) -> Files:
        """Fills a container's mounts from the cluster's ConfigMaps and Secrets."""
        mounts = container["volumeMounts"]
        paths = [each["mountPath"] for each in mounts]
        read_only = [each["mountPath"] for each in mounts if each.get("readOnly")]
        files = Files(self._directory / container["name"], paths, read_only)
        volumes = {volume["name"]: volume for volume in self.spec["volumes"]}
        for mount in mounts:
            for name, content in self._contents(volumes[mount["name"]]).items():
                file = files.path(mount["mountPath"]) / name
                file.write_bytes(content)
                file.chmod(0o644 if "configMap" in volumes[mount["name"]] else 0o440)
        return files

    def shared_with_gateway(self, container: Json) -> list[str]:
        """Returns the paths at which a container sees something that the gateway mounts."""
        mounts = {PurePosixPath(each["mountPath"]): each for each in container["volumeMounts"]}
        shared = []
        for theirs in self.sidecar["volumeMounts"]:
            folder = PurePosixPath(theirs.get("subPath", ""))
            for at, mount in mounts.items():
                shown = PurePosixPath(mount.get("subPath", ""))
                if mount["name"] != theirs["name"]:
                    continue
                if shown.is_relative_to(folder):
                    shared.append(str(at))
                elif folder.is_relative_to(shown) and at / folder.relative_to(shown) not in mounts:
                    shared.append(str(at / folder.relative_to(shown)))
        return shared

    def environment(self, container: Json) -> dict[str, str]:
        """Returns a container's variables."""
        env: dict[str, str] = {}
        for source in container.get("envFrom", []):
            env |= self._namespace.get("configmap", source["configMapRef"]["name"])["data"]
        return env | {each["name"]: each["value"] for each in container.get("env", [])}

    def _contents(self, source: Json) -> dict[str, bytes]:
        if "configMap" in source:
            data = self._namespace.get("configmap", source["configMap"]["name"])["data"]
            return {name: text.encode() for name, text in data.items()}
        if "secret" in source:
            data = self._namespace.get("secret", source["secret"]["secretName"])["data"]
            return {name: base64.b64decode(text) for name, text in data.items()}
        if "serviceAccountToken" in source:
            token = self._namespace.kubectl("create", "token", self.spec["serviceAccountName"])
            return {source["serviceAccountToken"]["path"]: token.stdout.encode()}
        parts = source.get("projected", {}).get("sources", [])
        return {name: data for part in parts for name, data in self._contents(part).items()}


@pytest.fixture
def restricted(kubernetes: Kubernetes, tmp_path: Path) -> Namespace:
    """A namespace of the test's own."""
    return Namespace(kubernetes, tmp_path)


@pytest.fixture
def seat_secret(restricted: Namespace, tmp_path: Path) -> dict[str, str]:
    """Makes the Secret `seatgate` as docs/deploy.md does, and returns Alice's and Bob's tokens."""
    seats = Gateway(tmp_path / "seats").configure('[seats]\nplane = "production"')
    tokens = seats.mint("alice", "bob")
    for name in ["gateway.secret", "next.secret"]:
        (seats.directory / name).write_text(secrets.token_hex(32) + "\n")
    names = ["registry.json", "gateway.secret", "next.secret"]
    files = [f"--from-file={seats.directory / name}" for name in names]
    restricted.kubectl("create", "secret", "generic", "seatgate", *files)
    return tokens
