"""A watched stretch of a program: it opens the recorder, and writes the reports when it closes."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from msgspec.structs import replace

from leakscope import _settings
from leakscope._analysis.diagnose import diagnose
from leakscope._capture.base import names
from leakscope._capture.base.faults import from_signal_handler
from leakscope._capture.base.messages import summary
from leakscope._model.errors import LeakscopeError, warn
from leakscope._model.records import End, Header, Mark, Notice
from leakscope._model.run import Run
from leakscope._platform import folders
from leakscope._platform.own_work import OwnWork
from leakscope._platform.threads import RLock
from leakscope._report import Report
from leakscope._runfile import RunWriter, parse_run
from leakscope._scope.alerts import Alerts, OnLeak
from leakscope._scope.delivery import print_summary, save_or_warn
from leakscope._scope.exits import closing, open_scopes, opened
from leakscope._scope.header import describe_run
from leakscope._scope.stepping import Pass, steps_over
from leakscope._settings.options import RUN_SUFFIX, Options

if TYPE_CHECKING:
    from leakscope._capture.recorder import Recorder

T = TypeVar("T")


class Children(Protocol):
    """The other processes of the job that a scope's process leads."""

    options: Options  # with the names of the whole job's reports

    def look(self) -> None: ...
    def settle(self, wait: bool) -> list[Notice]: ...
    def report(self, own: Report, run_files: list[Path]) -> tuple[Report, list[Path]]: ...


class Scope:
    """What `leakscope.watch()` gives a `with` block, and a decorated function as `.scope`."""

    def __init__(
        self,
        options: Options,
        *,
        subject: str | None = None,
        command: str | None = None,
        stop_after: tuple[int, Callable[[], object]] | None = None,
        children: Children | None = None,
        on_leak: OnLeak | None = None,
    ) -> None:
        self._disabled = _settings.disabled()
        self._options, self._subject, self._command = options, subject, command
        self._stop_after, self._children = stop_after, children
        self._function: object = None  # that it decorates
        self._writer: RunWriter | None = None
        self._recorder: Recorder | None = None
        self._closed = self._explicit = self._in_step = self._faulted = False
        self._opening = RLock()
        self._pass: weakref.ref[Pass[Any]] | None = None
        self._alerts = Alerts(options.quiet, on_leak)
        self._final: Report | None = None
        self._paths: list[Path] = []
        if not self._disabled:
            _settings.check_outputs(options)

    def __reduce__(self) -> tuple[Callable[[], Scope], tuple[()]]:
        """A copy watches nothing, so an object that holds a scope can still be copied or sent."""
        return _idle_scope, ()

    def __enter__(self) -> Scope:
        if self._closed and not self._disabled:
            raise LeakscopeError("this scope has closed; call leakscope.watch() for a new one")
        self._open(detect=True)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._finish(error)

    def steps(self, iterable: Iterable[T]) -> Iterable[T]:
        """Yield the same items, one step each. Call it again for each epoch."""
        if not isinstance(iterable, Iterable) and not hasattr(type(iterable), "__getitem__"):
            raise TypeError(f"scope.steps() needs an iterable, not {type(iterable).__name__}")
        if self._disabled:
            return iterable
        self._count_explicitly()
        return steps_over(iterable, self)

    def step(self) -> None:
        """End a step."""
        if not self._explicit:
            self._count_explicitly()
        self._end_step()

    def end_epoch(self) -> None:
        """End an epoch, so that what each epoch clears is told from what none does."""
        if (recorder := self._recorder) is not None:
            with self._barrier("end an epoch", recorder):
                recorder.epoch_ended()

    def phase(self, name: str) -> None:
        """Mark on the timeline that a phase, such as "validation", begins."""
        if (recorder := self._recorder) is not None:
            with self._barrier("mark a phase", recorder):
                recorder.emit(Mark(recorder.step, "phase", names.label(str(name)[:200])))

    @property
    def latest(self) -> dict[str, int]:
        """The newest counters by name, such as "cuda:0.requested" and "cpu.rss", ready to log."""
        if (recorder := self._recorder) is not None:
            with self._barrier("read the counters", recorder):
                return dict(recorder.rows.newest())
        return {}

    @property
    def paths(self) -> list[Path]:
        """The files written so far."""
        return list(self._paths)

    @property
    def report(self) -> Report:
        """A report of the run so far."""
        if self._final is not None:
            return self._final
        run = self._run_so_far()
        report = Report(run, diagnose(run))
        if not run.running:
            self._final = report
        return report

    def close(self) -> None:
        """End the run and write its reports."""
        self._finish(None)

    @contextlib.contextmanager
    def _barrier(self, task: str, recorder: Recorder | None = None) -> Iterator[None]:
        """A fault of ours costs one warning, unless the recorder has already given one."""
        try:
            yield
        except Exception as error:
            if from_signal_handler(error):
                raise
            if not self._faulted and not (recorder and recorder.faulted):
                self._faulted = True
                warn(f"cannot {task} ({summary(error)}); your program goes on")

    def _run_so_far(self) -> Run:
        if (recorder := self._recorder) is not None:
            with self._barrier("write the newest steps", recorder):
                recorder.flush()
        writer = self._writer or RunWriter(self._describe(), ())
        run = parse_run(writer.read(), "this run")
        run.running = run.last(End) is None
        return run

    def _describe(self) -> Header:
        return describe_run(self._options, self._subject, self._command)

    def _open_writer(self) -> RunWriter:
        if self._writer is None:
            if not self._options.attached:  # its caller names the files
                self._options = _settings.for_rank(self._options, _settings.rank())
            files = [path for path in self._options.out if path.suffix == RUN_SUFFIX]
            self._writer = RunWriter(self._describe(), files)
            self._paths = files
            folders.leave_to_program(self._options.new_folders)
        return self._writer

    def _open(self, detect: bool) -> None:
        with self._opening:
            if self in open_scopes or self._closed or self._disabled:
                return
            try:
                opened(self)  # first, for another thread may fork while we hold the lock
                from leakscope._capture.recorder import Recorder

                with OwnWork():
                    self._recorder = Recorder(self._options, self._open_writer(), detect)
            except Exception as error:
                with closing(self):
                    self._give_up(error)
                return
            self._recorder.snapshots.tracing.function = self._function
            self._recorder.stop_after = self._stop_after
            self._recorder.snapshots.listener = self._after_snapshot

    def _give_up(self, error: Exception) -> None:
        if from_signal_handler(error):
            raise error
        if isinstance(error, LeakscopeError) and self._subject is None:
            raise error  # a block has not begun, whereas a function is called in mid-job
        self._disabled = True
        text = f"cannot start watching ({summary(error)})"
        warn(f"{text}; your program goes on")
        if self._writer is not None:
            with contextlib.suppress(Exception):
                self._writer.append(Notice("internal-error", f"leakscope {text}."))
                self._paths = self._writer.close()

    def _count_explicitly(self) -> None:
        self._open(detect=False)
        if (recorder := self._recorder) is not None:
            with self._barrier("count steps", recorder):
                recorder.count_explicitly()
        self._explicit = True

    def _begin_pass(self, started: weakref.ref[Pass[Any]]) -> None:
        if self._in_step:  # the last pass was left by `break`
            self._end_step()
        self._pass = started
        if (recorder := self._recorder) is not None:
            with self._barrier("follow the loop", recorder):
                recorder.follow_pass(started)

    def _end_step(self) -> None:
        self._in_step = False
        if (recorder := self._recorder) is not None:
            recorder.end_step()

    def _take_rank(self, writer: RunWriter) -> None:
        """A spawned process knows only its index on its own machine, until it joins its group."""
        if writer.header.rank is None and (place := _settings.rank_in_group()):
            if any(_settings.rank_in_name(path) is not None for path in self._options.out):
                self._options = _settings.for_rank(self._options, place)
            self._paths = [path for path in self._options.out if path.suffix == RUN_SUFFIX]
            writer.relabel(replace(writer.header, rank=place[0], world_size=place[1]), self._paths)

    def _after_snapshot(self, grew: bool) -> None:
        if self._writer is not None and not self._options.attached:  # its caller has the file open
            self._take_rank(self._writer)
        if self._children is not None:
            self._children.look()
        if (recorder := self._recorder) is not None and self._alerts.is_due(recorder.step, grew):
            self._alerts.review(recorder, self._run_so_far(), self._epoch_steps_left())

    def _epoch_steps_left(self) -> int | None:
        """0 where the loop shows no epochs, and None where their length is unknown."""
        current = None if self._pass is None else self._pass()
        if current is not None and current.length is not None:
            return current.length - current.done
        detector = self._recorder and self._recorder.detector
        return detector.epoch_steps_left() if detector else 0

    def _finish(self, error: BaseException | None) -> None:
        with closing(self):
            self._end(error)

    def _end(self, error: BaseException | None) -> None:
        with self._opening:
            if self._closed:
                return
            self._closed = True
        if self._disabled:
            return
        with self._barrier("finish the report"):
            recorder, self._recorder = self._recorder, None
            end = None
            if recorder is not None:  # first, as it frees descriptors, of which none may be left
                with self._barrier("stop watching", recorder):
                    end = recorder.close(error, unfinished=self._in_step)
            self._deliver(end, wait=error is None)

    def _deliver(self, end: End | None, wait: bool) -> None:
        """End the run file, take in the job's other processes, and write the reports."""
        writer, children = self._open_writer(), self._children
        if children is not None:
            with self._barrier("gather the other processes"):
                for notice in children.settle(wait):
                    writer.append(notice)
        if end is not None:
            writer.append(end)
        self._paths = writer.close()
        out, run_files = self._options.out, self.paths
        if children is not None:
            own, out = out, children.options.out
            # As the rank that Lightning has made it.
            self._save([path for path in own if path not in out], writer)
            with self._barrier("read the other processes"):
                self._final, others = children.report(self.report, run_files)
                self._paths += others
        self._save(out, writer)
        if not self._options.quiet and not self._options.followed:
            print_summary(self.report, self._paths)

    def _save(self, out: Iterable[Path], writer: RunWriter) -> None:
        for path in out:
            if path.suffix != RUN_SUFFIX:
                with self._barrier(f"write {path}"):
                    if save_or_warn(self.report, path, writer.warned):
                        self._paths.append(path)

    def _abandon(self) -> None:
        """A forked child, such as a DataLoader worker, must not write to its parent's run."""
        recorder, self._recorder = self._recorder, None
        self._closed = self._disabled = True
        self._opening = RLock()
        if self._writer is not None:
            self._writer.abandon()
        if recorder is not None:
            recorder.abandon()


def _idle_scope() -> Scope:
    scope = Scope(Options())
    scope._disabled = True
    return scope
