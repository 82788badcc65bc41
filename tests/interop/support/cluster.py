"""A one-node cluster in which pods really run, with Traefik as its ingress controller.

It has no DNS and no registry, and does not enforce NetworkPolicy.
"""

import json
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from support import install, node, process
from support.deployment import HELM, REPOSITORY
from support.kubernetes import Etcd, Kubernetes, program
from support.node import Node
from support.process import Process, listening, wait_until

Json = dict[str, Any]

TRAEFIK = "traefik=3.7.1"
#: The bound on a command that waits for pods.
PATIENCE = 420


class Cluster:
    """Runs commands as the cluster's administrator, whose home is `home`."""

    def __init__(self, api: Kubernetes, node: Node, home: Path) -> None:
        self.api = api
        self.node = node
        self.home = home

    def shell(self, script: str, check: bool = True) -> subprocess.CompletedProcess[str]:
        """Runs a script in the repository's root, with kubectl and Helm. It stops at an error."""
        tools = f"{program('kubectl').parent}:{install.conda('helm', HELM) / 'bin'}"
        script = f"PATH={tools}:$PATH\ncd {REPOSITORY}\n{script}"
        argv = ["bash", "-euo", "pipefail", "-c", script]
        env = {"KUBECONFIG": str(self.api.kubeconfig)}
        done = process.run(argv, self.home, env=env, check=False, timeout=PATIENCE)
        if check and done.returncode != 0:
            raise AssertionError(f"{script[-600:]}\n{done.stdout}{done.stderr}\n{self._account()}")
        return done

    def create(self, item: Json) -> None:
        """Creates an object."""
        self.api.kubectl("create", "-f-", stdin=json.dumps(item))

    def get(self, *what: str) -> Json:
        """Returns an object, or a list of them."""
        found: Json = json.loads(self.api.kubectl("get", "-ojson", *what).stdout)
        return found

    def add_volume(self, name: str) -> Path:
        """Adds a volume that the next claim gets, as a storage class would."""
        folder = self.node.folder(name)
        anywhere = {"key": "kubernetes.io/hostname", "operator": "Exists"}
        spec = {
            "capacity": {"storage": "5Gi"},
            "accessModes": ["ReadWriteOnce"],
            # Not `hostPath`, to which the kubelet applies no `fsGroup`.
            "local": {"path": str(folder)},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [anywhere]}]}},
        }
        kind = {"apiVersion": "v1", "kind": "PersistentVolume"}
        self.create({**kind, "metadata": {"name": name}, "spec": spec})
        return folder

    def _account(self) -> str:
        """Returns the pods' states, events and last lines, for a failure's report."""
        return self.shell(
            """
            kubectl get pods -A -owide
            kubectl get events -A --field-selector type=Warning | grep -v ClusterDNS | tail -n 20
            for namespace in $(kubectl get pods -A --no-headers | cut -d' ' -f1 | uniq); do
                kubectl -n $namespace logs -l app.kubernetes.io/instance --all-containers \\
                    --prefix --tail=8 --ignore-errors || true
            done
            """,
            check=False,
        ).stdout


@contextmanager
def running(directory: Path, images: list[Path]) -> Iterator[Cluster]:
    """Runs a cluster. Meanwhile this thread is in the node's network, and can install nothing."""
    traefik = install.conda("traefik", TRAEFIK) / "bin/traefik"
    install.conda("helm", HELM)
    program("kubectl")
    with ExitStack() as stack:
        machine = stack.enter_context(node.running())
        stack.enter_context(machine.network())
        etcd = stack.enter_context(Etcd(directory))
        by_address = "--kubelet-preferred-address-types=InternalIP"
        api = stack.enter_context(Kubernetes(directory, etcd, by_address))
        flags = [f"--kubeconfig={api.kubeconfig}", "--leader-elect=false", "--secure-port=0"]
        for name, more in [
            ("kube-controller-manager", [f"--flex-volume-plugin-dir={directory / 'plugins'}"]),
            ("kube-scheduler", []),
        ]:
            argv: list[str | Path] = [program(name), *flags, *more]
            stack.enter_context(Process(name, argv, directory, ready=lambda: True))
        for archive in images:
            machine.load(archive)
        # The node cannot read the CA's file where it is.
        machine.join(api.kubectl("config", "view", "--flatten", "--raw", "-ojson").stdout)

        argv = [traefik, "--providers.kubernetesingress", "--global.checknewversion=false"]
        argv += ["--entrypoints.websecure.address=:443", "--entrypoints.websecure.http.tls"]
        env = {"KUBECONFIG": str(api.kubeconfig)}
        ingress = Process("traefik", argv, directory, env=env, ready=lambda: listening(443))
        stack.enter_context(ingress)

        def is_ready() -> bool:
            assert machine.running, machine.tail()
            return " Ready " in api.kubectl("get", "nodes").stdout

        wait_until(is_ready, "the node", PATIENCE)
        yield Cluster(api, machine, directory)
