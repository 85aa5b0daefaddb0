"""One episode's sandbox: an `outgate attach` on its containers, from their start to its receipt. Every method blocks."""

import io
import json
import secrets
import subprocess
import tarfile
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import PurePosixPath

from ._compose import SETTINGS_FOLDER
from ._settings import COMMAND_TIMEOUT, Settings, run
from .errors import OutageError, OutgateError
from .types import Grouping, Json, Receipt, Rule

SETUP_STEP = "setup"
AGENT_STEP = "agent"


@dataclass(frozen=True)
class Rules:
    """A profile, and the sandbox's own rules beside it."""

    profile: str
    allow: Sequence[Rule] = ()
    only_allowed: bool = False

    def flags(self) -> list[str]:
        rules = [f"--allow={rule if isinstance(rule, str) else json.dumps(dict(rule))}" for rule in self.allow]
        return rules + (["--only-allowed"] if self.only_allowed else [])


@dataclass(frozen=True)
class ClientSettings:
    """What the programs in a container need in order to trust the brokers."""

    variables: dict[str, str]
    files: bytes
    """A tar archive of the settings' folder."""


@cache
def profiles_of(settings: Settings) -> set[str]:
    """The names of the policy's profiles. Fails if the policy has a mistake."""
    return {profile["name"] for profile in settings.outgate("policy", "check")[0]["profiles"]}


@cache
def client_settings(settings: Settings, profiles: tuple[str, ...]) -> ClientSettings:
    """The settings for a container that will have each of these profiles in turn."""
    variables: dict[str, str] = {}
    files: dict[str, str] = {}
    for profile in profiles:
        printed = settings.outgate("env", "--attach", "--format", "docker", "--profile", profile)[0]
        variables |= printed["variables"]
        files |= {file["mount"]: file["path"] for file in printed["files"]}
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for mount, path in files.items():
            if PurePosixPath(mount).is_relative_to(SETTINGS_FOLDER):
                contents = run([*settings.sudo, "cat", path])
                entry = tarfile.TarInfo(str(PurePosixPath(mount).relative_to(SETTINGS_FOLDER)))
                entry.size = len(contents)
                tar.addfile(entry, io.BytesIO(contents))
    return ClientSettings(variables, archive.getvalue())


class Episode:
    """The sandbox of one sample or trial.

    `identity` is the labels that are the same each time that this episode is run, by which a replay finds its recording.
    """

    def __init__(self, settings: Settings, *, run_name: str, identity: Mapping[str, str], replay: str | None = None) -> None:
        self.id = f"{identity['harness']}-{secrets.token_hex(8)}"
        self._settings = settings
        self._identity = identity
        self._labels = {"run": run_name, **identity, **dict(settings.labels), "episode": self.id}
        self._replay = replay
        self._containers: Sequence[str] = ()
        self._rules: Rules | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._has_agent_begun = False

    def attach(self, containers: Sequence[str], files: bytes, rules: Rules) -> None:
        """Gives the brokers to containers that share a namespace. The first one's trust store gets the CA."""
        for container in containers:
            run(["docker", "cp", "-", f"{container}:{SETTINGS_FOLDER}"], files)
        pid = run(["docker", "inspect", "--format", "{{.State.Pid}}", containers[0]]).decode().strip()
        settings = self._settings
        words = ["attach", "--id", self.id, "--pid", pid, "--profile", rules.profile, *rules.flags(), *_label_flags(self._labels)]
        words += ["--instance", settings.instance] if settings.instance else []
        words += ["--record"] if settings.records else []
        words += [f"--replay={replay}"] if (replay := self._replay or self._find_recording()) else []
        with tempfile.TemporaryFile() as messages:
            process = subprocess.Popen(settings.command(*words), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=messages)
            if not (process.stdout and process.stdout.readline()):
                process.communicate()
                messages.seek(0)
                raise OutgateError(
                    f"Outgate could not attach to the container: {messages.read().decode(errors='replace').strip()}\n"
                    'It must run on the Docker engine\'s machine, as root. Another user sets OUTGATE_SUDO="sudo -n -E".'
                )
        self._process, self._containers, self._rules = process, containers, rules
        self.mark(SETUP_STEP)

    def _find_recording(self) -> str | None:
        if (name := self._settings.replayed_run) is None:
            return None
        listed = self._settings.outgate("sandbox", "list", *_label_flags({"run": name, **self._identity}))
        # After a retry, the last attempt is the one that was scored.
        closed: list[str] = [sandbox["id"] for sandbox in listed if sandbox["status"] == "closed" and sandbox["id"] != self.id]
        if not closed:
            raise OutgateError(f"the run {name} has no episode with {dict(self._identity)}; `outgate sandbox list` shows each one's run")
        return closed[-1]

    def mark(self, step: str) -> None:
        self._settings.outgate("sandbox", "mark", "--", self.id, step)

    def begin_agent(self) -> None:
        """From here on, each new process counts as the agent's."""
        if not self._has_agent_begun:
            self.mark(AGENT_STEP)
            self._has_agent_begun = True

    def switch(self, rules: Rules, *, trusts_setup: bool = True) -> list[str]:
        """Changes the rules, and returns the names of the agent's processes that were killed because the new ones may be wider."""
        if rules == self._rules:
            return []
        words = ["sandbox", "switch", self.id, rules.profile, *rules.flags()]
        if trusts_setup and not self._has_agent_begun:
            killed = self._settings.outgate(*words)[0]["killed"]
        else:
            # While they are paused, no process can start between the killing and the switch.
            running = run(["docker", "ps", "--quiet", *(f"--filter=id={container}" for container in self._containers)]).decode().split()
            try:
                run(["docker", "pause", *running])
                killed = self._settings.outgate(*words, "--kill-since", AGENT_STEP if self._has_agent_begun else SETUP_STEP)[0]["killed"]
            finally:
                run(["docker", "unpause", *running])
        self._rules = rules
        return [process["name"] for process in killed]

    def tripwires(self) -> dict[str, int]:
        """How often each tripwire has been hit so far."""
        return {row["key"]: row["refused"] for row in self._summary("tripwire")}

    def close(self) -> Receipt | None:
        """Takes the network away. There is no receipt if it was never attached, or has been closed here before."""
        process, self._process = self._process, None
        if process is None:
            return None
        try:
            return Receipt(run(self._settings.command("sandbox", "close", self.id)))
        except OutgateError:
            process.terminate()
            raise
        finally:
            process.communicate(timeout=COMMAND_TIMEOUT)

    def raise_for_outage(self, receipt: Receipt | None = None) -> None:
        """Raises `OutageError` if a broker failed, or if a registry or a host that a rule names exactly couldn't be reached.

        An agent can find a dead host under a wildcard, or provoke an origin's error, so those are not reasons to try again.
        Nor does an episode that hit a tripwire get another try. A broker's crash shows only in the receipt.
        """
        if not self._settings.fails_on_outage:
            return
        has_broker_failed = receipt is not None and receipt.counts["broker_failures"] > 0
        # Only the summary tells a failure from a mistake of the client's, and only `why` has the rule.
        reasons = {row["key"] for row in self._summary("reason") if row["failed"]}
        refusals = self._settings.outgate("trace", "why", self.id) if reasons else []
        named = [row for row in refusals if row.get("reason") in reasons and "*" not in (row["rule"] or "")]
        if (named or has_broker_failed) and not self.tripwires():
            cause = f"{named[0]['target']}: {named[0]['reason']}" if named else "a broker failed"
            raise OutageError(f"the episode met an outage ({cause}), so its score can't be trusted; see `outgate trace why {self.id}`")

    def _summary(self, by: Grouping) -> list[Json]:
        return self._settings.outgate("trace", "summary", "--by", by, f"--label=episode={self.id}")


def _label_flags(labels: Mapping[str, str]) -> list[str]:
    return [f"--label={key}={value}" for key, value in labels.items()]
