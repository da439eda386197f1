"""What to change, in a sentence or two: when it is safe, and what growth will remain."""

from __future__ import annotations

from leakscope._analysis.growth.contents import GRAPH_KINDS
from leakscope._analysis.growth.grouping import Suspect
from leakscope._analysis.patch.remedy import Remedy
from leakscope._units import size

_BOUND_IT = "keep only what you need of each entry, empty it once it is used, or give it a limit"
_PLAIN = {
    "held-exception": (
        "Store str(error) or traceback.format_exc() instead of the exception, or call "
        "traceback.clear_frames(error.__traceback__) before you keep it."
    ),
    "hook-pileup": (
        "Register the hook once, outside the loop, or keep the handle that registering returns and "
        "call handle.remove() when you are done."
    ),
    "host-objects": f"Stop it from growing: {_BOUND_IT}, as with deque(maxlen=N).",
    "accumulated-tensors": (
        f"Stop it from growing: {_BOUND_IT}, as with deque(maxlen=N). Often a running sum or a "
        "number from .item() is enough."
    ),
}
CULPRIT_NOTES = {
    **dict.fromkeys(GRAPH_KINDS, "still attached to its graph"),
    **dict.fromkeys(("view-keeps-base", "numpy-alias"), "pins the whole of its base"),
    "shared-memory": "still in shared memory",
}


def fix(suspect: Suspect, remedy: Remedy, device: str, unit: str) -> str:
    kind, lead = suspect.kind, suspect.lead
    left = f"{size(remedy.left_per_step)}/{unit}"
    leaves = f"Leaves {left}: the entries." if remedy.left_per_step else "Leaves no growth."
    if not remedy.enough:
        leaves = f"That still leaves {left}, so also {_BOUND_IT}."
    if kind in GRAPH_KINDS and remedy.needs_gradient:
        return (
            "The program backpropagates through these values, so detaching them where they are "
            "stored would change training. Let them go once that backward pass has run: "
            + ("clear the container." if lead.items is not None else "detach the state there.")
        )
    if kind == "growing-graph" and suspect.holder().endswith(".grad"):
        return (
            "Set each .grad to None after the step (zero_grad(set_to_none=True)), or use "
            "torch.autograd.grad: under create_graph=True a zeroed .grad still keeps its graph."
        )
    if kind in GRAPH_KINDS:
        moment = "stored" if lead.items is not None else f"carried into the next {unit}"
        return (
            f"Call {remedy.call or '.detach()'} on the value before it is {moment}, or make it "
            f"under torch.no_grad(). Safe unless you backpropagate through it later. {leaves}"
        )
    if kind in ("view-keeps-base", "numpy-alias"):
        return (
            f"Store a copy, with {remedy.call or '.clone()'}, so that the rest can be freed. Safe "
            f"unless you rely on writing through the view. {leaves}"
        )
    if kind == "shared-memory":
        return (
            f"Store a copy, with {remedy.call or '.clone()'}, which frees the batch's shared "
            f"memory and its file descriptor. {leaves}"
        )
    if suspect.run.paths[lead.path].type.endswith("_lru_cache_wrapper"):
        return (
            "This cache never gets a hit that lets it stop growing: tensors and most objects are "
            "keyed by identity. Key it on plain values, or give it a small maxsize."
        )
    if lead.items is None and kind == "accumulated-tensors":
        return "Reduce each part as it comes (a sum, a count, a top-k) instead of joining them all."
    text = _PLAIN[kind]
    if device != "cpu" and kind == "accumulated-tensors":
        text += " If you need them all, .cpu() moves them to the host."
    if lead.has_graph and kind == "accumulated-tensors":
        text += " They also keep their autograd graphs, which .detach() would free."
    return text
