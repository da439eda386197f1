"""The steps of a run: what they are called, and where its epochs end."""

from leakscope._model.records import Mark
from leakscope._model.run import Run


def unit_of(run: Run) -> str:
    return "call" if run.header.subject else "step"


def saw_epoch_end(run: Run, first_step: int) -> bool:
    """Whether an epoch ended, and the run went on, while something grew."""
    return any(m.kind == "epoch" and first_step <= m.step < run.steps for m in run.all(Mark))
