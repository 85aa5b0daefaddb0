"""A real cluster of one node: etcd, the control plane, a kubelet on containerd, kube-proxy and CoreDNS."""

import json
import os
import secrets
import ssl
import urllib.request
from pathlib import Path

from host import TOOLS, daemon, succeeds
from machines import HERE, RELEASE, eventually, folder, run

NODE = "10.200.0.1"
AGENT_IMAGE = "agent.test/debian:1"
TOKEN = secrets.token_hex(16)
# The kubelet would set these for the whole machine, so it is shown files in their place.
KERNEL_SETTINGS = [
    "vm/overcommit_memory",
    "vm/panic_on_oom",
    "kernel/panic",
    "kernel/panic_on_oops",
    "kernel/keys/root_maxkeys",
    "kernel/keys/root_maxbytes",
]


def start_cluster():
    run(f"""
        set -e
        ip link add node0 type veth peer name node1; ip link set node0 up; ip link set node1 up
        ip address add {NODE}/24 dev node0; ip route add 10.96.0.0/16 dev node0
    """)
    start_runtime()
    start_control_plane()
    start_node()


def start_runtime():
    # `ptp` routes each pod through the node, so that the node's rules see all of their traffic.
    ranges = [[{"subnet": "10.244.0.0/24"}], [{"subnet": "2001:db8:244::/64"}]]
    plugin = {"type": "ptp", "ipam": {"type": "host-local", "ranges": ranges, "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]}}
    (HERE / "cni").mkdir()
    (HERE / "cni/lab.conflist").write_text(json.dumps({"cniVersion": "1.0.0", "name": "lab", "plugins": [plugin]}))
    Path("containerd.toml").write_text(f"""
        version = 2
        root = "{HERE}/containerd"
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{AGENT_IMAGE}"
        restrict_oom_score_adj = true
        cni = {{ bin_dir = "{TOOLS}/debian/usr/lib/cni", conf_dir = "{HERE}/cni" }}
    """)
    daemon("containerd --config containerd.toml")


def start_control_plane():
    os.environ["KUBECONFIG"] = str(HERE / "kubeconfig")
    Path("tokens").write_text(f"{TOKEN},admin,1,system:masters\n")
    run(f"""
        set -e
        openssl genrsa -out accounts.key 2048
        kubectl config set-cluster lab --server https://{NODE}:6443 --insecure-skip-tls-verify
        kubectl config set-credentials admin --token {TOKEN}
        kubectl config set-context lab --cluster lab --user admin
        kubectl config use-context lab
    """)
    daemon("etcd --data-dir etcd --unsafe-no-fsync")
    daemon(f"""kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir certificates --advertise-address {NODE}
        --token-auth-file tokens --authorization-mode RBAC --service-cluster-ip-range 10.96.0.0/16
        --service-account-issuer https://cluster.test --service-account-key-file accounts.key
        --service-account-signing-key-file accounts.key --kubelet-preferred-address-types InternalIP""")
    eventually("containerd", lambda: succeeds("ctr version"))
    for name in ["outgate", "outgate-fence", "agent"]:
        run(f"ctr --namespace k8s.io images import {RELEASE}/{name}.tar")
    eventually("the API server", lambda: succeeds("kubectl get --raw /readyz"))
    daemon("kube-controller-manager --kubeconfig kubeconfig --leader-elect=false --service-account-private-key-file accounts.key")
    daemon("kube-scheduler --kubeconfig kubeconfig --leader-elect=false")


def start_node():
    for setting in KERNEL_SETTINGS:
        stand_in = HERE / setting.replace("/", ".")
        stand_in.write_text("0\n")
        run(f"mount --bind {stand_in} /proc/sys/{setting}")
    Path("kubelet.json").write_text(
        json.dumps(
            {
                "apiVersion": "kubelet.config.k8s.io/v1beta1",
                "kind": "KubeletConfiguration",
                "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
                "authorization": {"mode": "AlwaysAllow"},
                "cgroupsPerQOS": False,
                "enforceNodeAllocatable": [],
                "failSwapOn": False,
                "evictionHard": {"nodefs.available": "1Mi"},
                "imageGCHighThresholdPercent": 100,
                "clusterDNS": [NODE],
                "clusterDomain": "cluster.local",
                "podLogsDir": str(HERE / "pods"),
            }
        )
    )
    Path("Corefile").write_text(f".:53 {{\n bind {NODE}\n kubernetes cluster.local {{\n kubeconfig kubeconfig\n }}\n}}\n")
    daemon(
        f"kubelet --kubeconfig kubeconfig --config kubelet.json --root-dir {HERE}/kubelet "
        f"--hostname-override lab --node-ip {NODE}"
    )
    daemon("kube-proxy --kubeconfig kubeconfig --proxy-mode nftables --hostname-override lab --conntrack-max-per-core 0")
    daemon("coredns -conf Corefile")
    eventually("the node", lambda: succeeds("kubectl wait node/lab --for condition=Ready --timeout 5s"))


def get(path):
    """One object or list. Unlike kubectl, it is cheap enough to call in a loop."""
    context = ssl.create_default_context()
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    request = urllib.request.Request(f"https://{NODE}:6443{path}", headers={"Authorization": f"Bearer {TOKEN}"})
    with urllib.request.urlopen(request, context=context) as response:
        return json.load(response)


def add_volume(namespace, claim):
    """A folder of the node, for that claim. Unlike a hostPath, a local volume honours fsGroup."""
    path = folder()
    on_the_node = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["lab"]}]}
    spec = {
        "accessModes": ["ReadWriteOnce"],
        "capacity": {"storage": "50Gi"},
        "claimRef": {"namespace": namespace, "name": claim},
        "local": {"path": str(path)},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [on_the_node]}},
    }
    volume = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": claim}, "spec": spec}
    run("kubectl create -f -", input=json.dumps(volume))
    return path


class Pod:
    def __init__(self, namespace, name):
        self.namespace = namespace
        self.name = name
        self.kubectl = ["kubectl", "--namespace", namespace]

    @classmethod
    def create(cls, namespace, manifest):
        eventually("the namespace's account", lambda: succeeds(f"kubectl -n {namespace} get serviceaccount default"))
        created = run(f"kubectl -n {namespace} create --validate=strict -o name -f -", input=manifest)
        return cls(namespace, created.stdout.strip().removeprefix("pod/"))

    def read(self):
        return get(f"/api/v1/namespaces/{self.namespace}/pods/{self.name}")

    def status(self, container):
        status = self.read()["status"]
        listed = status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
        return next((one for one in listed if one["name"] == container), {"state": {}})

    def await_exit(self, container="agent", exits=0):
        """Returns its log."""
        ended = eventually(f"the end of {self.name}/{container}", lambda: self.status(container)["state"].get("terminated"))
        assert ended["exitCode"] == exits, f"{ended}\n{self.log(container)[-3000:]}"
        return self.log(container)

    def await_gate(self):
        eventually(f"the agent of {self.name}", lambda: {"running", "terminated"} & set(self.status("agent")["state"]))
        eventually(f"the gate of {self.name}", lambda: "the fence" in self.log())
        assert "the fence held" in self.log(), self.log()
        return self

    def log(self, container="agent"):
        return run([*self.kubectl, "logs", self.name, "-c", container]).stdout

    def exec(self, container, *words, exits=0):
        return run([*self.kubectl, "exec", self.name, "-c", container, "--", *words], exits)

    def shell(self, script, exits=0):
        return self.exec("agent", "sh", "-ec", f". /run/outgate/variables.sh; {script}", exits=exits)

    def delete(self, *flags):
        run([*self.kubectl, "delete", "pod", self.name, "--wait=false", *flags])

    def kill(self, container):
        """As the kernel would, with no hook and no warning."""
        identity = self.status(container)["containerID"].removeprefix("containerd://")
        run(f"ctr --namespace k8s.io tasks kill --signal KILL {identity}")

    def warnings(self):
        events = get(f"/api/v1/namespaces/{self.namespace}/events")["items"]
        own = [event for event in events if event["involvedObject"]["name"] == self.name and event["type"] == "Warning"]
        return [event["message"] for event in own if event["reason"] != "FailedScheduling"]
