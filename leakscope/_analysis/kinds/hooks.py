"""Hooks that are registered again and again."""

from leakscope._analysis.growth.kind import Kind

REMOVE_IT = (
    "Register the hook once, outside the loop, or keep the handle that registering returns and "
    "call handle.remove() when you are done."
)
HOOK_PILEUP = Kind(
    name="hook-pileup",
    matches=lambda held: held.hooks,
    summary="hooks are registered again and again and never removed",
    advice=lambda _: REMOVE_IT,
    stops_at_entry=True,
)
