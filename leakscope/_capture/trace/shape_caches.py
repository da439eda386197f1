"""Calls into libraries that keep a plan for each shape of input, and what stays from them.

torch has no passive way to list the operations of a step: a dispatch mode changes which kernels
run, and the profiler is the program's to start. So a call is known by the name on its line, and
the counters are read on both sides of it, but only while new shapes keep coming.
"""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from time import perf_counter
from types import CodeType, FrameType
from typing import NamedTuple

import torch

from leakscope._capture.base import racy_reads
from leakscope._capture.base.sensor import Recording
from leakscope._capture.base.torch_private import C, TensorBase, cufft_capacity, undisturbed
from leakscope._capture.trace.counters import IN_HEAP, IN_MAPPINGS, Counters, Key
from leakscope._capture.trace.line_meter import names_by_line
from leakscope._capture.trace.new_shapes import NewShapes
from leakscope._capture.trace.planned_calls import PLANNED
from leakscope._capture.trace.positions import Position, allocation_at
from leakscope._model.records import (
    CUDNN_ATTENTION,
    CUDNN_CONVOLUTION,
    CUFFT,
    ONEDNN,
    Allocation,
    ShapeCache,
)
from leakscope._model.units import KIB

_SECONDS_A_STEP = 0.1
_SMALLEST_PLAN = 32 * KIB  # a call also leaves its graph nodes on the host
_RESULTS_A_STEP, _ENOUGH_PLANS = 64, 4


class _Call(NamedTuple):
    name: str
    position: Position
    on_devices: int
    levels: dict[Key, int | None]


class ShapeCaches:
    def __init__(self, recording: Recording, counters: Counters, held: NewShapes) -> None:
        """`held` looks at the shapes of the program's variables."""
        self._recording, self._counters, self._held = recording, counters, held
        self._returned, self._shapes = NewShapes(), list[object]()
        self._lines: dict[CodeType, dict[int, str]] = {}
        self._call: _Call | None = None
        self._spent, self._steps = 0.0, 0
        self._gains: defaultdict[str, Counter[Key]] = defaultdict(Counter)  # by library
        self._plans: defaultdict[str, Counter[tuple[str, Position]]] = defaultdict(Counter)

    @property
    def metering(self) -> bool:
        return self._held.keep_coming or self._returned.keep_coming

    @property
    def undecided(self) -> bool:
        """A driver hands out memory in lumps, so not every plan shows."""
        return self.metering and sum(map(Counter.total, self._plans.values())) < _ENOUGH_PLANS

    def heard(self, frame: FrameType, leaving: bool, value: object, position: Position) -> None:
        began, result = perf_counter(), value if type(value) is torch.Tensor else None
        if (call := self._call) is not None:
            self._call = None
            self._end(call, result)
        if result is not None and len(self._shapes) < _RESULTS_A_STEP:
            with undisturbed():
                shape = racy_reads.shape(result) or ()
            self._shapes.append(tuple(n for n in shape if type(n) is int))
        running = frame.f_back if leaving else frame
        name = running and self._name_on_line(running)
        if name and self._spent < _SECONDS_A_STEP and self.metering:
            self._call = _Call(name, position, self._counters.on_devices(), self._levels())
        if call or self._call:
            self._spent += perf_counter() - began

    def end_step(self) -> None:
        self._steps += self.metering
        self._returned.look(self._shapes)
        self._call, self._spent, self._shapes = None, 0.0, []

    def found(self) -> Iterator[Allocation]:
        for library, plans in self._plans.items():
            if plans.total() < 2:
                continue
            name, position = plans.most_common(1)[0][0]
            steps = max(1, self._steps)
            for (device, counter), gain in (+self._gains[library]).items():
                cache = ShapeCache(library, name, plans.total() / steps, _capacity(library))
                yield from allocation_at(
                    self._recording, position, device, gain // steps, counter=counter, cache=cache
                )

    def _name_on_line(self, frame: FrameType) -> str | None:
        code = frame.f_code
        if PLANNED.keys().isdisjoint(code.co_names):
            return None
        if code not in self._lines:
            self._lines[code] = {n: name for n, name in names_by_line(code) if name in PLANNED}
        return self._lines[code].get(frame.f_lineno)

    def _levels(self) -> dict[Key, int | None]:
        return {key: read() for key, read in self._counters.readers.items()}

    def _end(self, call: _Call, result: torch.Tensor | None) -> None:
        gains = {
            key: level - before
            for key, level in self._levels().items()
            if level is not None and (before := call.levels.get(key)) is not None
        }
        on_cpu, on_gpu = PLANNED[call.name]
        if self._counters.on_devices() != call.on_devices:
            library = on_gpu
            gains.pop(IN_MAPPINGS, None)  # the allocator's new segments are address space too
            if library == CUDNN_ATTENTION and not C._get_cudnn_sdp_enabled():
                return
        else:
            # The result is on the heap, so only the mapping of new machine code is a sure sign.
            library = on_cpu if gains.get(IN_MAPPINGS, 0) >= _SMALLEST_PLAN else ""
            if library and result is not None:
                with undisturbed():
                    gains[IN_HEAP] -= TensorBase.numel(result) * TensorBase.element_size(result)
        if library and max(gains.values(), default=0) >= _SMALLEST_PLAN:
            self._gains[library].update(gains)
            self._plans[library][call.name, call.position._replace(caller=None)] += 1


def _capacity(library: str) -> int | None:
    """How many plans it keeps. None is no limit."""
    if library == CUFFT:
        return int(cufft_capacity(C._cuda_getDevice()))
    if library == ONEDNN:
        own = _setting(1024, "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "DNNL_PRIMITIVE_CACHE_CAPACITY")
        return max(own, _setting(1024, "LRU_CACHE_CAPACITY"))  # torch has one more in front of it
    if library == CUDNN_CONVOLUTION:
        return _setting(10_000, "TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT") or None
    return None


def _setting(default: int, *names: str) -> int:
    values = (os.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.removeprefix("-").isdecimal()), default)
