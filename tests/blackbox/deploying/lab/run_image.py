"""`run --image`, as an ordinary user who may use a real engine."""

import json
import os
import shutil
import signal
import subprocess

from archive import FETCH, INSTALL_CA_CERTIFICATES, RULES, serve_archive
from engine import AGENT_IMAGE, start_docker
from host import Host, step
from machines import HERE, OUTGATE, Canary, eventually, folder, run

host = Host()
start_docker()
serve_archive()
canary = Canary(host)
home = folder()
project = home / "project"
(project / ".git").mkdir(parents=True)
(project / "key").write_text("a-key-that-stays-on-the-host")
CREDENTIAL = '[credentials.api]\nfrom_file = "key"\n'
(project / "outgate.toml").write_text("version = 1\n" + RULES + CREDENTIAL + canary.rules)
(home / ".docker").mkdir()
(home / ".docker/config.json").write_text('{"proxies": {"default": {"httpProxy": "http://me:password@proxy.test"}}}')
# The build that `cargo install` makes, which isn't static.
shutil.copy(OUTGATE, home)
run(f"chown -R 1000:1000 {home}; chown 1000 /run/docker.sock")
STATE = home / ".local/state/outgate"
AS_USER = {"user": 1000, "group": 1000, "extra_groups": [], "cwd": project, "env": os.environ | {"HOME": str(home)}}


def command(flags, script):
    return [home / "outgate", "run", "--image", AGENT_IMAGE, *flags.split(), "--", "sh", "-ec", script]


def in_image(flags, script, exits=0, **options):
    return run(command(flags, script), exits, **AS_USER, **options)


def started(flags, script):
    process = subprocess.Popen(command(flags, script), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, **AS_USER)
    assert process.stdout.readline() == b"up\n"
    return process


def containers():
    return run("docker ps --all --quiet").stdout.split()


step("its first instruction has the brokers, and its exit code, input and output are the command's")
done = in_image(
    "--id first --receipt receipt.json", f"{FETCH} > /dev/null; cat; env | grep -c password || exit 7", 7, input="in\n"
)
assert done.stdout == "in\n0\n" and "1 request to apt.test" in done.stderr, done
run(f"outgate trace verify --receipt {project}/receipt.json --key {STATE}/keys/trace.pub")
assert containers() == []

step("the whole check")
given = folder()
shutil.copy(shutil.which("outgate"), given)
attempts = in_image(f"--id checked --profile check --read {given}", f"{given}/outgate check").stdout
canary.assert_passes(attempts, STATE, "checked")

step("root installs ca-certificates, and listens on the brokers' ports")
in_image("", f"{INSTALL_CA_CERTIFICATES} busybox httpd -p 0.0.0.0:80; busybox httpd -p 0.0.0.0:53; {FETCH}")

step("a direct connection is on record")
refused = in_image("--json --fail-on-refusal", f"! curl -s http://{canary.ADDRESS}/", 1)
assert json.loads(refused.stderr.splitlines()[-1])["refusals"][0]["reason"] == "no-route"

step("it sees only the paths that it is given, without the secrets, and can't change the policy or git's hooks")
in_image("", f"test ! -e {project}")
in_image("--write .", "echo made > made && test ! -s key && ! touch outgate.toml && ! touch .git/config")
assert (project / "made").read_text() == "made\n" and not (project / ".git/config").exists()
(project / "app/.git").mkdir(parents=True)
(project / "app/outgate.toml").write_text("version = 1\n")
run(f"chown -R 1000 {project}/app")
RENAMES = "! mv app moved && ! mv cache moved && ! touch app/.git/config && touch app/made cache/made"
in_image("--write . --policy app/outgate.toml --state cache/state", RENAMES)
in_image("--read .", "cat made; ! touch more")
assert not (project / "more").exists()

step("ports")
serving = started(
    "--publish 8080 --forward 8443",
    "echo page > /page; busybox httpd -h / -p 8080; curl -skf https://127.0.0.1:8443/Release > /dev/null; echo up; sleep 600",
)
assert run("curl -sf http://127.0.0.1:8080/page").stdout == "page\n"

step("a signal, --ttl, a limit, and the death of Outgate each end it and leave nothing")
serving.send_signal(signal.SIGTERM)
assert serving.wait(60) == 128 + signal.SIGTERM
assert "was killed at its --ttl" in in_image("--ttl 1s", "sleep 600", 137).stderr
assert "raise --max-memory" in in_image("--max-memory 32MiB", "exec tail /dev/zero", 137).stderr
assert containers() == []
started("", "echo up; sleep 600").kill()
eventually("the containers' removal", lambda: containers() == [])

step("output that can't be written is a failure")
assert "output may be lost" in run(["sh", "-c", '"$@" > /dev/full', "sh", *command("", "echo result")], 3, **AS_USER).stderr

step("Ctrl-C ends a script's child too")
waiting = started("", "exec bash -c 'echo up; sleep 600; echo finished'")
waiting.send_signal(signal.SIGINT)
assert waiting.wait(60) == 128 + signal.SIGINT

step("what can't be started says why")
assert "no image missing.test/none:1" in run([home / "outgate", "run", "--image", "missing.test/none:1"], 125, **AS_USER).stderr
away = AS_USER | {"env": AS_USER["env"] | {"DOCKER_HOST": f"unix://{HERE}/nothing"}}
assert "Cannot connect to the Docker daemon" in run(command("", "true"), 125, **away).stderr
