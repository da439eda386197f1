"""Growth that no tensor accounts for: in the allocator's reserve, outside it, in pinned memory.

These counters move in whole segments, and all rise during warm-up: the cache until it has met
the largest batch, the context as kernels load. So beyond a growing trend, a finding needs a gain
of several segments that goes on through every quarter of the growth.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from itertools import pairwise

from leakscope._analysis.cuda.ladder import expandable, levels_of, setting
from leakscope._analysis.cuda.limits import headroom, used_channel
from leakscope._analysis.series import trend
from leakscope._model.cuda import Device
from leakscope._model.results import Finding, Note
from leakscope._model.run import Run
from leakscope._units import MIB, plural, size

_FEWEST_STEPS = 20
_SMALLEST_RESERVE_GAIN = 64 * MIB  # more than three of the segments for middling blocks
_SMALLEST_OUTSIDE_GAIN = 8 * MIB  # four of the driver's pages
_SMALLEST_PINNED_GAIN = 8 * MIB
_SLOWEST_QUARTER = 0.1  # of the whole gain
_WINDOWS = 32


@dataclass(frozen=True)
class Climb:
    steps: list[int]
    values: list[int]
    rate: int

    @property
    def gain(self) -> int:
        return self.values[-1] - self.values[0]

    def gain_of(self, steps: list[int], values: list[int]) -> float:
        """How far another series rose over the same steps."""
        if not steps:
            return 0
        first, last = (trend.value_at(steps, values, self.steps[end]) for end in (0, -1))
        return last - first


def sustained(run: Run, steps: list[int], values: list[int], smallest: int) -> Climb | None:
    if not values or max(values) - min(values) < smallest:
        return None
    last_step, last_value = steps[-1], values[-1]
    steps, values = trend.floors(steps, values, _WINDOWS)
    if steps[-1] < last_step:
        steps, values = [*steps, last_step], [*values, last_value]
    if not (found := trend.judge(steps, values)).growing:
        return None
    # The first rise may be the whole of the warm-up, so growth is counted from its top.
    start = found.onset + 1
    climb = Climb(steps[start:], values[start:], round(found.rate))
    span = climb.steps[-1] - climb.steps[0]
    if span < _FEWEST_STEPS or climb.gain < smallest or climb.rate < run.header.threshold:
        return None
    marks = [trend.value_at(steps, values, climb.steps[0] + span * n / 4) for n in range(5)]
    gains = [after - before for before, after in pairwise(marks)]
    steady = gains[0] > 0 and min(gains[2:]) >= _SLOWEST_QUARTER * sum(gains[1:]) and gains[1] > 0
    return climb if steady else None


def reserve_growth(run: Run, device: Device) -> Finding | Note | None:
    name = device.device
    reserved = run.reading(f"{name}.reserved")
    climb = sustained(run, reserved.steps, reserved.low, _SMALLEST_RESERVE_GAIN)
    if climb is None:
        return None
    used = run.reading(used_channel(run, name))
    # By floors, as a batch that is alive between steps is noise; by ends, for a late leap.
    floor_gain = climb.gain_of(*trend.floors(used.steps, used.low))
    if not used.steps or max(floor_gain, climb.gain_of(used.steps, used.low)) > climb.gain / 4:
        return None
    peaks = {one.step: one.peak for one in levels_of(run, name) if one.peak is not None}
    at = sorted(step for step in peaks if step >= climb.steps[0])
    if len(at) > 1:
        first, last = (trend.value_at(climb.steps, climb.values, at[end]) for end in (0, -1))
        if peaks[at[-1]] - peaks[at[0]] > (last - first) / 2:
            return Note(
                "growing-peak",
                f"torch's reserve on {name} grew by {size(climb.gain)} because each step needs "
                "more than the last, though it frees it again. Inputs may be getting larger.",
            )
    return _finding(
        run,
        name,
        "fragmentation",
        climb,
        summary="torch's reserve grows while the memory in use does not",
        keeps="free blocks that later requests do not fit, or that a small live block pins down",
        basis=f"the allocator's counters at {plural(len(reserved.steps), 'step')}",
        fix=_fragmentation_advice(device),
        caveats=(
            "The allocator gives back wholly free segments before it runs out of memory, so this "
            "may cost only time, and room for other processes.",
        ),
    )


def _fragmentation_advice(device: Device) -> str:
    shapes = "pad or bucket inputs to a few sizes, and run the largest first"
    if device.backend != "native":
        return (
            f"To let the {device.backend} pool reuse its blocks, {shapes}. "
            "torch.cuda.empty_cache() between phases trims it."
        )
    if expandable(device):
        return (
            f"Expandable segments are on already, so {shapes}. Each stream has a cache of its "
            "own: reuse streams. torch.cuda.empty_cache() between phases unmaps free pages."
        )
    kept = [
        option
        for option in device.settings.split(",")
        if option and not option.startswith(("expandable_segments:", "max_split_size_mb:"))
    ]
    advice = f"Set PYTORCH_CUDA_ALLOC_CONF={','.join([*kept, 'expandable_segments:True'])}"
    if limit := setting(device, "max_split_size_mb"):
        advice += f" in place of max_split_size_mb:{limit}, which keeps large blocks from reuse"
    return f"{advice}. Where that is not supported, {shapes}."


def outside_growth(run: Run, device: Device) -> Finding | None:
    name = device.device
    process, reserved = run.reading(f"{name}.process"), run.reading(f"{name}.reserved")
    # A row that spans several steps may hold the two from different moments. If the reserve moved
    # within it, their difference means nothing.
    settled = {
        step: low
        for step, low, high in zip(reserved.steps, reserved.low, reserved.high, strict=True)
        if low == high
    }
    outside = {
        step: value - settled[step]
        for step, value in zip(process.steps, process.values, strict=True)
        if step in settled
    }
    for one in levels_of(run, name):
        if one.process is not None and one.reserved is not None:
            outside[one.step] = one.process - one.reserved
    steps = sorted(outside)
    climb = sustained(run, steps, [outside[step] for step in steps], _SMALLEST_OUTSIDE_GAIN)
    if climb is None:
        return None
    return _finding(
        run,
        name,
        "outside-allocator",
        climb,
        summary="the process takes device memory that torch's allocator does not know of",
        keeps="memory from the driver: another library's buffers, handles, plans or loaded kernels",
        basis=f"this process in NVML, less torch's reserve, at {plural(len(steps), 'step')}",
        fix=(
            "Look for what the loop makes anew on the GPU without torch's allocator: a CuPy, "
            "TensorRT or ONNX Runtime object, a process group, a video decoder, a compiled kernel "
            "or cudaMalloc in an extension. Make it once or release it; empty_cache() cannot."
        ),
        room=headroom(run, name),
    )


def pinned_growth(run: Run) -> Note | None:
    pinned = run.reading("cpu.pinned")
    climb = sustained(run, pinned.steps, pinned.low, _SMALLEST_PINNED_GAIN)
    if climb is None:
        return None
    return Note(
        "pinned-memory",
        f"Pinned host memory grows by {size(climb.rate)} a step, to {size(climb.values[-1])}. "
        "torch rounds each pinned block up to a power of two and keeps freed ones for reuse.",
    )


def _finding(
    run: Run,
    device: str,
    kind: str,
    climb: Climb,
    *,
    summary: str,
    keeps: str,
    basis: str,
    fix: str,
    caveats: tuple[str, ...] = (),
    room: int | None = None,
) -> Finding:
    steps_left = None if room is None or climb.rate <= 0 else room // climb.rate
    pace = run.rows[-1].seconds / run.steps if run.steps else None
    return Finding(
        kind=kind,
        device=device,
        holder=None,
        bytes_per_step=climb.rate,
        bytes_held=climb.gain,
        fix=fix,
        # Without the device, so that the ranks of one job share it.
        fingerprint=hashlib.sha256(kind.encode()).hexdigest()[:6],
        summary=summary,
        keeps=keeps,
        basis=basis,
        caveats=caveats,
        first_step=climb.steps[0],
        last_step=climb.steps[-1],
        steps_left=steps_left,
        seconds_left=None if steps_left is None or pace is None else steps_left * pace,
        limit="" if room is None else f"{size(room)} still free",
        curve=tuple(
            (step, value - climb.values[0])
            for step, value in zip(climb.steps, climb.values, strict=True)
        ),
    )
