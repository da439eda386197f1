"""Who pays for bytes that several paths reach.

They go to the first in this order: steady holders such as the model, entries of growing containers,
those entries' graphs, graphs carried from step to step, and last the loop's own variables, which
only ever hold the newest value.
"""

from __future__ import annotations

from collections import defaultdict

from leakscope._capture.base.racy_reads import is_leaf
from leakscope._capture.base.sensor import Recording
from leakscope._capture.base.torch_private import is_tensor_type
from leakscope._capture.walk.graph_size import Entries, GraphMeter
from leakscope._capture.walk.graph_walk import NodeWalker
from leakscope._capture.walk.path_tree import Tally
from leakscope._capture.walk.storages import BUSY, Ledger
from leakscope._capture.walk.walker import Sighting, Walker
from leakscope._model.records import ANY


def charge(walker: Walker, meter: GraphMeter, recording: Recording) -> None:
    ledger = Ledger()
    steady: list[Sighting] = []
    entries: list[Sighting] = []
    variables: list[Sighting] = []
    graphs: defaultdict[Tally, Entries] = defaultdict(list)
    for sighting in walker.buffers:
        obj, tally, weight = sighting
        passing = _is_variable(tally) and not tally.place.own_rises
        (entries if tally.under_growth else variables if passing else steady).append(sighting)
        if is_tensor_type(type(obj)) and not is_leaf(obj):
            graphs[tally].append((obj, weight))
    steady.sort(key=lambda sighting: sighting[2] > 1)
    entries.sort(key=lambda sighting: sighting[1].place.id)

    def pay(sightings: list[Sighting]) -> None:
        for obj, tally, weight in sightings:
            payer = ledger.charge(obj, tally.groups, tally, weight)
            tally.opaque |= payer is BUSY
            if isinstance(payer, Tally) and payer is not tally and payer.under_growth:
                tally.shares_with = payer.place.id if tally.under_growth else None

    pay(steady)
    pay(entries)
    meter.begin(recording.step)
    nodes = NodeWalker(meter.ages, ledger, walker.seen)
    containers = sorted((tally for tally in graphs if tally.under_growth), key=_precedence)
    for tally in containers:
        meter.measure(nodes, tally, graphs.pop(tally))
    # Of the places that later steps build upon, the newest has the others behind it.
    carriers = sorted((t for t in graphs if meter.carries_chain(t.place)), key=_precedence)
    carriers.sort(key=lambda tally: (-meter.newest(graphs[tally]), not tally.place.feeds_itself))
    for tally in carriers:
        meter.measure(nodes, tally, graphs[tally])
    pay(variables)
    for tally in sorted(graphs.keys() - carriers, key=_precedence):
        meter.measure(nodes, tally, graphs[tally])
    meter.mark_tips(graphs)
    if meter.resting:
        recording.notice(
            "graphs-estimated",
            "An autograd graph grew too deep to keep looking at safely, so from then on the "
            "sizes of graphs are extrapolated.",
        )
    if walker.unread_grads or meter.unread or BUSY in ledger.skipped:
        recording.notice(
            "other-threads",
            "Other threads were at work during some snapshots, so gradients and what graphs save "
            "were not read then. Growth in them is sized by the counters.",
        )
    for kind in sorted(ledger.skipped - {BUSY}):
        text = f"Tensors of the kind '{kind}' show no storage, so their bytes are not counted."
        recording.notice("not-counted", text)


def _is_variable(tally: Tally) -> bool:
    return tally.place.parent is None


def _precedence(tally: Tally) -> tuple[bool, bool, int]:
    """An attribute outlasts the variables and lists that a step points at the same graph."""
    place = tally.place
    many = any(above.label == ANY for above in place.lineage())
    return not place.label.startswith("."), not many, place.id
