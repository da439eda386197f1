"""Why growth that was not seen to stop may still be no leak.

A reason needs a witness: a measurement of the part itself, which also sets a limit in bytes. A part
is excused when the limits of its witnesses add up to its size. Past that, it is judged like any
other.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from statistics import median_low

from leakscope._analysis.growth import part as sources
from leakscope._analysis.growth.beyond import WORKER_SETTLING
from leakscope._analysis.growth.counters import FEWEST_LUMPS, DeviceCounter
from leakscope._analysis.growth.part import Move, Part
from leakscope._analysis.series.snapshots import bytes_by_device
from leakscope._analysis.series.units import SECOND, counted
from leakscope._model.records import ANY, FREE_LIST_BYTES, DatasetSuspect, End
from leakscope._model.units import GIB, KIB, MIB
from leakscope._trend import FEWEST_RISES, GROWING

SETTLED, EXEMPT = "settled", "exempt"
ALLOCATOR_CACHE, IS_FREE = "allocator cache", "is free for reuse"
FEWEST_STEPS = 5  # to show a trend
_NUMBER_BYTES = 64  # a float and its slot in a list, with room to spare
_NUMBERS_COUNT_FROM = 16  # times the threshold
_MANY_ENTRIES = 20  # a list that gains so many at once may be the work of a loop
_SEQUENCES = ("list", "collections.deque", "set")
_MODULE_BYTES = 256 * KIB  # twice the mean of torch's, NumPy's and pandas' modules
_STEPS_PER_LUMP = 10  # at the least, for a part to have stood level between its lumps
_WITH_BUFFERS = 8  # times their count's bytes: objects own tables and strings that malloc counts
_ALIKE = 1.1  # two rises that differ by less are a rhythm


@dataclass(frozen=True)
class Witness:
    text: str  # follows the part's name; it may name {pace}, {bytes}, {limit} and {threshold}
    limit: float
    note: str = ""  # the kind of note that tells the user, if any


Witnesses = Iterator[Witness]
Counter = DeviceCounter | None  # None on a device whose counters are not read


@dataclass(frozen=True)
class Reason:
    name: str
    column: str
    witnesses: Callable[[Part, Counter], Witnesses]
    # Whether all of a device's parts that have such a witness are within its limit together.
    fits: Callable[[list[Part], Counter], bool] = lambda parts, counter: True


def _room(counter: Counter) -> int:
    return (counter.room if counter else None) or GIB


def _in_use(part: Part, counter: Counter) -> int:
    walked = max((sizes[part.device] for sizes in part.history.walked), default=0)
    return max(walked, counter.level(counter.end) if counter else 0)


def _ignored(part: Part, counter: Counter) -> Witnesses:
    if any(pattern in name for pattern in part.history.run.header.ignore for name in part.names):
        yield Witness("grows by {pace}, which you have said is intended", part.bytes, "ignored")


def _reserved(part: Part, counter: Counter) -> Witnesses:
    """The memory was there already."""
    if part.suspect and part.suspect.lead.references:
        text = "gets longer, but refers to memory that was in use already"
        yield Witness(text, _in_use(part, counter), "references")
    text = "rose by {bytes} as memory that was reserved or mapped earlier came into use"
    if part.source == sources.TOUCHED:
        limit = part.history.level("cpu.virtual", part.first_step)
        if counter and part.history.reading("cpu.files").steps:
            # A malloc that gives no count may reserve gigabytes, and leak into them.
            limit = counter.walked(counter.end) + counter.rise("files", counter.end) + 8 * MIB
        yield Witness(text, limit, "first-touch")
    elif part.space:
        moves = zip(part.moves, part.space, strict=True)
        with_space = sum(
            part.threshold < move.bytes / 4 < space / 2 < move.bytes for move, space in moves
        )
        if 2 * with_space <= len(part.moves):  # it grew at other times, by a stack or an arena
            yield Witness(text, 8 * MIB)


def _numbers(part: Part, counter: Counter) -> Witnesses:
    if (suspect := part.suspect) is None or any(holding.tensors for holding in suspect.holdings):
        return
    items = sum(member.items or 0 for member in suspect.members)
    plain = sum(holding.total_bytes for holding in suspect.holdings) < _NUMBER_BYTES * items
    if plain and _pace([part]) < _NUMBERS_COUNT_FROM * part.threshold:
        text = "gathers plain numbers, by {pace}. Those count from 16 times the threshold"
        yield Witness(text, _by_rate(part, _NUMBERS_COUNT_FROM), "small-growth")


def _slow(part: Part, counter: Counter) -> Witnesses:
    paced = part.rises > 1 or part.suspect is not None  # one rise may be a steep climb, begun late
    if paced and part.rate < part.threshold and not part.graphs:
        text = "grows by {pace}, which is under the {threshold} that counts as a leak"
        yield Witness(text, _by_rate(part, 1), "small-growth")


def _pace(parts: list[Part]) -> float:
    """Of those that have one. One rise has none, and resident size is too rough to add up."""
    return sum(part.rate for part in parts if part.rises > 1 and not part.space)


def _by_rate(part: Part, thresholds: int) -> int:
    """Twice what that rate would gain, as rates are fitted and a total may lie above."""
    return 2 * thresholds * part.threshold * (part.span + 1)


def _bounded(part: Part, counter: Counter) -> Witnesses:
    history, suspect = part.history, part.suspect
    if suspect is not None:
        edges, lead = history.run.lineage(suspect.lead.path), suspect.lead
        text = "is an optimizer's state, which has a limit"
        if any(edge.type == "torch.optim.lbfgs.LBFGS" for edge in edges):  # 100 steps by default
            yield Witness(text, max(GIB, 100 * part.bytes // max(1, lead.items or 1)))
        elif edges[-1].label == ".state" and edges[-2].type.startswith("torch.optim."):
            yield Witness(text, part.bytes * (lead.bound or 0))
        elif 0 < (full := _when_full(part)) <= min(GIB, part.bytes + _room(counter)):
            text = "is still filling, by {pace}. It will take {limit} when full"
            yield Witness(text, max(full, part.bytes), "bounded")
    elif part.source == sources.UNATTRIBUTED and part.device == "cpu":
        objects = history.reading("cpu.small_objects").gain_since(part.first_step)
        text = (
            "rose by {pace} as Python objects were made. Up to {limit} of those may wait for reuse "
            "or for the collector, so only a longer run would show a leak of them"
        )
        yield Witness(text, min(FREE_LIST_BYTES, _WITH_BUFFERS * objects), "free-lists")
        if any(host.process_group for host in history.hosts):
            text = (
                "grows by {pace}. Up to {limit} of that is put down to torch's bounded log of "
                "collectives; TORCH_FR_BUFFER_SIZE=0 turns the log off"
            )
            yield Witness(text, 8 * MIB, "bounded")  # a stack trace for each of the last 2,000


def _when_full(part: Part) -> int:
    suspect = part.suspect
    if suspect is None or part.graphs or part.rises < 2:
        return 0
    pins = suspect.lead.preallocated and suspect.kind.pins
    return 0 if pins else suspect.size_when_full(part.device) or 0


def _all_fit_when_full(parts: list[Part], counter: Counter) -> bool:
    return sum(max(0, _when_full(part) - part.bytes) for part in parts) <= _room(counter)


def _replaced(part: Part, counter: Counter) -> Witnesses:
    if part.suspect and part.suspect.lead.replaced:
        yield Witness("is replaced each time by a larger value, by {pace}", part.bytes, "replaced")


def _freed(part: Part, counter: Counter) -> Witnesses:
    suspect = part.suspect
    if suspect and suspect.lead.let_go and part.in_tail:
        # Graphs are no results, and a longer pass would run out of memory with them.
        limit = GIB if suspect.kind.by_design else 32 * MIB
        yield Witness("gathered {bytes} after the last step, and was let go", limit, "results")
    in_library = suspect and suspect.lead.path in part.history.library
    if counter and (in_library or part.source == sources.UNATTRIBUTED):
        text = "rose by {bytes} during one call into a library, which freed it as it returned"
        yield Witness(text, _freed_by_a_call(part, counter), "results")
    if suspect is None and part.history.overlapping:
        text = (
            "rose by {bytes}, while other threads' work came and went. A leak of up to {limit} in "
            "all could hide in that; a longer run would show it"
        )
        fallen = -sum(min(0, move.bytes) for move in part.moves)
        yield Witness(text, 2 * fallen + _last_in_flight(part, counter), "in-flight")


def _last_in_flight(part: Part, counter: Counter) -> int:
    """The last points cannot fall again. Their leaps may be what the counter often gave back."""
    if counter is None or part.source != sources.UNATTRIBUTED or not part.moves:
        return 0
    paces = [move.bytes / (move.until - move.since) for move in part.moves]
    steady = max(0, median_low(paces)) if part.shape == GROWING else 0
    leaps = sum(max(0, move.bytes - steady * (move.until - move.since)) for move in part.moves)
    return max(0, round(min(2 * leaps, 4 * counter.fall(times=1), 8 * MIB)))


def _freed_by_a_call(part: Part, counter: DeviceCounter) -> int:
    """Seconds also pass inside a call, such as one `generate`, which steps would count as one.

    It must have ended by itself, with all the user's variables still there.
    """
    history, end = part.history, part.history.run.last(End)
    if counted(history.run) != SECOND or end is None or end.cut_short or not history.in_steps:
        return 0
    last, after = history.in_steps - 1, history.snapshots[history.in_steps : history.in_steps + 1]
    variables = {*history.children[None]} - history.library
    if not after or not after[0].interlude or not variables.isdisjoint(after[0].gone):
        return 0
    left = after[0].interlude.counters.get(f"{part.device}.{counter.name}")
    began = counter.level(max(counter.warm_up, part.first_step))
    walks = history.walked[last + 1][part.device] - history.walked[last][part.device]
    stayed = part.bytes if left is None else max(0, left - walks - began)
    return part.bytes if 4 * stayed < part.bytes else 0


def _estimate(part: Part, counter: Counter) -> Witnesses:
    yield Witness("is within the error of the sizes that were estimated, {limit}", part.error)


def _allocator_cache(part: Part, counter: Counter) -> Witnesses:
    history, text = part.history, IS_FREE
    if part.source == sources.MALLOC_FREE and counter:
        # Each block in use can pin down about its own size.
        yield Witness(text, 256 * MIB + counter.level(counter.end))
    elif part.source == sources.RESERVE and counter:
        # torch gives it back before it runs out, unless it is in pieces.
        if 2 * counter.peak_gain(part.first_step - 1) > part.bytes:
            text = (
                "grew by {bytes} because each step needs more than the last, though it frees it "
                "again. Inputs may be getting larger"
            )
            yield Witness(text, part.bytes, "growing-peak")
        yield Witness(text, 64 * MIB if part.shape == GROWING else part.bytes)
    elif part.source == sources.MAPPED and part.shape != GROWING:
        pinned = history.reading("cpu.pinned").gain_since(part.first_step)
        yield Witness("is pinned blocks that torch keeps for reuse", pinned)


def _first_use(part: Part, counter: Counter) -> Witnesses:
    history = part.history
    if part.source in (sources.WORKER_OWN, sources.WORKER_COPIED):
        # A new worker copies some of its parent's pages at once, and a few for hundreds of steps.
        count = len(history.workers)
        each = WORKER_SETTLING if part.rate < 96 * KIB * count else 16 * MIB
        # Fast copying is no start if the dataset has the Python objects to explain it.
        objects = max((one.object_bytes for one in history.run.all(DatasetSuspect)), default=0)
        is_dataset = part.source == sources.WORKER_COPIED and objects * count >= part.bytes
        if each == WORKER_SETTLING or not is_dataset:
            yield Witness("is what new workers take to start, up to {limit}", each * count)
    elif part.source == sources.START and counter:
        yield from _at_start(part, counter)
    elif part.device == "cpu" and part.shape != GROWING:
        modules = (
            history.level("cpu.modules", move.until) - history.level("cpu.modules", move.since)
            for move in part.moves
        )
        rises = zip(part.moves, modules, strict=True)
        limit = sum(max(0, min(move.bytes, count * _MODULE_BYTES)) for move, count in rises)
        yield Witness("rose while modules were imported", limit)


def _at_start(part: Part, counter: DeviceCounter) -> Witnesses:
    """Where a process ends too soon to show that this has stopped, all of it needs a cause."""
    history, device, step = part.history, part.device, counter.warm_up
    if history.end - step >= FEWEST_RISES:
        yield Witness("did not grow after them", part.bytes)
        return
    yield Witness("is what a first call of a kernel takes", 32 * MIB)
    paths = history.holdings[history.index_at(step)] if history.steps else {}
    single = [p for p in paths if all(edge.label != ANY for edge in history.run.lineage(p))]
    yield Witness("is single values, made once", bytes_by_device(paths[p] for p in single)[device])
    if device != "cpu":
        yield Witness("is what the driver takes", part.bytes - counter.rise(counter.name, step))
        return
    yield Witness("came as modules were imported", counter.rise("modules", step) * _MODULE_BYTES)
    yield Witness("is pages that came into use", part.bytes - max(0, counter.rise("virtual", step)))
    yield Witness("is malloc's free blocks", counter.rise("malloc_free", step))
    if any(f"{other}.reserved" not in history.baseline for other in history.run.devices[:-1]):
        yield Witness("came as CUDA started", GIB)


def _once(part: Part, counter: Counter) -> Witnesses:
    """A few lumps in a part that stood level otherwise: a library, or a copy of the model."""
    if part.source in (sources.START, *sources.WORKERS):
        return
    few = part.rises < FEWEST_LUMPS
    if part.shape == GROWING and not (few and part.suspect is None):
        return
    if part.suspect is None and not _are_lumps(part):
        return
    lumpy = part.source not in (sources.PATH, sources.UNATTRIBUTED, sources.UNWALKED)
    lumpy |= part.suspect is None and counter is not None and not counter.precise
    if part.rises <= 1 and _is_one_value(part):
        text = "rose once, by {bytes}, too near the end to see it stay level"
        yield Witness(text, part.bytes, "one-off")
    elif (few and part.suspect is None) or (lumpy and (few or part.rate < part.threshold)):
        # On an H100, the first matmul takes 66 MiB outside torch's allocator, and the first SVD 98.
        limit = 256 * MIB if part.source == sources.OUTSIDE else 64 * MIB if lumpy else 8 * MIB
        text = "rose by {bytes} in a few unlike lumps, as at a first use"
        yield Witness(text, limit, "" if lumpy else "warm-up")


def _are_lumps(part: Part) -> bool:
    """Whether its rises are rare, and the last two are alike neither in size nor in pace."""
    rises = [move for move in part.moves if _STEPS_PER_LUMP * move.bytes > part.bytes > 0]
    if part.history.end < _STEPS_PER_LUMP * len(rises) or any(_climbs(part, m) for m in rises):
        return False
    if len(rises) < 2:
        return True
    sizes = [move.bytes for move in rises[-2:]]
    paces = [move.bytes / (move.until - move.since) for move in rises[-2:]]
    adjacent = rises[-2].until == rises[-1].since
    return max(sizes) >= _ALIKE * min(sizes) and not (adjacent and max(paces) < _ALIKE * min(paces))


def _climbs(part: Part, move: Move) -> bool:
    """Resident size is read at every step, so it shows a climb between two points of a series."""
    if part.device != "cpu" or move.until < part.history.run.steps:
        return False
    read = part.history.reading("cpu.rss")
    inside = read.low[bisect_left(read.steps, move.since) : bisect_right(read.steps, move.until)]
    rises = [a - b for a, b in pairwise(accumulate(inside[::-1], min)) if a > b]
    like_it = move.bytes / 4 < sum(rises) < 2 * move.bytes
    return like_it and len(rises) >= FEWEST_LUMPS and 2 * max(rises) < sum(rises)


def _is_one_value(part: Part) -> bool:
    if (suspect := part.suspect) is None or (lead := suspect.lead).items is None:
        return True
    if suspect.run.paths[lead.path].type not in _SEQUENCES and lead.is_new:
        return True
    return lead.entries < (_MANY_ENTRIES if lead.is_new else 2)


def _lumps_fit(parts: list[Part], counter: Counter) -> bool:
    history = parts[0].history
    before = history.walked[history.in_steps - 1][parts[0].device] if history.in_steps else 0
    return sum(part.bytes for part in parts if part.rises <= 1) <= max(256 * MIB, before)


REASONS = (
    Reason("ignored", EXEMPT, _ignored),
    Reason("reserved", EXEMPT, _reserved),
    Reason(
        "numbers",
        EXEMPT,
        _numbers,
        lambda parts, _: _pace(parts) < _NUMBERS_COUNT_FROM * parts[0].threshold,
    ),
    Reason("estimate", EXEMPT, _estimate),
    Reason(ALLOCATOR_CACHE, EXEMPT, _allocator_cache),
    Reason("first use", SETTLED, _first_use),
    Reason("bounded", EXEMPT, _bounded, _all_fit_when_full),
    Reason("freed", SETTLED, _freed),
    Reason("once", EXEMPT, _once, _lumps_fit),
    # Batches that are sorted by length grow by less.
    Reason("replaced", EXEMPT, _replaced, lambda parts, _: sum(p.bytes for p in parts) <= 16 * MIB),
    Reason("slow", EXEMPT, _slow, lambda parts, _: _pace(parts) < parts[0].threshold),
)
