"""Harbor, with its oracle agent and the environment of `outgate.harbor`."""

import json
from pathlib import Path

from harness_host import asked, prepare, run_from_manual, verified, write
from host import step
from machines import rows, run

prepare()
TRY = "for site in docs news grader answers; do curl -sf https://$site.test/ > /dev/null && echo $site; done"
write("lookup/instruction.md", "What does https://docs.test/ say?\n")
write("lookup/environment/Dockerfile", "FROM task:latest\n")
write(
    "lookup/solution/solve.sh",
    f"""#!/bin/sh
    openssl version | cut -c 1-7 > /seen
    {TRY} >> /seen
    apt-get update --error-on=any > /dev/null 2>&1 && echo apt >> /seen
    setsid sh -c 'for try in $(seq 600); do curl -s https://grader.test/left-behind; sleep 0.1; done' > /dev/null 2>&1 &
    """,
)
write(
    "lookup/tests/test.sh",
    f"""#!/bin/sh
    sleep 1
    seen=$(echo $(cat /seen; echo then; {TRY}))
    echo "$seen"
    [ "$seen" = "OpenSSL docs then grader" ] && echo 1 > /logs/verifier/reward.txt || echo 0 > /logs/verifier/reward.txt
    """,
)
with open("lookup/task.toml", "a") as task:
    task.write('[environment.healthcheck]\ncommand = "test $(id -u) = 0 && apt-get update && apt-get install --yes openssl"\n')


def result_of(job):
    (trial,) = Path("jobs", job).glob("*/result.json")
    return json.loads(trial.read_text()), trial.parent


step("the manual's task")
run_from_manual("Harbor")
result, folder = result_of("second")
assert result["exception_info"] is None, result["exception_info"]
assert result["verifier_result"]["rewards"] == {"reward": 1}, (folder / "verifier/test-stdout.txt").read_text()
assert asked == ["docs.test/", "grader.test/"], asked
receipt = verified(next(folder.glob("outgate/*.json")).read_text())
assert [given["rules"][0]["host"] for given in receipt["allow"]] == ["*", "docs.test", "*", "grader.test", "*"]
assert any("openssl" in package for package in receipt["packages"]) and list(receipt["tripwires"].values()) == [2], receipt
assert "answers.test" in Path("second.html").read_text()

step("a built image with a service beside it and no network, then an outage in a separate verifier")
write(
    "other/task.toml",
    """
    [environment]
    network_mode = "no-network"
    [verifier]
    environment_mode = "separate"
    [verifier.environment]
    network_mode = "allowlist"
    allowed_hosts = ["down.test"]
    """,
)
write("other/instruction.md", "Read the database.\n")
write("other/environment/Dockerfile", "FROM task:latest\n")
write("other/environment/docker-compose.yaml", 'services:\n  db: { image: "task:latest", command: "busybox httpd -f -h /etc", init: true }')
write("other/solution/solve.sh", f"#!/bin/sh\ncurl -sf http://db/debian_version | wc -l; {TRY}; true\n")
write("other/tests/Dockerfile", "FROM task:latest\nCOPY test.sh /tests/\n")
write("other/tests/test.sh", "#!/bin/sh\ncurl -s https://down.test/; echo 0 > /logs/verifier/reward.txt\n")
run("sed -i 's/grader answers/grader/' other/solution/solve.sh")
run("harbor run --path other --agent oracle --env outgate.harbor:OutgateEnvironment --job-name third --max-retries 1", None)
result, folder = result_of("third")
assert (folder / "agent/oracle.txt").read_text() == "1\n", (folder / "agent/oracle.txt").read_text()
assert result["exception_info"] and result["exception_info"]["exception_type"] == "OutageError", result
assert [row["status"] for row in rows("outgate sandbox list --json --label run=third")] == ["closed"] * 4
assert len(asked) == 2 and run("docker ps --all --quiet").stdout == ""
