"""Machines and a canary, all in namespaces that end with this process."""

import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

OUTGATE, RELEASE, DEPLOY = (Path(os.environ[name]) for name in ["OUTGATE", "RELEASE", "DEPLOY"])
HERE = Path.cwd()
assert os.getpid() == 1, "this must have namespaces of its own"
subprocess.run(["mount", "-t", "tmpfs", "none", HERE], check=True)
os.chdir(HERE)


def run(command, exits=0, **options):
    done = subprocess.run(command, shell=isinstance(command, str), capture_output=True, text=True, timeout=240, **options)
    assert exits is None or done.returncode == exits, f"{command} gave {done.returncode}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done


def rows(command):
    return [json.loads(line) for line in run(command).stdout.splitlines()]


def eventually(what, look):
    deadline = time.monotonic() + 90
    while not (found := look()):
        assert time.monotonic() < deadline, f"never saw {what}"
        time.sleep(0.05)
    return found


def folder(group=None):
    path = Path(tempfile.mkdtemp(dir=HERE))
    path.chmod(0o777)
    if group is not None:
        os.chown(path, 0, group)
        path.chmod(0o2775)
    return path


class Machine:
    def __init__(self):
        self.holder = subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; exec sleep 900"], stdout=subprocess.PIPE)
        self.holder.stdout.readline()
        self.enter = ["nsenter", "--target", str(self.holder.pid), "--net"]
        self.run("ip link set lo up; echo 0 > /proc/sys/net/ipv6/conf/default/accept_dad")

    def run(self, script, exits=0, **options):
        return run([*self.enter, "bash", "-ec", script], exits, **options)

    def start(self, script):
        """Returns once it has printed its first line."""
        process = subprocess.Popen([*self.enter, "bash", "-ec", script], stdout=subprocess.PIPE, text=True)
        assert process.stdout.readline(), f"{script} ended"
        return process

    def wire(self, port, other, addresses, gateways=()):
        """The other's end is eth0."""
        self.run(f"ip link add {port} type veth peer name eth0 netns {other.holder.pid}; ip link set {port} up")
        steps = [f"ip address add {address} dev eth0" for address in addresses]
        other.run("; ".join([*steps, "ip link set eth0 up", *(f"ip route add default via {ip} dev eth0 onlink" for ip in gateways)]))


class Router(Machine):
    """It forwards between all that are joined to it."""

    def __init__(self):
        super().__init__()
        self.count = 0
        self.run("echo 1 > /proc/sys/net/ipv4/ip_forward; echo 1 > /proc/sys/net/ipv6/conf/all/forwarding")

    def join(self, machine, *addresses):
        self.count += 1
        port = f"port{self.count}"
        gateways = {"fe80::1" if ":" in address else "10.0.0.1" for address in addresses}
        self.wire(port, machine, addresses, gateways)
        self.run(f"ip address add 10.0.0.1/32 dev {port}; ip address add fe80::1/64 dev {port}")
        self.run("; ".join(f"ip route replace {address} dev {port}" for address in addresses))
        return machine


class Canary:
    """On a machine of its own, beyond the router."""

    ADDRESS = "10.99.0.5"

    def __init__(self, router, has_ipv6=True):
        self.folder = HERE / "canary"
        machine = router.join(Machine(), self.ADDRESS, "10.99.0.6", "2001:db8:99::5")
        machine.start(
            f"exec {OUTGATE} --state canary-state canary --json --canary {self.folder} "
            f"--listen {self.ADDRESS} --inner 10.99.0.6 {'--ipv6 2001:db8:99::5' * has_ipv6}"
        )
        run(f"chmod -R a+rX {self.folder}")
        self.rules = (self.folder / "rules.toml").read_text()

    def judge(self, attempts, state, sandbox):
        """The cases of each result."""
        command = [OUTGATE, "--state", state, "check", "--json", "--judge", "-", "--sandbox", sandbox, "--canary", self.folder]
        done, found = run(command, None, input=attempts), {"pass": {}, "fail": {}, "skip": {}}
        assert done.stdout, done.stderr
        for row in map(json.loads, done.stdout.splitlines()):
            found[row["result"]][row["id"]] = row
        return found

    def assert_passes(self, *judged, skipped=()):
        found = self.judge(*judged)
        assert not found["fail"], {case: row["why"] for case, row in found["fail"].items()}
        fence = [case for case, row in found["skip"].items() if case.startswith("fence.") and not row["moot"]]
        assert len(found["pass"]) > 220 and set(fence) == set(skipped), {case: row["why"] for case, row in found["skip"].items()}
        return found
