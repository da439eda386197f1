"""Growth of DataLoader workers' private memory, and its likely cause."""

from __future__ import annotations

from leakscope._analysis.growth.gain import WORKER_COPIED, Gain
from leakscope._analysis.kinds.figures import finding_of
from leakscope._model.records import DatasetSuspect
from leakscope._model.results import Finding
from leakscope._units import plural, size

WORKER_GROWTH = "worker-growth"
_COPIED = (
    "each worker copies a list of Python objects, page by page, as it reads it",
    "Keep the data in one NumPy array, tensor or Arrow table instead of many Python objects: "
    "reading an object writes its reference count, which makes a forked worker copy its page.",
)
_CACHED = (
    "each worker keeps more with every batch it loads",
    "Remove the dataset's cache or give it a limit: every worker fills a copy of its own.",
)


def finding(gain: Gain) -> Finding:
    copied = gain.source == WORKER_COPIED
    suspects = [each for each in gain.history.run.all(DatasetSuspect) if each.copied == copied]
    suspect = max(suspects, key=lambda each: (each.at is not None, each.items), default=None)
    if not copied and (seen := [each for each in suspects if each.seen]):
        suspects, suspect = seen, seen[0]
    store = suspect.store if suspect else None
    holder, workers = suspect.holder if suspect else None, gain.history.workers
    summary, fix = _COPIED if copied else _CACHED
    private = sum(worker.private_bytes for worker in workers) / len(workers)
    readings = plural(len(gain.steps), "snapshot")
    return finding_of(
        gain,
        WORKER_GROWTH,
        name=f"workers {holder}",
        holder=holder,
        fix=fix,
        summary=summary,
        stored_at=store.at if store else suspect.at if suspect else None,
        holder_detail=f"likely; in {plural(len(workers), 'DataLoader worker')}",
        other_holders=tuple(each.holder for each in suspects if each.holder != holder)[:4],
        keeps=f"{size(private)} of private memory in each worker now",
        basis=f"workers' memory read in {readings}; holder read from source",
        caveats=("Workers that are not persistent start afresh with each epoch.",),
    )
