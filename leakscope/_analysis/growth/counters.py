"""Each device's best counter, and what it says beside the walk."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from itertools import accumulate, pairwise
from statistics import median

from leakscope import _trend as trend
from leakscope._analysis.cuda.breakdown import levels_of
from leakscope._analysis.cuda.summary import headroom
from leakscope._analysis.growth.part import Part
from leakscope._analysis.series.snapshots import History, bytes_by_device
from leakscope._analysis.series.units import SECOND, counted
from leakscope._model.records import GLIBC, UNCOUNTED, Holding
from leakscope._model.results import Timeline
from leakscope._model.run import Reading, Run
from leakscope._model.units import KIB, MIB

_WARM_UP_STEPS = 2  # the optimizer's state and cuBLAS's workspaces appear in these
WINDOWS = 32  # into which a counter is cut to be judged: enough for several to an epoch
_COUNTERS = ("requested", "allocated", "heap", "rss")
_LAST_GAPS = 3  # the close, and the return of the loop's function, each have a snapshot
FEWEST_LUMPS = 5  # some counters rise whenever something is first used, and each phase does that
# The error of a counter less the walk. Resident size counts pages, and Python's arenas of 1 MiB.
_HEAP_ERROR_STEPS, _RESIDENT_ERROR = 24, 2 * MIB
_OWN_MAPPING, _PAGE, _HEADER = 128 * KIB, 4 * KIB, 256  # malloc rounds a large block up to a page


def warm_up_of(history: History) -> int:
    """The step at which the series begin."""
    most = 1 if counted(history.run) == SECOND else _WARM_UP_STEPS
    return max(1, min(most, history.last_step - 1))


class DeviceCounter:
    def __init__(self, history: History, device: str, name: str) -> None:
        self.history, self.device, self.name = history, device, name
        self.reading = reading = history.reading(f"{device}.{name}")
        self.warm_up = warm_up_of(history)
        self.end = reading.steps[history.kept(reading.steps, reading.values) - 1]
        self._shared = [host.shm_bytes or 0 for host in history.hosts] if name == "heap" else []
        if device != "cpu":
            self._shared = history.walked_as(device, *UNCOUNTED)
        self._walked = [] if history.sparse else [sizes[device] for sizes in history.walked]
        if not self.precise:  # what the program frees may stay resident
            self._walked = list(accumulate(self._walked, max))

    @property
    def precise(self) -> bool:
        """Resident size is megabytes off either way, so it confirms a leak but cannot size it."""
        return self.name != "rss"

    @property
    def room(self) -> int | None:
        if self.device != "cpu" and not self.device.startswith("mps"):
            return headroom(self.history.run, self.device)
        hosts = self.history.hosts
        return hosts[-1].available_bytes if hosts else None

    def level(self, step: int) -> int:
        """With what the counter does not see: shared memory, private pools and foreign arrays."""
        shared = trend.value_at(self.history.steps, self._shared, step) if self._shared else 0
        ours = 0 if self.precise else self.history.level("cpu.own", step)
        return round(trend.value_at(self.reading.steps, self.reading.values, step) + shared - ours)

    def walked(self, step: int) -> int:
        return round(trend.value_at(self.history.steps, self._walked, step)) if self._walked else 0

    def outside(self) -> dict[int, int]:
        """By step, what the process has on a GPU beyond torch's reserve."""
        history, device = self.history, self.device
        process, reserved = (history.reading(f"{device}.{n}") for n in ("process", "reserved"))
        # A row that spans several steps may hold the two from different moments. If the reserve
        # moved within it, their difference means nothing.
        rows = zip(reserved.steps, reserved.low, reserved.high, strict=True)
        still = {step: low for step, low, high in rows if low == high}
        rows_read = zip(process.steps, process.values, strict=True)
        found = {step: value - still[step] for step, value in rows_read if step in still}
        for one in levels_of(history.run, device):
            if one.process is not None and one.reserved is not None:
                found[one.step] = one.process - one.reserved
        return found

    def gained(self, step: int) -> int:
        """By the raw counters, what the device holds beyond what it held as the first step began.

        Memory can be in use and not resident, or the reverse, so the larger of the two stands.
        """
        resident = self.rise("rss", step) - self.rise("own", step)
        if not self.precise:
            return resident
        uncounted = self.level(step) - self.history.level(f"{self.device}.{self.name}", step)
        if self.device != "cpu":
            driver = [size for at, size in sorted(self.outside().items()) if at <= step] or [0]
            resident = self.rise("reserved", step) + driver[-1] - driver[0]
        return max(self.rise(self.name, step) + uncounted, resident)

    def cached(self, step: int) -> int:
        """How much of what a GPU had gained by then is free in torch's reserve."""
        if self.device == "cpu":
            return 0
        pooled = self.level(step) - self.history.level(f"{self.device}.{self.name}", step)
        return self.rise("reserved", step) - self.rise(self.name, step) - pooled

    def rise(self, name: str, step: int) -> int:
        """Of one of the device's counters, since the first step began or else since it ended."""
        history, channel = self.history, f"{self.device}.{name}"
        unused = history.baseline and self.device != "cpu"  # if it was not read then
        before = history.baseline.get(channel, 0 if unused else history.level(channel, 0))
        return history.level(channel, step) - before

    def peak_gain(self, since: int) -> int:
        """How much more the latest steps needed at their peak than those just after `since`."""
        levels = levels_of(self.history.run, self.device)
        peaks = [one.peak for one in levels if one.peak and one.step > since] or [0]
        return peaks[-1] - peaks[0]

    def fall(self, times: int) -> int:
        """How far it has fallen from one reading to the next, that many times at least."""
        levels = [self.level(step) for step in self.reading.steps if step >= self.warm_up]
        falls = sorted(before - after for before, after in pairwise(levels))
        return max(0, falls[-times]) if len(falls) >= times else 0

    def noise(self, resident: bool) -> int:
        return (
            _RESIDENT_ERROR if resident else _HEAP_ERROR_STEPS * self.history.run.header.threshold
        )

    def error(self, part: Part, resident: bool) -> int:
        """How much of a part may be error. A size that was estimated explains only its own time."""
        if part.at_rest:
            return 0
        whole = self._misjudged(max(part.first_step - 1, self.warm_up), self.end)
        rises = [move for move in part.moves if move.bytes > 0 < whole]
        if part.shape == trend.GROWING:  # a lump on the way is no part of its size
            rises = [move for move in rises if move.bytes <= part.bytes]
        each = sum(min(move.bytes, self._misjudged(move.since, move.until)) for move in rises)
        # A growing part's bytes reach back to before its series began, and so does their error.
        early = max(0, self.warm_up + 1 - part.first_step) * (part.shape == trend.GROWING)
        return self.noise(resident) + min(whole, each) * part.span // max(1, part.span - early)

    def _misjudged(self, since: int, until: int) -> int:
        """How far the walk's gain between two steps may be off."""
        history = self.history
        if not history.steps:
            return 0
        before, after = (history.holdings[history.index_at(step)] for step in (since, until))
        changed = (p for p in {*before, *after} - history.library if before.get(p) != after.get(p))
        return sum(
            self._error(before.get(p, Holding(p)), after.get(p, Holding(p))) for p in changed
        )

    def _error(self, before: Holding, after: Holding) -> int:
        sizes = (bytes_by_device([each])[self.device] for each in (before, after))
        change, total = abs(next(sizes) - next(sizes)), 0
        if any(h.sampled or h.cut or (h.graph and h.graph.estimated) for h in (before, after)):
            total += change if before.count == after.count else change // 8
        if self.device == "cpu":
            total += abs(_overhead(after) - _overhead(before))
            if self.history.hosts[-1].malloc != GLIBC:  # the others have four sizes to a doubling
                total += change // 4
            # The counter takes Python's objects to be smaller than most are.
            objects = after.object_bytes - before.object_bytes
            total += objects // 4 if objects > 0 else -objects
        return total

    def floors(self, since: int, until: int | None = None) -> tuple[list[int], list[int]]:
        steps = self.reading.steps
        part = slice(
            bisect_left(steps, max(since, self.warm_up)), bisect_right(steps, until or self.end)
        )
        return trend.floors(steps[part], self.reading.low[part], WINDOWS)

    def is_level(self, since: int, until: int, claimed_rate: float) -> bool:
        """Whether the counter would plainly have shown such growth, and does not."""
        steps, floors = self.floors(since, until)
        if len(steps) < 4:
            return False
        fall, at = min((floors[n] - floors[n - 1], n) for n in range(1, len(floors)))
        if fall < 0:  # something else may have been freed, once
            floors = [floor - fall * (n >= at) for n, floor in enumerate(floors)]
        rate = trend.slope(steps, floors)
        strays = [floor - rate * step for step, floor in zip(steps, floors, strict=True)]
        noise = median(abs(stray - median(strays)) for stray in strays)
        # A falling counter is no witness: something else is shrinking, by an unknown amount.
        return abs(rate) < claimed_rate / 4 and claimed_rate * (steps[-1] - steps[0]) > 8 * noise

    def unattributed(self) -> tuple[list[int], list[int]]:
        """At each snapshot, what the counter has and the walk has not. Batch shapes cancel out."""
        history, read = self.history, self.reading.steps
        if history.sparse:
            return self.floors(0)
        steps = [step for step in history.steps if max(self.warm_up, read[0]) <= step <= read[-1]]
        points = {step: self.level(step) - self.walked(step) for step in steps}
        moves = {
            b: (points[b] - points[a], self.walked(b) - self.walked(a)) for a, b in pairwise(steps)
        }
        least = self.noise(resident=False)
        # Once or twice, memory may move out of the walk's sight, as when a function returns.
        # Where the walk often falls by that much, a rise only happens to meet one of its falls.
        tail, moved = steps[history.before_tail(steps) :], {}
        paces = [(points[b] - points[a]) / (b - a) for a, b in pairwise(steps)]
        for n, (b, (rise, walk)) in enumerate(moves.items()):
            before = paces[max(0, n - trend.FEWEST_RISES) : n] or [0]
            rise -= round(max(0, min(before)) * (b - steps[n]))  # a steady leak goes on meanwhile
            falls = sum(rise < -2 * other for _, other in moves.values())
            if least < rise < -2 * walk and (falls < trend.FEWEST_RISES or b in tail):
                moved[b] = min(rise, -walk)
        for since, size in moved.items() if len(moved) < trend.FEWEST_RISES else ():
            points = {step: value - size * (step >= since) for step, value in points.items()}
        # Snapshots thin out, so growth that began late needs the readings between the last ones.
        late = sum(rise > least for rise, _ in moves.values()) < FEWEST_LUMPS
        for a, b in list(pairwise(steps))[-_LAST_GAPS:] if late else ():
            if moves[b][0] > max(least, 4 * abs(moves[b][1])):  # and the walk stood level
                inside, floor = read[bisect_right(read, a) : bisect_left(read, b)], points[b]
                for step in inside[:: -max(1, len(inside) // WINDOWS)]:
                    floor = min(floor, points[a] + max(0, self.level(step) - self.level(a)))
                    points[step] = floor
        return sorted(points), [points[step] for step in sorted(points)]

    def smallest_leak(self) -> int:
        """The slowest that would have stood out from this counter, had no path shown it."""
        wobble = median([abs(b - a) for a, b in pairwise(self.unattributed()[1])] or [0])
        hidden = max(
            4 * wobble, self.noise(not self.precise) + self._misjudged(self.warm_up, self.end)
        )
        return round(hidden / max(1, self.history.run.steps - self.warm_up))

    def _carry_on(self, heap: Reading, resident: Reading) -> int | None:
        """A run that dies has no closing reading of the heap, but has RSS for every step.

        Returns the step of the last reading, if `heap` now goes beyond it.
        """
        if not heap.steps or resident.steps[-1:] <= heap.steps[-1:]:
            return None
        since = heap.steps[-1]
        offset = heap.values[-1] - trend.value_at(resident.steps, resident.values, since)
        shared = trend.slope(self.history.steps, self._shared) if any(self._shared) else 0
        for step, value in zip(resident.steps, resident.values, strict=True):
            if step > since:
                heap.add(step, max(0, round(value + offset - shared * (step - since))))
        return since

    def timeline(self) -> Timeline:
        run, room = self.history.run, self.room
        reading = run.reading(f"{self.device}.{self.name}")
        for step, value in zip(self.reading.steps, self.reading.values, strict=True):
            if reading.steps[-1:] < [step] <= [min(self.end, run.steps)]:  # read only at the close
                reading.add(step, value)
        other = run.reading(f"{self.device}.{'rss' if self.device == 'cpu' else 'reserved'}")
        reserved = dict(zip(other.steps, other.high, strict=True))
        read_until = self._carry_on(reading, other) if self.name == "heap" else None
        return Timeline(
            device=self.device,
            counter=self.name,
            steps=tuple(reading.steps),
            used=tuple(reading.values),
            low=tuple(reading.low),
            peak=tuple(reading.high),
            reserved=tuple(map(reserved.get, reading.steps)),
            limit=None if room is None else self.reading.values[-1] + room,
            warm_up=self.warm_up,
            read_until=read_until,
        )


def _overhead(holding: Holding) -> int:
    """What malloc may add to its blocks, and the graph nodes, whose size is a guess."""
    graph = holding.graph
    groups = [g for g in holding.tensors + (graph.saved if graph else ()) if g.device == "cpu"]
    large = sum(group.count for group in groups if group.bytes >= _OWN_MAPPING * group.count)
    return (
        _HEADER * sum(g.count for g in groups) + _PAGE * large + (graph.host_bytes if graph else 0)
    )


def read_counters(
    history: History, devices: list[str], names: tuple[str, ...] = _COUNTERS
) -> dict[str, DeviceCounter]:
    """For each device, the first of `names` that was read."""
    found = {}
    for device in devices:
        if name := next((n for n in names if history.reading(f"{device}.{n}").steps), None):
            found[device] = DeviceCounter(history, device, name)
    return found


def seconds_per_step(run: Run) -> float | None:
    """Over the later half of the run, since the first steps are slow."""
    rows = run.rows
    if len(rows) < 2:
        return None
    middle = rows[max(0, bisect_right(rows, rows[-1].step // 2, key=lambda row: row.step) - 1)]
    return max(0.0, rows[-1].seconds - middle.seconds) / (rows[-1].step - middle.step)
