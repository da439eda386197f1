"""One trial: the runs that it takes to judge the program with some edits."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from leakscope import _trend
from leakscope._fit.setup import Edits, Setup
from leakscope._fit.varying import Varied
from leakscope._model.base import Location
from leakscope._model.errors import LeakscopeError
from leakscope._model.failures import OutOfMemory
from leakscope._model.fit import (
    CANNOT_TELL,
    DOES_NOT_FIT,
    FITS,
    MEASURED,
    PREDICTED,
    Trial,
    room_in,
)
from leakscope._model.peaks import Peak
from leakscope._model.units import plural, size
from leakscope._rerun.config import Task
from leakscope._rerun.outcome import Outcome
from leakscope._rerun.runs import Reruns, Start
from leakscope._settings.options import FEWEST_STEPS

MOST_RUNS = 30
_RUNS_OF_A_TRIAL = 4  # at most
_FIRST_RUN_SECONDS = 1800  # unless `--steps` says how long
_SLOWER, _GRACE_SECONDS = 10, 600  # how much longer than the first a later run may take
_AGREE = 0.01  # how far apart the peaks may lie that opposite guesses give


class Trials:
    def __init__(
        self,
        task: Task,
        memory: int | None,
        varied: Varied | None,
        start: Start,
        tell: Callable[[str], None],
    ) -> None:
        self.memory, self.varied, self.runs = memory, varied, 0
        self.done: list[Trial] = []
        self._task, self._tell, self._reruns = task, tell, Reruns(task, start, tell)
        self._limit = math.inf if task.steps else _FIRST_RUN_SECONDS
        self._method: str | None = None
        self._card = 0  # the size of the one that is there
        self._guesses_matter: bool | None = None
        self.outcome: Outcome  # the latest, of a trial's runs the one that gave its peak

    @property
    def runs_left(self) -> bool:
        return self.runs + _RUNS_OF_A_TRIAL <= MOST_RUNS

    def judge(self, edits: Edits, steps: int | None = None, needs_peak: bool = True) -> Trial:
        """With `steps`, it is a quick look whose "fits" is yet to be confirmed."""
        trial = self._run(Setup(edits, self.memory, self._method), steps)
        assert self.memory is not None
        if trial.method == MEASURED and trial.verdict == DOES_NOT_FIT and not trial.peak:
            if self.memory > self._card:  # that was a smaller card
                trial = self._run(Setup(edits, self.memory, PREDICTED), steps)
            elif needs_peak and not trial.leak:
                trial = self._with_peak(trial, edits)
        self.done.append(trial)
        return trial

    def _with_peak(self, short: Trial, edits: Edits) -> Trial:
        """A run that memory cut short has not shown what the program needs."""
        assert self.memory is not None
        roomier = [Setup(edits, None, MEASURED)] * (self._card > self.memory)
        for setup in (*roomier, Setup(edits, self.memory, PREDICTED)):
            if (trial := self._run(setup, None)).peak:
                reason = trial.reason if trial.verdict == DOES_NOT_FIT else short.reason
                if trial.peak.bytes > self.memory and not trial.leak:
                    reason = _NO_ROOM
                return replace(trial, verdict=DOES_NOT_FIT, reason=reason)
        return replace(short, reason=f"{short.reason} Its whole peak is unknown. {trial.reason}")

    def _run(self, setup: Setup, steps: int | None) -> Trial:
        outcome = self._rerun(setup, steps)
        trial = self._read(outcome, setup, quick=steps is not None)
        guesses = outcome.facts["guess"]
        if guesses and trial.peak and self._guesses_matter is None:
            other = _peak_of(self._rerun(replace(setup, guess_high=False), steps))
            apart = abs((other.bytes if other else 0) - trial.peak.bytes)
            self._guesses_matter = apart > _AGREE * trial.peak.bytes
        if guesses and self._guesses_matter:
            selecting = (each for each in guesses if each[1].startswith("selects"))
            reason = (
                f"{_did(next(selecting, guesses[0]))} on the card. A prediction has no values, "
                f"and the peak depends on them. {_ON_A_CARD}"
            )
            trial = replace(trial, verdict=CANNOT_TELL, peak=None, reason=reason)
        self.outcome = outcome
        return trial

    def _rerun(self, setup: Setup, steps: int | None) -> Outcome:
        edits, task, sources = setup.edits, self._task, dict[str, bytes]()
        changes = [*edits.kinds]
        if self.varied and edits.value is not None:
            words, sources = self.varied.at(edits.value)
            task = replace(task, words=words)
            changes.insert(0, f"{self.varied.name} {edits.value}")
        changes += ["other guesses"] * (not setup.guess_high)
        self.runs += 1
        how = f", {setup.method}" if setup.method else ""
        self._tell(
            f"Run {self.runs} of at most {MOST_RUNS}: {', '.join(changes) or 'as it is'}{how}"
        )
        self._reruns.task = replace(task, setup=setup, steps=steps or task.steps or FEWEST_STEPS)
        outcome = self._reruns.run(self._limit, sources)
        self._limit = min(self._limit, _SLOWER * outcome.seconds + _GRACE_SECONDS)
        self._method = self._method or next(iter(outcome.facts["method"]), None)
        self._card = self._card or min(outcome.facts["card"], default=0)
        if self.memory is None and self._method == PREDICTED:
            raise LeakscopeError("torch finds no card here. Give one's size, as in --memory 16GiB")
        self.memory = self.memory or self._card
        if outcome.status != 0 and not _ran_out(outcome):
            self._tell(f"  it {outcome.ending}")
        elif peak := _peak_of(outcome):
            self._tell(
                f"  {'out of memory at' if _ran_out(outcome) else 'peak'} {size(peak.bytes)}"
            )
        return outcome

    def _read(self, outcome: Outcome, setup: Setup, quick: bool) -> Trial:
        found, facts = outcome.diagnosis, outcome.facts
        method = next(iter(facts["method"]), setup.method or PREDICTED)
        value = setup.edits.value or (self.varied.value if self.varied else None)
        peak, whole = _peak_of(outcome), outcome.status == 0 and not outcome.cut_short
        trial = Trial(value, setup.edits.kinds, FITS, method, found.steps, whole, peak)
        # In a prediction the host's own counters include our bookkeeping.
        leaks = (f for f in found.findings if method == MEASURED or f.holder or f.device != "cpu")
        if leak := None if quick else next(leaks, None):
            peak = None if outcome.status else peak
            return replace(trial, verdict=DOES_NOT_FIT, peak=peak, reason=_LEAKS, leak=leak)
        if _ran_out(outcome):
            cause = found.failure.cause if found.failure else "It caught an out-of-memory error."
            return replace(trial, verdict=DOES_NOT_FIT, peak=None, reason=cause)
        if reason := _obstacle(outcome, method, self._task):
            return replace(trial, verdict=CANNOT_TELL, peak=None, reason=reason)
        if facts["overflow"]:
            assert peak and self.memory
            stranded = peak.bytes <= room_in(self.memory, method)
            needed = max(int(count) for _, count in facts["overflow"])
            reason = _STRANDED if stranded else _NO_ROOM
            return replace(trial, verdict=DOES_NOT_FIT, reason=reason, needed_bytes=needed)
        doubt = self._beyond_limit(outcome, setup) or (
            "" if whole or quick else _unsettled(outcome)
        )
        return replace(trial, verdict=CANNOT_TELL, reason=doubt) if doubt else trial

    def _beyond_limit(self, outcome: Outcome, setup: Setup) -> str:
        """The limit is set on one card of each process, and the program may set another."""
        if setup.memory is None or setup.memory >= self._card:
            return ""
        for run in outcome.runs:
            for device in run.devices:
                reserved = max(run.reading(f"{device}.reserved").high, default=0)
                if reserved > room_in(setup.memory, MEASURED):
                    return f"It reserved {size(reserved)} on {device}, where no limit could be set."
        return ""


_NO_ROOM = "Its tensors need more than there is beside the CUDA context."
_STRANDED = (
    "Its tensors alone would fit, but torch's allocator keeps free pieces between them that it "
    "cannot use or give back. PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True may cure that: "
    "set it, and run fit again."
)
_LEAKS = "With a leak, a long job runs out of any memory. Run leakscope fix to look for a cure."
_ON_A_CARD = "Run fit on a machine whose card is large enough."
_OFFLINE = " Trial runs have no network: download what it needs first, or add --allow-network."


def _peak_of(outcome: Outcome) -> Peak | None:
    return next((peak for peak in outcome.diagnosis.peaks if peak.device != "cpu"), None)


def _ran_out(outcome: Outcome) -> bool:
    failure = outcome.diagnosis.failure
    caught = any(run.all(OutOfMemory) for run in outcome.runs)
    return caught or (failure is not None and failure.kind == "cuda-oom")


def _did(fact: list[object]) -> str:
    line, words = fact
    at = Location(*line) if isinstance(line, list) else None
    return f"{f'At {at.file}:{at.line} the' if at else 'The'} program {words}"


def _obstacle(outcome: Outcome, method: str, task: Task) -> str:
    """Why the run shows nothing, if so."""
    found = outcome.diagnosis
    if method == PREDICTED and any((run.header.world_size or 1) > 1 for run in outcome.runs):
        return "The job has several ranks, and only one can be predicted. Run fit on its cards."
    for fact in outcome.facts["doubt"] + outcome.facts["unsized"] * (outcome.status == 0):
        return f"{_did(fact)}. That cannot be predicted. {_ON_A_CARD}"
    if outcome.status is None:
        return f"It had not taken {FEWEST_STEPS} steps in {outcome.seconds:,.0f} s. Add --steps."
    if outcome.status:
        failure, steps = found.failure, plural(found.steps, found.unit)
        where = f" at {failure.at.file}:{failure.at.line}" if failure and failure.at else ""
        cause = f"{where}. {failure.cause.rstrip('.')}." if failure else "."
        reason = f"After {steps}, the program ended with status {outcome.status}{cause}"
        if method == PREDICTED and _peak_of(outcome):
            reason += " If it runs on a real card, the prediction is at fault."
        return reason + _OFFLINE * (not task.allow_network and not found.steps)
    if outcome.unwatched:
        return outcome.unwatched
    for note in found.notes:
        if note.kind == "internal-error":
            return note.text
    if not _peak_of(outcome):
        return "The program put no tensor on a card."
    if method == PREDICTED and sum(len(run.devices) > 1 for run in outcome.runs) > 1:
        return f"Several processes use the card, which cannot be predicted. {_ON_A_CARD}"
    return ""


def _unsettled(outcome: Outcome) -> str:
    """Growth that is no leak, as of a buffer with a bound, still needs room that was not seen."""
    found = outcome.diagnosis
    for run in outcome.runs:
        for device in (each for each in run.devices if each != "cpu"):
            level = run.reading(f"{device}.requested")
            level = level if level.steps else run.reading(f"{device}.allocated")
            trend = _trend.judge(level.steps, level.values, run.header.threshold)
            if trend.shape in (_trend.GROWING, _trend.UNKNOWN):
                return (
                    f"After {plural(found.steps, found.unit)}, memory on {device} still rose "
                    f"by {size(trend.rate)} each. Give --steps a number by which it has stopped."
                )
    return ""
