"""Small values that pin large storages: views, and memory that NumPy and torch share."""

from leakscope._analysis.growth.kind import Case, Kind

_PINS = "pins the whole of its base"


def _advice(case: Case) -> str:
    return (
        f"Store a copy, with {case.call or '.clone()'}, so that the rest can be freed. Safe "
        f"unless you rely on writing through the view. {case.leaves}"
    )


NUMPY_ALIAS = Kind(
    name="numpy-alias",
    matches=lambda held: (
        2 * held.aliased > held.buffers
        and held.buffers + held.unseen > 2 * held.used + held.objects
    ),
    summary="{container} keeps small values that pin memory shared by NumPy and torch",
    advice=_advice,
    culprit_note=_PINS,
    copied=True,
    pins=True,
)
VIEW_KEEPS_BASE = Kind(
    name="view-keeps-base",
    matches=lambda held: held.buffers > 2 * held.used + held.objects,
    summary="{container} keeps small views that pin whole storages",
    advice=_advice,
    culprit_note=_PINS,
    copied=True,
    pins=True,
)
