"""The plug-ins' settings, and the way that they run `outgate` and `docker`."""

import json
import os
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from .errors import OutgateError
from .types import Json

COMMAND_TIMEOUT = 300


@dataclass(frozen=True)
class Settings:
    """What the `OUTGATE_…` variables say. docs/harnesses.md lists them."""

    sudo: tuple[str, ...]
    program: tuple[str, ...]
    instance: str | None
    labels: tuple[tuple[str, str], ...]
    records: bool
    replayed_run: str | None
    fails_on_outage: bool

    @classmethod
    def from_environment(cls) -> Self:
        program = ["outgate"]
        for flag, variable in [("--policy", "OUTGATE_POLICY"), ("--state", "OUTGATE_STATE")]:
            if path := os.environ.get(variable):
                program += [flag, os.path.abspath(os.path.expanduser(path))]
        labels = [text.strip().partition("=") for text in os.environ.get("OUTGATE_LABELS", "").split(",") if text.strip()]
        if not all(key and equals for key, equals, _ in labels):
            raise OutgateError("OUTGATE_LABELS can't be read; write it as in run=nightly,team=safety")
        return cls(
            sudo=tuple(shlex.split(os.environ.get("OUTGATE_SUDO", ""))),
            program=tuple(program),
            instance=os.environ.get("OUTGATE_INSTANCE") or None,
            labels=tuple((key, value) for key, _, value in labels),
            records=_is_on("OUTGATE_RECORD", default=False),
            replayed_run=os.environ.get("OUTGATE_REPLAY") or None,
            fails_on_outage=_is_on("OUTGATE_FAIL_ON_OUTAGE", default=True),
        )

    def command(self, *words: str) -> list[str]:
        return [*self.sudo, *self.program, "--json", *words]

    def outgate(self, *words: str) -> list[Json]:
        """Runs one of Outgate's commands, and returns the objects that it prints."""
        return [json.loads(line) for line in run(self.command(*words)).splitlines()]


def _is_on(variable: str, *, default: bool) -> bool:
    text = os.environ.get(variable, "").strip().lower()
    if text not in ("", "0", "1", "false", "true"):
        raise OutgateError(f"{variable} is {text!r}; set it to 1 or 0")
    return text in ("1", "true") if text else default


def run(command: Sequence[str], stdin: bytes = b"") -> bytes:
    """Runs a program, and returns its output. Its own message is the error if it fails."""
    try:
        ran = subprocess.run(command, input=stdin, capture_output=True, timeout=COMMAND_TIMEOUT)
    except FileNotFoundError:
        raise OutgateError(f"there is no `{command[0]}` on the PATH; install it on the machine that runs the containers") from None
    if ran.returncode != 0:
        raise OutgateError(f"`{shlex.join(command)}` failed: {(ran.stderr or ran.stdout).decode(errors='replace').strip()}")
    return ran.stdout
