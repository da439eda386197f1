"""From a suspect to a finding, or to the note that says why it is none."""

from __future__ import annotations

from leakscope._analysis.growth.contents import GRAPH_KINDS, contents
from leakscope._analysis.growth.cross_check import PAUSED, REFERENCES
from leakscope._analysis.growth.grouping import Suspect
from leakscope._analysis.growth.paths import Growth
from leakscope._analysis.kinds import describe
from leakscope._analysis.kinds.advice import CULPRIT_NOTES, fix
from leakscope._analysis.patch.remedy import remedy
from leakscope._analysis.series import trend
from leakscope._analysis.series.units import curve_steps, saw_epoch_end, unit_of
from leakscope._analysis.verdict import known
from leakscope._model.results import Finding, Note
from leakscope._units import GIB, KIB, MIB, size

_WORTH_A_NOTE = 256 * KIB
_NUMBER_BYTES = 64  # a float and its slot in a list, with room to spare
_NUMBERS_ALLOWANCE = 16  # times the threshold, for lists of logged numbers


def judge(suspect: Suspect, room: dict[str, int | None]) -> Finding | Note | None:
    """`room` is the memory still free on each device."""
    run, lead, holder = suspect.run, suspect.lead, suspect.joint_holder()
    threshold, unit = run.header.threshold, unit_of(run)
    device = suspect.device(threshold)
    rate = suspect.rates[device]
    pace = f"{size(rate)}/{unit}"
    if lead.shape != trend.GROWING:
        return _harmless(suspect, holder, device, pace)
    if excuse := _excuse(suspect):
        return (
            Note(excuse[0], f"{holder} {excuse[1]}, by {pace}.", holder)
            if rate >= threshold
            else None
        )
    graphs = any(member.has_graph for member in suspect.members)
    least = threshold * _NUMBERS_ALLOWANCE if _only_numbers(suspect) else threshold
    if rate < (1 if graphs else least):
        text = f"{holder} grows by {pace}, which is under the {size(least)} that counts as a leak."
        return Note("small-growth", text, holder) if rate >= threshold / 16 else None
    holders = (holder, *suspect.other_holders(), *map(suspect.holder, suspect.members))
    if any(pattern in each for pattern in run.header.ignore for each in holders):
        return Note(
            "ignored", f"{holder} grows by {pace}, which you have said is intended.", holder
        )
    wasteful = lead.preallocated and suspect.kind in ("view-keeps-base", "numpy-alias")
    if (full := _size_when_full(suspect, device)) is not None and not graphs and not wasteful:
        to_come = full - suspect.gained(device, run.steps)
        if full <= GIB and to_come <= (room.get(device) or GIB):
            text = f"{holder} is still filling, by {pace}. It will take {size(full)} when full."
            return Note("bounded", text, holder)
    return _finding(suspect, holder, device)


def _excuse(suspect: Suspect) -> tuple[str, str] | None:
    """Why steady growth is no leak: a note's kind, and its words."""
    lead, edges = suspect.lead, suspect.run.lineage(suspect.lead.path)
    in_place = lead.items is None and suspect.kind not in ("growing-graph", "host-objects")
    unfed = lead.store is None and (len(edges) == 1 or lead.has_graph)
    if (lead.store and lead.store.refilled) or (in_place and unfed):
        return "refilled", "is made afresh each time, and gets larger"
    if lead.bound and edges[-1].label == ".state" and edges[-2].type.startswith("torch.optim."):
        return "bounded", "grows as more parameters are trained"
    if any(edge.type == "torch.optim.lbfgs.LBFGS" for edge in edges):
        return "bounded", "grows until the optimizer's history_size is reached"
    return None


def _only_numbers(suspect: Suspect) -> bool:
    items = sum(member.items or 0 for member in suspect.members)
    total = sum(holding.total_bytes for holding in suspect.holdings)
    return suspect.kind == "host-objects" and total < _NUMBER_BYTES * items


def _size_when_full(suspect: Suspect, device: str) -> float | None:
    if not all(member.bound and member.items_per_step for member in suspect.members):
        return None
    return sum(
        member.rates.get(device, 0) / member.items_per_step * (member.bound or 0)
        for member in suspect.members
    )


def _harmless(suspect: Suspect, holder: str, device: str, pace: str) -> Note | None:
    lead = suspect.lead
    totals = [sum(sizes.values()) for sizes in lead.sizes]
    reach = max(totals) - min(totals)
    matters = suspect.rates[device] >= suspect.run.header.threshold
    if any(pattern in holder for pattern in suspect.run.header.ignore):
        return None
    if lead.shape == trend.STARTING:
        # It may have begun anywhere in a long gap between snapshots, which flattens the fit.
        latest = (totals[-1] - totals[-2]) / (lead.steps[-1] - lead.steps[-2])
        if not matters and latest >= suspect.run.header.threshold:
            matters, pace = True, f"{size(latest)}/{unit_of(suspect.run)}"
        text = f"{holder} began to grow near the end, by {pace}."
        return Note("undecided", text, holder) if matters or lead.has_graph else None
    if lead.shape == PAUSED and not lead.bound and not _excuse(suspect):
        text = f"{holder} grew by {pace}, but memory was level at the end."
        return None if _only_numbers(suspect) else Note("undecided", text, holder)
    if lead.shape == trend.SLOWING and matters and not lead.bound:
        return Note("undecided", f"{holder} grows ever more slowly, lately by {pace}.", holder)
    held = contents(lead.holdings)
    if lead.shape != REFERENCES and min(reach, held.graph) > max(4 * MIB, 10 * held.used):
        text = (
            f"{holder} stays bounded, but keeps up to {size(held.graph)} of autograd graphs. If no "
            "backward pass needs them, .detach() or .item() would free that."
        )
        return Note("bounded-graphs", text, holder)
    unsure = lead.preallocated and lead.estimated  # its count of entries is only a sample's
    if reach < _WORTH_A_NOTE or lead.items is None or unsure:
        return None
    if lead.shape == REFERENCES:
        text = f"{holder} gets longer, but refers to memory that was in use already."
        return Note("references", text, holder)
    if lead.shape == trend.SAWTOOTH:
        return Note("sawtooth", f"{holder} fills by up to {size(reach)} and is emptied.", holder)
    return Note("levelled-off", f"{holder} grew by {size(reach)} and levelled off.", holder)


def _has_shrunk(growth: Growth) -> bool:
    totals = [sum(sizes.values()) for sizes in growth.sizes[: growth.onset + 1]]
    return totals[-1] < 0.75 * max(totals)


def _finding(suspect: Suspect, holder: str, device: str) -> Finding:
    run, lead, store = suspect.run, suspect.lead, suspect.lead.store
    unit = unit_of(run)
    cure = remedy(suspect, device, run.header.threshold)
    advice, caveats = fix(suspect, cure, device, unit), []
    first_step = min(member.first_step for member in suspect.members)
    if leak := known.match(holder, [edge.type for edge in suspect.edges()]):
        advice = advice if suspect.kind in GRAPH_KINDS else leak.workaround
        caveats.append(leak.label)
    if (full := _size_when_full(suspect, device)) is not None:
        caveats.append(f"It has a limit, and would take {size(full)} when full.")
    elif _has_shrunk(lead):
        caveats.append(
            f"It shrank before {unit} {first_step}: if this is only a longer episode than the "
            "earlier ones, it may shrink again."
        )
    elif not saw_epoch_end(run, first_step) and suspect.kind != "hook-pileup" and unit == "step":
        caveats.append("This run saw no epoch end: it may be cleared there.")
    if suspect.sharers:
        caveats.append("Each of its holders keeps this memory alive, so all must let go.")
    return Finding(
        kind=suspect.kind,
        device=device,
        holder=holder,
        bytes_per_step=round(suspect.rates[device]),
        bytes_held=suspect.gained(device, run.steps),
        fix=advice,
        fingerprint=suspect.fingerprint(),
        summary=describe.summary(suspect, unit),
        stored_at=store.at if store and not store.unasked else None,
        stored_in_library=store.library if store else None,
        patch=cure.patch,
        stored_observed=bool(store and store.observed),
        called_from=store.called_from if store else None,
        made_at=describe.made_at(suspect),
        culprit=cure.culprit,
        culprit_note=CULPRIT_NOTES.get(suspect.kind, "") if cure.culprit else "",
        holder_detail=describe.holder_detail(suspect, unit),
        other_holders=suspect.other_holders(),
        keeps=describe.keeps(suspect, device, unit),
        basis=describe.basis(suspect),
        caveats=tuple(caveats),
        first_step=first_step,
        last_step=run.steps,
        host_bytes_held=0 if device == "cpu" else suspect.gained("cpu", run.steps),
        chain=describe.chain(suspect, device),
        curve=tuple(
            (step, suspect.gained(device, step) if step else 0)
            for step in curve_steps(lead.steps, run.steps)
        ),
    )
