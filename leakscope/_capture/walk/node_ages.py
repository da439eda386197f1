"""Dating autograd nodes: which step, and in a traced step which line, made each one."""

from __future__ import annotations

from array import array
from bisect import bisect_right
from types import CodeType

_MOST_STEPS = 2048
_MOST_LINES = 20_000


class NodeAges:
    """Autograd numbers its nodes in order, so the number current at each moment dates them all."""

    def __init__(self) -> None:
        self._numbers = array("Q", bytes(8 * _MOST_STEPS))  # sized up front: we must not grow
        self._steps = array("Q", bytes(8 * _MOST_STEPS))
        self._count = 0
        self.pending: list[tuple[int, int]] = []  # steps that have ended, and their numbers
        self._line_numbers: list[int] = []
        self._lines: list[tuple[CodeType, int] | None] = []

    def settle(self) -> None:
        pending, self.pending = self.pending, []
        for step, number in pending:
            self._end_step(step, number)

    def _end_step(self, step: int, number: int) -> None:
        count = self._count
        if count and (number < self._numbers[count - 1] or step <= self._steps[count - 1]):
            count = 0  # another thread has taken over, or the steps were restarted
        elif count == _MOST_STEPS:  # the older half keeps every other step
            half, count = count // 2, count * 3 // 4
            for column in (self._numbers, self._steps):
                column[:count] = column[:half:2] + column[half:]
        self._numbers[count], self._steps[count] = number, step
        self._count = count + 1

    def step_of(self, number: int) -> int:
        if self.pending:
            self.settle()
        if not self._count:
            return 0
        position = bisect_right(self._numbers, number, 0, self._count)
        return self._steps[position] if position < self._count else self._steps[position - 1] + 1

    def begin_line(self, number: int, line: tuple[CodeType, int] | None) -> None:
        """Nodes from `number` on come from `line`; None ends a traced stretch."""
        if self._line_numbers and self._line_numbers[-1] == number:
            self._lines[-1] = line
        elif len(self._lines) < _MOST_LINES:
            self._line_numbers.append(number)
            self._lines.append(line)
        else:
            self._lines[-1] = None

    def line_of(self, number: int) -> tuple[CodeType, int] | None:
        position = bisect_right(self._line_numbers, number)
        return self._lines[position - 1] if position else None

    def forget_lines(self) -> None:
        self._line_numbers, self._lines = [], []
