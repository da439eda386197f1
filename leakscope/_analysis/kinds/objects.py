"""Python objects or ndarrays that pile up. Whatever is of no other kind is of this one."""

from leakscope._analysis.growth.kind import Case, Kind

BOUND_IT = "keep only what you need of each entry, empty it once it is used, or give it a limit"
_QUEUE_LIKE = ("list", "collections.deque")


def advice(case: Case) -> str:
    if case.holder_type.endswith("_lru_cache_wrapper"):
        return (
            "This cache never gets a hit that lets it stop growing: tensors and most objects are "
            "keyed by identity. Key it on plain values, or give it a small maxsize."
        )
    if case.single:
        return "Empty it once it is used, or write what it gathers to a file instead."
    example = ", as with deque(maxlen=N)" if case.holder_type in _QUEUE_LIKE else ""
    return f"Stop it from growing: {BOUND_IT}{example}."


HOST_OBJECTS = Kind(
    name="host-objects",
    matches=lambda _: True,
    summary="{container} keeps gathering Python objects",
    advice=advice,
    stops_at_entry=True,
    by_design=True,
)
