"""What kind of leak a growing path is, judged by what it holds."""

from __future__ import annotations

from dataclasses import dataclass

from leakscope._analysis.growth.paths import Growth
from leakscope._model.records import Holding, Tensors
from leakscope._model.run import Run

GRAPH_KINDS = ("retained-graph", "growing-graph")


@dataclass(frozen=True)
class Contents:
    """The bytes under a path, by what they are."""

    tensors: int  # storages of tensors, and of ndarrays made from tensors
    used: int  # the part of all storages and arrays that the kept values cover
    arrays: int
    objects: int
    graph: int
    shared: int
    aliased: int  # a tensor's storage under an ndarray, or the reverse

    @property
    def buffers(self) -> int:
        return self.tensors + self.arrays


def graph_bytes(holding: Holding) -> int:
    graph = holding.graph
    return graph.host_bytes + sum(group.bytes for group in graph.saved) if graph else 0


def contents(holdings: list[Holding]) -> Contents:
    groups: list[Tensors] = [group for holding in holdings for group in holding.tensors]
    return Contents(
        tensors=sum(group.bytes for group in groups if group.form != "array"),
        used=sum(group.used_bytes for group in groups),
        arrays=sum(group.bytes for group in groups if group.form == "array"),
        objects=sum(holding.object_bytes for holding in holdings),
        graph=sum(map(graph_bytes, holdings)),
        shared=sum(group.bytes for group in groups if group.shared),
        aliased=sum(group.bytes for group in groups if group.form in ("alias", "foreign")),
    )


def kind_of(run: Run, growth: Growth) -> str:
    held = contents(growth.holdings)
    roles = {run.paths[holding.path].role for holding in growth.holdings}
    if any(edge.role == "hooks" for edge in run.lineage(growth.path)):
        return "hook-pileup"
    if "exception" in roles and _under_exception(run, growth) * 2 > _total(growth):
        return "held-exception"
    chained = any(holding.graph and holding.graph.chained for holding in growth.holdings)
    if growth.items is None and chained and held.graph > held.buffers / 10:
        return "growing-graph"
    if held.graph and (held.graph >= held.used / 10 or not held.used):
        return "retained-graph"
    if held.shared * 2 > held.buffers:
        return "shared-memory"
    unseen = growth.sizes[-1]["cpu"] - _total(growth) if growth.from_counter else 0
    if held.aliased * 2 > held.buffers and held.buffers + unseen > 2 * held.used + held.objects:
        return "numpy-alias"
    if held.buffers > 2 * held.used + held.objects:
        return "view-keeps-base"
    count = sum(group.count for holding in growth.holdings for group in holding.tensors)
    # A scalar tensor's Python object outweighs its storage, and is a tensor all the same.
    mostly_tensors = held.tensors > held.objects or held.objects < 1024 * count
    return (
        "accumulated-tensors" if held.tensors > held.arrays and mostly_tensors else "host-objects"
    )


def _total(growth: Growth) -> int:
    return sum(holding.total_bytes for holding in growth.holdings)


def _under_exception(run: Run, growth: Growth) -> int:
    return sum(
        holding.total_bytes
        for holding in growth.holdings
        if any(edge.role == "exception" for edge in run.lineage(holding.path))
    )
