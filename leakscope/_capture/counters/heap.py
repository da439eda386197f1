"""The heap's counter, less what leakscope itself keeps there.

A reading walks malloc's free lists and Python's pools, which takes from half a millisecond to a
quarter of a second, so readings are rationed by the time that they take.
"""

from __future__ import annotations

import sys
from time import perf_counter, thread_time

from leakscope._capture.counters.rows import Rows
from leakscope._runfile import Journal
from leakscope._units import KIB

_SHARE = 0.05  # of the budget
_GRACE_SECONDS = 0.03
# Outside the ration, a reading is made at each of the first steps, when a counter has just risen,
# and whenever the run is a tenth longer. These are thinned to cost no more than this for each step.
_QUICK_SECONDS = 0.001
_SLOW_SECONDS = 0.004  # no second reading is then made to learn what a plain snapshot left
_FIRST_STEPS, _WIDENING = 64, 1.1
_USUAL_LEAVINGS = 256 * KIB


class HeapGauge:
    def __init__(self, rows: Rows, journal: Journal, budget: float) -> None:
        self._rows, self._journal, self._budget = rows, journal, budget
        self._spent = self._last_cost = 0.0
        self._own = 0
        self._step = 0  # of the newest reading

    def affordable(self, step: int, seconds: float, urgent: bool) -> bool:
        wanted = urgent or step <= _FIRST_STEPS or step >= _WIDENING * self._step
        if wanted and self._last_cost < _QUICK_SECONDS * (step - self._step):
            return True
        return self._spent < _SHARE * self._budget * seconds + _GRACE_SECONDS

    def record(self, step: int) -> int | None:
        """Add a reading to the step's row. Returns the level, as `claim` wants it."""
        began, working, self._step = perf_counter(), thread_time(), step
        if (level := self.level()) is not None:
            self._rows.gauge(step, "cpu.heap", level - self._own)
            self._rows.gauge(step, "cpu.small_objects", self._rows.host.small_objects)
            self._rows.gauge(step, "cpu.malloc_free", self._rows.host.malloc_free)
            self._rows.gauge(step, "cpu.virtual", self._rows.host.virtual())
        self._spent += perf_counter() - began
        self._last_cost = thread_time() - working
        return level

    def level(self) -> int | None:
        heap = self._rows.host.heap()
        return None if heap is None else heap - sys.getsizeof(self._journal.content)

    def claim(self, before: int | None, unusual: bool) -> None:
        """Take off the count what our work has left behind since the level was `before`.

        Unless that work was `unusual`, a large change is taken for another thread's doing. The
        collector must have been off throughout, or what it freed would look like growth.
        """
        worth_it = unusual or self._last_cost < _SLOW_SECONDS
        after = self.level() if before is not None and worth_it else None
        if before is not None and after is not None:
            self._own += after - before if unusual or abs(after - before) <= _USUAL_LEAVINGS else 0
