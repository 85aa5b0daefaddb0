"""The shipped image and Compose file, on a real engine."""

import json
import os
import shutil
from pathlib import Path

from engine import AGENT_IMAGE, build_outgate_image, start_docker
from host import VERSION, Host, step
from machines import DEPLOY, Canary, rows, run

host = Host()
start_docker()
build_outgate_image()
canary = Canary(host, has_ipv6=False)
shutil.copytree(DEPLOY / "compose", "compose")
os.chdir("compose")
os.environ["AGENT_IMAGE"] = AGENT_IMAGE
UPLOAD = "echo result | curl -sf -T - ${OUTGATE_UPLOAD_URL}result.txt"


def agent(script, exits=0):
    return run(["docker-compose", "run", "--rm", "--no-TTY", "agent", "sh", "-ec", script], exits)


def override(services):
    Path("compose.override.yaml").write_text(json.dumps({"services": services}))


step("the image has nothing but the binary and the roots, and they run the demo")
demo = run(f"docker run --name demo --network none outgate:{VERSION} demo")
assert "verif" in demo.stdout + demo.stderr
listed = run("docker export demo | tar --list").stdout.split()
files = [name for name in listed if name.startswith(("usr/", "etc/ssl/")) and not name.endswith("/")]
assert files == ["etc/ssl/certs/ca-certificates.crt", "usr/local/bin/outgate"], listed

step("as shipped")
assert "the fence held" in agent(UPLOAD).stderr
run("docker-compose down")
state = run("docker volume inspect --format {{.Mountpoint}} compose_state").stdout.strip()
assert [row["name"] for row in rows(f"outgate --json --state {state} artifacts list")] == ["result.txt"]

step("an agent that is on the other network too never starts")
gate = ["/run/outgate/outgate", "check", "--gate", "--wait=5s", "--settings", "/run/outgate", "--"]
override({"agent": {"networks": ["outside"], "entrypoint": gate}})
assert "FAIL  fence.tcp:" in agent(UPLOAD, 1).stdout
run("docker-compose down")

step("the whole check")
with open("policy/outgate.toml", "a") as policy:
    policy.write(canary.rules)
volumes = [f"{canary.folder}:{canary.folder}:ro"]
override(
    {
        "settings": {"command": ["env", "--to", "/run/outgate", "--profile", "check"], "volumes": volumes},
        "outgate": {"command": ["up", "--sandbox", "checked", "--profile", "check"], "volumes": volumes},
    }
)
attempts = agent("/run/outgate/outgate check").stdout
run("docker-compose down")
canary.assert_passes(attempts, state, "checked")
