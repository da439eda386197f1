"""Small files that ask for much. `scripts/stress_run_files.py` runs these at their full size."""

import json
import runpy
from pathlib import Path

import pytest

import leakscope
from leakscope._runfile import limits

STRESS = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "stress_run_files.py"))
SHAPES = pytest.mark.parametrize("shape", STRESS["SHAPES"], ids=lambda shape: shape.__name__)


@SHAPES
def test_within_the_limits_every_format_is_made_under_a_cap_on_memory(shape, tmp_path):
    STRESS["write"](path := tmp_path / "run.leaks", shape, 0.03)
    status, errors, *_ = STRESS["report"](path, cap_bytes=256 << 20)
    assert status == 0, errors


@SHAPES
def test_past_a_limit_the_file_is_refused(shape, tmp_path, monkeypatch):
    STRESS["write"](path := tmp_path / "run.leaks", shape, 0.03)
    for name in limits.LIMITS.keys() - STRESS["UNSCALED"]:
        monkeypatch.setitem(limits.LIMITS, name, limits.LIMITS[name] // 50)
    with pytest.raises(leakscope.LeakscopeError, match=r"run.leaks is too large .* the limit is"):
        leakscope.load(path)


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ([f"d{n}.rss" for n in range(20_000)], "20,000 counters, and the limit is 1,024"),
        ([f"d{n}.rss" for n in range(1000)], "1,000 devices"),
        (["d" * 500_000 + ".rss"], "500,000 characters in a device's name"),
    ],
)
def test_a_megabyte_of_channels_and_rows_is_refused_with_one_message(names, words, tmp_path):
    lines = [{"leakscope_run": 1}, {"record": "channels", "names": names}, *STRESS["rows"](10_000)]
    path = tmp_path / "run.leaks"
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    status, errors, *_ = STRESS["report"](path, cap_bytes=256 << 20)
    assert (status, errors.count("\n")) == (2, 1)
    assert words in errors


def test_a_huge_file_is_refused_unread(tmp_path):
    with open(path := tmp_path / "run.leaks", "w") as file:
        file.write('{"leakscope_run":1}\n')
        file.truncate(limits.LARGEST_FILE + 1)
    with pytest.raises(leakscope.LeakscopeError, match="the limit is 512 MiB"):
        leakscope.load(path)


def test_a_file_that_the_free_memory_cannot_hold_gets_a_message(tmp_path):
    snapshot = {"record": "snapshot", "step": 1, "changed": [{"path": 0}] * 100_000}
    lines = [{"leakscope_run": 1}, *STRESS["variables"](1)]
    path = tmp_path / "run.leaks"
    path.write_text("\n".join([*map(json.dumps, lines), *[json.dumps(snapshot)] * 30, ""]))
    status, errors, *_ = STRESS["report"](path, cap_bytes=256 << 20)
    assert (status, errors.count("\n")) == (2, 1), errors
    assert "memory" in errors


def test_a_frame_of_too_many_rows_is_refused(tmp_path, monkeypatch):
    STRESS["write"](path := tmp_path / "run.leaks", STRESS["snapshots"], 0.001)
    monkeypatch.setattr("leakscope._render.sheets.MOST_TENSOR_ROWS", 1000)
    with pytest.raises(leakscope.LeakscopeError, match="24,960 rows, and the limit is 1,000"):
        leakscope.load(path).to_pandas("tensors")


def test_of_very_many_leaks_the_largest_are_shown_and_all_are_counted(tmp_path):
    STRESS["write"](path := tmp_path / "run.leaks", lambda most: STRESS["leaks"](most, 120), 1)
    report = leakscope.load(path)
    assert len(report.findings) == 100
    assert "Left out: 20 smaller leaks." in str(report)
    assert report.accounts["cpu"].leaking == 120 * report.findings[0].bytes_held
