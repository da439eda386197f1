"""From a run to its diagnosis."""

from __future__ import annotations

from collections import defaultdict

from leakscope._analysis.cuda.summary import summarise
from leakscope._analysis.failures.postmortem import examine
from leakscope._analysis.growth.counters import DeviceCounter, other_host_counters, read_counters
from leakscope._analysis.growth.cross_check import reconcile, smallest_visible
from leakscope._analysis.growth.grouping import gather
from leakscope._analysis.growth.paths import Growth, diffuse_growth, find_growth
from leakscope._analysis.series import trend
from leakscope._analysis.series.snapshots import History
from leakscope._analysis.series.units import unit_of
from leakscope._analysis.verdict.decide import judge
from leakscope._analysis.verdict.forecast import with_forecasts
from leakscope._analysis.verdict.unreachable import (
    unless_flight_recorder,
    unreached_finding,
    with_host_share,
)
from leakscope._analysis.verdict.workers import private_bytes, worker_growth
from leakscope._model.failures import Event
from leakscope._model.records import Cost, End, Mark, Notice
from leakscope._model.results import Diagnosis, Finding, Note
from leakscope._model.run import Run
from leakscope._units import plural, size

FEWEST_STEPS = 5
_BEYOND_THE_COUNTER = ("fragmentation", "outside-allocator")
_MOST_NOTES = 8  # of one kind


def diagnose(run: Run) -> Diagnosis:
    history = History(run)
    counters, cuda = read_counters(history), summarise(run)
    room = {device: counter.room for device, counter in counters.items()}
    results = _judge_growth(history, counters, room)
    findings = with_forecasts([r for r in results if isinstance(r, Finding)], history, room)
    findings = sorted([*findings, *cuda.findings], key=lambda each: -each.bytes_per_step)
    notes = [result for result in results if isinstance(result, Note)]
    notes += [*cuda.notes, *_blind_spots(history, counters)]
    failure, events = examine(run, tuple(findings))
    marks = [Event(m.step, m.kind, m.text) for m in run.all(Mark) if m.kind in ("epoch", "phase")]
    growth = {device: _growth(history, counter, findings) for device, counter in counters.items()}
    to_settle = "" if findings else _to_settle(history, notes)
    end, cost = run.last(End), run.last(Cost)
    return Diagnosis(
        verdict="leak" if findings else "inconclusive" if to_settle else "clean",
        steps=run.steps,
        seconds=end.seconds if end else run.rows[-1].seconds if run.rows else 0.0,
        unit=unit_of(run),
        findings=tuple(findings),
        notes=_trimmed(notes),
        growth_bytes=growth,
        unattributed_bytes={
            device: total - sum(_charged(finding, device) for finding in findings)
            for device, total in growth.items()
        },
        failure=failure,
        running=run.running,
        smallest_leak=_smallest_leak(run, counters),
        to_settle=to_settle,
        watch_seconds=cost.seconds if cost else 0.0,
        snapshots=len(history.steps),
        timelines=tuple(counter.timeline() for counter in counters.values()),
        events=tuple(sorted([*events, *marks], key=lambda event: event.step)),
        ladders=cuda.ladders,
        resident=cuda.resident,
        line_tables=cuda.line_tables,
    )


def _judge_growth(
    history: History, counters: dict[str, DeviceCounter], room: dict[str, int | None]
) -> list[Finding | Note | None]:
    run, growths = history.run, find_growth(history)
    results = [worker_growth(history)]
    witnesses = other_host_counters(history)
    if diffuse := diffuse_growth(history, growths, run.header.threshold):
        growths = [*(growth for growth in growths if growth.path != diffuse.path), diffuse]
    unreached: list[Finding] = []
    for counter in counters.values():
        residue = reconcile(growths, counter, witnesses, run.header.threshold)
        if residue is None or run.steps < 2 * FEWEST_STEPS:  # so early, it is warm-up
            continue
        if residue.shape == trend.GROWING:
            unreached.append(unreached_finding(run, residue))
        else:
            pace = f"{size(residue.rate)}/{unit_of(run)}"
            text = f"Memory on {residue.device} grows ever more slowly, lately by {pace}."
            results.append(Note("undecided", text))
    results += [unless_flight_recorder(each, history) for each in with_host_share(unreached)]
    by_shape: defaultdict[str, list[Growth]] = defaultdict(list)
    for growth in growths:
        if growth.shape == trend.GROWING or growth.path not in history.library:
            by_shape[growth.shape].append(growth)
    for alike in by_shape.values():
        results += [judge(suspect, room) for suspect in gather(run, alike)]
    return results


def _charged(finding: Finding, device: str) -> int:
    if finding.kind in _BEYOND_THE_COUNTER:
        return 0
    if finding.device == device:
        return finding.bytes_held
    return finding.host_bytes_held if device == "cpu" else 0


def _growth(history: History, counter: DeviceCounter, findings: list[Finding]) -> int:
    """What the counter gained after warm-up, plus what findings gained while it was not counted."""
    start, last = counter.warm_up, counter.reading.steps[-1]
    growth = counter.level(last) - counter.level(start)
    for finding in findings:
        if finding.curve and finding.bytes_held:
            steps, gains = zip(*finding.curve, strict=True)
            counted = trend.value_at(steps, gains, last) - trend.value_at(steps, gains, start)
            growth += round(_charged(finding, counter.device) * (1 - counted / finding.bytes_held))
    if counter.device == "cpu" and (pinned := history.run.reading("cpu.pinned")).steps:
        growth += round(pinned.values[-1] - trend.value_at(pinned.steps, pinned.values, start))
    if counter.device == "cpu" and any(finding.kind == "worker-growth" for finding in findings):
        private = private_bytes(history)
        growth += round(private[-1] - trend.value_at(history.steps, private, start))
    return growth


def _smallest_leak(run: Run, counters: dict[str, DeviceCounter]) -> int | None:
    sizes = [smallest_visible(counter, run.header.threshold) for counter in counters.values()]
    return max(sizes, default=run.header.threshold) if run.steps >= FEWEST_STEPS else None


def _blind_spots(history: History, counters: dict[str, DeviceCounter]) -> list[Note]:
    notes = [Note(notice.kind, notice.text) for notice in history.run.all(Notice)]
    if history.cut_short:
        text = "A walk was cut short by the budget, so some objects were not looked at."
        notes.append(Note("cut-short", text))
    for device in sorted({device for walked in history.walked for device in +walked}):
        if device not in counters:
            text = f"Tensors on {device} were walked and judged, but its counters are not read."
            notes.append(Note("no-counters", text))
    return notes


def _to_settle(history: History, notes: list[Note]) -> str:
    steps, unit = history.run.steps, unit_of(history.run)
    if not steps and unit == "step":
        return "No step was seen. Wrap the loop's iterable in scope.steps(), or call scope.step()."
    if steps < FEWEST_STEPS:
        return f"{plural(steps, unit)} cannot show a trend. Run at least {FEWEST_STEPS}."
    if len(history.steps) <= trend.FEWEST_RISES:
        return "Too few snapshots were taken to show a trend. Run longer, or take them more often."
    for note in notes:
        if note.kind == "undecided":
            return f"{note.text} A run of {plural(2 * steps, unit)} would show whether it goes on."
        if note.kind == "internal-error" and history.steps[-1] < steps / 2:
            return "Snapshots stopped early because of a fault inside leakscope."
    return ""


def _trimmed(notes: list[Note]) -> tuple[Note, ...]:
    by_kind: defaultdict[str, list[Note]] = defaultdict(list)
    for note in dict.fromkeys(notes):
        by_kind[note.kind].append(note)
    return tuple(note for alike in by_kind.values() for note in alike[:_MOST_NOTES])
