"""Which lines allocate on a device whose growth has no holder, read between traced lines."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from time import thread_time

from leakscope._capture.base.sensor import Recording
from leakscope._capture.counters.rows import Rows
from leakscope._capture.trace.positions import Line
from leakscope._model.records import Allocation

_METERED_STEPS = 10
_MOST_ALLOCATIONS = 12
# A reading of a fragmented heap takes milliseconds. Past the first of these the step that is being
# metered is the last, and past the second so is the line.
_ENOUGH_SECONDS, _MOST_SECONDS = 0.1, 0.3


class AllocatingLines:
    def __init__(self, recording: Recording, rows: Rows) -> None:
        self._recording, self._rows = recording, rows
        self.devices: list[str] = []
        self.steps = 0
        self.allocated: Counter[tuple[str, Line]] = Counter()
        self._spent = 0.0
        self._own = 0  # what leakscope has allocated in the middle of a trace

    @property
    def satisfied(self) -> bool:
        costly = self.steps > 0 and self._spent > _ENOUGH_SECONDS
        return not self.devices or costly or self.steps >= _METERED_STEPS

    def begin(self, devices: list[str]) -> None:
        self.devices, self.steps, self._spent = devices, 0, 0.0
        self.allocated.clear()

    def readers(self) -> dict[str, Callable[[], int | None]]:
        return {device: functools.partial(self._read, device) for device in self.devices}

    def _read(self, device: str) -> int | None:
        if self._spent > _MOST_SECONDS:
            return None
        began = thread_time()
        if device != "cpu":
            level = self._rows.allocators.in_use(device)
        elif (level := self._rows.host.malloc_bytes()) is not None:
            level -= self._own
        self._spent += thread_time() - began
        return level

    @contextlib.contextmanager
    def unseen(self) -> Iterator[None]:
        """What is allocated meanwhile is no line's doing."""
        before = self._read("cpu") if "cpu" in self.devices else None
        yield
        if before is not None and (after := self._read("cpu")) is not None:
            self._own += after - before

    def record(self, last_chance: bool) -> None:
        if not self.devices or not (self.satisfied or (last_chance and self.steps)):
            return
        from leakscope._capture.trace.native_lines import compiled_callee

        for (device, line), size in self.allocated.most_common(_MOST_ALLOCATIONS):
            if size > 0:
                at = self._recording.user_code.locate_code(*line)
                rate, step = size // self.steps, self._recording.step
                found = Allocation(step, device, at, rate, calls=compiled_callee(line))
                self._recording.append(found)
        self.begin([])
