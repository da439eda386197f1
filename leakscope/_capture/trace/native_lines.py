"""The line across which a native counter rises, inside libraries too, and what it calls."""

from __future__ import annotations

import ctypes
import dis
from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import median
from time import perf_counter
from types import BuiltinFunctionType, CodeType, FrameType, ModuleType

from leakscope._capture.base.sensor import Recording
from leakscope._capture.trace.native_counters import IN_HEAP, IN_MAPPINGS, Key, Reader, mappings
from leakscope._capture.trace.positions import NOWHERE, Line, Position, allocation_at
from leakscope._capture.walk.roots import loaded_modules, namespace_of
from leakscope._model.records import DRIVER, Allocation

_SECONDS_A_STEP = 0.03  # for each counter
_DRIVER_SECONDS = 20e-6  # no line gets memory from a GPU's driver sooner
_MOST_LINES = 6


def names_by_line(code: CodeType) -> Iterator[tuple[int, str]]:
    """The globals and attributes that each line loads."""
    lines = {at: line for start, end, line in code.co_lines() for at in range(start, end, 2)}
    for each in dis.get_instructions(code):
        if each.opcode in dis.hasname and each.opname.startswith("LOAD_"):
            yield lines.get(each.offset) or 0, each.argval


class _Meter:
    def __init__(self, read: Reader, shortest: float) -> None:
        self._read, self._shortest = read, shortest
        self._level: int | None = None
        self._spent = 0.0
        self._step: Counter[Position] = Counter()
        self.gains: defaultdict[Position, list[int]] = defaultdict(list)  # one for each step

    def charge(self, position: Position, seconds: float) -> None:
        if self._spent > _SECONDS_A_STEP or (seconds < self._shortest and self._level is not None):
            return
        began, before, self._level = perf_counter(), self._level, self._read()
        if before is not None and self._level is not None and self._level != before:
            self._step[position._replace(caller=None)] += self._level - before
        self._spent += perf_counter() - began

    def end_step(self) -> None:
        for position, gain in self._step.items():
            self.gains[position].append(gain)
        self._level, self._spent, self._step = None, 0.0, Counter()


class NativeLines:
    def __init__(self, recording: Recording, readers: dict[Key, Reader]) -> None:
        self._recording = recording
        self._meters = {
            key: _Meter(read, _DRIVER_SECONDS * (key[1] == DRIVER)) for key, read in readers.items()
        }
        self._at, self._since, self._steps = NOWHERE, 0.0, 0
        self._mappings = mappings() if IN_MAPPINGS in readers else Counter()

    def heard(self, frame: FrameType, leaving: bool, value: object, position: Position) -> None:
        if position != self._at:
            seconds = perf_counter() - self._since
            for key, meter in self._meters.items():
                # A reading of the heap is dear, and the user's own lines have a meter already.
                if key != IN_HEAP or position.library or self._at.library:
                    meter.charge(self._at, seconds)
            self._at, self._since = position, perf_counter()

    def end_step(self) -> None:
        for key, meter in self._meters.items():
            if key != IN_HEAP:
                meter.charge(self._at, perf_counter() - self._since)
            meter.end_step()
        self._at, self._steps = NOWHERE, self._steps + 1

    def found(self) -> Iterator[Allocation]:
        for key, meter in self._meters.items():
            rates = Counter({
                position: round(median(gains) * len(gains) / self._steps)
                for position, gains in meter.gains.items()
                if len(gains) > 1 and (position.library or key != IN_HEAP)
            })  # fmt: skip
            grown = (mappings() - self._mappings).most_common(1) if key == IN_MAPPINGS else []
            for position, rate in (+rates).most_common(_MOST_LINES):
                yield from allocation_at(
                    self._recording,
                    position,
                    key[0],
                    rate,
                    counter=key[1],
                    calls=compiled_callee(position.library or position.line),
                    mapping=grown[0][0] if grown else "",
                )


def compiled_callee(line: Line | None) -> str:
    """The shared library or module that a line names through its file's globals."""
    if line is None:
        return ""
    code = line[0]
    files = (space for _, space in loaded_modules() if space.get("__file__") == code.co_filename)
    namespace, found = next(files, {}), ""
    names = [name for number, name in names_by_line(code) if number == line[1]]
    for name, following in zip(names, [*names[1:], ""], strict=False):
        value = namespace.get(name)
        if issubclass(type(value), ctypes.CDLL):
            return str(vars(value).get("_name") or "libc").rpartition("/")[2]
        if type(value) is BuiltinFunctionType and type(value.__self__) is ModuleType:
            value = value.__self__
        if type(value) is ModuleType and not found:
            inner = namespace_of(value).get(following)
            found = str(namespace_of(inner if type(inner) is ModuleType else value)["__name__"])
    return "" if found == "torch" else found
