"""`attach`, to containers of a real engine."""

import json
import signal
import subprocess
from pathlib import Path

from archive import FETCH, INSTALL_CA_CERTIFICATES, RULES, serve_archive
from engine import AGENT_IMAGE, inside, pid_of, start_docker
from host import Host, step
from machines import HERE, Canary, folder, run

host = Host()
start_docker()
serve_archive()
canary = Canary(host)
Path("outgate.toml").write_text("version = 1\n" + RULES + canary.rules)
STATE = HERE / ".local/state/outgate"


def start(name, flags):
    run(f"docker run --detach --init --name {name} {flags} {AGENT_IMAGE} sleep infinity")


def attach(name, *flags):
    command = ["outgate", "attach", "--json", "--pid", pid_of(name), *flags]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=open("attach.log", "a"), text=True)
    assert json.loads(process.stdout.readline())["files_replaced"]
    return process


def detach(process):
    process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 0


def trusts_outgate(name):
    line = Path(run(f"find {STATE} -name ca-bundle.pem").stdout.split()[0]).read_text().splitlines()[2]
    return inside(name, f"grep -rqF '{line}' /etc/ssl /usr/local/share", None).returncode == 0


step("the whole check")
run(f"outgate env --attach --profile check --to {HERE}/given")
start("checked", f"--network none --volume {HERE}/given:{HERE}/given:ro")
attached = attach("checked", "--id", "checked", "--profile", "check")
attempts = inside("checked", f"{HERE}/given/outgate check --settings {HERE}/given").stdout
run("docker rm --force checked")
assert attached.wait(60) == 0
canary.assert_passes(attempts, STATE, "checked")

step("root installs ca-certificates from an https source, with the flags of `env`")
start("box", run("outgate env --attach --format docker").stdout.replace("\n", " "))
attached = attach("box")
inside("box", FETCH)
inside("box", INSTALL_CA_CERTIFICATES)
inside("box", f"{FETCH}; update-ca-certificates --fresh; {FETCH}")
assert trusts_outgate("box")

step("its servers listen on the brokers' ports, also from before it is attached")
inside("box", "mkdir /www; echo own > /www/page; for port in 80 443; do busybox httpd -h /www -p 0.0.0.0:$port; done")
BOTH = f"{FETCH}; curl -sf http://127.0.0.1/page | grep -x own; echo result | curl -sf -T - upload.outgate.internal/a.txt"
inside("box", BOTH)
detach(attached)
assert not trusts_outgate("box")
inside("box", "test $(grep -c BEGIN /etc/ssl/certs/ca-certificates.crt) -gt 100; test $(ls /sys/class/net) = lo")
assert inside("box", "find /etc/ssl -xtype l").stdout == ""
attached = attach("box")
inside("box", BOTH)

step("an `attach` that was killed is taken over")
attached.kill()
attached.wait()
run("timeout 30 sh -c 'while docker exec box grep -q :0035 /proc/net/udp; do sleep 0.1; done'")
attached = attach("box")
inside("box", FETCH)

step("what is committed after the container has ended doesn't trust Outgate")
run("docker stop --time 0 box")
assert attached.wait(60) == 0
run("docker start box")
assert not trusts_outgate("box")

step("a container with no store is left as it was")
start("bare", "--network none")
attached = attach("bare")
inside("bare", FETCH)
detach(attached)
assert inside("bare", "find /etc/ssl /usr/local/share/ca-certificates ! -type d").stdout == ""

step("the host's own store, and a read-only root, are never written to")
shared = folder()
(shared / "ca-certificates.crt").write_text("# the host's\n")
start("sharing", f"--network none --read-only --volume {shared}:/etc/ssl/certs")
attached = attach("sharing")
inside("sharing", FETCH)
assert [path.read_text() for path in shared.iterdir()] == ["# the host's\n"]
detach(attached)

step("a container with a network is refused")
start("open", "")
assert "has another way out, by eth0" in run(f"outgate attach --pid {pid_of('open')}", 2).stderr
assert "may still" not in Path("attach.log").read_text()
