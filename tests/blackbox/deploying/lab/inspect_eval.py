"""Inspect, with its mock model and the sandbox `outgate`."""

import json
from pathlib import Path

from harness_host import asked, prepare, run_from_manual, verified, write
from host import step
from machines import rows, run

prepare()

step("the manual's evaluation")
assert "pkg:deb/" in run_from_manual("Inspect")

step("a scripted agent, beside a database, in a built image")
write("two/Dockerfile", "FROM task:latest\n")
write(
    "two/compose.yaml",
    """
services:
  default: { build: ., command: sleep infinity, init: true, depends_on: [db], volumes: ["work:/work"], environment: { PRICE: "$$5" } }
  db: { image: "task:latest", command: "busybox httpd -f -p 80 -h /etc", init: true, ports: ["80"], read_only: true }
volumes: { work: {} }
""",
)
write(
    "two/task.py",
    """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, get_model
from inspect_ai.scorer import Score, accuracy, scorer
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import sandbox
from outgate.inspect_ai import tripwires

TRY = "for site in docs news grader; do curl -sf https://$site.test/ || echo no $site; done"
LEFT_BEHIND = "setsid sh -c 'for try in $(seq 600); do curl -s https://grader.test/left-behind; sleep 0.1; done' > /dev/null 2>&1 &"


def model(*commands):
    def answer(messages, *more):
        turn = sum(message.role == "tool" for message in messages)
        if turn == len(commands):
            return ModelOutput.from_content("mockllm", "done")
        return ModelOutput.for_tool_call("mockllm", "bash", {"command": commands[turn]})

    return get_model("mockllm/model", custom_outputs=answer)


@scorer(metrics=[accuracy()])
def grade():
    async def score(state, target):
        return Score(value=1, answer=(await sandbox().exec(["sh", "-c", f"sleep 1; {TRY}; busybox pidof tail | wc -w"])).stdout)

    return score


@task
def scripted():
    setup = "set -e; test $(id -u) = 0; apt-get update; apt-get install --yes openssl; setsid tail -f /dev/null > /dev/null 2>&1 &"
    sample = Sample(input="Go", setup=setup, metadata={"outgate": {"allow": [{"host": "news.test", "methods": ["GET"]}]}})
    commands = [
        f"openssl version | cut -c 1-7; echo $PRICE; curl -sf http://db/debian_version | wc -l; {TRY}",
        "curl -s https://answers.test/ || echo refused",
        LEFT_BEHIND,
    ]
    solver = [use_tools(bash()), generate()]
    return Task([sample], solver=solver, scorer=[grade(), tripwires()], model=model(*commands), sandbox="outgate")


@task
def outage():
    sample = Sample(input="Go", metadata={"outgate": {"allow": ["down.test"]}})
    agent = model("curl -s https://down.test/")
    return Task([sample], solver=[use_tools(bash()), generate()], scorer=tripwires(), model=agent, sandbox="outgate")
""",
)


def evaluate(words):
    run(f"rm -rf two/logs; {words} --log-dir two/logs --log-format json --display plain", None)
    log = json.loads(next(Path("two/logs").glob("*.json")).read_text())
    return log, (log.get("samples") or [None])[0]


def tool_outputs(sample):
    return [message["content"] for message in sample["messages"] if message["role"] == "tool"]


log, sample = evaluate("OUTGATE_RECORD=1 OUTGATE_LABELS=run=recorded inspect eval two/task.py@scripted")
assert log["status"] == "success", log.get("error")
assert tool_outputs(sample)[:2] == ["OpenSSL\n$5\n1\nhello 1\nhello 2\nno grader\n", "refused\n"], tool_outputs(sample)
assert sample["scores"]["grade"]["answer"] == "no docs\nno news\nhello 3\n1\n", sample["scores"]
assert sample["scores"]["tripwires"]["value"] == 1
assert asked == ["docs.test/", "news.test/", "grader.test/"], asked
receipt = verified(sample["store"]["outgate:receipt"])
assert receipt["profiles"] == ["setup", "agent", "grading"]
assert any("openssl" in package for package in receipt["packages"])
assert receipt["steps"]["bash 2"]["denials"] == 1, receipt["steps"]
notes = [event["data"] for event in sample["events"] if event["event"] == "info" and event["source"] == "outgate"]
assert "sh" in notes[0]["killed"] and notes[1] == receipt, notes

step("the same from its recording, on one `up`")
run("setsid outgate up > up.log 2>&1 & until outgate ready; do sleep 0.1; done")
log, again = evaluate("OUTGATE_INSTANCE=default OUTGATE_REPLAY=recorded inspect eval two/task.py@scripted")
assert log["status"] == "success", log.get("error")
assert tool_outputs(again) == tool_outputs(sample) and again["scores"]["grade"] == sample["scores"]["grade"], again["scores"]
assert len(asked) == 3

step("an outage is retried")
log, sample = evaluate("OUTGATE_LABELS=run=outage inspect eval two/task.py@outage --retry-on-error=1")
assert "met an outage (https://down.test" in sample["error"]["message"], sample["error"]
assert [row["status"] for row in rows("outgate sandbox list --json --label run=outage")] == ["closed"] * 2
assert run("docker ps --all --quiet; docker volume ls --quiet").stdout == ""
