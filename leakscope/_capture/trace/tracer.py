"""A traced step: after each line of the user's code, ask the probes whether that line stored."""

from __future__ import annotations

import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from types import CodeType, FrameType
from typing import NamedTuple

import torch

from leakscope._capture.base.faults import from_signal_handler
from leakscope._capture.base.torch_private import sequence_nr
from leakscope._capture.base.usercode import UserCode
from leakscope._capture.trace.line_events import LineEvents
from leakscope._capture.trace.probes import Probe
from leakscope._capture.walk.node_ages import NodeAges
from leakscope._capture.walk.path_tree import PathNode

Line = tuple[CodeType, int]
_MOST_EVENTS = 20_000  # in a step, so that a tight Python loop is not slowed for long


class Hit(NamedTuple):
    edge: PathNode
    line: Line
    caller: Line | None  # set if the line's function was called during the step


class Tracer:
    def __init__(
        self,
        user_code: UserCode,
        ages: NodeAges,
        probes: list[Probe],
        meters: dict[str, Callable[[], int | None]],
    ) -> None:
        """`meters` read a device's bytes in use, to learn what each line allocates."""
        self._user_code, self._ages = user_code, ages
        self._probes, self._meters = probes, meters
        self._holds = Counter(id(probe.target) for probe in probes)
        self._levels: dict[str, int] = {}
        self._events = LineEvents(user_code, self._on_event)
        self._line: Line | None = None
        self._caller: Line | None = None
        self._outer: set[CodeType] = set()
        self._allowance = _MOST_EVENTS
        self.hits: defaultdict[PathNode, Counter[Hit]] = defaultdict(Counter)
        self._emptied: dict[PathNode, Line] = {}
        self.refilled: dict[PathNode, Line] = {}  # containers that one step empties and fills again
        self.dropped: dict[PathNode, Line] = {}  # containers that the program let go of
        self.ran: dict[tuple[str, int], None] = {}
        self.allocated: Counter[tuple[str, Line]] = Counter()

    def start(self, others_running: bool) -> bool:
        frames = self._user_code.frames(sys._getframe(1))
        self._outer = {frame.f_code for frame in frames}
        self._line = _line_of(frames[-1]) if frames else None
        self._ages.forget_lines()
        self._ages.begin_line(sequence_nr(), self._line)
        self._poll(blame=False)
        return self._events.start(others_running)

    def end_step(self) -> None:
        if self._allowance > 0:
            self._poll()
        self.refilled.update((p, line) for p, line in self._emptied.items() if p in self.hits)
        self._emptied.clear()
        self._allowance = _MOST_EVENTS

    def stop(self) -> None:
        self._events.stop()
        self._probes, self._meters = [], {}
        self._ages.begin_line(sequence_nr(), None)

    def _on_event(self, frame: FrameType, leaving: bool) -> None:
        self._allowance -= 1
        if self._allowance <= 0:
            self._line = None
            self._probes.clear()  # unasked, they would not let go of their targets
            return
        try:
            self._poll()
            current = self._user_frame(frame.f_back) if leaving else frame
            if leaving:  # so it is no frame that outlasts the step, whatever it seemed at first
                self._outer.discard(frame.f_code)
            self._line = current and _line_of(current)
            self._caller = None
            if current is not None and self._line is not None:
                self.ran[current.f_code.co_filename, self._line[1]] = None
                if current.f_code not in self._outer:
                    self._caller = (outer := self._user_frame(current.f_back)) and _line_of(outer)
            self._ages.begin_line(sequence_nr(), self._line)
        except Exception as error:  # it would surface in the user's line; better an unknown store
            if from_signal_handler(error):
                raise
            self._allowance = 0

    def _user_frame(self, frame: FrameType | None) -> FrameType | None:
        while frame is not None and not self._user_code.owns(frame.f_code.co_filename):
            frame = frame.f_back
        return frame

    def _poll(self, blame: bool = True) -> None:
        line = self._line if blame else None
        with torch._C.DisableTorchFunction():
            for probe in self._probes:
                if probe.target is None:
                    continue
                if sys.getrefcount(probe.target) <= 1 + self._holds[id(probe.target)]:
                    self._holds[id(probe.target)] -= 1
                    probe.target = None  # the program has let go of it, and so must we
                    if line and probe.lengthens:
                        self.dropped.setdefault(probe.suspect, line)
                    continue
                before, probe.value = probe.value, probe.read(probe.target)
                if line and probe.lengthens and before and probe.value == 0:
                    self._emptied[probe.suspect] = line
                if line and (probe.value > before if probe.lengthens else probe.value != before):
                    self.hits[probe.suspect][Hit(probe.edge, line, self._caller)] += 1
        for device, meter in self._meters.items():
            if (level := meter()) is not None:
                if line:
                    self.allocated[device, line] += level - self._levels.get(device, level)
                self._levels[device] = level


def _line_of(frame: FrameType) -> Line:
    return frame.f_code, frame.f_lineno or frame.f_code.co_firstlineno
