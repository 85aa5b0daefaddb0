"""A real Docker engine with gVisor, the images that deploy/release makes, and a Debian image for agents."""

import os

from host import TOOLS, VERSION, daemon, succeeds
from machines import DEPLOY, HERE, eventually, run
from machines import RELEASE as BUILT

AGENT_IMAGE = "agent.test/debian:1"
# Debian's runsc takes a namespace that shows net.core.rmem_default for the host's, and won't take over its
# interfaces. Recent kernels show that setting in every namespace (gVisor's issue 10704), so `start` is shown
# only the one setting that it needs. The real host's namespace is out of reach here.
RUNSC = """#!/bin/sh
hide='low=$(cat /proc/sys/vm/mmap_min_addr); mount -t tmpfs none /proc/sys
      mkdir /proc/sys/vm; echo $low > /proc/sys/vm/mmap_min_addr'
case " $* " in
    *" start "*) exec unshare --mount sh -ec "$hide"'; exec runsc --ignore-cgroups "$@"' runsc "$@" ;;
    *) exec runsc --ignore-cgroups "$@" ;;
esac
"""


def start_docker():
    os.environ["DOCKER_HOST"] = "unix:///run/docker.sock"
    runsc = HERE / "runsc-runtime"
    runsc.write_text(RUNSC)
    runsc.chmod(0o755)
    daemon(
        f"dockerd --host {os.environ['DOCKER_HOST']} --data-root {HERE}/docker --storage-driver overlay2 "
        f"--cgroup-parent /outgate-lab --group 0 --add-runtime runsc={runsc}"
    )
    eventually("the engine", lambda: succeeds("docker info"))
    run(["docker", "import", "--change", "ENV PATH=/usr/sbin:/usr/bin:/sbin:/bin", TOOLS / "agent.tar", AGENT_IMAGE])


def build_outgate_image():
    run(f"docker build --file {DEPLOY}/Containerfile --target outgate --tag outgate:{VERSION} {BUILT}/image")


def inside(container, script, exits=0):
    return run(["docker", "exec", container, "sh", "-ec", script], exits)


def pid_of(container):
    return run(["docker", "inspect", "--format", "{{.State.Pid}}", container]).stdout.strip()
