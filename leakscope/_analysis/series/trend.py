"""Does a series keep growing?

The series may be sparse, unevenly spaced, stepped, noisy or a sawtooth caught at any phase, so no
line is fitted until its shape is known:

1. A series that falls back is judged on its floor. It grows only if its lows and highs both climb
   from third to third, or if its last climb goes far beyond every earlier peak.
2. A series that never falls back grows if it rose at least three times, its last rise is about as
   recent as its rhythm predicts, and the rises are not dying away.

Blind spot: the first tooth of a sawtooth is a leak until it falls.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise
from statistics import median

GROWING = "growing"
STARTING = "starting"  # rose just now, too few times to tell
SLOWING = "slowing"
LEVELLED = "levelled"
SAWTOOTH = "sawtooth"
FLAT = "flat"

FEWEST_RISES = 3
_LONG_ENOUGH = 20  # steps of growth at the end of a run, or a quarter of a short run
_MOST_FITTED = 40


@dataclass(frozen=True)
class Trend:
    shape: str
    rate: float = 0.0  # per step, while it grows; for SLOWING, the latest rate
    onset: int = 0  # index of the last point before the growth

    @property
    def growing(self) -> bool:
        return self.shape == GROWING


def slope(steps: Sequence[int], values: Sequence[float]) -> float:
    """Theil-Sen's slope over pairs that lie far apart, which a staircase does not mislead."""
    stride = -(-len(steps) // _MOST_FITTED) or 1
    points = list(zip(steps, values, strict=True))[::-stride][::-1]
    if len(points) < 2:
        return 0.0
    apart = max(1, (points[-1][0] - points[0][0]) / 3)
    slopes = [(b - a) / (y - x) for (x, a), (y, b) in combinations(points, 2) if y - x >= apart]
    return median(slopes) if slopes else 0.0


def floors(
    steps: Sequence[int], values: Sequence[int], windows: int = 14
) -> tuple[list[int], list[int]]:
    """The lowest point of each of some equal windows: a per-step counter, freed of its noise."""
    if len(steps) <= windows:
        return list(steps), list(values)
    width = (steps[-1] - steps[0] + 1) / windows
    ends = [bisect_right(steps, steps[0] + width * n - 0.5) for n in range(windows + 1)]
    lowest = [min(range(a, b), key=values.__getitem__) for a, b in pairwise(ends) if a < b]
    return [steps[i] for i in lowest], [values[i] for i in lowest]


def judge(steps: Sequence[int], values: Sequence[float], noise: float = 0.0) -> Trend:
    """`noise` is a rate: changes slower than that many units a step count as none."""
    if len(steps) < 2 or max(values) == min(values):
        return Trend(FLAT)
    fall = _last_fall(values)
    if fall is None:
        return _judge_climb(steps, values, 0, noise)
    earlier = values[:fall]
    beyond = values[-1] - max(earlier) > max(earlier) - min(min(earlier), values[fall])
    if beyond and (climb := _judge_climb(steps, values, fall, noise)).growing:
        return climb
    if _floor_climbs(steps, values, noise):
        return Trend(GROWING, slope(steps, values), 0)
    return Trend(SAWTOOTH)


def _last_fall(values: Sequence[float]) -> int | None:
    """Where the series last lost a tenth of its range so far, jitter aside."""
    jitter = (max(values) - min(values)) / 100
    fall, low, high, peak = None, values[0], values[0], values[0]
    for index, value in enumerate(values):
        if peak - value > max(jitter, (high - low) / 10):
            fall, peak = index, value
        low, high, peak = min(low, value), max(high, value), max(peak, value)
    return fall


def _floor_climbs(steps: Sequence[int], values: Sequence[float], noise: float) -> bool:
    third = (steps[-1] - steps[0]) / 3
    cuts = [0, *(bisect_right(steps, steps[0] + third * n) for n in (1, 2)), len(steps)]
    parts = [values[a:b] for a, b in pairwise(cuts)]
    if min(map(len, parts)) < 2:
        return False
    lows, highs = [min(part) for part in parts], [max(part) for part in parts]
    gains = [after - before for ends in (lows, highs) for before, after in pairwise(ends)]
    steady = min(gains) > max(noise * third, (lows[2] - lows[0]) / 5)
    return steady and lows[2] > median(parts[0]) + (highs[0] - lows[0]) / 2


def _judge_climb(steps: Sequence[int], values: Sequence[float], start: int, noise: float) -> Trend:
    flat = values[-1] <= values[start] + noise * (steps[-1] - steps[start])
    values = _without_lone_jump(steps, values, start)
    rises, high = [], values[start]
    for index in range(start + 1, len(steps)):
        if values[index] - high > noise * (steps[index] - steps[index - 1]):
            rises.append(index)
        high = max(high, values[index])
    if not rises:
        return Trend(FLAT if flat else LEVELLED)
    rises = _latest_spell(steps, rises)
    onset, first, last = rises[0] - 1, rises[0], rises[-1]
    span = steps[last] - steps[onset]
    rate = slope(steps[first:], values[first:]) if len(rises) > 2 else 0.0
    rate = rate if rate > 0 else (values[last] - values[onset]) / span
    if steps[-1] - steps[last] >= max(1, _longest_excusable_pause(steps, rises)):
        return Trend(LEVELLED, rate, onset)
    if len(rises) < FEWEST_RISES or span < min(_LONG_ENOUGH, (steps[-1] - steps[0]) / 4):
        return Trend(STARTING if len(rises) > 1 else LEVELLED, rate, onset)
    early, third, latest = (
        _rate_over(steps, values, steps[onset] + span * a, steps[onset] + span * b)
        for a, b in ((0, 0.5), (0.5, 0.75), (0.75, 1))
    )
    if latest < 0.3 * early and latest < 0.7 * third:
        return Trend(SLOWING, latest, onset)
    if (third + latest) / 2 < 0.3 * early:  # a slow climb that follows a steep warm-up
        middle = min(bisect_right(steps, steps[onset] + span / 2), last) - 1
        if sum(index > middle for index in rises) < FEWEST_RISES:
            return Trend(SLOWING, latest, onset)
        return Trend(GROWING, (third + latest) / 2, middle)
    return Trend(GROWING, rate, onset)


def _longest_excusable_pause(steps: Sequence[int], rises: list[int]) -> float:
    """Sparse points say little of a rhythm, which the closest two rises and the pauses bound."""
    pairs = list(pairwise(rises))
    if not pairs:
        return 0
    widest = max(steps[b] - steps[a] for a, b in pairs)
    closest = min(steps[b] - steps[a - 1] for a, b in pairs)
    pause = max(steps[b - 1] - steps[a] for a, b in pairs)
    span = steps[rises[-1]] - steps[rises[0] - 1]
    return min(1.5 * widest, max(3 * pause, 1.5 * closest, min(_LONG_ENOUGH, span / 4), span / 10))


def _without_lone_jump(
    steps: Sequence[int], values: Sequence[float], start: int
) -> Sequence[float]:
    """One allocation, such as a library's cache, would pass for a ramp between sparse points."""
    gains = {n: values[n] - values[n - 1] for n in range(start + 1, len(values))}
    if len(gains) <= FEWEST_RISES:
        return values
    jump = max(gains, key=gains.__getitem__)
    gain, rest = gains[jump], values[-1] - values[start] - gains[jump]
    later = [gains[n] / (steps[n] - steps[n - 1]) for n in gains if n > jump]
    alike = max(later, default=0) > gain / (steps[jump] - steps[jump - 1]) / 4
    if alike or gain < 3 * rest:
        return values
    return [value - gain * (index >= jump) for index, value in enumerate(values)]


def _latest_spell(steps: Sequence[int], rises: list[int]) -> list[int]:
    """Leave out rises that a long pause parts from the latest ones: they were warm-up."""
    pauses = [steps[b - 1] - steps[a] for a, b in pairwise(rises)]
    longest_later = 0
    for position in range(len(pauses) - 1, -1, -1):
        first = rises[position + 1]
        later = steps[rises[-1]] - steps[first - 1]
        enough = len(rises) - position - 1 >= FEWEST_RISES
        apart = 3 * longest_later if enough else 3 * max(later, steps[rises[position]] - steps[0])
        if pauses[position] > max(apart, steps[first] - steps[first - 1]):
            return rises[position + 1 :]
        longest_later = max(longest_later, pauses[position])
    return rises


def _rate_over(steps: Sequence[int], values: Sequence[float], start: float, end: float) -> float:
    return (value_at(steps, values, end) - value_at(steps, values, start)) / (end - start)


def value_at(steps: Sequence[int], values: Sequence[float], step: float) -> float:
    """Interpolated, and level beyond both ends."""
    after = bisect_right(steps, step)
    if after in (0, len(steps)):
        return values[max(0, after - 1)]
    share = (step - steps[after - 1]) / (steps[after] - steps[after - 1])
    return values[after - 1] + share * (values[after] - values[after - 1])
