"""A sandbox under gVisor, known to an appliance by its address."""

from pathlib import Path

from engine import AGENT_IMAGE, start_docker
from host import Host, step
from machines import HERE, Canary, run

host = Host()
start_docker()
canary = Canary(host, has_ipv6=False)
run("docker network create --internal --subnet 10.79.0.0/24 --gateway 10.79.0.1 fenced")
run("docker network create --subnet 10.79.1.0/24 open")
run("ip address add 10.79.0.2/32 dev lo")
Path("outgate.toml").write_text(f"""version = 1
[listen]
dns = "10.79.0.1:53"
fetch = ["10.79.0.1:3128", "10.79.0.1:80", "10.79.0.1:443"]
packages = ["10.79.0.2:80", "10.79.0.2:443"]
upload = "10.79.0.1:3900"
{canary.rules}""")
host.start("exec outgate up --json")
given = HERE / "given"
run(f"outgate env --profile check --to {given}")


def sandbox(name, network, address, words, exits=0):
    run(f"outgate sandbox open --id {name} --profile check --address {address}")
    # gVisor can't reach the engine's own resolver.
    mounts = f"--volume {given}:{given}:ro --volume {given}/resolv.conf:/etc/resolv.conf:ro"
    flags = f"--rm --runtime runsc --network {network} --ip {address} {mounts}"
    return run(f"docker run {flags} {AGENT_IMAGE} {given}/outgate check --settings {given} {words}", exits)


step("the gate, and the whole check")
script = f"dmesg >&2; {given}/outgate check"
checked = sandbox("checked", "fenced", "10.79.0.11", f"--gate -- sh -ec '{script}'")
assert "the fence held" in checked.stderr and "Starting gVisor" in checked.stderr, checked.stderr
# That case needs the canary's own kernel.
canary.assert_passes(checked.stdout, HERE / ".local/state/outgate", "checked", skipped=["fence.abstract-socket"])

step("on a network that leads out, the agent never starts")
assert "FAIL  fence.tcp:" in sandbox("loose", "open", "10.79.1.11", "--gate --wait=1s -- true", 1).stdout
