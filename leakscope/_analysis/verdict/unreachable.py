"""Findings for growth that no variable holds: cycles, memory held in C++, and the unexplained."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from itertools import combinations

from leakscope._analysis.growth.cross_check import Residue
from leakscope._analysis.growth.grouping import fingerprint
from leakscope._analysis.kinds.describe import looks
from leakscope._analysis.series.snapshots import History
from leakscope._analysis.series.units import curve_steps, unit_of
from leakscope._analysis.verdict import known
from leakscope._model.base import Location
from leakscope._model.records import LOOP_ITERATOR, Allocation, Census, Orphans
from leakscope._model.results import Finding, Note
from leakscope._model.run import Run
from leakscope._units import MIB, size

_FLIGHT_RECORDER_BYTES = 8 * MIB
_COLLECTABLE_FIX = (
    "Break the cycle, so that it is freed at once: delete the back reference when you are done, or "
    "make it a weakref; in an autograd Function use ctx.save_for_backward. Until then, "
    "gc.collect() frees it."
)
_CPP_CYCLE_FIX = (
    "The cycle runs through autograd's C++ nodes, so gc.collect() cannot free it. In a "
    "saved-tensor pack hook, return tensor.detach() instead of the tensor itself."
)
_UNKNOWN_FIX = (
    "No Python object holds it, so look for a cache or a missing release in the compiled code "
    "that {line} calls, or for a context such as torch.autocast that is never left."
)


def _growing_orphans(run: Run, residue: Residue) -> Orphans | None:
    """The group that gained most between two searches, if that is much of the residue."""
    censuses = [census for census in run.all(Census) if census.step >= residue.first_step - 1]
    censuses = censuses or run.all(Census)[-2:]
    series: defaultdict[str | None, dict[int, Orphans]] = defaultdict(dict)
    for census in censuses:
        for group in census.orphans:
            if group.device == residue.device:
                series[group.holder][census.step] = group
    steps = sorted({census.step for census in censuses})

    def rate(groups: dict[int, Orphans]) -> float:
        """Between any two, since a collection may come between them."""
        points = [(step, groups[step].bytes if step in groups else 0) for step in steps]
        pairs = combinations(points if len(points) > 1 else [(-1, 0), *points], 2)
        return max((b - a) / (y - x) for (x, a), (y, b) in pairs)

    # A cycle need only be part of it: what hangs from its graphs is counted as held in C++.
    named = [each for holder, each in series.items() if holder and rate(each) > residue.rate / 5]
    best = max(named or series.values(), key=rate, default=None)
    return best[max(best)] if best and (named or rate(best) > residue.rate / 3) else None


def _allocating_line(run: Run, residue: Residue, orphans: Orphans | None) -> Location | None:
    sizes = [residue.rate]
    if orphans and orphans.example and orphans.example.count:
        sizes.append(orphans.example.bytes / orphans.example.count)

    def mismatch(allocation: Allocation) -> float:
        return min(max(allocation.bytes, s) / max(1, min(allocation.bytes, s)) for s in sizes)

    lines = [each for each in run.all(Allocation) if each.device == residue.device]
    best = min(lines, key=mismatch, default=None)
    return best.at if best and mismatch(best) < 4 else None


def unreached_finding(run: Run, residue: Residue) -> Finding:
    orphans = _growing_orphans(run, residue)
    at = (orphans and orphans.at) or _allocating_line(run, residue, orphans)
    holder = orphans.holder if orphans else None
    kind, summary = "unattributed", "memory grows that no Python object holds"
    fix = _UNKNOWN_FIX.format(line="this line" if at else "the loop")
    leak = known.match(holder, holder.split()) if holder else None
    if holder and holder.startswith(LOOP_ITERATOR):
        kind, summary = (
            "accumulated-tensors",
            "the loop's iterator keeps the tensors it has yielded",
        )
        fix = leak.workaround if leak else "Make the iterator let go of each item once it is used."
    elif orphans and holder and orphans.collectable:
        off = "" if run.all(Census)[-1].gc_enabled else ", and the collector is off"
        kind, fix = "reference-cycle", _COLLECTABLE_FIX
        summary = f"reference cycles that only the garbage collector can free pile up{off}"
    elif holder:
        kind, fix = "reference-cycle", _CPP_CYCLE_FIX
        summary = "reference cycles that the garbage collector cannot free pile up"
    elif orphans:
        summary = "tensors pile up that only C++ code holds"
    example = orphans and orphans.example
    searched = "a search of the whole heap" if run.all(Census) else "the snapshots"
    return Finding(
        kind=kind,
        device=residue.device,
        holder=holder,
        bytes_per_step=round(residue.rate),
        bytes_held=residue.gained(run.steps),
        fix=fix,
        fingerprint=fingerprint(holder or f"unattributed {residue.device.partition(':')[0]}"),
        summary=summary,
        stored_at=at,
        holder_detail="no variable reaches it",
        keeps=f"{size(residue.rate)} per {unit_of(run)}, mostly {looks(example)}"
        if example
        else "",
        basis=f"bytes by counter; no holder in {searched}"
        + ("; line matched by what it allocates" if at and not (orphans and orphans.at) else ""),
        caveats=(leak.label,) if leak else (),
        first_step=residue.first_step,
        last_step=run.steps,
        curve=tuple((step, residue.gained(step)) for step in curve_steps(residue.steps, run.steps)),
    )


def with_host_share(findings: list[Finding]) -> list[Finding]:
    """Unreached device tensors come with graph nodes and objects on the host: one bug, not two."""
    host = next((each for each in findings if each.device == "cpu"), None)
    lead = max(findings, key=lambda each: each.bytes_per_step, default=None)
    if host is None or lead is None or lead is host or host.holder not in (None, lead.holder):
        return findings
    if host.bytes_per_step > lead.bytes_per_step / 2:
        return findings
    others = [each for each in findings if each is not host and each is not lead]
    return [replace(lead, host_bytes_held=host.bytes_held), *others]


def unless_flight_recorder(finding: Finding, history: History) -> Finding | Note:
    """torch.distributed keeps a stack trace, in C++, for each of its last 2,000 collectives."""
    if finding.holder or finding.device != "cpu" or finding.bytes_held > _FLIGHT_RECORDER_BYTES:
        return finding
    if not any(host.process_group for host in history.hosts):
        return finding
    text = (
        f"Host memory grows by {size(finding.bytes_per_step)}/{unit_of(history.run)}, held by no "
        f"Python object. Up to {size(_FLIGHT_RECORDER_BYTES)} of that is put down to torch's "
        "bounded log of collectives; TORCH_FR_BUFFER_SIZE=0 turns the log off."
    )
    return Note("bounded", text)
