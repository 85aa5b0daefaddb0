"""What the API takes and returns. docs/openapi.json describes each field."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypedDict

Json = dict[str, Any]
Labels = Mapping[str, str | int]
Rule = str | Mapping[str, Any]
"""A host, or a table with the keys of `[[fetch.allow]]`."""
Grouping = Literal["host", "reason", "sandbox", "package", "tripwire"]
Status = Literal["open", "closed", "paused", "abandoned"]


class NewSandbox(TypedDict, total=False):
    """The settings of a sandbox that is to be opened."""

    id: str
    profile: str
    allow: Sequence[Rule]
    only_allowed: bool
    labels: Labels
    ttl: str | int
    addresses: Sequence[str]
    lockfiles: Mapping[str, str]
    offline: bool
    record: bool
    replay: str
    claim: bool
    pod: Json


class SwitchOptions(TypedDict, total=False):
    """What a switch takes beside its profile."""

    allow: Sequence[Rule]
    only_allowed: bool
    kill_since: str


class Selection(TypedDict, total=False):
    """The sandboxes to stop or resume: exactly one of `id`, `labels` and `all`."""

    id: str
    labels: Labels
    all: bool
    note: str


class Answer(TypedDict, total=False):
    """The terms of an approval."""

    ttl: str | int
    uses: int
    note: str


class Opened(TypedDict):
    """A sandbox that has just been opened. Its token or claim is given only here."""

    id: str
    profile: str
    labels: dict[str, str]
    addresses: list[str]
    token: str | None
    claim: str | None
    expires: str | None


class SummaryRow(TypedDict):
    """The attempts of a batch that have one host, reason, sandbox, package or tripwire."""

    key: str
    allowed: int
    refused: int
    failed: int
    sandboxes: int


@dataclass(frozen=True)
class Event:
    """One line of a trace, with the ID from which a stream resumes after it."""

    id: str
    data: Json


@dataclass(frozen=True)
class Receipt:
    """A closed sandbox's receipt. The signature covers the exact bytes, so store `signed` as it is."""

    signed: bytes

    @cached_property
    def fields(self) -> Json:
        fields: Json = json.loads(self.signed)["receipt"]
        return fields

    @property
    def counts(self) -> dict[str, int]:
        return dict(self.fields["counts"])

    @property
    def tripwires(self) -> dict[str, int]:
        """How often each tripwire was hit."""
        return dict(self.fields["tripwires"])
