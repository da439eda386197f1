"""Checking the walk against the counters, and measuring the growth that the walk does not explain.

The walk names holders and the counters measure bytes. Where the walk had to estimate, or met
objects that hide their size, the counter corrects it. Where the counter stays level while a path
grows, the path is only gaining references to memory that was there already.
"""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import replace
from itertools import accumulate

from leakscope import _trend as trend
from leakscope._analysis.growth.counters import FEWEST_LUMPS, DeviceCounter, read_counters
from leakscope._analysis.growth.garbage import with_garbage
from leakscope._analysis.growth.part import UNATTRIBUTED, UNWALKED, Part, less_touched, of_series
from leakscope._analysis.growth.paths import Growth
from leakscope._analysis.series.units import REQUEST, counted
from leakscope._model.records import UNCOUNTED
from leakscope._model.units import KIB, MIB
from leakscope._trend import GIVEN_BACK, GROWING, UNKNOWN

# Pinned memory, and some extensions' own allocators, do not show in malloc's count. These counters
# can vouch for a path, each from so many bytes a step.
_WITNESSES = {"pinned": 0, "rss": 32 * KIB}
# The host's counter takes small Python objects to be of average size. They may be thrice that.
_SMALL_OBJECTS_DOUBT = 2
_FEWEST_STEPS = 10  # before them, growth with no holder is as likely a library's warm-up
# A server's first requests also start its threads and connections, which come and go.
_FEWEST_REQUESTS, _SERVER_WARM_UP = 200, 64 * MIB
_IN_FLIGHT_FLOORS = 3  # late ones rest on a single reading, so each is checked by the next ones
_STEADY_REST = 8  # times as much as all else moved
_CLEAR_OF_NOISE = 8  # times all its falls, where other threads' tensors come and go


def reconcile(growths: list[Growth], counter: DeviceCounter) -> tuple[list[Growth], list[Part]]:
    """The holders as the counter corrects them, and what is left of the counter's growth."""
    history, device = counter.history, counter.device
    steps, values = counter.unattributed()
    overcount = -trend.slope(steps, values)
    growths = [_checked(growth, counter, overcount) for growth in growths]
    here = [growth for growth in growths if growth.rates.get(device)]
    walked = [growth for growth in here if growth.path not in history.library]
    steady = [g for g in walked if g.shape == GROWING and not (g.stopped or g.references)]
    for growth in (each for each in walked if each.references):
        if 2 * overcount > growth.rates[device]:  # or else the walk saw them leave another holder
            values = [v + growth.gained(device, s) for s, v in zip(steps, values, strict=True)]
    rest, *touched = _unattributed(counter, steps, values)
    corrected: dict[Growth, Growth] = {}
    if counter.precise and steady:
        start = bisect_left(steps, max(steady, key=lambda g: g.rates[device]).first_step)
        enough = len(steps) - start >= trend.FEWEST_RISES
        gap = trend.slope(steps[start:], values[start:]) if enough else 0.0
        if gap < 0 and any(growth.estimated for growth in steady):
            # A sample's leaps can tilt their difference, though both rise alike.
            level, walk = (
                trend.slope(steps[start:], [*map(read, steps[start:])])
                for read in (counter.level, counter.walked)
            )
            gap = max(gap, min(0.0, level - walk))
        if gap < 0:
            small = history.reading(f"{device}.small_objects")
            doubt = _SMALL_OBJECTS_DOUBT * max(0.0, trend.slope(small.steps, small.values))
            gap = min(0.0, gap + doubt)
        if gap < 0 or rest.shape == GROWING:
            corrected = _shared_out(steady, device, gap, rest.threshold)
        rest = rest.less(max(0.0, gap) * bool(corrected))
    explained = sum(corrected.get(growth, growth).rates[device] for growth in steady)
    leaking = rest.rate if rest.shape == GROWING else 0
    library = [growth for growth in here if growth.path in history.library]
    if leaking >= rest.threshold and (named := _in_library(library, rest, counter.precise)):
        corrected, rest = corrected | named, rest.less(leaking)
    growths = [corrected.get(growth, growth) for growth in growths]
    return growths, [
        *with_garbage(rest, counter),
        *touched,
        *_unwalked(counter, leaking + explained),
    ]


def _unattributed(counter: DeviceCounter, steps: list[int], values: list[int]) -> list[Part]:
    history, device = counter.history, counter.device
    serves = counted(history.run) == REQUEST
    at, floors = counter.floors(0)
    if history.overlapping and steps and not history.sparse:
        # A snapshot may meet other threads' work in flight, which the floors leave out.
        walks = history.steps[: history.in_steps or None]
        kept = [*accumulate(map(counter.walked, walks[::-1]), min)][::-1]
        between = [
            floor - round(trend.value_at(walks, kept, step))
            for step, floor in zip(at, floors, strict=True)
        ]
        between = [min(between[n : n + _IN_FLIGHT_FLOORS]) for n in range(len(between))]
        if 2 * _late_gain(at, between) < _late_gain(steps, values) or (
            2 * trend.slope(at, between) < trend.slope(steps, values)
        ):
            steps, values = at, between
    # It also rises where memory moves out of the walk's sight, which leaves the counter level.
    risen = max((floors[-1] - floor for floor in floors), default=0)
    shrunk = counter.walked(counter.warm_up) - counter.walked(counter.end)
    held = history.sparse and bool(history.steps)  # a variable may hold it, for all that is known
    count = history.before_tail(steps)
    gain = _late_gain(steps[:count], values[:count])
    unclear = history.overlapping and gain < counter.fall(trend.FEWEST_RISES)
    long_enough = serves or history.end >= _FEWEST_STEPS
    context = trend.Context(
        provable=long_enough and 8 * risen >= shrunk and not (held or unclear),
        fewest_rises=0 if counter.precise else FEWEST_LUMPS,
        least_gain=_SERVER_WARM_UP if serves and history.end < _FEWEST_REQUESTS else 0,
        times_its_falls=_CLEAR_OF_NOISE if history.beside_threads else 0,
    )
    points, space = dict(zip(steps, values, strict=True)), {}
    touched: list[Part] = []
    if not counter.precise and history.reading("cpu.virtual").steps:
        space = {s: history.level("cpu.virtual", s) - counter.walked(s) for s in steps}
        points, touched = less_touched(history, points, space)
    rest = of_series(history, UNATTRIBUTED, device, steps, [*points.values()], context)
    first, last = (
        counter.level(step)
        - (history.walked[history.index_at(step)][device] if history.steps else 0)
        for step in (counter.warm_up, counter.end)
    )
    whole = last - first - sum(each.net[device] for each in touched)
    rest = replace(
        rest,
        error=counter.error(rest, resident=not counter.precise),
        net={device: max(whole, rest.net.get(device, 0))},
        space=tuple(space[move.until] - space[move.since] for move in rest.moves if space),
    )
    return [rest, *touched]


def _late_gain(steps: list[int], values: list[int]) -> int:
    return values[-1] - min(values[bisect_left(steps, steps[-1] // 2) :]) if steps else 0


def _checked(growth: Growth, counter: DeviceCounter, overcount: float) -> Growth:
    """`overcount` is how much faster the whole walk rises than the counter."""
    history, device = counter.history, counter.device
    rate, seen = growth.rates.get(device, 0), growth.steps[-1]
    if (
        not counter.precise
        or growth.shape not in (GROWING, UNKNOWN)
        or growth.stopped
        or growth.path in history.library
        or rate < max(history.run.header.threshold, growth.rate / 2)
        or any(g.shared or g.form in UNCOUNTED for h in growth.holdings for g in h.tensors)
    ):
        return growth
    shown = growth.steps[min(growth.onset + 1, len(growth.steps) - 1)]  # it may have begun then
    until = seen if growth.in_tail else min(seen, history.last_step)
    # A fitted line passes over a rare lump, so the counter's whole rise is asked too.
    claimed = growth.gained(device, until)
    risen = counter.level(until) - counter.level(max(counter.warm_up, growth.first_step - 1))
    level = counter.is_level(shown, until, rate) and not 0.75 * claimed < risen < 1.25 * claimed
    if growth.rises == 1 and 8 * abs(risen) < claimed:  # level counters started no more snapshots
        level = counter.is_level(growth.steps[growth.onset], until, rate)
    # Entries can move from one container to another, but a larger value is new memory.
    level &= growth.items is not None or 2 * overcount > rate
    if (growth.estimated or not growth.has_graph) and level:
        confirmed = any(_confirms(counter, name, shown, rate) for name in _WITNESSES)
        return replace(growth, references=not confirmed)
    starts = {max(growth.first_step, counter.warm_up), counter.warm_up}
    if any(_is_sawtooth(growth, counter, since) for since in starts):
        return replace(growth, after_snapshots=GIVEN_BACK)
    if growth.shape != GROWING or seen >= history.last_step:
        return growth
    # Only the counter saw whether it went on, and only if it had followed the path so far.
    before, since = (
        history.judge(*counter.floors(0, end), rate / 8) for end in (seen, history.last_step)
    )
    if since.growing or not before.growing:
        return growth
    fall = counter.level(seen) - min(counter.floors(seen)[1], default=0)
    emptied = 0.5 < fall / max(1, growth.gained(device, seen)) < 1.5
    unclear = since.shape == GIVEN_BACK and not emptied
    return replace(growth, after_snapshots=UNKNOWN if unclear else since.shape)


def _is_sawtooth(growth: Growth, counter: DeviceCounter, since: int) -> bool:
    """Sparse snapshots can catch each tooth higher than the last. Where all else stood level at
    them, the counter's readings are a closer series of this holder.
    """
    held = {
        step: each[counter.device] for step, each in zip(growth.steps, growth.sizes, strict=True)
    }
    rest = [counter.level(step) - size for step, size in held.items() if step >= since]
    steps = [step for step in counter.reading.steps if since <= step <= growth.steps[-1]]
    if not (steps and rest):
        return False
    if max(rest) - min(rest) > (margin := max(held.values()) / _STEADY_REST):
        return False
    sizes = [counter.level(step) - min(rest) for step in steps]
    later = list(zip(sizes, accumulate(sizes, max), strict=True))[len(sizes) // 2 :]
    emptied = -margin < min(sizes) and any(size < 2 * margin < top - size for size, top in later)
    return emptied and counter.history.judge_bytes(steps, sizes, 0).shape == GIVEN_BACK


def _confirms(counter: DeviceCounter, name: str, since: int, rate: float) -> bool:
    others = read_counters(counter.history, [counter.device], (name,)).values()
    return any(trend.slope(*other.floors(since)) > rate / 2 > _WITNESSES[name] for other in others)


def _unwalked(counter: DeviceCounter, explained: float) -> list[Part]:
    """What the counter gained after the last snapshot, as in a run that is going or was killed."""
    history, device = counter.history, counter.device
    if not history.steps or (seen := history.steps[-1]) >= counter.end:
        return []
    whole = of_series(history, UNWALKED, device, *counter.floors(0), trend.Context(provable=False))
    gained, later = counter.level(counter.end) - counter.level(seen), counter.end - seen
    size = max(0, gained - round(explained * later))
    return [
        replace(
            whole,
            rate=size / later,
            bytes=size,
            first_step=seen + 1,
            net={device: gained},
            moves=tuple(move for move in whole.moves if move.until > seen),
            error=round(explained * later / 3),  # the holders' sizes are carried on by their rates
        )
    ]


def _in_library(library: list[Growth], rest: Part, precise: bool) -> dict[Growth, Growth]:
    """Library state is walked only from the search that found it, so it is part of the rest."""
    fewest = 2 if counted(rest.history.run) == REQUEST else 0  # one rise may be a request in flight
    rising = (g for g in library if g.shape != GIVEN_BACK and g.rises >= fewest)
    rates = {g: trend.slope(g.steps, [sizes[rest.device] for sizes in g.sizes]) for g in rising}
    rates = {g: rate for g, rate in rates.items() if rate > (0 if g.hides_bytes else rest.rate / 8)}
    total = sum(rates.values())
    if total < rest.rate / (50 if any(growth.hides_bytes for growth in rates) else 3):
        return {}
    agree = not precise or 0.9 < total / rest.rate < 1.1
    return {
        growth: growth
        if growth.shape == GROWING and agree
        else growth.assumed(
            rest.device, trend.Trend(GROWING, rest.rate * rate / total), rest.first_step
        )
        for growth, rate in rates.items()
    }


def _shared_out(
    growing: list[Growth], device: str, gap: float, threshold: int
) -> dict[Growth, Growth]:
    """Give the gap between counter and walk to the paths whose size is in that much doubt.

    A bound excuses its holder, which therefore must not swallow a leak beside it.
    """
    hiding = [growth for growth in growing if growth.hides_bytes] if gap >= threshold else []
    takers = hiding or [
        g for g in growing if _doubt(g, device) and (gap < 0 or g.has_graph or not g.bound)
    ]
    shares = {growth: _doubt(growth, device) or growth.rates[device] for growth in takers}
    total = sum(shares.values())
    if not hiding and (abs(gap) < total / 50 or not -0.9 * total < gap < 2 * total):
        return {}
    return {g: g.resized(device, g.rates[device] + gap * n / total) for g, n in shares.items()}


def _doubt(growth: Growth, device: str) -> float:
    """How much of its rate is estimated: all of it if sampled, and else its graph nodes."""
    if growth.estimated:
        return growth.rates[device]
    nodes = sum(holding.graph.host_bytes for holding in growth.holdings if holding.graph)
    return growth.rates[device] * nodes / max(1, growth.sizes[-1][device]) if device == "cpu" else 0
