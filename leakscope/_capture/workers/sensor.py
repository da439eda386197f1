"""Having each DataLoader worker watch itself, however it starts, and taking in what it finds."""

from __future__ import annotations

import contextlib
import dataclasses
import pickle
import sys
from typing import Any

import msgspec
from msgspec.structs import replace

from leakscope._capture.base.faults import from_signal_handler
from leakscope._capture.base.sensor import LiveObjects, Recording, Sensor
from leakscope._capture.workers import our_share, starts, watch
from leakscope._model.records import DatasetSuspect
from leakscope._platform.forks import on_fork

_watching: list[WorkerSensor] = []
_starting: list[_Errand] = []  # for the worker that is being started
_ERRAND = "_leakscope_errand"
# It runs as a spawned worker is unpickled, where an error of ours would end the worker.
_ARRIVAL = f"""
try:
    import pickle, {watch.__name__} as watch
    watch.begin(pickle.loads(options), page, shares)
except Exception:
    pass
"""


class _Errand:
    """What a worker needs. A forked one inherits it; any other gets it with its `Process`."""

    def __init__(self, recording: Recording, page: watch.Page) -> None:
        self.options = dataclasses.replace(recording.options, folder=recording.user_code.folder)
        self.page, self.shares = page.memory, our_share.shared_page()

    def __reduce__(self) -> tuple[Any, ...]:
        given = {"options": pickle.dumps(self.options), "page": self.page, "shares": self.shares}
        return exec, (_ARRIVAL, given)


class WorkerSensor(Sensor):
    def __init__(self, recording: Recording) -> None:
        super().__init__(recording)
        self._page: watch.Page | None = None
        self._fastest: DatasetSuspect | None = None
        _watching.append(self)
        starts.start_patch.add(self)

    def before_start(self, process: Any) -> None:
        user_code = self.recording.user_code
        for frame in user_code.frames(sys._getframe())[-1:]:
            starts.lines[process] = user_code.locate_code(frame.f_code, frame.f_lineno)
        if starts.note(process) and _watching[-1:] == [self]:
            self._page = self._page or watch.Page()
            _starting[:] = [_Errand(self.recording, self._page)]
            vars(process)[_ERRAND] = _starting[0]

    def after_start(self, process: Any) -> None:
        if vars(process).pop(_ERRAND, None):
            _starting.clear()

    def fail(self, error: Exception) -> None:
        """The worker is still measured from outside."""
        if from_signal_handler(error):
            raise error

    def on_tick(self) -> None:
        if self._page is not None and self in _watching and (answer := self._page.answer()):
            _watching.remove(self)
            with contextlib.suppress(msgspec.DecodeError):  # two loaders' workers wrote at once
                for suspect in msgspec.json.decode(answer, type=list[DatasetSuspect]):
                    self.recording.append(suspect)
                    self._fastest = self._fastest or suspect

    def on_snapshot(self, objects: LiveObjects) -> None:
        self._count_batches()

    def _count_batches(self) -> None:
        if self._page is not None and (known := self._fastest) is not None:
            batches = self._page.batches()
            if batches != known.batches:
                self._fastest = replace(known, batches=batches)
                self.recording.append(self._fastest)

    def close(self, error: BaseException | None) -> None:
        starts.start_patch.remove(self)
        self.on_tick()
        self._count_batches()
        self._page = None
        if self in _watching:
            _watching.remove(self)
        if not starts.start_patch.heard:
            our_share.pages.clear()  # which closes its files


def make(recording: Recording) -> list[Sensor]:
    return [WorkerSensor(recording)]


def _in_child() -> None:
    _watching.clear()
    if _starting:
        errand = _starting.pop()
        watch.begin(errand.options, errand.page, errand.shares)


on_fork(in_child=_in_child)
