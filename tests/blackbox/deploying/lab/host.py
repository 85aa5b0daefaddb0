"""The machine that an engine or a kubelet runs on: this process's own namespaces, which have no route out."""

import os
import subprocess
from pathlib import Path

from machines import HERE, RELEASE, Router, run

TOOLS = Path("/opt/outgate-test-lab")
VERSION = run([RELEASE / "image/outgate/usr/local/bin/outgate", "--version"]).stdout.split()[1]


class Host(Router):
    """It is also the router to the canary and to other machines."""

    def __init__(self):
        self.enter = []
        self.count = 0
        debian = TOOLS / "debian/usr"
        libraries = next(debian.glob("lib/*-linux-gnu"))
        programs = [debian / "bin", debian / "sbin", TOOLS / "conda/bin", RELEASE / "image/outgate/usr/local/bin"]
        os.environ.update(
            PATH=":".join([*map(str, programs), os.environ["PATH"]]),
            LD_LIBRARY_PATH=str(libraries),
            XTABLES_LIBDIR=str(libraries / "xtables"),
        )
        HERE.chmod(0o755)
        # The daemons write in these, and the real ones must stay as they are.
        run("mount -t tmpfs none /run")
        for path in ["/etc", "/var/lib", "/var/log", "/opt"]:
            layer = HERE / f"layers{path}"
            run(f"mkdir -p {layer}/upper {layer}/work")
            run(f"mount -t overlay none -o lowerdir={path},upperdir={layer}/upper,workdir={layer}/work {path}")
        run("mount --make-rshared /; rm -f /etc/resolv.conf; echo nameserver 127.0.0.1 > /etc/resolv.conf")
        self.run("""
            ip link set lo up
            sysctl net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1 net.ipv6.conf.default.accept_dad=0
        """)


def daemon(command):
    """Starts it, with a log that is named after it."""
    with open(HERE / f"{command.split()[0]}.log", "a") as log:
        return subprocess.Popen(command.split(), stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def succeeds(command):
    return run(command, None).returncode == 0


def step(text):
    """Shows where a test has got to, if it fails."""
    print(f"{run('date +%T').stdout.strip()} {text}", flush=True)
