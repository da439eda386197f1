"""Plain tensors that pile up, or one that keeps getting larger."""

from leakscope._analysis.growth.kind import Case, Kind
from leakscope._analysis.kinds import objects

_OBJECT_BYTES = 1024  # a scalar's Python object outweighs its storage, and is a tensor all the same


def _advice(case: Case) -> str:
    if case.holder_type.endswith("_lru_cache_wrapper"):
        return objects.advice(case)
    if case.single:
        return (
            "Keep only the latest parts, or reduce each as it comes (a sum, a count, a top-k) "
            "instead of joining them all."
        )
    text = f"{objects.advice(case)} Often a running sum or a number from .item() is enough."
    if case.device != "cpu":
        text += " If you need them all, .cpu() moves them to the host."
    if case.has_graph:
        text += " They also keep their autograd graphs, which .detach() would free."
    return text


ACCUMULATED_TENSORS = Kind(
    name="accumulated-tensors",
    matches=lambda held: (
        held.tensors > held.arrays and held.objects < max(held.tensors, _OBJECT_BYTES * held.count)
    ),
    summary="{container} keeps gathering tensors",
    advice=_advice,
    by_design=True,
)
