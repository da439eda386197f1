"""Strings, buffers and streams that are added to, and never emptied."""

import pytest

PIECE = 200_000
PROGRAM = """
    import array, io, types
    def main(steps):
        log = types.SimpleNamespace(kept={empty})
        for step in steps:
            if FIXED:
                log.kept = {empty}
            piece = bytes([65 + step % 9]) * {piece}
            if step % {every} == 0:
                {add}
"""


@pytest.mark.parametrize(
    ("empty", "add", "every"),
    [
        ("io.BytesIO()", "log.kept.write(piece)", 1),
        ("io.BytesIO()", "log.kept.write(piece)", 4),
        ("io.StringIO()", "print(piece.decode(), file=log.kept)", 1),
        ("array.array('b')", "log.kept.frombytes(piece)", 1),
        ("bytearray()", "log.kept.extend(piece)", 1),
        ("b''", "log.kept += piece", 1),
        ("''", "log.kept = log.kept + piece.decode()", 1),
    ],
)
def test_a_buffer_that_grows_has_a_holder_and_a_line(leak, empty, add, every):
    finding = leak(PROGRAM.format(empty=empty, add=add, every=every, piece=PIECE), steps=80)
    assert (finding["holder"], finding["stored_at"]["source"]) == ("log.kept", add)
    assert finding["bytes_per_step"] == pytest.approx(PIECE / every, rel=0.15)  # they reserve 1/8
    assert "deque" not in finding["fix"]


@pytest.mark.parametrize(
    "refill",
    [
        "log.kept = io.BytesIO(); log.kept.write(piece)",
        "log.kept.seek(0); log.kept.truncate(); log.kept.write(piece)",
        "log.kept = io.BytesIO(); log.kept.write(piece); log.last = log.kept; log.last.close()",
        "log.kept = bytearray(piece)",
    ],
)
def test_a_buffer_that_each_step_fills_afresh_with_more_is_no_leak(watch, refill):
    lines = refill.replace("; ", "\n" + " " * 16)
    report = watch(f"""
        import io, types
        def main(steps):
            log = types.SimpleNamespace(kept=io.BytesIO())
            for step in steps:
                piece = bytes(20_000 * (step + 1))
                {lines}
    """)
    assert report["verdict"] == "clean", report["text"]
