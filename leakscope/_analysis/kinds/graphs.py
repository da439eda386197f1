"""Autograd graphs that stay alive: one with every entry, or one that gets longer."""

from leakscope._analysis.growth.kind import Case, Kind

_ATTACHED = "still attached to its graph"


def _advice(case: Case) -> str:
    if case.needs_gradient:
        return (
            "The program backpropagates through these values, so detaching them where they are "
            "stored would change training. Let them go once that backward pass has run: "
            + ("detach the state there." if case.single else "clear the container.")
        )
    if case.single and case.holder.endswith(".grad"):
        return (
            "Set each .grad to None after the step (zero_grad(set_to_none=True)), or use "
            "torch.autograd.grad: under create_graph=True a zeroed .grad still keeps its graph."
        )
    moment = f"carried into the next {case.unit}" if case.single else "stored"
    return (
        f"Call {case.call or '.detach()'} on the value before it is {moment}, or make it "
        f"under torch.no_grad(). Safe unless you backpropagate through it later. {case.leaves}"
    )


GROWING_GRAPH = Kind(
    name="growing-graph",
    matches=lambda held: held.single and held.chained and held.graph > held.buffers / 10,
    summary="one autograd graph gets longer with every {unit}",
    advice=_advice,
    culprit_note=_ATTACHED,
    graphs=True,
)
RETAINED_GRAPH = Kind(
    name="retained-graph",
    matches=lambda held: held.graph > 0 and held.graph >= held.used / 10,
    summary="{container} keeps an autograd graph with every entry",
    advice=_advice,
    culprit_note=_ATTACHED,
    graphs=True,
)
