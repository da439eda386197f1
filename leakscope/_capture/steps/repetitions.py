"""Sweeps, folds and trials, in which each repetition trains with an optimizer of its own.

What stays from one repetition is stored between two of them, too rarely for an ordinary trace to
catch. So a snapshot follows each of the first few, and a trace can begin just before the next.
"""

from __future__ import annotations

_SHORTEST = 4  # steps; a loop that makes an optimizer for each step has no repetitions
_FOLLOWED = 8
_LEAD = 2  # steps


class Repetitions:
    def __init__(self) -> None:
        self._began = self._count = 0
        self.shortest = 0
        self._trace_at: int | None = None

    def new_optimizer(self, step: int) -> bool:
        """After `step` steps. Returns whether one of the first few repetitions has just ended."""
        length, self._began = step - self._began, step
        if length < _SHORTEST or self._count >= _FOLLOWED:
            self._trace_at = None
            return False
        self._count += 1
        self.shortest = min(length, self.shortest or length)
        self._trace_at = step + self.shortest - _LEAD
        return True

    def next_look(self, otherwise: int) -> int:
        return min(otherwise, self._trace_at or otherwise)

    def may_end_soon(self, step: int) -> bool:
        """True once in a repetition."""
        if self._trace_at is None or step < self._trace_at:
            return False
        self._trace_at = None
        return True
