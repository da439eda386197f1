"""When a running job is told of a finding. The findings are the verdict's own."""

from __future__ import annotations

from itertools import groupby, pairwise

from leakscope._analysis.kinds import KINDS
from leakscope._analysis.kinds.graphs import GROWING_GRAPH
from leakscope._analysis.series.units import REQUEST, SECOND, counted, saw_epoch_end
from leakscope._model.records import Snapshot
from leakscope._model.results import Diagnosis, Finding
from leakscope._model.run import Run

_KINDS = {kind.name: kind for kind in KINDS}
_SETTLED_STEPS = 50
_FEWEST_RISES = 7  # programs keep their best three or five of something
_LONGEST_PASS_SECONDS = 10
_FILLING_SECONDS = 60
_SMALL_SHARE = 100  # times the steps so far: it has taken a hundredth of the free memory
_SOON = 4  # times the steps so far, which is also the guess for an epoch of unknown length


def worth_announcing(
    run: Run, diagnosis: Diagnosis, epoch_steps_left: int | None
) -> Finding | None:
    """Growth that the program may yet let go waits, unless memory would run out first.

    `epoch_steps_left` is 0 where the loop has no epochs, and None where their length is unknown.
    """
    for finding in diagnosis.findings:
        kind, horizon = _KINDS.get(finding.kind), _SOON * run.steps
        if counted(run) == SECOND:
            waits = True  # the program may only be loading its data
        elif _may_be_one_pass(run, finding):
            waits = True
        elif finding.stopped or finding.first_step >= run.steps:
            waits = True  # a validation may let go of what it gathers when it ends
        elif finding.holder is None or kind is None:
            waits = finding.holder is None and run.steps < _SETTLED_STEPS  # a cache warming up?
        elif kind.graphs:  # the passes may be the layers or time steps before one backward pass
            waits = counted(run) == "forward pass" and kind is GROWING_GRAPH
        else:  # plain values are often gathered for an epoch
            waits = (
                kind.by_design
                and epoch_steps_left != 0
                and not saw_epoch_end(run, finding.first_step)
            )
            waits |= kind.by_design and _rises(finding) < _FEWEST_RISES
            horizon = epoch_steps_left or horizon
        if not waits and not (kind and kind.graphs) and _may_be_filling(run, finding):
            waits, horizon = True, _SMALL_SHARE * run.steps
        if not waits or (finding.steps_left is not None and finding.steps_left < horizon):
            return finding
    return None


def _rises(finding: Finding) -> int:
    """After a single pause the count begins again: a cache may fill once for each task."""
    rose = (after > before for (_, before), (_, after) in pairwise(finding.curve))
    spells = [len(list(spell)) for rising, spell in groupby(rose) if rising]
    return spells[1] if len(spells) == 2 else sum(spells)


def _may_be_one_pass(run: Run, finding: Finding) -> bool:
    """Another thread keeps its own time: one forward pass there can span many of the steps."""
    if counted(run) == REQUEST or not any(each.other_threads for each in run.all(Snapshot)):
        return False
    return _seconds(run, finding) < _LONGEST_PASS_SECONDS


def _may_be_filling(run: Run, finding: Finding) -> bool:
    """A queue, a cache or a shuffle buffer looks like a leak until it is full."""
    if run.header.attached:  # it has had its time
        return False
    return _seconds(run, finding) < _FILLING_SECONDS and not saw_epoch_end(run, finding.first_step)


def _seconds(run: Run, finding: Finding) -> float:
    times = [row.seconds for row in run.rows if row.step >= finding.first_step]
    return times[-1] - times[0] if times else 0.0
