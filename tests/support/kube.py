"""A real Kubernetes control plane on loopback: etcd, the API server and the scheduler.

It has no kubelet and no controllers. Nodes are only objects, and pods are scheduled but never run.
"""

import json
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from exports import tool
from serving import wait_for

TOKEN = "token-of-this-test"
LWS_GROUP = "leaderworkerset.x-k8s.io"


def _object(properties, *required):
    return {"type": "object", "properties": properties, "required": list(required)}


_TEMPLATE = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
_GROUP = {
    "size": {"type": "integer", "minimum": 1},
    "restartPolicy": {"type": "string", "enum": ["RecreateGroupOnPodRestart", "None"]},
    "leaderTemplate": _TEMPLATE,
    "workerTemplate": _TEMPLATE,
}
_SPEC = {
    "replicas": {"type": "integer"},
    "startupPolicy": {"type": "string", "enum": ["LeaderCreated", "LeaderReady"]},
    "leaderWorkerTemplate": _object(_GROUP, "workerTemplate"),
}
# Not the LeaderWorkerSet project's CRD, but our own, of the few fields of its v1 API that exports
# use. It does not look into the templates: those are checked when `create_pods` makes pods of them.
LWS_CRD = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": f"leaderworkersets.{LWS_GROUP}"},
    "spec": {
        "group": LWS_GROUP,
        "scope": "Namespaced",
        "names": {"plural": "leaderworkersets", "kind": "LeaderWorkerSet"},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {
                    "openAPIV3Schema": _object({"spec": _object(_SPEC, "leaderWorkerTemplate")})
                },
            }
        ],
    },
}


class Cluster:
    def __init__(self, folder):
        beside_server = Path(tool("kube-apiserver")).with_name("kubectl")
        program = beside_server if beside_server.exists() else tool("kubectl")
        self._kubectl = [program, f"--kubeconfig={folder}/config", f"--cache-dir={folder}/cache"]

    def run(self, *words, text=None):
        return subprocess.run([*self._kubectl, *words], input=text, capture_output=True, text=True)

    def kubectl(self, *words, text=None):
        """Its output. A warning from the server is a failure."""
        done = self.run(*words, text=text)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    def create(self, *objects):
        listed = {"apiVersion": "v1", "kind": "List", "items": objects}
        self.kubectl("create", "--validate=strict", "-f", "-", text=json.dumps(listed))

    def get(self, kinds, namespace, *words):
        return json.loads(self.kubectl("get", kinds, "-n", namespace, "-o=json", *words))["items"]

    def add_nodes(self, gpus_by_name):
        """Tainted nodes, as those with GPUs often are."""

        def node(name, gpus):
            resources = {"cpu": "32", "memory": "256Gi", "pods": "110", "nvidia.com/gpu": str(gpus)}
            return {
                "apiVersion": "v1",
                "kind": "Node",
                "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name}},
                "spec": {"taints": [{"key": "nvidia.com/gpu", "effect": "NoSchedule"}]},
                "status": {"capacity": resources, "allocatable": resources},
            }

        self.create(*(node(*item) for item in gpus_by_name.items()))

    def create_pods(self, namespace):
        """Make the pods that the controllers of Deployments and LeaderWorkerSets would."""
        pods = []

        def add(name, template, labels=None):
            labels = template["metadata"]["labels"] | (labels or {})
            metadata = {"name": name, "namespace": namespace, "labels": labels}
            pods.append(template | {"apiVersion": "v1", "kind": "Pod", "metadata": metadata})

        # Workers come first, so that each has to wait for what it needs.
        for each in self.get("leaderworkersets,deployments", namespace):
            name, spec = each["metadata"]["name"], each["spec"]
            if group := spec.get("leaderWorkerTemplate"):
                for index in reversed(range(group["size"])):
                    template = group["workerTemplate" if index else "leaderTemplate"]
                    labels = {"leaderworkerset.sigs.k8s.io/worker-index": str(index)}
                    add(f"{name}-0-{index}", template, labels)
            else:
                for index in range(spec["replicas"]):
                    add(f"{name}-{index}", spec["template"])
        self.create(*pods)


@contextmanager
def control_plane(folder):
    with ExitStack() as held:
        listeners = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        clients, peers, port = (each.getsockname()[1] for each in listeners)
    etcd, key = f"http://127.0.0.1:{clients}", folder / "accounts.key"
    subprocess.run([tool("openssl"), "genrsa", "-out", key], check=True, capture_output=True)
    (folder / "tokens").write_text(f"{TOKEN},admin,1,system:masters\n")
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "apiserver.crt"}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": TOKEN}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "config").write_text(json.dumps(config))
    cluster, processes = Cluster(folder), []

    def start(name, flags):
        with (folder / f"{name}.log").open("w") as log:
            words = [tool(name), *(f"--{flag}={value}" for flag, value in flags.items())]
            processes.append(subprocess.Popen(words, stdout=log, stderr=log))

    def ready():
        assert all(process.poll() is None for process in processes), f"see the logs in {folder}"
        time.sleep(0.3)  # kubectl is costly to start
        return cluster.run("get", "--raw=/readyz").returncode == 0

    try:
        etcd_flags = {
            "data-dir": folder / "etcd",
            "listen-client-urls": etcd,
            "advertise-client-urls": etcd,
            "listen-peer-urls": f"http://127.0.0.1:{peers}",
        }
        start("etcd", etcd_flags)
        server_flags = {
            "etcd-servers": etcd,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "secure-port": port,
            "cert-dir": folder,
            "token-auth-file": folder / "tokens",
            "service-account-issuer": "test",
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
            "service-cluster-ip-range": "10.96.0.0/16",
            "disable-admission-plugins": "ServiceAccount,TaintNodesByCondition",
        }
        start("kube-apiserver", server_flags)
        wait_for(ready)
        alone = {"secure-port": 0, "leader-elect": "false"}
        start("kube-scheduler", {"kubeconfig": folder / "config", **alone})
        runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "nvidia"}
        cluster.create(LWS_CRD, runtime | {"metadata": {"name": "nvidia"}})
        cluster.kubectl("wait", "--for=condition=Established", "crd", "--all", "--timeout=120s")
        yield cluster
    finally:
        for process in processes:
            process.kill()
            process.wait()
