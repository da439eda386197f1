"""Did the fix work? Pairs the findings of two runs.

Findings are paired by fingerprint. Those left over are paired by their container, since a partial
fix changes a finding's kind: detaching what a list keeps turns a retained graph into a far smaller
pile of tensors, and that is progress, not a new leak. A renamed holder shows as one bug fixed and
one new.
"""

from collections.abc import Callable, Hashable

from leakscope._analysis.kinds import KINDS
from leakscope._model.comparison import Change, Comparison, Side
from leakscope._model.results import Diagnosis, Finding

# Rates of graph nodes and host objects are estimates, so two runs of the same code differ a little.
_CLEAR_RATIO = 1.25
_CLEAR_BYTES = 1024
_GRAPH_KINDS = [kind.name for kind in KINDS if kind.graphs]  # found by counting nodes, at any size


def _container(finding: Finding) -> Hashable:
    return finding.holder.partition("[*]")[0] if finding.holder else None


_KEYS: tuple[Callable[[Finding], Hashable], ...] = (
    lambda finding: (finding.fingerprint, finding.device),
    lambda finding: finding.fingerprint,
    _container,
)


def _pace(before: Finding, after: Finding) -> str:
    low, high = sorted((before.bytes_per_step, after.bytes_per_step))
    if high <= low * _CLEAR_RATIO or high - low < _CLEAR_BYTES:
        return "same"
    return "faster" if after.bytes_per_step == high else "slower"


def _could_show(finding: Finding, after: Diagnosis) -> bool:
    if after.verdict == "inconclusive" or after.steps <= finding.first_step:
        return False
    return finding.kind in _GRAPH_KINDS or finding.bytes_per_step >= (after.smallest_leak or 0)


def _changes(before: Diagnosis, after: Diagnosis) -> list[Change]:
    old, new = list(before.findings), list(after.findings)
    changes = []
    for key in _KEYS:
        for finding in list(new):
            match = next((one for one in old if key(one) == key(finding)), None)
            if match is not None and key(finding) is not None:
                old.remove(match)
                new.remove(finding)
                changes.append(Change("remaining", finding, match, finding, _pace(match, finding)))
    changes += [Change("new", finding, None, finding) for finding in new]
    changes += [
        Change("fixed" if _could_show(finding, after) else "unknown", finding, finding, None)
        for finding in old
    ]
    order = ("new", "remaining", "unknown", "fixed")
    return sorted(
        changes,
        key=lambda one: (not one.regressed, order.index(one.status), -one.finding.bytes_per_step),
    )


def _outcome(changes: list[Change], after: Diagnosis) -> str:
    statuses = {change.status for change in changes}
    if any(change.regressed for change in changes):
        return "regressed"
    if "remaining" in statuses:
        better = "fixed" in statuses or any(change.pace == "slower" for change in changes)
        return "improved" if better else "unchanged"
    if "unknown" in statuses or after.verdict == "inconclusive":
        return "inconclusive"
    return "fixed" if changes else "clean"


def compare(before: Side, after: Side) -> Comparison:
    changes = _changes(before.diagnosis, after.diagnosis)
    return Comparison(_outcome(changes, after.diagnosis), before, after, tuple(changes))
