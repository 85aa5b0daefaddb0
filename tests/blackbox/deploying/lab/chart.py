"""The chart, on a real cluster. Only the controller that enforces NetworkPolicies is a stand-in."""

import json
from pathlib import Path

import yaml
from bucket import AUDIENCE, locked_objects, start_bucket
from cluster import AGENT_IMAGE, NODE, Pod, add_volume, get, start_cluster
from host import Host, step
from machines import DEPLOY, Canary, eventually, rows, run
from network_policies import NetworkPolicies

host = Host()
start_cluster()
policies = NetworkPolicies()
canary = Canary(host)
MODEL = """
[[fetch.allow]]
host = "model.test"
credential = "model"

[credentials.model]
from_file = "/etc/outgate-credentials/model"
sandbox_env = "MODEL_API_KEY"

[limits]
lease_timeout = "10s"
"""
defaults = yaml.safe_load((DEPLOY / "chart/values.yaml").read_text())
UPLOADS = '[upload]\nmax_file = "1GiB"\nauto_release = { diffs = "archive" }'
policy = defaults["policy"].replace("[upload]", UPLOADS) + MODEL + start_bucket() + canary.rules
policy = policy.replace(str(canary.folder), "/etc/outgate")
files = {name: (canary.folder / name).read_text() for name in ["secret", "pins.toml"]}
values = {"policy": policy, "files": files, "credentialsSecret": "credentials", "storage": {"size": "1Gi"}}
values["webIdentity"] = {"audience": AUDIENCE}
Path("values.json").write_text(json.dumps(values))
states = {name: add_volume("edge", f"state-{name}-0") for name in ["og-0", "og-1"]}
shards = {name: Pod("edge", f"{name}-0") for name in states}
CHART = f"og {DEPLOY}/chart --namespace edge --values values.json"
UPLOAD = "echo result | curl -sf -T - http://upload.outgate.internal/result.txt"


def operate(words, exits=0, shard="og-0"):
    return shards[shard].exec("outgate", "outgate", *words.split(), exits=exits)


def manifest(flags, script="sleep 600"):
    command = ["kubectl", "exec", "-n", "edge", "svc/og-api", "--", "outgate", "sandbox", "pod", "--image", AGENT_IMAGE]
    return yaml.safe_load(run([*command, *flags.split(), "--", "sh", "-ec", script]).stdout)


def create(pod):
    return Pod.create("sandboxes", json.dumps(pod))


def shard_of(pod):
    return pod.read()["metadata"]["labels"]["outgate/shard"]


def await_close(shard, sandbox):
    """Returns how its lease ended."""

    def closing():
        events = rows(f"outgate --json --state {states[shard]} trace show {sandbox}")
        return next((event["detail"]["lease"] for event in events if event["event"] == "sandbox.close"), None)

    return eventually(f"the close of {sandbox}", closing)


def refused_by_the_gate(name):
    pod = manifest(f"--id {name}")
    pod["spec"]["containers"][0]["command"].insert(-1, "--wait=1s")
    return create(pod).await_exit(exits=1)


step("it installs under Pod Security `restricted`")
run(f"helm lint --strict {DEPLOY}/chart")
assert "run past .254" in run(f"helm template {CHART} --set shards=40", 1).stderr
run("""
    set -e
    kubectl create namespace edge
    kubectl label namespace edge pod-security.kubernetes.io/enforce=restricted
    kubectl -n edge create secret generic credentials --from-literal model=a-key-that-stays-on-the-shard
""")
run(f"helm install {CHART} --wait --timeout 3m")

step("one command picks a shard and prints a pod, with its placeholder")
first = create(manifest("--id first --label team=red --env MODE=$(HOME)")).await_gate()
second = create(manifest("--id Second_One --label team=red")).await_gate()
assert first.name == "first" and {shard_of(first), shard_of(second)} == set(shards)
agent = first.read()["spec"]["containers"][0]
assert agent["imagePullPolicy"] == "IfNotPresent" and "MODEL_API_KEY" in [one["name"] for one in agent["env"]]
first.shell(f"""{UPLOAD}; test "$MODE" = '$(HOME)'; test -n "$MODEL_API_KEY" -a -z "$OUTGATE_CLAIM"; ! env | grep a-key-that""")
assert first.warnings() == []
assert "nope" in operate(f"sandbox pod --image {AGENT_IMAGE} --profile nope -- true", 2).stderr

step("the quarantine's cap comes from the volume's size")
too_large = first.shell("truncate -s 500M /tmp/large; curl -s -T /tmp/large http://upload.outgate.internal/").stdout
assert "quarantine-full" in too_large and "409.6 MiB" in too_large, too_large

step("a shard releases to a bucket with Object Lock, by its service account's token")
first.shell("cd /tmp; echo small > small; seq 3000000 > long; curl -sf -T '{small,long}' http://upload.outgate.internal/diffs/")
eventually("both objects", lambda: locked_objects() == {"small": 6, "long": 22_888_896})

step("one command stops a label on both shards")
SHARDS_FILE = "--shards /etc/outgate-keys/shards.toml"
assert operate(f"stop --label team=red {SHARDS_FILE}").stdout.split() == ["Second_One", "first"]
for pod in [first, second]:
    pod.shell(UPLOAD, exits=6)
operate(f"resume --label team=red {SHARDS_FILE}")

step("a shard that is away is named and passed over, and its sandboxes go on when it is back")
run("kubectl -n edge scale statefulset og-1 --replicas 0; kubectl -n edge wait --for delete --timeout 90s pod/og-1-0")
assert "og-1-0.og-api.edge.svc" in operate(f"resume --all {SHARDS_FILE}", 3).stderr
checked = create(manifest("--id checked --profile check", "/run/outgate/outgate check"))
assert shard_of(checked) == "og-0"
run("kubectl -n edge scale statefulset og-1 --replicas 1; kubectl -n edge rollout status statefulset og-1")
for pod in [first, second]:
    eventually("an upload", lambda: pod.shell(UPLOAD.replace("-sf", "-sf -m 3"), exits=None).returncode == 0)

step("the whole check")
attempts = checked.await_exit()
assert await_close("og-0", "checked") == "released"
canary.assert_passes(attempts, states["og-0"], "checked")

step("once a pod is deleted, its network ends while an agent that ignores SIGTERM still runs")
first.delete("--grace-period=600")
assert await_close(shard_of(first), "first") == "released"
first.shell(f"! {UPLOAD}")

step("a claim works once, and a pod that can't renew its lease loses it")
copied = second.read()
copied["metadata"] = {key: copied["metadata"][key] for key in ["labels", "annotations"]} | {"name": "thief"}
assert "the claim has been used" in create(copied).await_exit("claim", exits=1)
shard = shard_of(second)
run(f"kubectl -n sandboxes label pod {second.name} outgate/shard-")
assert await_close(shard, "Second_One") == "lapsed"

step("a harness's copy of the template doesn't always pull")
template = get("/api/v1/namespaces/sandboxes/podtemplates/og-0")["template"]
assert template["spec"]["containers"][0]["imagePullPolicy"] == "IfNotPresent"

step("where a pod can reach its node, or nothing enforces NetworkPolicies, the agent never starts")
policies.protects_node = False
log = refused_by_the_gate("near")
assert f"{NODE}:10250" in log and "10.244.0.1:10250" in log, log
policies.is_enforcing = False
assert "FAIL  fence.tcp:" in refused_by_the_gate("loose")

step("an upgrade keeps the keys, and an uninstall keeps the rule that denies")
keys = get("/api/v1/namespaces/edge/secrets/og-keys")["data"]
run(f"helm upgrade {CHART} --set shards=3")
assert "trace.key" in keys and keys == get("/api/v1/namespaces/edge/secrets/og-keys")["data"]
run("helm uninstall og --namespace edge")
assert run("kubectl get networkpolicy -n sandboxes -o name").stdout.split() == ["networkpolicy.networking.k8s.io/og-deny"]
