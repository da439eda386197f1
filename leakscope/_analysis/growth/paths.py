"""Finding the paths that grow.

A container is judged by its length, which is exact, and sized by everything under it. Any other
path is judged by its own bytes, which catches a tensor regrown in place and a lengthening graph.
Only the topmost growing path of a branch is reported.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from msgspec.structs import replace

from leakscope._analysis.series import trend
from leakscope._analysis.series.snapshots import History, bytes_by_device
from leakscope._model.records import ANY, Holding, Store


@dataclass
class Growth:
    """One path's series and its shape. Rates and gains are by device."""

    path: int
    shape: str
    steps: list[int]
    sizes: list[Counter[str]]
    onset: int  # an index into `steps`
    holdings: list[Holding]  # at the last snapshot or a sawtooth's peak; the path's own first
    rates: dict[str, float] = field(default_factory=dict)
    items: int | None = None  # None where one object grows
    items_per_step: float = 0.0
    bound: int | None = None
    preallocated: bool = False  # its bound is its length, and it fills by replacing placeholders
    store: Store | None = None
    from_counter: bool = False  # its size was corrected by a counter
    assumed_start: int | None = None  # set where a counter gives its rate and its first step too

    @property
    def rate(self) -> float:
        return sum(self.rates.values())

    @property
    def first_step(self) -> int:
        if self.assumed_start is not None:
            return self.assumed_start
        return self.steps[self.onset] + 1 if self.onset else 1

    @property
    def has_graph(self) -> bool:
        return any(holding.graph and holding.graph.nodes for holding in self.holdings)

    @property
    def estimated(self) -> bool:
        return any(h.sampled or (h.graph is not None and h.graph.estimated) for h in self.holdings)

    @property
    def hides_bytes(self) -> bool:
        return any(
            holding.opaque
            or (holding.graph is not None and holding.graph.opaque)
            or any(group.form == "foreign" for group in holding.tensors)
            for holding in self.holdings
        )

    def gained(self, device: str, step: int) -> int:
        """By the end of `step`, since watching began; carried on past the last snapshot."""
        values = [sizes[device] for sizes in self.sizes]
        rate = self.rates.get(device, 0.0)
        if self.assumed_start is not None:
            return max(0, round(rate * (step - self.assumed_start + 1)))
        base: float = values[self.onset]
        if not self.onset:  # the newest entry may have been charged to a variable, hence -rate
            base = max(-rate, values[0] - rate * self.steps[0])
        if self.onset and step < self.steps[self.onset]:
            return 0
        level = trend.value_at(self.steps, values, step) + rate * max(0, step - self.steps[-1])
        level -= rate * max(0, self.steps[0] - step)
        return max(0, round(level - base))

    def assume(self, device: str, rate: float, first_step: int) -> None:
        """For a holder seen too late or too unevenly to be judged: the counter speaks for it."""
        self.shape, self.rates, self.assumed_start = trend.GROWING, {device: rate}, first_step
        self.from_counter = True

    def rescale(self, device: str, rate: float) -> None:
        """Take the size from a counter, and keep the walk's shape."""
        before = self.rates.get(device, 0.0)
        start = self.steps[self.onset] if self.onset else 0
        for step, sizes in zip(self.steps, self.sizes, strict=True):
            sizes[device] += round((rate - before) * max(0, step - start))
        self.rates[device], self.from_counter = rate, True


def find_growth(history: History) -> list[Growth]:
    """Every path that grows, has grown or goes up and down, topmost first."""
    if not history.steps:
        return []
    stores = {store.path: store for store in history.run.all(Store)}
    found = []
    waiting = list(history.children[None])
    for path in waiting:
        growth = _as_container(history, path)
        if growth is None or not _is_rising(history, growth):
            own = _in_place(history, path)
            growth = own if own and (growth is None or own.shape == trend.GROWING) else growth
        if growth is not None:
            near = [*history.subtree(path), *(e.id for e in history.run.lineage(path)[::-1])]
            growth.store = next((stores[each] for each in near if each in stores), None)
            found.append(growth)
        if growth is None or not _is_rising(history, growth) or growth.items is None:
            waiting += history.children.get(path, ())
    return found


def _is_rising(history: History, growth: Growth) -> bool:
    if growth.path in history.library:  # there may have been time for a single rise only
        return growth.shape != trend.SAWTOOTH and growth.rate > 0
    return growth.shape == trend.GROWING


def _lengths(history: History, path: int) -> tuple[list[int], int | None] | None:
    """A container's length at each snapshot, and its bound."""
    own = [holdings.get(path) for holdings in history.holdings]
    last = next((holding for holding in reversed(own) if holding), None)
    if last is None or last.items is None:
        return None
    lengths = [(holding.items or 0) if holding else 0 for holding in own]
    if len(set(lengths) - {0}) > 1:
        return lengths, last.bound
    # A list made at its full length fills up as its placeholders are replaced.
    paths = history.run.paths
    for child in history.children.get(path, ()):
        if paths[child].label == ANY and history.changes[child] > 2:
            counts = [h[child].count if child in h else 0 for h in history.holdings]
            return counts, last.items
    return None


def _as_container(history: History, path: int) -> Growth | None:
    children = history.children.get(path, ())
    if history.changes[path] < 2 and not any(history.changes[child] > 2 for child in children):
        return None
    if (measured := _lengths(history, path)) is None:
        return None
    lengths, bound = measured
    paths = history.subtree(path)
    indices = list(history.indices(path))
    if (last := history.holdings[-1].get(path)) and last.linked and history.cut_short:
        # Links cannot be sampled, so a count stops rising where the walk was cut short.
        whole = [n for n in indices if not any(holding.cut for holding in history.at(n, paths))]
        indices = whole if len(whole) > trend.FEWEST_RISES else indices
    steps, lengths = [history.steps[n] for n in indices], [lengths[n] for n in indices]
    shape = trend.judge(steps, lengths)
    if shape.shape == trend.FLAT:
        return None
    sizes = [bytes_by_device(history.at(n, paths)) for n in indices]
    growth = Growth(path, shape.shape, steps, sizes, shape.onset, history.at(indices[-1], paths))
    if shape.shape == trend.SAWTOOTH:
        growth.holdings = history.at(indices[_peak(sizes)], paths)
    growth.items, growth.items_per_step, growth.bound = lengths[-1], shape.rate, bound
    growth.preallocated = last is not None and last.bound is None and bound is not None
    if shape.growing:
        by_bytes = trend.judge(steps, [sum(each.values()) for each in sizes], _jitter(growth))
        if by_bytes.growing:
            growth.onset = max(shape.onset, by_bytes.onset)
        elif by_bytes.shape != trend.SAWTOOTH and not growth.estimated:
            growth.shape, growth.onset, shape = by_bytes.shape, by_bytes.onset, by_bytes
            return _with_rates(growth, shape.rate)
    if shape.shape == trend.SLOWING and lengths[-1]:
        return _with_rates(growth, shape.rate * sum(sizes[-1].values()) / lengths[-1])
    return _with_rates(growth, None)


def diffuse_growth(history: History, known: list[Growth], least: float) -> Growth | None:
    """Growth of the walk's total that no one path shows, as when it moves between holders."""
    steps, walked = history.steps, history.walked
    for device in walked[-1] if steps else ():
        rising = [g for g in known if g.shape != trend.SAWTOOTH and g.path not in history.library]
        explained = sum(g.rates.get(device, 0) for g in rising if g.shape != trend.LEVELLED)
        shape = trend.judge(steps[1:], [sizes[device] for sizes in walked[1:]], noise=least / 4)
        rate = shape.rate - explained
        if not shape.growing or rate < max(least, explained):
            continue
        taken = {
            path for g in rising if g.shape == trend.GROWING for path in history.subtree(g.path)
        }

        def gain(path: int, device: str = device, taken: set[int] = taken) -> int:
            paths = [each for each in history.subtree(path) if each not in taken]
            first, last = (bytes_by_device(history.at(n, paths))[device] for n in (1, -1))
            return last - first

        path = max(set(history.children[None]) - history.library, key=gain)
        while (child := max(history.children.get(path, ()), key=gain, default=None)) is not None:
            if gain(child) < 0.75 * gain(path) or history.run.paths[child].label == ANY:
                break
            path = child
        paths = history.subtree(path)
        sizes = [bytes_by_device(history.at(n, paths)) for n in range(len(steps))]
        if gain(path) < rate * (steps[-1] - steps[shape.onset + 1]) / 2:
            continue
        growth = Growth(path, trend.GROWING, steps, sizes, 0, history.at(-1, paths))
        growth.items = max((holding.count for holding in growth.holdings), default=0)
        growth.assume(device, rate, steps[shape.onset + 1] + 1 if shape.onset else 1)
        seen = [g for g in known if g.store and g.shape != trend.GROWING]
        stored = max(seen, key=lambda g: max(each[device] for each in g.sizes), default=None)
        growth.store = (
            stored.store and replace(stored.store, observed=False, edits=()) if stored else None
        )
        return growth
    return None


def _peak(sizes: list[Counter[str]]) -> int:
    return max(range(len(sizes)), key=lambda index: sum(sizes[index].values()))


def _jitter(growth: Growth) -> float:
    """A hundredth of the mean rate: a list of numbers begins to leak when it gets tensors."""
    gain = sum(growth.sizes[-1].values()) - sum(growth.sizes[0].values())
    return max(0.0, gain / (growth.steps[-1] - growth.steps[0]) / 100)


def _in_place(history: History, path: int) -> Growth | None:
    if history.changes[path] < 3:
        return None
    own = [history.at(n, (path,)) for n in history.indices(path)]
    steps = history.steps[-len(own) :]
    shape = trend.judge(steps, [sum(h.total_bytes for h in each) for each in own])
    chained = any(h.graph is not None and h.graph.chained for each in own for h in each)
    if shape.shape == trend.FLAT or (shape.shape == trend.SAWTOOTH and not chained):
        return None
    sizes = list(map(bytes_by_device, own))
    growth = Growth(path, shape.shape, steps, sizes, shape.onset, own[-1])
    if shape.shape == trend.SAWTOOTH:
        growth.holdings = own[_peak(sizes)]
    return _with_rates(growth, shape.rate if shape.shape == trend.SLOWING else None)


def _with_rates(growth: Growth, total: float | None) -> Growth:
    first = growth.onset + (len(growth.steps) - growth.onset > trend.FEWEST_RISES)
    for device in {device for sizes in growth.sizes for device in sizes}:
        values = [sizes[device] for sizes in growth.sizes]
        growth.rates[device] = max(0.0, trend.slope(growth.steps[first:], values[first:]))
    if total is not None and (fitted := growth.rate):
        growth.rates = {device: rate * total / fitted for device, rate in growth.rates.items()}
    return growth
