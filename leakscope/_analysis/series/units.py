"""The steps of a run: what they are called, and where its epochs end."""

from leakscope._model.records import Mark
from leakscope._model.run import Run

REQUEST, SECOND = "request", "second"


def counted(run: Run) -> str:
    """What a step was, such as "optimizer step"."""
    signs = [mark.text for mark in run.all(Mark) if mark.kind == "steps"]
    return "call" if run.header.subject else signs[-1] if signs else "step"


def unit_of(run: Run) -> str:
    """The word for a step in a sentence."""
    return counted(run) if counted(run) in ("call", REQUEST, SECOND) else "step"


def saw_epoch_end(run: Run, first_step: int) -> bool:
    """Whether an epoch ended, and the run went on, while something grew."""
    return any(m.kind == "epoch" and first_step <= m.step < run.steps for m in run.all(Mark))
