"""A suspect's evidence in words: what it is, what each entry keeps, and the chain to the bytes."""

from __future__ import annotations

import re

from leakscope._analysis.growth.contents import contents
from leakscope._analysis.growth.grouping import Suspect
from leakscope._analysis.growth.paths import Growth
from leakscope._analysis.kinds.graphs import GROWING_GRAPH
from leakscope._analysis.kinds.objects import HOST_OBJECTS
from leakscope._analysis.series.snapshots import graph_bytes
from leakscope._model.base import Location
from leakscope._model.records import OUTSIDE, POOL, UNSIZED, Graph, Holding, Tensors
from leakscope._model.results import Link
from leakscope._model.units import plural, size

_CONTAINERS = {"_lru_cache_wrapper": "cache", "cycle": "cycle", "OrderedDict": "dict"}


def _container(suspect: Suspect) -> str:
    lead = suspect.lead
    if lead.holdings and lead.holdings[0].linked:
        return "linked structure"
    name = suspect.run.paths[lead.path].type.rpartition(".")[2]
    return _CONTAINERS.get(name, name)


def _enlarged(suspect: Suspect) -> int:
    """How many values get larger, as each layer's does in a model's cache."""
    return sum(h.count for each in suspect.members if each.items is None for h in each.holdings)


def summary(suspect: Suspect, unit: str) -> str:
    if suspect.lead.items is None and suspect.kind is not GROWING_GRAPH:
        thing = "object" if suspect.kind is HOST_OBJECTS else "tensor"
        count = _enlarged(suspect)
        subject = f"{plural(count, thing)} get" if count > 1 else f"one {thing} gets"
        return f"{subject} larger with every {unit}"
    container = _container(suspect)
    article = "an" if re.match("[aeiou]|nd", container, re.IGNORECASE) else "a"
    return suspect.kind.summary.format(container=f"{article} {container}", unit=unit)


def whereabouts(suspect: Suspect) -> str:
    root = suspect.run.lineage(suspect.lead.path)[0]
    return f"{root.label} is {root.where}"


def holder_detail(suspect: Suspect, unit: str, named: bool = True) -> str:
    lead, root = suspect.lead, suspect.run.lineage(suspect.lead.path)[0]
    where = whereabouts(suspect) if named else root.where
    if lead.items is None:
        return root.where if root.id == lead.path else where
    if lead.stopped:
        return f"{_container(suspect)} of {lead.items:,}; {where}"
    pace = lead.items_per_step
    gain = f"+{pace:,.0f} per {unit}" if pace > 9.5 else f"+{round(pace, 1):g} per {unit}"
    if 0 < pace < 0.75:
        gain = f"+1 every {round(1 / pace, 1):g} {unit}s"
    items = lead.items + round(pace * max(0, suspect.run.steps - lead.steps[-1]))
    items = min(items, lead.bound or items)
    bound = f" (at most {lead.bound:,})" if lead.bound else ""
    return f"{_container(suspect)} of {items:,}{bound}, {gain}; {where}"


def looks(group: Tensors) -> str:
    if group.form in (POOL, UNSIZED):
        return "private pool" if group.form == POOL else "GPU array"
    shape = "of several shapes" if group.shape is None else ", ".join(map(str, group.shape))
    return f"{group.dtype} {shape}" if group.shape is None else f"{group.dtype}[{shape}]"


def _operation(node_type: str) -> str:
    return re.sub(r"Backward\d*$", "", node_type)


def _place(at: Location) -> str:
    return f"{at.file}:{at.line} in {at.function}"


def heaviest(suspect: Suspect) -> Holding | None:
    graphs = suspect.kind.graphs
    return max(
        suspect.lead.holdings,
        key=lambda h: graph_bytes(h) if graphs else sum(group.bytes for group in h.tensors),
        default=None,
    )


def _graph_keeps(graph: Graph, entries: float, device: str) -> str:
    saved = [group for group in graph.saved if group.device == device] or list(graph.saved)
    total = sum(group.bytes for group in saved) / entries
    nodes = plural(max(1, round(graph.nodes / entries)), "graph node")
    if total < graph.host_bytes / entries / 4:
        if graph.opaque:
            return f"{nodes}, some of which do not show what they save"
        return (
            f"{nodes}, about {size(graph.host_bytes / entries)} of host memory, and no activations"
        )
    top = max(saved, key=lambda group: (group.shape is not None, group.bytes))
    count = max(1, round(top.count / entries))
    largest = f"{count} x {looks(top)}" + (
        f" for {_operation(top.saved_by)}" if top.saved_by else ""
    )
    made = f", made at {_place(top.made_at)}" if top.made_at else ""
    where = f" on {device}" if device != "cpu" else ""
    return f"{nodes} that still save {size(total)}{where} for backward; largest: {largest}{made}"


def keeps(suspect: Suspect, device: str, unit: str) -> str:
    lead, holding = suspect.lead, heaviest(suspect)
    if holding is None:
        return ""
    group = max(holding.tensors, key=lambda group: group.bytes, default=None)
    if suspect.kind is GROWING_GRAPH and holding.graph is not None:
        age = max(1, lead.steps[-1] - lead.first_step + 1)
        return f"per {unit}, " + _graph_keeps(holding.graph, age, device)
    entry = f"{size(lead.sizes[-1][device] / max(1, lead.items or 1))}"
    if group is not None and group.form in (POOL, UNSIZED):
        what = "a private pool with its tensors" if group.form == POOL else "GPU memory"
        return f"{'per entry' if lead.items else 'now'}, {entry}: {what}"
    if group is None or suspect.kind.stops_at_entry:
        if lead.items is None:
            return f"one object, now {entry}"
        inside = f"; largest part: {looks(group)}" if group and group.bytes else ""
        return f"per entry, {entry}{inside}"
    count = max(1, group.count)
    noun = {"array": "ndarray", "alias": "ndarray", OUTSIDE: "array"}.get(group.form, "tensor")
    elsewhere = f" on {group.device}" if group.device != device else ""
    value = f"one {looks(group)} {noun}{elsewhere} ({size(group.used_bytes / count)})"
    if group.shape is None:
        mean = size(group.used_bytes / count)
        value = f"one {group.dtype} {noun}{elsewhere} (of several shapes, {mean} on average)"
    if lead.items is None:
        count = _enlarged(suspect)
        subject = f"{plural(count, noun)}; one is" if count > 1 else f"one {noun},"
        return f"{subject} now {looks(group)}"
    if suspect.kind.graphs and holding.graph is not None:
        graph = _graph_keeps(
            holding.graph, sum(each.count for each in holding.tensors) or 1, device
        )
        return f"per entry, {value} whose grad_fn holds {graph}"
    if suspect.kind.pins or group.bytes > 2 * group.used_bytes > 0:
        pinned = entry if lead.from_counter else size(group.bytes / count)
        return (
            f"each {noun}, {looks(group)}, keeps {pinned} to use {size(group.used_bytes / count)}"
        )
    if len(lead.holdings) > 2:
        return f"per entry, {entry} in all; largest part: {value}"
    return f"per entry, {value}"


def made_at(suspect: Suspect) -> Location | None:
    holding, store = heaviest(suspect), suspect.lead.store
    graph = holding and holding.graph
    return (graph and graph.made_at) or (store and store.made_at) or None


def basis(suspect: Suspect) -> str:
    lead: Growth = suspect.lead
    how = "estimated from samples" if lead.estimated else "measured"
    found = f"holder and bytes {how} in {plural(len(lead.steps) - lead.onset, 'snapshot')}"
    if lead.from_counter and (lead.hides_bytes or lead.assumed_start):
        found = (
            f"holder seen in {plural(len(lead.steps) - lead.onset, 'snapshot')}, bytes by counter"
        )
    line = (
        "unknown" if not lead.store else "observed" if lead.store.observed else "read from source"
    )
    return f"{found}; storing line {line}"


def chain(suspect: Suspect, device: str) -> tuple[Link, ...]:
    lead, holding = suspect.lead, heaviest(suspect)
    root = suspect.run.lineage(lead.path)[0]
    links = [Link("variable", root.label, root.where)]
    if lead.items is not None:
        detail = f"{_container(suspect)} of {lead.items:,}"
        links.append(
            Link("container", suspect.run.spell(lead.path), detail, lead.sizes[-1][device])
        )
    if holding is None or (not contents([holding]).buffers and holding.graph is None):
        return tuple(links)
    for group in sorted(holding.tensors, key=lambda group: -group.bytes)[:1]:
        detail = f"{group.count:,} x {looks(group)} on {group.device}"
        links.append(Link("tensor", suspect.run.spell(holding.path), detail, group.bytes))
    if (graph := holding.graph) is not None:
        links.append(Link("graph", graph.top, plural(graph.nodes, "node"), graph.host_bytes))
        for group in sorted(graph.saved, key=lambda group: -group.bytes)[:3]:
            detail = f"{group.count:,} x {looks(group)} on {group.device}"
            name = _operation(group.saved_by) or "others"
            links.append(Link("saved", f"saved for {name}", detail, group.bytes))
    return tuple(links)
