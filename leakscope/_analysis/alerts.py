"""Whether a finding is sure enough to interrupt a running job's output with."""

from __future__ import annotations

from leakscope._analysis.series.units import saw_epoch_end
from leakscope._model.results import Diagnosis, Finding
from leakscope._model.run import Run

_GATHERED_BY_DESIGN = ("accumulated-tensors", "host-objects")
_SETTLED_STEPS = 50
_UNKNOWN_EPOCH = 4  # times the steps so far


def worth_announcing(
    run: Run, diagnosis: Diagnosis, epoch_steps_left: int | None
) -> Finding | None:
    """Plain values are often gathered for an epoch, so they wait for its end unless it cannot come.

    `epoch_steps_left` is 0 where the loop has no epochs, and None where their length is unknown.
    """
    horizon = _UNKNOWN_EPOCH * run.steps if epoch_steps_left is None else epoch_steps_left
    for finding in diagnosis.findings:
        soon = finding.steps_left is not None and finding.steps_left < _UNKNOWN_EPOCH * run.steps
        if finding.holder is None and run.steps < _SETTLED_STEPS and not soon:
            continue  # with no holder to show, it may yet be a library's cache warming up
        if (
            finding.kind not in _GATHERED_BY_DESIGN
            or epoch_steps_left == 0
            or saw_epoch_end(run, finding.first_step)
            or (finding.steps_left is not None and finding.steps_left < horizon)
        ):
            return finding
    return None
