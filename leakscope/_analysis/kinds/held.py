"""The finding for a path that leaks."""

from __future__ import annotations

from itertools import pairwise

from leakscope._analysis.growth.grouping import Suspect
from leakscope._analysis.growth.kind import Case
from leakscope._analysis.growth.part import Part
from leakscope._analysis.kinds import describe, holders, known
from leakscope._analysis.kinds.figures import finding_of
from leakscope._analysis.kinds.hooks import HOOK_PILEUP
from leakscope._analysis.kinds.objects import BOUND_IT
from leakscope._analysis.patch import Remedy, remedy
from leakscope._analysis.series.units import saw_epoch_end, unit_of
from leakscope._model.failures import Raised
from leakscope._model.results import Finding
from leakscope._model.units import size

_FALL = 0.75  # an estimate moves by less


def finding(part: Part, suspect: Suspect) -> Finding:
    run, kind, store, device = suspect.run, suspect.kind, suspect.lead.store, part.device
    unit, cure = unit_of(run), remedy(suspect, device, run.header.threshold)
    advice, caveats = kind.advice(_case(suspect, cure, device)), _caveats(part, suspect)
    if leak := known.match(suspect.joint_holder(), [edge.type for edge in suspect.edges()]):
        advice = advice if kind.graphs else leak.workaround
        caveats.insert(0, leak.label)
    full = suspect.size_when_full(device)
    found = finding_of(
        part,
        kind.name,
        name=suspect.name(),
        fix=advice,
        summary=describe.summary(suspect, unit),
        stored_at=store.at if store and not store.unasked else None,
        stored_in_library=store.library if store else None,
        patch=cure.patch,
        stored_observed=bool(store and store.observed),
        stored_in_call=store.in_call if store else None,
        called_from=store.called_from if store else None,
        made_at=describe.made_at(suspect),
        culprit=cure.culprit,
        culprit_note=kind.culprit_note if cure.culprit else "",
        holder_detail=describe.holder_detail(suspect, unit),
        other_holders=suspect.other_holders(),
        keeps=describe.keeps(suspect, device, unit),
        basis=describe.basis(suspect),
        caveats=tuple(caveats),
        host_bytes_held=0 if device == "cpu" else suspect.gained("cpu", part.history.end),
        chain=describe.chain(suspect, device),
        chain_step=min(suspect.lead.steps[-1], run.steps),
        stopped=suspect.lead.stopped,
        bytes_to_fill=None if full is None else max(0, full - part.bytes),
        shrank=any(b.total() < _FALL * a.total() for a, b in pairwise(suspect.lead.sizes)),
        only_added_to=bool(store and store.only_adds) and not suspect.lead.bound,
    )
    return found if leak else holders.reworded(found, suspect, unit)


def _case(suspect: Suspect, cure: Remedy, device: str) -> Case:
    lead, unit = suspect.lead, unit_of(suspect.run)
    left = f"{size(cure.left_per_step)}/{unit}"
    leaves = f"The entries still add {left}." if cure.left_per_step else "It then stops growing."
    return Case(
        holder=suspect.holder(),
        holder_type=suspect.run.paths[lead.path].type,
        device=device,
        unit=unit,
        single=lead.items is None,
        has_graph=lead.has_graph,
        call=cure.call,
        leaves=leaves if cure.enough else f"That still leaves {left}, so also {BOUND_IT}.",
        needs_gradient=cure.needs_gradient,
    )


def _caveats(part: Part, suspect: Suspect) -> list[str]:
    run, lead, unit, caveats = suspect.run, suspect.lead, unit_of(suspect.run), []
    # What the first step left is no earlier episode.
    before = [sizes.total() for sizes in lead.sizes[min(1, lead.onset) : lead.onset + 1]]
    if lead.stopped:
        caveats.append("It has stopped growing, but nothing has let go of these graphs.")
    elif (full := suspect.size_when_full(part.device)) is not None:
        caveats.append(f"It grows until it is full, at {size(full)}.")
    elif before[-1] < _FALL * max(before) and not holders.kept_model(suspect):
        caveats.append(
            f"It shrank before {unit} {lead.first_step}: if this is only a longer episode than the "
            "earlier ones, it may shrink again."
        )
    elif (
        not (saw_epoch_end(run, part.first_step) or part.in_tail or suspect.kind is HOOK_PILEUP)
        and unit == "step"
        and run.last(Raised) is None
    ):
        caveats.append(
            "No epoch ended in this run. If each epoch or sequence empties this, it is no leak."
        )
    if suspect.sharers:
        caveats.append("Each of its holders keeps this memory alive, so all must let go.")
    return caveats
