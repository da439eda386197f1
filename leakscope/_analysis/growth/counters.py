"""Each device's best counter, and what it says beside the walk."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from statistics import median

from leakscope._analysis.cuda.summary import headroom
from leakscope._analysis.series import trend
from leakscope._analysis.series.snapshots import History
from leakscope._model.results import Timeline
from leakscope._model.run import Reading, Run

WARM_UP_STEPS = 2  # the optimizer's state and cuBLAS's workspaces appear in these
_COUNTERS = ("requested", "allocated", "heap", "rss")


class DeviceCounter:
    def __init__(self, history: History, device: str, name: str, reading: Reading) -> None:
        self.history = history
        self.device, self.name, self.reading = device, name, reading
        self.warm_up = min(WARM_UP_STEPS, reading.steps[-1] - 1) if reading.steps[-1] > 1 else 1

    @property
    def precise(self) -> bool:
        """Resident size is megabytes off either way, so it confirms a leak but cannot size it."""
        return self.name != "rss"

    @property
    def room(self) -> int | None:
        if self.device != "cpu":
            return headroom(self.history.run, self.device)
        hosts = self.history.hosts
        return hosts[-1].available_bytes if hosts else None

    def level(self, step: int) -> int:
        """For the host, shared memory too, which malloc does not see."""
        level = trend.value_at(self.reading.steps, self.reading.values, step)
        history = self.history
        if self.device == "cpu" and self.precise and history.steps:
            shared = [host.shm_bytes or 0 for host in history.hosts]
            level += trend.value_at(history.steps, shared, step)
        return round(level)

    def floors(self, since: int) -> tuple[list[int], list[int]]:
        start = bisect_left(self.reading.steps, max(since, self.warm_up))
        return trend.floors(self.reading.steps[start:], self.reading.low[start:])

    def lowest(self, first: int, last: int) -> float:
        steps, lows = self.reading.steps, self.reading.low
        between = lows[bisect_left(steps, max(first, self.warm_up)) : bisect_right(steps, last)]
        return min(between, default=trend.value_at(steps, lows, last))

    def is_level(self, since: int, claimed_rate: float) -> bool:
        """Whether the counter would plainly have shown such growth, and does not."""
        steps, floors = self.floors(since)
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

    def residue(self) -> tuple[list[int], list[int]]:
        """At each snapshot, what the counter has and the walk has not. Batch shapes cancel out."""
        history, read = self.history, self.reading.steps
        points = [
            (step, self.level(step) - walked[self.device])
            for step, walked in zip(history.steps, history.walked, strict=True)
            if step >= self.warm_up and read[0] <= step <= read[-1]
        ]
        if len(points) <= trend.FEWEST_RISES and not history.steps:
            return self.floors(0)
        return [step for step, _ in points], [value for _, value in points]

    def timeline(self) -> Timeline:
        reading, room = self.reading, self.room
        other = self.history.run.reading(
            f"{self.device}.{'rss' if self.device == 'cpu' else 'reserved'}"
        )
        reserved = dict(zip(other.steps, other.high, strict=True))
        return Timeline(
            device=self.device,
            counter=self.name,
            steps=tuple(reading.steps),
            used=tuple(reading.values),
            low=tuple(reading.low),
            peak=tuple(reading.high),
            reserved=tuple(map(reserved.get, reading.steps)),
            limit=None if room is None else reading.values[-1] + room,
            warm_up=self.warm_up,
        )


def read_counters(history: History) -> dict[str, DeviceCounter]:
    found = {}
    for device in history.run.devices:
        for name in _COUNTERS:
            if (reading := history.run.reading(f"{device}.{name}")).steps:
                found[device] = DeviceCounter(history, device, name, reading)
                break
    return found


def other_host_counters(history: History) -> list[DeviceCounter]:
    """Those that see host memory which malloc does not."""
    readings = {name: history.run.reading(f"cpu.{name}") for name in ("rss", "pinned")}
    return [
        DeviceCounter(history, "cpu", name, read) for name, read in readings.items() if read.steps
    ]


def seconds_per_step(run: Run) -> float | None:
    """Over the later half of the run, since the first steps are slow."""
    rows = run.rows
    if len(rows) < 2:
        return None
    middle = rows[max(0, bisect_right(rows, rows[-1].step // 2, key=lambda row: row.step) - 1)]
    return max(0.0, rows[-1].seconds - middle.seconds) / (rows[-1].step - middle.step)
