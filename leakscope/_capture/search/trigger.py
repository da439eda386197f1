"""Deciding when to search the heap: when a counter keeps outgrowing what the walk finds."""

from __future__ import annotations

from collections import defaultdict

from leakscope._capture.base.rising import Series, Swing

_SEARCH_GAP = 5  # steps
_SETTLING = 2  # steps before the first search, in which the loop's own values are replaced
# A round comes at so many times the step of the last: sooner if the growth is not what it was.
_BACK_OFF, _LONG_BACK_OFF = 4, 16


class Trigger:
    """A round is two searches, with a further rise of the unattributed bytes between them."""

    def __init__(self, threshold: int) -> None:
        self._threshold = threshold
        self._unattributed: defaultdict[str, Series] = defaultdict(Series)
        self._walked: defaultdict[str, Series] = defaultdict(Series)
        self._swings: defaultdict[str, Swing] = defaultdict(Swing)
        self._awaited: dict[str, float] = {}
        self._searches_left = 0
        self._next_round = 0
        self._last: tuple[int, dict[str, int], dict[str, float]] = (0, {}, {})  # bytes, rates
        self._risen = False
        self.beside_threads = False  # whose tensors come and go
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
        self._unattributed.clear()
        self._walked.clear()
        if self.searching:  # a round that was cut short has looked into nothing
            self._last = (0, {}, {})
        self._searches_left = 0

    def read(self, levels: dict[str, int]) -> None:
        """Readings are closer than snapshots, and so show the noise sooner."""
        for device, level in levels.items():
            self._swings[device].add(level)

    def observe(
        self, step: int, levels: dict[str, int], walked: dict[str, int], affordable: bool
    ) -> list[str]:
        """Returns the devices for which a round now begins."""
        beyond = {device: level - walked.get(device, 0) for device, level in levels.items()}
        for device, size in beyond.items():
            self._unattributed[device].add(step, size)
            self._walked[device].add(step, walked.get(device, 0))
        if self.searching:
            if step >= self._next_round:  # it has stopped growing
                self._searches_left = 0
            elif any(beyond.get(d, 0) >= level for d, level in self._awaited.items()):
                self._risen = True
            return []
        rates = {device: rate for device in levels if (rate := self._rate(device))}
        if not rates or step < self._next_round:
            return []
        new = any(self._is_new(device, step, beyond[device], rates[device]) for device in rates)
        if not new and not (affordable and step >= _LONG_BACK_OFF * self._last[0]):
            return []
        self._last = step, beyond, rates
        self._searches_left, self._next_round = 2, _BACK_OFF * step
        self._awaited = {device: beyond[device] + 2 * rate for device, rate in rates.items()}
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

    def _rate(self, device: str) -> float:
        """Of the unattributed bytes, if they are a quarter of the device's growth."""
        series = self._unattributed[device]
        in_flight = self.beside_threads and series.gain < 2 * self._swings[device].bytes
        rate = 0.0 if in_flight else series.rate(self._threshold)
        return rate if rate and 3 * rate >= self._walked[device].rate(self._threshold) else 0.0

    def _is_new(self, device: str, step: int, size: int, rate: float) -> bool:
        """Anything but the growth that the last round looked into, going on as before."""
        then, sizes, rates = self._last
        if device not in rates or rate > 2 * rates[device]:
            return True
        return size - sizes[device] < rates[device] * (step - then) / 2
