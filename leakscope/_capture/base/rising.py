"""The two tests of whether memory is rising: a cheap one for each reading, and the judge's."""

from __future__ import annotations

from collections import deque

from leakscope import _trend as trend
from leakscope._model.units import KIB, MIB

Counters = dict[str, int]  # by channel

# How far each kind of counter strays in a loop that keeps nothing.
_EXACT = dict.fromkeys(("heap", "pinned", "allocated", "reserved", "process"), 8 * KIB)
_ROUGH = {"rss": 2 * MIB, "private": 256 * KIB}  # pages come and go, so only a new high counts
_NOISE = _EXACT | _ROUGH
_POINTS, _LEAST_GAP = 8, 3  # steps
_SLOWEST = 0.75  # of the threshold, as a rate from a few points is rough


class Level:
    """Where the counters stand. It follows each by `pace` bytes a step, so that a list of logged
    floats never gets away from it, and anything faster soon does, however late it begins.
    """

    def __init__(self, pace: float = 0.0) -> None:
        self._pace, self._step = pace, 0
        self._levels: Counters = {}

    def follow(self, step: int, counters: Counters) -> None:
        reach, self._step = round(self._pace * (step - self._step)), step
        for channel, level in self._levels.items():
            lowest = level - reach * (_kind(channel) in _EXACT)
            self._levels[channel] = max(lowest, min(counters.get(channel, level), level + reach))

    def set(self, counters: Counters, highs_only: bool = False) -> None:
        for channel, value in counters.items():
            if (kind := _kind(channel)) in _NOISE:
                high = self._levels.get(channel, 0) if highs_only or kind in _ROUGH else 0
                self._levels[channel] = max(value, high)

    def rise(self, counters: Counters) -> int:
        """The most that any counter stands above it, of those that are beyond their noise."""
        return max([0, *self._departures(counters).values()])

    def fell(self, counters: Counters) -> bool:
        return any(n < 0 and _kind(c) in _EXACT for c, n in self._departures(counters).items())

    def _departures(self, counters: Counters) -> Counters:
        moves = {channel: n - self._levels.get(channel, 0) for channel, n in counters.items()}
        return {c: n for c, n in moves.items() if abs(n) > _NOISE.get(_kind(c), abs(n))}


def _kind(channel: str) -> str:
    return channel.rpartition(".")[2]


class Swing:
    """How far a counter falls again and again, from one reading to the next."""

    def __init__(self) -> None:
        self._last, self._falls = 0, [0] * trend.FEWEST_RISES

    def add(self, value: int) -> None:
        self._last, self._falls = value, sorted([*self._falls, self._last - value])[1:]

    @property
    def bytes(self) -> int:
        return self._falls[0]


class Series:
    """The latest few points of one figure, for the judge."""

    def __init__(self) -> None:
        self._points: deque[tuple[int, int]] = deque(maxlen=_POINTS)

    def add(self, step: int, value: int) -> None:
        if self._points and step < self._points[-1][0]:  # the steps were restarted
            self._points.clear()
        if not self._points or step >= self._points[-1][0] + _LEAST_GAP:
            self._points.append((step, value))

    @property
    def gain(self) -> int:
        return self._points[-1][1] - self._points[0][1]

    def rate(self, threshold: int) -> float:
        """Bytes a step, if it has just risen again at a leak's pace, and else 0.

        Two rises will do if a pause parts them, as a leak at every n-th step makes.
        """
        steps, values = [step for step, _ in self._points], [value for _, value in self._points]
        found = trend.judge(steps, values, threshold / 4)
        gaps = len(steps) - 1 - found.onset
        going = found.shape in (trend.GROWING, trend.UNKNOWN) and found.rises > 1
        again = going and gaps >= trend.FEWEST_RISES and values[-1] - values[-2] >= threshold
        return found.rate if again and found.rate >= _SLOWEST * threshold else 0.0
