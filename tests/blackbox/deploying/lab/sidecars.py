"""The shipped pod, and what `outgate sidecars` makes of a user's manifests, on a real kubelet."""

import json

import yaml
from cluster import AGENT_IMAGE, Pod, add_volume, get, start_cluster
from host import Host, step
from machines import DEPLOY, Canary, eventually, rows, run

host = Host()
start_cluster()
canary = Canary(host)
SHIPPED = (DEPLOY / "sidecars/pod.yaml").read_text().replace("agent:latest", AGENT_IMAGE)
shared = list(yaml.safe_load_all((DEPLOY / "sidecars/shared.yaml").read_text()))
shared[0]["data"]["outgate.toml"] += canary.rules
evidence = add_volume("agents", "outgate-evidence")
run("""
    set -e
    kubectl create namespace agents
    kubectl label namespace agents pod-security.kubernetes.io/enforce=privileged
    openssl genpkey -algorithm ed25519 -out trace.key
    openssl pkey -in trace.key -pubout -out trace.pub
    kubectl -n agents create secret generic outgate-keys --from-file trace.key
""")
run("kubectl -n agents apply -f -", input=yaml.safe_dump_all(shared))


def upload(name):
    return f"echo result | curl -sf -T - http://upload.outgate.internal/{name}"


def state_of(pod):
    return max(evidence.glob(f"{pod.name}*"), key=lambda path: path.stat().st_mtime)


def uploads_of(pod):
    """Waits for its receipt, and verifies its trace."""
    outgate = f"outgate --json --state {state_of(pod)}"
    eventually("the receipt", lambda: run(f"{outgate} sandbox receipt {pod.name}", None).returncode == 0)
    run(f"{outgate} trace verify {pod.name} --key trace.pub")
    return sorted(row["name"] for row in rows(f"{outgate} artifacts list"))


def with_sidecars(manifest, flags=""):
    return run(f"outgate sidecars {flags}", input=manifest).stdout


def pod_of(workload):
    run("kubectl -n agents apply --validate=strict -f -", input=with_sidecars(workload))
    name = yaml.safe_load(workload)["metadata"]["name"]
    found = eventually("its pod", lambda: get(f"/api/v1/namespaces/agents/pods?labelSelector=app={name}")["items"])
    return Pod("agents", found[0]["metadata"]["name"])


step("as shipped, it starts with no warning")
pod = Pod.create("agents", SHIPPED).await_gate()
run(f"kubectl -n agents wait --for condition=Ready pod/{pod.name}")
pod.shell(f"{upload('result.txt')}; ! curl -s --noproxy '*' http://127.0.0.1:15090/metrics && test ! -e /etc/outgate-keys")
pod.exec("agent", "sh", "-ec", upload("steered.txt"))
assert pod.warnings() == []

step("the gate refuses to start root, or a broker's user")
for user, said in [(0, "this process is root"), (61503, "FAIL  fence.tcp:")]:
    patch = yaml.safe_load(SHIPPED)["spec"]["containers"][0]
    patch |= {"name": f"as-{user}", "volumeMounts": patch["volumeMounts"][:1]}
    patch["securityContext"]["runAsUser"] = user
    patch["command"].insert(-1, "--wait=1s")
    del patch["resources"]
    body = json.dumps({"spec": {"ephemeralContainers": [patch]}})
    run([*pod.kubectl, "patch", "pod", pod.name, "--subresource", "ephemeralcontainers", "--patch", body])
    eventually(said, lambda: said in run([*pod.kubectl, "logs", pod.name, "-c", patch["name"]], None).stdout)

step("a broker or control that dies is started again, and the sandbox goes on")
for role in ["upload-broker", "control"]:
    pod.kill(role)
    eventually("the restart", lambda: (status := pod.status(role))["restartCount"] == 1 and status["ready"])
    pod.exec("control", "outgate", "ready", "--wait", "30s")
pod.shell(upload("more.txt"))
pod.exec("control", "outgate", "stop", "--all")
pod.shell(upload("stopped.txt"), exits=6)
pod.exec("control", "outgate", "resume", "--all")

step("once it is deleted, its network ends while an agent that ignores SIGTERM still runs")
pod.delete()
assert uploads_of(pod) == ["more.txt", "result.txt", "steered.txt"]
pod.shell(f"! {upload('late.txt')}")
assert len({path.stat().st_uid for path in state_of(pod).glob("trace/*/*.jsonl")}) == 5
assert not [warning for warning in pod.warnings() if "Hook" in warning or "hook" in warning], pod.warnings()
pod.delete("--force", "--grace-period=0")

step("a Job whose init container has a command, and whose agent has its image's")
JOB = f"""
apiVersion: batch/v1
kind: Job
metadata: {{ name: task }}
spec:
  backoffLimit: 0
  template:
    metadata: {{ labels: {{ app: task }} }}
    spec:
      restartPolicy: Never
      securityContext: {{ runAsUser: 2000, runAsGroup: 2000, runAsNonRoot: true }}
      initContainers:
        - {{ name: prepare, image: {AGENT_IMAGE}, command: [sh, -ec, "{upload("prepared.txt")}"] }}
      containers:
        - name: agent
          image: {AGENT_IMAGE}
          args: [sh, -ec, "echo result | curl -sf -T - https://upload.outgate.internal/tls.txt; ! curl -s {canary.ADDRESS}"]
"""
pod = pod_of(JOB)
run("kubectl -n agents wait --for condition=Complete --timeout 120s job/task")
assert "PASS" in pod.await_exit("outgate-gate")
assert uploads_of(pod) == ["prepared.txt", "tls.txt"]
assert pod.warnings() == [], pod.warnings()

step("a Deployment's agent hands back its result when it is told to end")
DEPLOYMENT = f"""
apiVersion: apps/v1
kind: Deployment
metadata: {{ name: worker }}
spec:
  selector: {{ matchLabels: {{ app: worker }} }}
  template:
    metadata: {{ labels: {{ app: worker }} }}
    spec:
      containers:
        - name: agent
          image: {AGENT_IMAGE}
          env: [{{ name: AWS_REGION, value: own-1 }}]
          command: [sh, -c, "trap '{upload("$AWS_REGION")}; exit' TERM; sleep 600 & wait"]
"""
pod = pod_of(DEPLOYMENT).await_gate()
run("kubectl -n agents delete deployment worker --wait=false")
assert uploads_of(pod) == ["own-1"]

step("the whole check, in a pod whose name is then used again")
CHECKED = f"""
apiVersion: v1
kind: Pod
metadata: {{ name: checked }}
spec:
  restartPolicy: Never
  containers: [{{ name: agent, image: {AGENT_IMAGE}, command: [/run/outgate/outgate, check] }}]
"""
checked = yaml.safe_load(with_sidecars(CHECKED, "--profile check"))
checked["spec"]["volumes"].append({"name": "check", "hostPath": {"path": str(canary.folder)}})
for container in checked["spec"]["initContainers"]:
    if container["name"] in ("settings", "control"):
        container["volumeMounts"].append({"name": "check", "mountPath": str(canary.folder), "readOnly": True})
pod = Pod.create("agents", json.dumps(checked))
attempts = pod.await_exit()
uploads_of(pod)
assert "fence.udp-ipv6" in canary.assert_passes(attempts, state_of(pod), "checked")["pass"]
run("kubectl -n agents delete pod checked")

step("with no rules, the agent never starts")
checked["spec"]["initContainers"].pop(0)
checked["spec"]["containers"][0]["command"].insert(3, "--wait=1s")
log = Pod.create("agents", json.dumps(checked)).await_exit(exits=1)
assert "FAIL  fence.udp:" in log and "FAIL  fence.node:" in log, log

step("kubectl reads every value of a manifest as it did before")
AWKWARD = """
apiVersion: v1
kind: ConfigMap
metadata: { name: awkward, annotations: { date: "2026-01-02", "on": "y", "1": "~" } }
data:
  words: "no"
  yes-plain: "Yes"
  octal: "0755"
  time: "1:30"
  grouped: "1_000"
  exponent: "1e3"
  merge: "<<"
  equals: "="
  empty: ""
  script: "#!/bin/sh\\n  indented \\n\\n\\ttab\\n\\n"
  leading: "  two\\nlines"
  crlf: "a\\r\\nb\\r\\n"
  unicode: "é \\u2028 \\u0085 \\e[0m 😀"
  long: "a line of words that goes on for longer than any writer of YAML would like a line to be,  twice: spaced # not a comment "
---
apiVersion: v1
kind: Pod
metadata: { name: modes }
spec:
  enableServiceLinks: no
  containers: [{ name: agent, image: a, command: [a], resources: { limits: { cpu: 0.5, memory: 1e9 } } }]
  volumes: [{ name: own, secret: { secretName: own, defaultMode: 0440 } }]
"""


def as_kubectl_reads(manifest):
    read = run("kubectl create --dry-run=client -o json -f -", input=manifest).stdout
    return json.loads(run("jq --slurp .", input=read).stdout)


(before, pod_before), (after, pod_after) = as_kubectl_reads(AWKWARD), as_kubectl_reads(with_sidecars(AWKWARD))
assert before == after, after
assert pod_before["spec"]["volumes"][0] == pod_after["spec"]["volumes"][0] and pod_after["spec"]["enableServiceLinks"] is False
assert pod_before["spec"]["containers"][0]["resources"] == pod_after["spec"]["containers"][0]["resources"]

step("it needs its exemption from Pod Security")
run("kubectl label namespace default pod-security.kubernetes.io/enforce=baseline")
assert "NET_ADMIN" in run("kubectl create --dry-run=server -f -", 1, input=SHIPPED).stderr
