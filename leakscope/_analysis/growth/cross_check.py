"""Checking the walk against the counters, and finding the growth that neither explains.

The walk names holders and the counters measure bytes. Where the walk had to estimate, or met
objects that hide their size, the counter corrects it. Where the counter stays level while a path
grows, the path is only gaining references to memory that was there already.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from leakscope._analysis.growth.counters import DeviceCounter
from leakscope._analysis.growth.paths import Growth
from leakscope._analysis.series import trend
from leakscope._model.records import FREE_LIST_BYTES
from leakscope._units import KIB

REFERENCES = "references"  # a shape: it grows, but memory does not
PAUSED = "paused"  # another: memory has stood still, but too briefly to be sure
_SHORTEST_PAUSE = 20  # steps
_SMALLEST_IN_RSS = 512 * KIB
_FEWEST_STEPS_WORTH = 24


@dataclass(frozen=True)
class Residue:
    """Growth of a device's counter that no path accounts for."""

    device: str
    shape: str
    rate: float
    steps: list[int]
    values: list[int]
    onset: int

    @property
    def first_step(self) -> int:
        return self.steps[self.onset] + 1 if self.onset else 1

    def gained(self, step: int) -> int:
        return max(0, round(self.rate * (step - self.first_step + 1)))


def reconcile(
    growths: list[Growth], counter: DeviceCounter, witnesses: list[DeviceCounter], threshold: int
) -> Residue | None:
    """Corrects `growths` in place."""
    device = counter.device
    library = [g for g in growths if g.path in counter.history.library and g.rates.get(device)]
    growing = [g for g in growths if g.shape == trend.GROWING and g.rates.get(device)]
    growing = [growth for growth in growing if growth.path not in counter.history.library]
    steps, values = counter.residue()
    for growth in growing:
        rate = growth.rates[device]
        shown = growth.steps[min(growth.onset + 1, len(growth.steps) - 1)]  # it may have begun then
        if (
            counter.precise
            and rate >= max(threshold, growth.rate / 2)
            and (growth.estimated or not growth.has_graph)
            and not any(group.shared for holding in growth.holdings for group in holding.tensors)
            and counter.is_level(shown, rate)
            and not (device == "cpu" and any(_confirms(each, shown, rate) for each in witnesses))
        ):
            growth.shape = REFERENCES
            claimed = [sizes[device] for sizes in growth.sizes]
            values = [
                v + round(trend.value_at(growth.steps, claimed, s))
                for s, v in zip(steps, values, strict=True)
            ]
        elif counter.precise and rate >= max(threshold, growth.rate / 2):
            growth.shape = _after_last_snapshot(growth, counter, witnesses)
    growing = [growth for growth in growing if growth.shape == trend.GROWING]
    if len(steps) < 3:
        return None
    least = threshold if counter.precise else max(threshold, _SMALLEST_IN_RSS)
    shape = trend.judge(steps, values, noise=least / 4)
    explained = sum(growth.rates[device] for growth in growing)
    rate = shape.rate
    if counter.precise and growing:
        start = bisect_left(steps, max(growing, key=lambda g: g.rates[device]).first_step)
        if len(steps) - start >= 3:
            gap = trend.slope(steps[start:], values[start:])
            rate -= _share_out(growing, device, gap, sustained=shape.growing, threshold=threshold)
            rate -= _object_rate(growing) / 2 if device == "cpu" else 0  # their size is a guess
    if shape.shape not in (trend.GROWING, trend.SLOWING) or rate < max(least, explained / 3):
        return None
    since = steps[shape.onset]
    if rate * (steps[-1] - since) < _FEWEST_STEPS_WORTH * least:  # caches warm up by this much
        return None
    shown = steps[min(shape.onset + 1, len(steps) - 2)]
    if trend.slope(*counter.floors(shown)) < rate / 2:  # the walk shrank; memory did not grow
        return None
    residue = Residue(device, shape.shape, rate, steps, values, shape.onset)
    if _held_by_library(library, residue, counter.precise):
        return None
    return None if _may_be_free_lists(counter, residue, least) else residue


def _after_last_snapshot(
    growth: Growth, counter: DeviceCounter, witnesses: list[DeviceCounter]
) -> str:
    """Its shape, given that only the counter saw whether it went on, stopped or was let go."""
    seen, last = growth.steps[-1], counter.reading.steps[-1]
    rate, first = growth.rates[counter.device], growth.first_step
    shared = any(group.shared for holding in growth.holdings for group in holding.tensors)
    if last < seen or shared or any(each.name == "pinned" for each in witnesses):
        return trend.GROWING
    start, end = counter.lowest(first, first + (seen - first) // 4), counter.lowest(seen, last)
    level = counter.lowest(seen - (seen - first) // 4, seen)
    followed = level - start > rate * (seen - first) / 2
    if last > seen and followed and end - start < (level - start) / 2:
        return trend.SAWTOOTH
    tail = max(_four_entries(growth), last // 10)
    if last - tail >= seen - tail // 2 and counter.is_level(last - tail, rate):
        return trend.LEVELLED
    return PAUSED if followed and _stands_still(growth, counter) else trend.GROWING


def _four_entries(growth: Growth) -> int:
    """The steps that it takes to gain them."""
    return max(_SHORTEST_PAUSE, round(4 / growth.items_per_step) if growth.items_per_step else 0)


def _stands_still(growth: Growth, counter: DeviceCounter) -> bool:
    """Whether the counter ends flat, for longer than the path's own rhythm would explain."""
    sizes = [each[counter.device] for each in growth.sizes]
    rises = [n for n in range(growth.onset + 1, len(sizes)) if sizes[n] > sizes[n - 1]]
    gaps = [growth.steps[b] - growth.steps[a] for a, b in pairwise(rises) if b > a + 1]
    wait = max(_SHORTEST_PAUSE, 1.5 * max(gaps)) if gaps else _four_entries(growth)
    steps = counter.reading.steps
    start = bisect_right(steps, steps[-1] - wait) - 1
    if start < 0 or not rises or steps[start] <= growth.steps[rises[-1] - 1]:
        return False
    tail = counter.reading.low[start:]
    return max(tail) - min(tail) < growth.rates[counter.device] * (steps[-1] - steps[start]) / 8


def _may_be_free_lists(counter: DeviceCounter, residue: Residue, least: int) -> bool:
    """CPython keeps freed tuples for reuse, and may take dozens of steps to lay in its stock."""
    small = counter.history.run.reading(f"{counter.device}.small_objects")
    if not small.steps or residue.gained(residue.steps[-1]) > FREE_LIST_BYTES:
        return False
    steps = residue.steps[residue.onset :]
    rate = trend.slope(steps, [trend.value_at(small.steps, small.values, step) for step in steps])
    return residue.rate - rate < max(least, rate)


def smallest_visible(counter: DeviceCounter, threshold: int) -> int:
    """The slowest leak that would have stood out from this counter, had no path shown it."""
    steps, values = counter.residue()
    least = threshold if counter.precise else max(threshold, _SMALLEST_IN_RSS)
    if len(steps) < 3:
        return least
    wobble = median(abs(after - before) for before, after in pairwise(values))
    span = steps[-1] - steps[0]
    return round(max(least, _FEWEST_STEPS_WORTH * least / span, 4 * wobble / span))


def _held_by_library(library: list[Growth], residue: Residue, precise: bool) -> bool:
    """Library state is walked only from the search that found it, so it is part of the residue."""
    rates = [(growth, growth.rates[residue.device]) for growth in library]
    holders = [(g, rate) for g, rate in rates if rate > residue.rate / 8 or g.hides_bytes]
    holders = [(g, rate) for g, rate in holders if g.shape != trend.SAWTOOTH]
    total = sum(rate for _, rate in holders)
    if total < residue.rate / (50 if any(growth.hides_bytes for growth, _ in holders) else 3):
        return False
    for growth, rate in holders:
        if growth.shape != trend.GROWING or (precise and not 0.9 < total / residue.rate < 1.1):
            growth.assume(residue.device, residue.rate * rate / total, residue.first_step)
    return True


def _confirms(witness: DeviceCounter, since: int, rate: float) -> bool:
    """Pinned memory, and some extensions' own allocators, do not show in malloc's count."""
    least = 0 if witness.precise else _SMALLEST_IN_RSS / 8
    return trend.slope(*witness.floors(since)) > rate / 2 > least


def _share_out(
    growing: list[Growth], device: str, gap: float, sustained: bool, threshold: int
) -> float:
    """Give the gap between counter and walk to the paths whose size is in that much doubt."""
    if gap > 0 and not sustained:
        return 0.0
    hiding = [growth for growth in growing if growth.hides_bytes] if gap >= threshold else []
    doubt = {id(growth): _doubt(growth, device) for growth in growing}
    takers = hiding or [growth for growth in growing if doubt[id(growth)]]
    total = sum(doubt[id(growth)] or growth.rates[device] for growth in takers)
    if not takers or (not hiding and (abs(gap) < total / 50 or not -0.9 * total < gap < 2 * total)):
        return 0.0
    for growth in takers:
        share = (doubt[id(growth)] or growth.rates[device]) / total
        growth.rescale(device, growth.rates[device] + gap * share)
    return gap


def _doubt(growth: Growth, device: str) -> float:
    """How much of its rate is estimated: all of it if sampled, and else its graph nodes."""
    if growth.estimated:
        return growth.rates[device]
    nodes = sum(holding.graph.host_bytes for holding in growth.holdings if holding.graph)
    return growth.rates[device] * nodes / max(1, growth.sizes[-1][device]) if device == "cpu" else 0


def _object_rate(growing: list[Growth]) -> float:
    return sum(
        growth.rates["cpu"]
        * min(1, sum(h.object_bytes for h in growth.holdings) / max(1, growth.sizes[-1]["cpu"]))
        for growth in growing
    )
