"""Growth of DataLoader workers' private memory, and its likely cause."""

from __future__ import annotations

from leakscope._analysis.growth.grouping import fingerprint
from leakscope._analysis.series import trend
from leakscope._analysis.series.snapshots import History
from leakscope._analysis.series.units import curve_steps, unit_of
from leakscope._model.records import DatasetSuspect
from leakscope._model.results import Finding, Note
from leakscope._units import KIB, MIB, plural, size

# A forked worker keeps copying a few pages of the interpreter's own for hundreds of steps.
_SETTLING_RATE = 96 * KIB
_SETTLING_BYTES = 128 * MIB
_COPIED = (
    "each worker copies a list of Python objects, page by page, as it reads it",
    "Keep the data in one NumPy array, tensor or Arrow table instead of many Python objects: "
    "reading an object writes its reference count, which makes a forked worker copy its page.",
)
_CACHED = (
    "each worker keeps more with every batch it loads",
    "Remove the dataset's cache or give it a limit: every worker fills a copy of its own.",
)


def private_bytes(history: History) -> list[int]:
    return [sum(worker.private_bytes for worker in host.workers) for host in history.hosts]


def worker_growth(history: History) -> Finding | Note | None:
    run = history.run
    present = [n for n, host in enumerate(history.hosts) if host.workers]
    if len(present) <= trend.FEWEST_RISES or present[-1] < len(history.hosts) - 2:
        return None
    steps = [history.steps[n] for n in present]
    private = [sum(worker.private_bytes for worker in history.hosts[n].workers) for n in present]
    anonymous = [
        sum(worker.anonymous_bytes for worker in history.hosts[n].workers) for n in present
    ]
    count = len(history.hosts[present[-1]].workers)
    shape = trend.judge(steps, private, noise=run.header.threshold)
    start = steps[shape.onset] if shape.onset else 0

    def gained(step: int) -> int:
        return round(shape.rate * max(0, step - start))

    settling = shape.rate < _SETTLING_RATE * count and gained(run.steps) < _SETTLING_BYTES * count
    if not shape.growing or shape.rate < run.header.threshold or settling:
        return None
    # Copying a page turns shared memory private, and adds nothing to what the worker has mapped.
    copied = trend.slope(steps[shape.onset :], anonymous[shape.onset :]) < shape.rate / 2
    suspects = [each for each in run.all(DatasetSuspect) if each.copied == copied]
    suspect = max(suspects, key=lambda each: (each.at is not None, each.items), default=None)
    if not copied and (seen := [each for each in suspects if each.seen]):
        suspects, suspect = seen, seen[0]
    store = suspect.store if suspect else None
    holder = suspect.holder if suspect else None
    if holder and any(pattern in holder for pattern in run.header.ignore):
        pace = f"{size(shape.rate)}/{unit_of(run)}"
        return Note(
            "ignored", f"{holder} grows by {pace}, which you have said is intended.", holder
        )
    summary, fix = _COPIED if copied else _CACHED
    return Finding(
        kind="worker-growth",
        device="cpu",
        holder=holder,
        bytes_per_step=round(shape.rate),
        bytes_held=gained(run.steps),
        fix=fix,
        fingerprint=fingerprint(f"workers {holder}"),
        summary=summary,
        stored_at=store.at if store else suspect.at if suspect else None,
        holder_detail=f"likely; in {plural(count, 'DataLoader worker')}",
        other_holders=tuple(each.holder for each in suspects if each.holder != holder)[:4],
        keeps=f"{size(private[-1] / count)} of private memory in each worker now",
        basis=f"workers' memory read in {plural(len(steps), 'snapshot')}; holder read from source",
        caveats=("Workers that are not persistent start afresh with each epoch.",),
        first_step=start + 1,
        last_step=run.steps,
        curve=tuple((step, gained(step)) for step in curve_steps(steps, run.steps)),
    )
