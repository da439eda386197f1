"""A snapshot: walk the objects, total what each path holds, and record what changed."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from types import FrameType
from typing import Any, cast

from msgspec.structs import replace

from leakscope._capture.base.sensor import LiveObjects, Recording
from leakscope._capture.base.threads import settle
from leakscope._capture.base.torch_private import is_tensor_type
from leakscope._capture.walk.graph_size import GraphMeter
from leakscope._capture.walk.growing_paths import GrowingPaths
from leakscope._capture.walk.inventory import own_parameters, parameters_of
from leakscope._capture.walk.node_ages import NodeAges
from leakscope._capture.walk.ownership import charge
from leakscope._capture.walk.path_tree import PathNode, PathTree, Tally
from leakscope._capture.walk.references import Layouts
from leakscope._capture.walk.roots import Roots
from leakscope._capture.walk.storages import summarise
from leakscope._capture.walk.walker import MOST_OBJECTS, Sighting, Walker
from leakscope._model.records import EXIT_HANDLERS, THREADS, UNCOUNTED, Holding, Snapshot
from leakscope._settings.options import Options

_MOST_REPEATS = 2
_NO_LIMIT = 2**15 - 1  # multiprocessing's stand-in for none is a semaphore's largest value


@dataclass
class Walked:
    """One snapshot's results. It holds the user's objects, so it must be dropped at once."""

    walker: Walker
    holdings: dict[int, Holding]
    walked_bytes: dict[str, int]  # by device: the most that its counter could count for them
    shared_bytes: int = 0


class Snapshotter:
    def __init__(self, recording: Recording, ages: NodeAges) -> None:
        self._recording = recording
        self.roots = Roots(recording.user_code)
        self.layouts = Layouts(recording.user_code)
        self._spare_weights: dict[int, int] = {}  # by the path of an optimizer's state
        self.thorough = False  # set once sampling is known to hide some growth
        self._tree = PathTree()
        self._graphs = GraphMeter(ages, recording.user_code)
        self._recorded: dict[int, Holding] = {}
        self.changes = GrowingPaths(recording.options.threshold)

    def restart(self) -> None:
        self._recorded, self.roots.home = {}, None
        self.changes.restart()

    def walk(self, frames: list[FrameType], own_thread: bool = True) -> Walked:
        settle()
        groups = self.roots.gather(frames, own_thread)
        if self.roots.withheld:
            self._recording.notice(
                "other-threads",
                "Another thread may resize an array in place, which fails while a snapshot holds "
                "that array. So some snapshots read no variables, and the counters had to judge.",
            )
        seen = set(self.roots.barrier)
        generosity = self._recording.options.budget / Options.budget
        budget = round(MOST_OBJECTS * max(0.25, generosity))
        number = self.changes.number
        walker = Walker(self._tree, self.layouts, seen, number, self.thorough, budget)
        walker.walk(groups)
        charge(walker, self._graphs, self._recording)
        _bound_optimizer_states(walker, self._spare_weights)
        _bound_queues(walker)
        found = Walked(walker, {}, defaultdict(int))
        for path, tally in walker.tallies.items():
            found.holdings[path.id] = _holding(tally)
        unread = [path.children[label] for path, label in walker.unread if label in path.children]
        for path in unread:  # they are taken to be as they were
            if path.id in self._recorded and path.id not in found.holdings:
                found.holdings[path.id] = self._recorded[path.id]
                unread += path.children.values()
        for holding in found.holdings.values():
            found.walked_bytes["cpu"] += holding.object_bytes * 3 // 2
            graph = holding.graph
            found.walked_bytes["cpu"] += 3 * graph.host_bytes if graph else 0
            for group in (*holding.tensors, *(graph.saved if graph else ())):
                if group.shared:
                    found.shared_bytes += group.bytes
                elif group.form not in UNCOUNTED:
                    found.walked_bytes[group.device] += group.bytes
        return found

    def record(self, found: Walked, moment: Snapshot) -> None:
        """`moment` has all but what the walk found."""
        changed = []
        for path in found.walker.tallies:
            holding = found.holdings[path.id]
            if self._recorded.get(path.id) != holding:
                self.declare(path)
                changed.append(holding)
        looked_for = () if self.roots.withheld else self._recorded
        gone = tuple(key for key in looked_for if key not in found.holdings)
        self._recorded = {**self._recorded, **{holding.path: holding for holding in changed}}
        for key in gone:
            del self._recorded[key]
        cut_short = found.walker.cut_short
        moment = replace(moment, changed=tuple(changed), gone=gone, cut_short=cut_short)
        self._recording.emit(moment)

    def declare(self, path: PathNode) -> None:
        if not path.recorded:
            if path.parent is not None:
                self.declare(path.parent)
            self._recording.append(path.record())
            path.recorded = True

    def live_objects(self, found: Walked, off_beat: bool) -> LiveObjects:
        walker = found.walker

        def named(sightings: list[Sighting]) -> list[tuple[str, Any]]:
            return [(tally.path.spell(), obj) for obj, tally, _ in sightings]

        inner = {tally.path for _, tally, _ in walker.modules}
        objects = LiveObjects(
            self._recording.step,
            modules=named([each for each in walker.modules if each[1].path.parent not in inner]),
            optimizers=named(walker.optimizers),
            loaders=named(walker.loaders),
            tensors=named([each for each in walker.buffers if is_tensor_type(type(each[0]))]),
            off_beat=off_beat,
        )
        for holding in found.holdings.values():
            saved = holding.graph.saved if holding.graph else ()
            for group in (*holding.tensors, *saved):
                if group.form != "array" and group.form not in UNCOUNTED:
                    live = objects.live_bytes.get(group.device, 0)
                    objects.live_bytes[group.device] = live + group.bytes
            for group in saved:
                key = group.device, group.dtype
                objects.saved_bytes[key] = objects.saved_bytes.get(key, 0) + group.bytes
        return objects


def _bound_optimizer_states(walker: Walker, spare: dict[int, int]) -> None:
    """An optimizer has state for at most its parameters, unless it keeps that of discarded ones.

    It may yet be given the weights that were `spare` from the start, as layers are unfrozen.
    """
    if not walker.optimizers:
        return
    weights = {id(each) for module, _, _ in walker.modules for each in own_parameters(module)}
    for optimizer, tally, _ in walker.optimizers:
        path = tally.path.children.get(".state")
        state = walker.tallies.get(path) if path else None
        if state is not None and (state.items or 0) <= len(own := parameters_of(optimizer)):
            others, key = len(weights.difference(map(id, own))), state.path.id
            spare[key] = min(others, spare.get(key, others))
            state.bound = len(own) + spare[key]


def _bound_queues(walker: Walker) -> None:
    """A queue's `maxsize` bounds the container inside it, which does not know that."""
    for each, tally, weight in walker.queues:
        layout = walker.layouts.of(type(each))
        limit_name, entries_name = layout.queue or ("", "")
        limit = layout.namespace(each).get(limit_name) if layout.namespace else None
        path = tally.path.children.get(f".{entries_name}")
        if path in walker.tallies and type(limit) is int and 0 < limit < _NO_LIMIT:
            entries = walker.tallies[path]
            entries.bound = (entries.bound or 0) + weight * limit


def _hides_bytes(tally: Tally) -> bool:
    """A thread has a stack. A function that is registered many times has arguments, unseen."""
    if tally.path.label == EXIT_HANDLERS and tally.path.parent is None:
        handlers = cast("list[object]", tally.objects[0])
        return len(handlers) - len(set(map(id, handlers))) > _MOST_REPEATS
    return tally.path.label == THREADS


def _holding(tally: Tally) -> Holding:
    path = tally.path
    items = tally.count if path.linked else tally.items
    return Holding(
        path=path.id,
        count=round(tally.count),
        object_bytes=round(tally.object_bytes),
        items=None if items is None else round(items),
        bound=None if tally.bound is None else round(tally.bound),
        tensors=summarise(tally.groups) if tally.groups else (),
        graph=tally.graph,
        sampled=tally.sampled,
        cut=tally.cut,
        linked=path.linked,
        opaque=tally.opaque or _hides_bytes(tally),
        shares_with=tally.shares_with,
    )
