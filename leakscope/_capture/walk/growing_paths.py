"""What has grown since the last snapshot: it steers the next walk, and names the suspects."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from leakscope._capture.walk.path_tree import PathNode, Tally
from leakscope._model.records import Holding

_MOST_SUSPECTS = 32
_FOLD_AFTER = 3  # snapshots at which a dict or tuple was longer than before


class Suspects(NamedTuple):
    places: list[PathNode]
    uncertain: bool  # one of them may hold more than the walk can see


class GrowingPaths:
    def __init__(self, threshold: int) -> None:
        self._threshold = threshold
        self._known: set[PathNode] = set()
        self.number = self._first = 0  # of the next snapshot, and of the first since a restart
        self._step = 0

    def restart(self) -> None:
        self._first, self._step = self.number, 0

    def compare(
        self, step: int, tallies: dict[PathNode, Tally], holdings: dict[int, Holding]
    ) -> Suspects:
        least = self._threshold * max(1, step - self._step) / 4
        totals: defaultdict[PathNode | None, int] = defaultdict(int)
        met: defaultdict[PathNode | None, int] = defaultdict(int)
        heavy: set[PathNode | None] = set()  # with tensors or graphs somewhere below
        unclear: set[PathNode | None] = set()
        gains: dict[PathNode, int] = {}
        for place in sorted(tallies, key=lambda place: -place.depth):
            tally, holding = tallies[place], holdings[place.id]
            own = holding.total_bytes
            totals[place] += own
            met[place] += tally.met
            totals[place.parent] += totals[place]
            met[place.parent] += met[place]
            if holding.tensors or holding.opaque or place in heavy:
                heavy.update((place, place.parent))
            if _may_hide_bytes(holding) or place in unclear:
                unclear.update((place, place.parent))
            lengthened = self.number > self._first and (holding.items or 0) > place.items
            gain = totals[place] - place.total
            place.own_rises = (
                place.own_rises + 1 if own > place.own and self.number > self._first else 0
            )
            if lengthened:
                place.grew_at = self.number
                place.lengthenings += tally.longest > place.longest
                place.folded |= place.lengthenings >= _FOLD_AFTER and tally.keyed
                hooks = place.role == "hooks"
                if gain >= least or hooks or (place in heavy and place.lengthenings > 1):
                    gains[place] = gain
            elif place.own_rises:
                chained = holding.graph is not None and holding.graph.chained
                if chained or (place.own_rises > 1 and own - place.own >= least):
                    gains[place] = own - place.own
            if tally.looked_at:
                place.cost = max(1.0, met[place] / tally.looked_at)
            place.items, place.longest = holding.items or 0, tally.longest
            place.own, place.total = own, totals[place]
        for place in self._known.difference(tallies):
            place.items = place.longest = place.own = place.total = place.own_rises = 0
        self._known = set(tallies)
        topmost = [p for p in gains if not any(above in gains for above in p.lineage()[:-1])]
        suspects = sorted(topmost, key=lambda place: -gains[place])[:_MOST_SUSPECTS]
        self.number += 1
        self._step = step
        return Suspects(suspects, any(place in unclear for place in suspects))


def _may_hide_bytes(holding: Holding) -> bool:
    foreign = any(group.form == "foreign" for group in holding.tensors)
    return foreign or holding.opaque or (holding.graph is not None and holding.graph.opaque)
