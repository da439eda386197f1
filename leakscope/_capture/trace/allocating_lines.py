"""Which lines allocate on a device whose growth has no holder, read between traced lines."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from leakscope._capture.base.sensor import Recording
from leakscope._capture.counters.rows import Rows
from leakscope._capture.trace.positions import Line
from leakscope._model.records import Allocation

_METERED_STEPS = 10
_MOST_ALLOCATIONS = 12


class AllocatingLines:
    def __init__(self, recording: Recording, rows: Rows) -> None:
        self._recording, self._rows = recording, rows
        self.devices: list[str] = []
        self.steps = 0
        self.allocated: Counter[tuple[str, Line]] = Counter()

    @property
    def satisfied(self) -> bool:
        return not self.devices or self.steps >= _METERED_STEPS

    def begin(self, devices: list[str]) -> None:
        self.devices, self.steps = devices, 0
        self.allocated.clear()

    def readers(self) -> dict[str, Callable[[], int | None]]:
        return {device: self._reader(device) for device in self.devices}

    def _reader(self, device: str) -> Callable[[], int | None]:
        if device == "cpu":
            return self._rows.host.malloc_bytes
        return lambda: self._rows.allocators.in_use(device)

    def record(self, last_chance: bool) -> None:
        if not self.devices or self.steps < (1 if last_chance else _METERED_STEPS):
            return
        for (device, line), size in self.allocated.most_common(_MOST_ALLOCATIONS):
            if size > 0:
                at = self._recording.user_code.locate_code(*line)
                rate = size // self.steps
                self._recording.append(Allocation(self._recording.step, device, at, rate))
        self.begin([])
