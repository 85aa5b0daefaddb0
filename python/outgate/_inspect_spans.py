"""Tells from Inspect's transcript which phase and step of a sample a command belongs to."""

from dataclasses import dataclass
from typing import Literal

from inspect_ai.event import SpanBeginEvent
from inspect_ai.log import transcript
from inspect_ai.util._span import current_span_id

Phase = Literal["setup", "agent", "grading"]
PHASES: tuple[Phase, ...] = ("setup", "agent", "grading")
_MAX_NAME = 50


@dataclass(frozen=True)
class Position:
    """A place in a sample. `step` names a tool call, such as `bash 3`."""

    phase: Phase | None = None
    step: str | None = None


class Spans:
    """The spans of one sample, as far as they have begun."""

    def __init__(self) -> None:
        self._events_read = 0
        self._tool_calls = 0
        self._positions: dict[str | None, Position] = {}

    def current(self) -> Position:
        events = transcript().history.events_from(self._events_read)
        self._events_read += len(events)
        for event in events:
            if isinstance(event, SpanBeginEvent):
                self._add(event)
        return self._positions.get(current_span_id(), Position())

    def _add(self, span: SpanBeginEvent) -> None:
        parent = self._positions.get(span.parent_id, Position())
        phases: dict[str | None, Phase] = {"init": "setup", "solvers": "agent", "scorers": "grading"}
        # The outermost decides: an agent goes on after a scorer that a solver has called.
        phase = parent.phase or phases.get(span.type)
        step = parent.step
        if span.type == "tool":
            self._tool_calls += 1
            step = f"{span.name[:_MAX_NAME]} {self._tool_calls}"
        self._positions[span.id] = Position(phase, step)
