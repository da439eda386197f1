"""Finding the paths that grow.

A container is judged by its length, which is exact, and sized by everything under it. Any other
path is judged by its own bytes, which catches a tensor regrown in place and a lengthening graph.
Only the topmost growing path of a branch is reported.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import chain

from msgspec import structs

from leakscope import _trend as trend
from leakscope._analysis.growth.repetitions import Repetition, repetition_of
from leakscope._analysis.series.snapshots import History, bytes_by_device, graph_bytes
from leakscope._model.records import ANY, Holding, Store
from leakscope._trend import GIVEN_BACK, GROWING, SETTLED, UNKNOWN, Trend

_PILE = 4  # steps' worth of graph nodes; one pass, such as a last prediction, leaves fewer
_NEARLY_ALL = 0.99  # of a gain: if one rise has that much, the others are none


@dataclass(frozen=True, eq=False)
class Growth:
    """One path's series, and the judge's answer. Rates and gains are by device."""

    path: int
    trend: Trend
    steps: list[int]
    sizes: list[Counter[str]]
    holdings: list[Holding]  # at the last snapshot or a sawtooth's peak; the path's own first
    last_step: int  # of the run
    closed: bool = False  # it was measured after that step too, and so with that step's entry
    rates: dict[str, float] = field(default_factory=dict)
    items: int | None = None  # None where one object grows
    entries: int = 0  # of those, how many it gained
    items_per_step: float = 0.0
    bound: int | None = None
    preallocated: bool = False  # its bound is its length, and it fills by replacing placeholders
    store: Store | None = None
    repetition: Repetition | None = None  # set where it gains a model with each
    replaced: bool = False  # each value is a new one, which cannot come from the last
    untraced: bool = False  # one object gets larger, and no line was found that adds to it
    in_tail: bool = False  # it began after the last snapshot that was taken at a step
    let_go: bool = False  # by the program itself, after the last step
    let_go_before: bool = False  # as it was after each earlier validation
    stopped: bool = False  # graphs that piled up, and are held though no more come
    undated: bool = False  # graphs of which the first release did not record whether they move on
    after_snapshots: str = ""  # the counter's shape since the last, if it no longer grew
    references: bool = False  # the counter shows that the memory was in use already
    from_counter: bool = False  # its size was corrected by a counter
    assumed_start: int | None = None  # set where a counter gives its rate and its first step too

    @property
    def rising(self) -> bool:
        return self.trend.growing or self.stopped or self.repetition is not None

    @property
    def shape(self) -> str:
        """The trend, with what its series cannot show."""
        if self.let_go_before or self.after_snapshots == GIVEN_BACK:
            return GIVEN_BACK
        if self.rising:  # nothing tells how large new values will get
            return self.after_snapshots or (UNKNOWN if self.replaced or self.untraced else GROWING)
        return UNKNOWN if self.undated else self.trend.shape

    @property
    def onset(self) -> int:
        return self.trend.onset

    @property
    def rises(self) -> int:
        return self.trend.rises

    @property
    def rate(self) -> float:
        return sum(self.rates.values())

    @property
    def first_step(self) -> int:
        if self.assumed_start is not None:
            return self.assumed_start
        totals = [sizes.total() for sizes in self.sizes[: self.onset + 2]]
        return trend.first_step(self.steps, totals, self.onset, self.rate * self.trend.growing)

    @property
    def is_new(self) -> bool:
        return not any(self.sizes[self.onset].values())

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
        rate = self.rates.get(device, 0.0) if self.shape == GROWING else 0.0
        if self.assumed_start is not None:
            return max(0, round(self.rates.get(device, 0) * (step - self.assumed_start + 1)))
        base: float = values[self.onset]
        if rate and max(values[: self.onset + 1]) > base + rate:  # it was trimmed, not emptied
            base = min(values[: self.onset + 1])
        if rate and self.first_step == 1 and base == values[0] and values[1] - base > rate / 2:
            # It grew before the first snapshot, where a variable may have paid for its entry.
            base = max(0 if self.closed else -rate, base - rate * self.steps[0])
        level = trend.value_at(self.steps, values, step)
        level += 0 if self.stopped else rate * max(0, min(step, self.last_step) - self.steps[-1])
        if rate and self.from_counter:  # the walk may leap where the counter did not
            level = min(level, base + 1.25 * rate * (step - self.first_step + 1))
        return max(0, round(level - base))

    def assumed(self, device: str, found: Trend, first_step: int) -> Growth:
        """For a holder seen too late or too unevenly to be judged: the counter speaks for it."""
        return replace(
            self,
            trend=replace(found, onset=self.onset, rises=self.rises),
            rates={device: found.rate},
            assumed_start=first_step,
            from_counter=True,
            replaced=False,
            untraced=False,
        )

    def resized(self, device: str, rate: float) -> Growth:
        """With its size from a counter, and the walk's shape."""
        more = rate - self.rates.get(device, 0.0)
        start = self.steps[self.onset] if self.onset else 0
        sizes = [
            Counter({**sizes, device: sizes[device] + round(more * max(0, step - start))})
            for step, sizes in zip(self.steps, self.sizes, strict=True)
        ]
        return replace(self, sizes=sizes, rates=self.rates | {device: rate}, from_counter=True)


def find_growth(history: History) -> list[Growth]:
    """Every path that grows, has grown or goes up and down, topmost first."""
    stores = {store.path: store for store in history.run.all(Store)}
    found: dict[int, Growth] = {}
    waiting = list(history.children[None]) if history.steps else []
    for path in waiting:
        growth = _as_container(history, path)
        if growth is None or not (growth.shape == UNKNOWN or _is_rising(history, growth)):
            own = _in_place(history, path)
            growth = own if own and (growth is None or own.rising) else growth
        lengthens = growth and growth.items is not None and not growth.stopped
        if not (growth and lengthens and _is_rising(history, growth)):
            waiting += history.children.get(path, ())
        if growth is None:
            continue
        above = [edge.id for edge in history.run.lineage(path)[::-1]]
        near = [*history.subtree(path), *above]
        store = next((stores[each] for each in near if each in stores), None)
        growth = _qualified(history, replace(growth, store=store), above[-1])
        # A container's figures include its entries', so only one of the two may stand.
        outer = [found[p] for p in above[1:] if p in found and found[p].items is not None]
        outer = [each for each in outer if each.shape == UNKNOWN or each.stopped]
        if all(_takes_the_place(history, growth, each) for each in outer):
            found[path] = growth
            for each in outer:
                del found[each.path]
    return list(found.values())


def _takes_the_place(history: History, inner: Growth, outer: Growth) -> bool:
    """An object that came late seems to have gained its parts at once, while one of them grows."""
    if inner.shape != GROWING:
        return False
    if outer.stopped:
        return not inner.stopped and 2 * inner.sizes[-1].total() > outer.sizes[-1].total()
    return inner.has_graph or inner.rate >= history.run.header.threshold


def _is_rising(history: History, growth: Growth) -> bool:
    if growth.path in history.library:  # there may have been time for a single rise only
        return growth.shape != GIVEN_BACK and growth.rate > 0
    return growth.rising


def _qualified(history: History, growth: Growth, root: int) -> Growth:
    """With whether its values are replaced, and whether the program let go of it."""
    last, store = history.steps.index(growth.steps[-1]), growth.store
    since = range(history.steps.index(growth.steps[growth.onset]) + 1, last + 1)
    totals = [sum(sizes.values()) for sizes in growth.sizes[growth.onset :]]
    rises = [n for n, a, b in zip(since, totals, totals[1:], strict=False) if b > a]
    new_calls = len(rises) > 1 and all(root in history.snapshots[n].new_calls for n in rises)
    chained = any(h.graph is not None and h.graph.chained for h in growth.holdings)
    chained = chained or _outlasts_snapshots(history, growth, last)
    single = growth.items is None and not chained and not growth.stopped
    before = sum(map(graph_bytes, history.at(since.start - 1, [growth.path])))
    in_graph = 2 * (sum(map(graph_bytes, growth.holdings)) - before) > totals[-1] - totals[0]
    in_tail, let_go = since.start >= history.in_steps, False
    if last + 1 < len(history.steps):
        paths = history.run.paths
        running = [
            any(paths[path].where == paths[root].where for path in history.holdings[n])
            for n in (history.in_steps - 1, last + 1)
        ]
        let_go = running != [True, False]  # else it died with the loop's function
    return replace(
        growth,
        # A graph that reaches back into no earlier step was made in this one, whatever stored it.
        replaced=new_calls
        or bool(store and store.refilled)
        or (single and in_graph and not in_tail),
        untraced=single and (store is None or (growth.has_graph and not in_tail)),
        in_tail=in_tail,
        let_go=let_go,
        let_go_before=let_go and in_tail and growth.path in history.between,
    )


def _outlasts_snapshots(history: History, growth: Growth, last: int) -> bool:
    """Another thread's nodes have no dates, but a chain has more than were made since last time."""
    if not history.snapshots[last].other_threads:
        return False
    graphs = (h.graph for n in range(last + 1) for h in history.at(n, [growth.path]) if h.graph)
    nodes = {graph.newest: graph.nodes for graph in graphs if graph.newest is not None}
    numbers = list(nodes)[-2:]
    return len(numbers) == 2 and 0 < numbers[1] - numbers[0] < nodes[numbers[1]] - 1


def _lengths(history: History, path: int) -> tuple[list[int], int | None] | None:
    """A container's length at each snapshot, and its bound."""
    own = [holdings.get(path) for holdings in history.holdings]
    last = next((holding for holding in reversed(own) if holding), None)
    if last is None or last.items is None:
        return None
    lengths = [(holding.items or 0) if holding else 0 for holding in own]
    # A list made at its full length fills up as its placeholders are replaced.
    for child in history.children.get(path, ()) if len(set(lengths) - {0}) < 2 else ():
        if history.run.paths[child].label == ANY and history.changes[child] > 2:
            counts = [h[child].count if child in h else 0 for h in history.holdings]
            if len(set(counts) - {0}) > 1:
                return counts, last.items
    if last.bound:
        bounds = [(holding.bound or 0) if holding else 0 for holding in own]
        if history.judge(history.steps, bounds).growing:  # a bound that keeps rising is none
            return lengths, None
    return lengths, last.bound


def _as_container(history: History, path: int) -> Growth | None:
    if (measured := _lengths(history, path)) is None or len(set(measured[0])) < 2:
        return None
    paths, indices = history.subtree(path), list(history.indices(path))
    if path in history.library and len({measured[0][n] for n in indices}) < 2 < len(indices):
        return None  # it only came into view
    if history.cut_short and any(h.linked for h in history.at(history.in_steps - 1, [path])):
        # Links cannot be sampled, so a count stops rising where the walk was cut short.
        whole = [n for n in indices if not any(holding.cut for holding in history.at(n, paths))]
        indices = whole if len(whole) > trend.FEWEST_RISES else indices
    steps, lengths = [history.steps[n] for n in indices], [measured[0][n] for n in indices]
    by_length, count = history.judge(steps, lengths), history.kept(steps, lengths)
    growth = _measure(history, path, paths, indices[:count], by_length)
    early = [history.at(n, paths) for n in indices[: 1 + count // 4]]
    growth = replace(growth, holdings=[_less_old_graphs(each, early) for each in growth.holdings])
    found, bound = _by_bytes(history, growth) if by_length.growing else by_length, measured[1]
    growth = replace(
        growth,
        trend=found,
        items=lengths[count - 1],
        entries=lengths[count - 1] - lengths[found.onset],
        items_per_step=by_length.rate,
        bound=bound,
        preallocated=bound is not None and not any(h.bound for h in growth.holdings[:1]),
    )
    growth = _with_rates(history, growth)
    if growth.shape not in (GROWING, UNKNOWN) or not growth.rate:
        return growth
    each = repetition_of(history.run, growth.holdings, lengths[count - 1] - min(lengths))
    if each is None:
        return growth
    rates = {d: rate * each.bytes / each.steps / growth.rate for d, rate in growth.rates.items()}
    return replace(growth, repetition=each, rates=rates, items_per_step=1 / each.steps)


def _by_bytes(history: History, growth: Growth) -> Trend:
    """Of a container that gets longer, whose bytes may begin to grow later, or not at all."""
    totals = [sum(sizes.values()) for sizes in growth.sizes]
    # A hundredth of the mean rate is noise: a list of numbers leaks once it gets tensors.
    noise = max(0, totals[-1] - totals[0]) / (growth.steps[-1] - growth.steps[0]) / 100
    found = history.judge_bytes(growth.steps, totals, noise)
    if found.growing:
        return replace(growth.trend, onset=max(growth.onset, found.onset))
    inexact = found.shape == GIVEN_BACK or growth.estimated or growth.has_graph
    return growth.trend if inexact else found


def _less_old_graphs(holding: Holding, early: list[list[Holding]]) -> Holding:
    """Graphs that a container had from the start say nothing of what it gains.

    They are known by their newest node, as their path may change, and a first sample may be low.
    """
    if (graph := holding.graph) is None or graph.newest is None:
        return holding
    if not any(each.graph and each.graph.newest == graph.newest for each in early[0]):
        return holding
    same = [h for h in chain(*early) if h.graph and h.graph.newest == graph.newest]
    if all(each.graph and each.graph.nodes < graph.nodes for each in same):
        return holding
    gained = holding.count > max(each.count for each in same)
    return structs.replace(holding, graph=None, tensors=holding.tensors if gained else ())


def _in_place(history: History, path: int) -> Growth | None:
    if history.changes[path] <= (path in history.holdings[0]):
        return None
    indices = history.indices(path)
    totals = [sum(h.total_bytes for h in history.at(n, [path])) for n in indices]
    steps = history.steps[indices.start :]
    shape, count = history.judge_bytes(steps, totals, 0), history.kept(steps, totals)
    if shape.shape == UNKNOWN and shape.rises > 1:
        # A value that another variable shares counts only now and then, and its header always.
        kept = range(shape.onset + 1, count)
        rise, at = max((totals[n] - totals[n - 1], n) for n in kept)
        if rise > _NEARLY_ALL * (max(totals[kept.start : kept.stop]) - totals[shape.onset]):
            shape = Trend(UNKNOWN, rise / (steps[at] - steps[at - 1]), at - 1, rises=1)
    growth = _measure(history, path, [path], indices[:count], shape)
    return _with_rates(history, growth) if shape.rises or growth.has_graph else None


def _measure(
    history: History, path: int, paths: list[int], indices: trend.Steps, shape: Trend
) -> Growth:
    sizes = [bytes_by_device(history.at(n, paths)) for n in indices]
    peak = max(range(len(sizes)), key=lambda n: sum(sizes[n].values()))
    holdings = history.at(indices[peak if shape.shape == GIVEN_BACK else -1], paths)
    steps, closed = [history.steps[n] for n in indices], indices[-1] >= history.in_steps
    return Growth(path, shape, steps, sizes, holdings, history.run.steps, closed)


def _with_rates(history: History, growth: Growth) -> Growth:
    steps, onset, entries = growth.steps, growth.onset, growth.entries
    totals = [sum(sizes.values()) for sizes in growth.sizes]
    undated = any(holding.graph and holding.graph.newest is None for holding in growth.holdings)
    may_pile = growth.shape in (SETTLED, UNKNOWN) and not growth.bound
    passes = _passes_piled(history, growth, entries) if may_pile and not undated else 0
    entries, rates = entries or round(passes), {}
    last = totals.index(max(totals[onset:]), onset) if passes else len(steps) - 1
    if (in_steps := bisect_right(steps, history.last_step)) > onset + trend.FEWEST_RISES:
        last = min(last, in_steps - 1)  # the tail has a pace of its own
    for device in {device for sizes in growth.sizes for device in sizes}:
        values = [sizes[device] for sizes in growth.sizes]
        if growth.rises >= trend.FEWEST_RISES and last > onset + 1:
            first = onset + (last - onset >= trend.FEWEST_RISES)
            rate = trend.slope(steps[first : last + 1], values[first : last + 1])
        elif growth.rises > 1:  # it may have begun anywhere in a long gap, which flattens a fit
            gaps = range(onset + 1, len(steps))
            rate = max((values[n] - values[n - 1]) / (steps[n] - steps[n - 1]) for n in gaps)
        else:
            rate = (values[last] - values[onset]) / max(1, entries)
        rates[device] = max(0.0, rate)
    undated &= may_pile and growth.rises >= trend.FEWEST_RISES
    return replace(growth, rates=rates, stopped=passes > 0, undated=undated)


def _passes_piled(history: History, growth: Growth, entries: int) -> float:
    """How many passes left graphs that it still holds, if several did and none is replaced."""
    paths = [holding.path for holding in growth.holdings if holding.graph]
    indices = [history.steps.index(step) for step in growth.steps[growth.onset :]] if paths else []
    graphs = [[h.graph for h in history.at(n, paths) if h.graph] for n in indices]
    nodes = [sum(graph.nodes for graph in each) for each in graphs]
    if not graphs:
        return 0
    newest = [[graph.newest for graph in each] for each in graphs]
    if growth.items is None and newest[0] == newest[-1]:
        return 0  # no node is new, so only an estimate moved
    counts = [sum(h.count for h in history.at(n, paths)) for n in indices]
    size = counts if entries > 0 else nodes
    if any(size[n] <= size[n - 1] and newest[n] != newest[n - 1] for n in range(1, len(size))):
        return 0  # a window that moves on
    passes = (nodes[-1] - nodes[0]) / history.nodes_per_step if history.nodes_per_step else entries
    if history.run.lineage(growth.path)[0].in_thread:
        passes = entries  # that thread's passes have a size of their own, which is not known
    if growth.shape == UNKNOWN and growth.rises > 1:  # it is not over, and may yet be emptied
        return 0
    return max(passes, 1) if growth.rises >= trend.FEWEST_RISES or passes >= _PILE else 0
