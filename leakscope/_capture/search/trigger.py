"""Deciding when to search the heap: when a counter keeps outgrowing what the walk finds."""

from __future__ import annotations

from collections import deque
from itertools import pairwise
from typing import NamedTuple

_POINTS = 5
_FIRST_STEP = 2
_SEARCH_GAP = 5  # steps
_SETTLING = 2  # steps before the first search, in which the loop's own values are made afresh
# A round comes at so many times the step of the last: sooner if the growth is not what it was.
_BACK_OFF, _LONG_BACK_OFF = 4, 16
_FREE_ROUNDS = 2  # for new growth; the others must fit the budget


class _Point(NamedTuple):
    step: int
    residue: int
    level: int


class Trigger:
    """A round is two searches, with a further rise of the residue between them."""

    def __init__(self, threshold: int) -> None:
        self._threshold = threshold
        self._history: dict[str, deque[_Point]] = {}
        self._awaited: dict[str, float] = {}
        self._searches_left = 0
        self._next_round = self._rounds = 0
        self._last: tuple[int, dict[str, int], dict[str, float]] = (0, {}, {})  # residues, rates
        self._risen = False
        self.period = 0  # steps in a repetition: a search must see one both begin and end
        self.next_step = 0  # of the snapshot that the round is waiting for

    @property
    def searching(self) -> bool:
        return self._searches_left > 0

    @property
    def ready(self) -> bool:
        return self.searching and self._risen

    @property
    def has_searched(self) -> bool:
        return self._next_round > 0

    def restart(self) -> None:
        self._history.clear()
        if self.searching:  # a round that was cut short has looked into nothing
            self._last = (0, {}, {})
        self._searches_left = 0

    def observe(
        self, step: int, levels: dict[str, int], walked: dict[str, int], affordable: bool
    ) -> list[str]:
        """Returns the devices for which a round now begins."""
        trigger = {device: level - walked.get(device, 0) for device, level in levels.items()}
        for device, residue in trigger.items():
            history = self._history.setdefault(device, deque(maxlen=_POINTS))
            if step >= (history[-1].step + 3 if history else _FIRST_STEP):
                history.append(_Point(step, residue, levels[device]))
        if self.searching:
            if step >= self._next_round:  # it has stopped growing
                self._searches_left = 0
            elif any(trigger.get(d, 0) >= level for d, level in self._awaited.items()):
                self._risen = True
            return []
        rates = {d: rate for d in levels if (rate := self._sustained_rate(list(self._history[d])))}
        if not rates or step < self._next_round:
            return []
        if any(self._is_new(device, step, trigger[device], rates[device]) for device in rates):
            affordable |= self._rounds < _FREE_ROUNDS
        elif step < _LONG_BACK_OFF * self._last[0]:
            return []
        if not affordable:
            return []
        self._rounds, self._last = self._rounds + 1, (step, trigger, rates)
        self._searches_left, self._next_round = 2, _BACK_OFF * step
        self._awaited = {device: trigger[device] + 2 * rate for device, rate in rates.items()}
        self._risen, self.next_step = True, step + _SETTLING
        return list(rates)

    def take_search(self, step: int) -> bool:
        if not (self.ready and step >= self.next_step):
            return False
        self._risen, self.next_step = False, step + max(_SEARCH_GAP, 2 * self.period)
        return True

    def searched(self, step: int) -> None:
        self._searches_left = max(0, self._searches_left - 1)
        self.next_step = max(self.next_step, step + 1)

    def _is_new(self, device: str, step: int, residue: int, rate: float) -> bool:
        """Anything but the growth that the last round looked into, going on as before."""
        then, residues, rates = self._last
        if device not in rates or rate > 2 * rates[device]:
            return True
        return residue - residues[device] < rates[device] * (step - then) / 2

    def _sustained_rate(self, points: list[_Point]) -> float:
        """Three rises, or two alike with a pause between, as a leak every n-th step makes."""
        gains = [(b.residue - a.residue, b.step - a.step) for a, b in pairwise(points)]
        rises = [
            n for n, (gain, steps) in enumerate(gains) if gain >= 0.75 * self._threshold * steps
        ]
        if len(rises) < 2 or rises[-1] != len(gains) - 1:
            return 0.0
        earlier, later = (gains[n][0] for n in rises[-2:])
        if len(rises) == 2 and (rises[1] - rises[0] == 1 or not earlier / 2 < later < earlier * 2):
            return 0.0
        first, last = points[rises[0]], points[-1]
        gain = last.residue - first.residue
        fell = any(-drop > gain / 4 for drop, _ in gains[rises[0] :])
        return (
            0.0 if fell or gain * 4 < last.level - first.level else gain / (last.step - first.step)
        )
