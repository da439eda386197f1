"""Containers that gain a whole model at a time, as in a sweep over folds or trials.

Three such entries are a rhythm already, if each came with a new optimizer. They are sized one by
one, as a line fitted to so few lumps is far off.
"""

from __future__ import annotations

from typing import NamedTuple

from leakscope._model.records import MODEL, Holding, Mark, Path
from leakscope._model.run import Run

_FEWEST_MODELS = 3


class Repetition(NamedTuple):
    bytes: float  # that stay from each
    steps: float


def model_in(run: Run, container: int, holdings: list[Holding]) -> Path | None:
    """The outermost model in a container's entries, if those are mostly models and their gear."""
    depth, total = len(run.lineage(container)), 0
    models: dict[Path, int] = {}
    for holding in holdings:
        total += holding.total_bytes
        edges = run.lineage(holding.path)[depth:]
        if model := next((edge for edge in edges if edge.role == MODEL), None):
            models[model] = models.get(model, 0) + holding.total_bytes
    # Adam's state is twice the size of the weights.
    return max(models, key=models.__getitem__) if 4 * sum(models.values()) > total else None


def repetition_of(run: Run, holdings: list[Holding], entries: int) -> Repetition | None:
    """`holdings` are those of a container that has gained `entries`, its own first."""
    ends = [mark.step for mark in run.all(Mark) if mark.kind == "repetition"]
    if entries < _FEWEST_MODELS or len(ends) < _FEWEST_MODELS - 1 or not holdings:
        return None
    steps, model = ends[-1] / len(ends), model_in(run, holdings[0].path, holdings)
    if model is None or holdings[0].count > 1 or not 0.5 < entries * steps / run.steps < 1.5:
        return None
    # The newest model may be charged to a variable, and then is not counted here either.
    count = next((holding.count for holding in holdings if holding.path == model.id), 0)
    total = sum(holding.total_bytes for holding in holdings)
    return Repetition(total / min(count or entries, entries), steps)
