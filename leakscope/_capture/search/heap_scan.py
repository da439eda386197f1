"""A search of the whole heap, for growth that the walk from the user's variables does not explain.

Every object is reached from some owner: the user's variables first, then each module, class and
running library function. Owners that grow between two searches become roots of the ordinary walk.
What no owner reaches is either garbage in a cycle or is held from C++.
"""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, compress, repeat, starmap
from operator import is_not, methodcaller
from typing import Any

from leakscope._capture.base.frames import read_locals
from leakscope._capture.base.torch_private import is_tensor_type
from leakscope._capture.walk.roots import Roots, Variables, loaded_modules
from leakscope._capture.walk.storages import Groups, Ledger

_USER = "<user>"
_MOST_ANCHORS = 12
_REFERENCE_BYTES = 64
_is_class = type.__subclasscheck__.__get__(type)


@dataclass
class Heap:
    """It holds the user's objects, so it must be dropped at once."""

    reached: set[int]
    ledger: Ledger
    unreached: list[Any] = field(default_factory=list)


def _tracked_objects() -> list[Any]:
    """All but tuples: holding one that another thread is still building would break that thread.

    The three stages run inside one C call, so no other thread gets a turn between them. The result
    contains itself, and must be cleared after use.
    """
    everything: list[Any] = []
    kept: list[Any] = []
    no_tuples = compress(everything, map(is_not, map(type, everything), repeat(tuple)))
    stages = (
        partial(everything.extend, chain.from_iterable(starmap(gc.get_objects, [()]))),
        partial(kept.extend, no_tuples),
        everything.clear,
    )
    list(map(methodcaller("__call__"), stages))
    return kept


class HeapScan:
    def __init__(self, roots: Roots, ours: Iterable[object]) -> None:
        self._roots = roots
        self._ours = set(map(id, ours))
        self._weights: dict[object, int] | None = None
        self.users_grew = 0

    def search(self, groups: list[Variables]) -> Heap:
        everything = _tracked_objects()
        try:
            return self._search(everything, groups)
        finally:
            everything.clear()

    def _search(self, everything: list[Any], groups: list[Variables]) -> Heap:
        classes = list(compress(everything, map(_is_class, map(type, everything))))
        modules = loaded_modules()
        heap = Heap({*self._ours, *self._roots.barrier, *map(id, classes)}, Ledger())
        heap.reached.update(map(id, list(sys.modules.values())))
        weights: dict[object, int] = {}
        owners: dict[object, Any] = {}
        own = [value for g in groups if not g.space.library for _, value in g.items]
        weights[_USER] = self._weigh(own, heap)
        for cls in classes:
            owners[id(cls)], weights[id(cls)] = cls, self._weigh(gc.get_referents(cls), heap)
        for name, namespace in modules:
            weights[name] = self._weigh(list(namespace.values()), heap)
        for frame in self._roots.library_frames():
            values = [value for _, value in read_locals(frame, own_thread=False)]
            key = id(frame.f_code)
            owners[key], weights[key] = (
                frame.f_code,
                weights.get(key, 0) + self._weigh(values, heap),
            )
        self._anchor(weights, owners)
        reached = heap.reached
        heap.unreached = [obj for obj in everything if id(obj) not in reached]
        return heap

    @staticmethod
    def _weigh(frontier: list[Any], heap: Heap) -> int:
        """Roughly the bytes that these objects reach and no earlier owner did."""
        reached, references = heap.reached, 0
        groups: Groups = {}
        while frontier:
            references += len(frontier)
            fresh = {id(obj): obj for obj in filter(gc.is_tracked, frontier)}
            frontier = [fresh[key] for key in fresh.keys() - reached]
            reached.update(fresh)
            for tensor in compress(frontier, map(is_tensor_type, map(type, frontier))):
                heap.ledger.charge(tensor, groups, _USER, 1.0)
            frontier = gc.get_referents(*frontier)
            # A dict or tuple that holds only ndarrays or numbers is not tracked, but can grow.
            references += sum(len(o) for o in frontier if type(o) is dict and not gc.is_tracked(o))
        return references * _REFERENCE_BYTES + round(sum(group[1] for group in groups.values()))

    def _anchor(self, weights: dict[object, int], owners: dict[object, Any]) -> None:
        before, self._weights = self._weights, {k: w for k, w in weights.items() if w}
        if before is None:
            return
        self.users_grew = weights.pop(_USER) - before.get(_USER, 0)
        gains = {key: weight - before[key] for key, weight in weights.items() if key in before}
        anchors = self._roots.anchors
        for key in sorted(gains, key=lambda key: -gains[key])[:_MOST_ANCHORS]:
            if gains[key] > 0 and not str(key).startswith(("leakscope", "linecache")):
                anchor = key if isinstance(key, str) else weakref.ref(owners[key])
                if not any(
                    anchor is known or (type(key) is str and key == known) for known in anchors
                ):
                    anchors.append(anchor)
