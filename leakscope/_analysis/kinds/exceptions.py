"""Exceptions that are kept, with the frames of their tracebacks."""

from leakscope._analysis.growth.kind import Kind

HELD_EXCEPTION = Kind(
    name="held-exception",
    matches=lambda held: held.in_exceptions,
    summary="{container} keeps exceptions, whose tracebacks keep their frames' tensors",
    advice=lambda _: (
        "Store str(error) or traceback.format_exc() instead of the exception, or call "
        "traceback.clear_frames(error.__traceback__) before you keep it."
    ),
    stops_at_entry=True,
)
