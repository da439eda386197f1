"""Live tensors as a flat list of groups, snapshot by snapshot."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from leakscope._model.records import Holding, Snapshot, Tensors
from leakscope._model.run import Run
from leakscope._render.wording import place

GRAPH_NODES = "graph nodes"
_FORMS = {
    "pinned": "pinned tensor",
    "foreign": "tensor on foreign memory",
    "array": "ndarray",
    "alias": "ndarray on a tensor",
}


class Group(NamedTuple):
    """What makes tensors alike. It is the same in every snapshot that has them."""

    name: str
    holder: str
    what: str
    device: str
    dtype: str = ""
    shape: tuple[int, ...] | None = None
    made_at: str = ""


Amounts = dict[Group, tuple[int, int]]  # how many, and their bytes


def _holder(run: Run, path: int) -> str:
    """The outermost container on the path, or else the variable that the path starts from."""
    edges = run.lineage(path)
    labels = [edge.label for edge in edges]
    if "[*]" in labels[1:]:
        return "".join(labels[: labels.index("[*]", 1)])
    return labels[0] if len(edges) > 1 else edges[0].where or labels[0]


def _what(tensors: Tensors) -> str:
    if tensors.saved_by:
        return f"saved by {tensors.saved_by}"
    return _FORMS.get(tensors.form, tensors.form) + (", shared memory" if tensors.shared else "")


def amounts(run: Run, holding: Holding) -> Amounts:
    """The tensors at one path and in the graph that they keep."""
    found: Amounts = {}
    if not holding.tensors and holding.graph is None:
        return found
    name, holder = run.spell(holding.path), _holder(run, holding.path)
    listed = [(name, tensors) for tensors in holding.tensors]
    if graph := holding.graph:
        listed += [(f"{name}.grad_fn", tensors) for tensors in graph.saved]
        made = place(graph.made_at) if graph.made_at else ""
        nodes = Group(f"{name}.grad_fn", holder, GRAPH_NODES, "cpu", made_at=made)
        found[nodes] = (graph.nodes, graph.host_bytes)
    for label, one in listed:
        made = place(one.made_at) if one.made_at else ""
        group = Group(label, holder, _what(one), one.device, one.dtype, one.shape, made)
        count, size = found.get(group, (0, 0))
        found[group] = (count + one.count, size + one.bytes)
    return found


def changes(run: Run, wanted: range | set[int]) -> Iterator[tuple[Snapshot, Amounts]]:
    """The snapshots numbered in `wanted`, each with the groups that differ from the one before.

    A group that vanished has the amount (0, 0).
    """
    known: dict[int, Amounts] = {}
    touched: set[int] = set()
    for number, (snapshot, holdings) in enumerate(run.snapshots()):
        touched.update(snapshot.gone, (holding.path for holding in snapshot.changed))
        if number not in wanted:
            continue
        vanished: Amounts = {}
        present: Amounts = {}
        for path in sorted(touched):
            old = known.pop(path, {})
            new = known[path] = amounts(run, holdings[path]) if path in holdings else {}
            vanished.update((group, (0, 0)) for group in old if group not in new)
            present.update(item for item in new.items() if old.get(item[0]) != item[1])
        touched.clear()
        yield snapshot, vanished | present


def _total(holdings: dict[int, Holding]) -> int:
    return sum(holding.total_bytes for holding in holdings.values())


def largest_holders(run: Run, most: int) -> list[tuple[tuple[str, str], int]]:
    """Holder and device, with their bytes at the last snapshot that had the loop's variables."""
    last: dict[int, Holding] = {}
    for snapshot, holdings in run.snapshots():
        if snapshot.interlude is None or _total(holdings) >= _total(last):
            last = dict(holdings)
    totals: Counter[tuple[str, str]] = Counter()
    for holding in last.values():
        for group, (_, size) in amounts(run, holding).items():
            is_variable = run.paths[holding.path].parent is None
            totals[run.spell(holding.path) if is_variable else group.holder, group.device] += size
    return (+totals).most_common(most)


def shape_text(group: Group) -> str:
    if group.shape is None:
        return "various" if group.dtype else ""
    return f"[{', '.join(map(str, group.shape))}]"
