"""Checking the walk against the counters, and measuring the growth that the walk does not explain.

The walk names holders and the counters measure bytes. Where the walk had to estimate, or met
objects that hide their size, the counter corrects it. Where the counter stays level while a path
grows, the path is only gaining references to memory that was there already.
"""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import replace

from leakscope._analysis.growth.counters import DeviceCounter, read_counters
from leakscope._analysis.growth.gain import UNATTRIBUTED, UNWALKED, Gain, of_series
from leakscope._analysis.growth.paths import Growth
from leakscope._analysis.series import trend
from leakscope._analysis.series.trend import GIVEN_BACK, GROWING, UNKNOWN
from leakscope._units import KIB

_SMALLEST_IN_RSS = 64 * KIB  # a step, for resident size to vouch for a path
_FEWEST_STEPS = 10  # before them, growth with no holder is as likely a library's warm-up


def reconcile(growths: list[Growth], counter: DeviceCounter) -> list[Gain]:
    """Corrects `growths` in place, and returns what is left of the counter's growth."""
    history, device = counter.history, counter.device
    threshold = history.run.header.threshold
    rising = [g for g in growths if g.shape in (GROWING, UNKNOWN) and g.rates.get(device)]
    rising = [growth for growth in rising if growth.path not in history.library]
    steps, values = counter.unattributed()
    for growth in rising if counter.precise else ():
        if growth.rates[device] >= max(threshold, growth.rate / 2) and not growth.stopped:
            _check(growth, counter)
        if growth.references:
            claimed = [sizes[device] for sizes in growth.sizes]
            values = [
                v + round(trend.value_at(growth.steps, claimed, s))
                for s, v in zip(steps, values, strict=True)
            ]
    growing = [growth for growth in rising if growth.shape == GROWING and not growth.references]
    rest = of_series(history, UNATTRIBUTED, device, steps, values)
    if counter.precise and (steady := [growth for growth in growing if not growth.stopped]):
        start = bisect_left(steps, max(steady, key=lambda g: g.rates[device]).first_step)
        if len(steps) - start >= trend.FEWEST_RISES:
            gap = trend.slope(steps[start:], values[start:])
            _lessen(rest, _share_out(steady, device, gap, rest.shape == GROWING, threshold))
    # Where the walk shrank, memory did not grow.
    since = (
        rest.steps[min(len(rest.steps) - 1, bisect_left(rest.steps, rest.first_step))]
        if rest.steps
        else 0
    )
    if rest.rises >= trend.FEWEST_RISES and trend.slope(*counter.floors(since)) < rest.rate / 2:
        rest.shape = GIVEN_BACK
    rest.bytes = (
        min(
            rest.bytes,
            max(
                0,
                counter.level(counter.end) - min(counter.floors(rest.first_step - 1)[1], default=0),
            ),
        )
        if rest.shape == UNKNOWN
        else rest.bytes
    )
    rest.beside = sum(g.gained(device, history.run.steps) for g in rising if not g.references)
    if rest.shape == GROWING and history.end < _FEWEST_STEPS:
        rest.shape = UNKNOWN
    library = [g for g in growths if g.path in history.library and g.rates.get(device)]
    if (
        rest.shape == GROWING
        and rest.rate >= threshold
        and _held_by_library(library, rest, counter.precise)
    ):
        return []
    return [
        rest,
        *_unwalked(
            counter,
            sum(growth.rates[device] for growth in growing) + rest.rate * (rest.shape == GROWING),
        ),
    ]


def _lessen(rest: Gain, rate: float) -> None:
    if rest.rate > 0 and rate > 0:
        left = max(0.0, 1 - rate / rest.rate)
        rest.rate, rest.bytes = rest.rate * left, round(rest.bytes * left)


def _check(growth: Growth, counter: DeviceCounter) -> None:
    history, rate, seen = counter.history, growth.rates[counter.device], growth.steps[-1]
    shown = growth.steps[min(growth.onset + 1, len(growth.steps) - 1)]  # it may have begun then
    until = seen if growth.in_tail else min(seen, history.last_step)
    if any(group.shared for holding in growth.holdings for group in holding.tensors):
        return
    if (growth.estimated or not growth.has_graph) and counter.is_level(shown, until, rate):
        # Pinned memory, and some extensions' own allocators, do not show in malloc's count.
        others = (read_counters(history, [counter.device], (name,)) for name in ("rss", "pinned"))
        growth.references = not any(
            trend.slope(*other.floors(shown))
            > rate / 2
            > (0 if other.precise else _SMALLEST_IN_RSS / 2)
            for found in others
            for other in found.values()
        )
    elif growth.shape == GROWING and seen < history.last_step:
        # Only the counter saw whether it went on, and only if it had followed the path so far.
        before, since = (
            history.judge(*counter.floors(0, until), rate / 8)
            for until in (seen, history.last_step)
        )
        if before.growing and not since.growing:
            growth.shape = (
                UNKNOWN
                if since.shape == GIVEN_BACK and not _is_emptied(growth, counter)
                else since.shape
            )


def _is_emptied(growth: Growth, counter: DeviceCounter) -> bool:
    seen = growth.steps[-1]
    fall = counter.level(seen) - min(counter.floors(seen)[1], default=counter.level(seen))
    return 0.5 < fall / max(1, growth.gained(counter.device, seen)) < 1.5


def _unwalked(counter: DeviceCounter, explained: float) -> list[Gain]:
    """What the counter gained after the last snapshot, as in a run that is going or was killed."""
    history = counter.history
    if not history.steps or (seen := history.steps[-1]) >= counter.end:
        return []
    whole = of_series(history, UNWALKED, counter.device, *counter.floors(0))
    gained = counter.level(counter.end) - counter.level(seen)
    expected = round(explained * (counter.end - seen))
    shape = UNKNOWN if whole.shape == GROWING else whole.shape
    rate = (gained - expected) / (counter.end - seen)
    return [
        replace(
            whole,
            shape=shape,
            rate=rate,
            bytes=max(0, gained - expected),
            first_step=seen + 1,
            beside=expected,
        )
    ]


def _held_by_library(library: list[Growth], rest: Gain, precise: bool) -> bool:
    """Library state is walked only from the search that found it, so it is part of the rest."""
    rates = [(g, _latest_rate(g, rest.device)) for g in library if g.shape != GIVEN_BACK]
    holders = [(g, rate) for g, rate in rates if rate > rest.rate / 8 or g.hides_bytes]
    total = sum(rate for _, rate in holders)
    if total < rest.rate / (50 if any(growth.hides_bytes for growth, _ in holders) else 3):
        return False
    for growth, rate in holders:
        if growth.shape != GROWING or (precise and not 0.9 < total / rest.rate < 1.1):
            growth.assume(rest.device, rest.rate * rate / total, rest.first_step)
    return True


def _latest_rate(growth: Growth, device: str) -> float:
    return max(0.0, trend.slope(growth.steps, [sizes[device] for sizes in growth.sizes]))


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
