"""What happens at the end of each step: a sample always, a tick at times, a snapshot when due."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from operator import methodcaller
from time import perf_counter
from traceback import walk_tb
from types import CodeType, FrameType
from typing import Any

from leakscope._capture.base.budget import Budget
from leakscope._capture.base.faults import Barrier
from leakscope._capture.base.frames import Named
from leakscope._capture.base.torch_private import (
    cuda,
    sequence_nr,
    set_eval_frame,
    uncompiled,
    undisturbed,
)
from leakscope._capture.base.usercode import UserCode
from leakscope._capture.counters.course import Course
from leakscope._capture.counters.heap import HeapGauge, Reading
from leakscope._capture.counters.rows import Rows
from leakscope._capture.peaks.sensor import PEAKS, PeakSensor
from leakscope._capture.scheduler import Scheduler
from leakscope._capture.sensors import Sensors
from leakscope._capture.snapshots import Snapshots
from leakscope._capture.steps.between_steps import BetweenSteps
from leakscope._capture.steps.calls import Calls
from leakscope._capture.steps.clock import Clock
from leakscope._capture.steps.detector import StepDetector
from leakscope._capture.steps.lead import UNITS, Lead, Sign
from leakscope._capture.steps.named import NamedStep
from leakscope._capture.steps.repetitions import Repetitions
from leakscope._capture.steps.requests import request_patch
from leakscope._capture.steps.training import NEVER_STEPPED, STOPPED_EARLY, Training
from leakscope._capture.walk.node_ages import NodeAges
from leakscope._capture.walk.roots import Space, Variables
from leakscope._model.base import Record
from leakscope._model.records import Baseline, Cost, End, Mark, Notice
from leakscope._model.units import MIB
from leakscope._platform.own_work import OwnWork
from leakscope._platform.shadows import take_loading_seconds
from leakscope._platform.threads import RLock, get_ident
from leakscope._runfile import RunWriter
from leakscope._settings.options import Options

_EAGER_STEPS = 64  # each of these is written at once, unless the run is idle
_TICK_SECONDS, _TICK_STEPS = 0.5, 512  # else a tick comes with whichever passes first
# A rise of the resident size brings a tick at once: a small one may be a leak's first sign, and a
# large one may end in a kill before the next write.
_FIRST_SIGN, _DANGER = MIB, 32 * MIB
# Reading the resident size costs a fast step more than all else. After the eager steps, a size that
# has not changed stands for a while, over steps too quick to touch more than a few megabytes.
_LEVEL_SECONDS, _LEVEL_STEPS, _QUICK_STEP_SECONDS = 0.025, 24, 0.004
_SETTING_UP = 10  # seconds that then count as one of `--steps`
_LONG_CALL = 0.25  # of the steps so far, so that such calls are few
_ON_TICK = methodcaller("on_tick")


class Recorder:
    def __init__(self, options: Options, writer: RunWriter, detect: bool) -> None:
        self.budget = budget = Budget(options.budget, take_loading_seconds())
        self._began = self._busy_since = budget.began
        self.options, self.user_code = options, UserCode(options.packages, options.folder)
        self.step = 0
        self.thread = get_ident()
        self.stop_after: tuple[int, Callable[[], object]] | None = None
        self.call_back: Callable[[], None] | None = None  # the program's, which may raise
        self.detector: StepDetector | None = None
        self._clock: Clock | None = None
        self._named: NamedStep | None = None
        self._writer = writer
        self._lock = RLock()
        self._busy = self._stopped = self._cut_short = False
        self._notices: set[str] = set()
        self._tick_time = self._rss_time = self._step_ended = 0.0
        self._rss = self._tick_step = self._tick_rss = self._highest_rss = self._epoch_ended_at = 0
        self._ages, self._scheduler = NodeAges(), Scheduler(options, budget)
        self._repetitions, self._between = Repetitions(), BetweenSteps()
        self._barrier = barrier = Barrier(self.notice)
        self.rows = rows = Rows(writer)
        self._heap = HeapGauge(rows, writer)
        self._peaks = PeakSensor(self, rows, self._heap, barrier)
        self._sensors = Sensors(barrier, self._peaks)
        self._course = Course(self, rows, self._heap)
        self._lead = Lead(self._course)
        self._training = Training(self._lead, rows.levels)
        self._calls = Calls(self._returning)
        self.snapshots = Snapshots(
            self, rows, self._heap, self._ages, self._sensors, self._scheduler, barrier, self._calls
        )
        self._tracing, self._searcher = self.snapshots.tracing, self.snapshots.searcher
        barrier.on_fault = self._tracing.stop
        self._ages.pending.append((0, sequence_nr()))
        if not rows.host.sees_heap:
            self.notice(
                "no-heap-counter",
                "This platform's malloc gives no count of its bytes, so host memory is judged by "
                "the walk and by resident size, which hides small leaks outside Python.",
            )
        self._sensors.open(self)
        if detect:
            self.detector = barrier.attempt("step detection", StepDetector, self, self._lead)
        if self.detector is not None:
            barrier.attempt("step detection", self._start_other_signs, self.detector)
        barrier.attempt("recording", self._begin)  # hooks are in place, so nothing may escape

    def _begin(self) -> None:
        self.first_step_begins()
        self.budget.spent = self.budget.seconds

    def _start_other_signs(self, detector: StepDetector) -> None:
        if step_at := self.options.step_at:
            self._named = NamedStep(step_at, self.options.folder, lambda: self.detected(Sign.NAMED))
            if self._named.start():
                detector.promote(Sign.NAMED)
            else:
                self._named = None
                self.notice("not-traced", "A debugger or coverage is running, so --step-at is off.")
        self._wind_clock()  # also for a process of the job that never comes to the named step

    def _wind_clock(self) -> None:
        """It runs while seconds may count."""
        wanted = self._lead.counted in (None, Sign.CLOCK) or self._lead.serves
        if wanted and self._clock is None and self.options.clock and not self._stopped:
            self._clock = Clock(self._end_second, self._end_trace, self._stop_by_clock)
        elif not wanted and self._clock is not None:
            self._clock.stop()
            self._clock = None

    def _end_second(self) -> None:
        self._exclusively("step detection", self._offer_second)
        with self._lock:
            if self._lead.counted == Sign.CLOCK:
                self._end_step()

    def _offer_second(self) -> None:
        if self._lead.counted != Sign.CLOCK and self._lead.goes_to_clock():
            self._count_by(Sign.CLOCK)

    def _stop_by_clock(self) -> None:
        """A program that has built a model is most likely still setting up, and gets more time."""
        if self._lead.counted == Sign.CLOCK and self.detector is not None:
            self._stop_if_due(self.step // (_SETTING_UP if self.detector.expects_steps else 1))

    def _end_trace(self) -> None:
        if self._tracing.tracing and self._lead.counted == Sign.CLOCK:
            self._exclusively("tracing", self._tracing.conclude)

    def _stop_other_signs(self) -> None:
        for sign in (self._clock, self._named):
            if sign is not None:
                sign.stop()

    # What sensors and traces may ask for.

    def append(self, record: Record) -> None:
        self._writer.append(record)

    def emit(self, record: Record) -> None:
        with self._lock:
            self._writer.append(record)
            if not self._busy:
                self.flush()

    def gauge(self, channel: str, value: int) -> None:
        self.rows.gauge(self.step, channel, value)

    def notice(self, kind: str, text: str) -> None:
        if text not in self._notices:
            self._notices.add(text)
            self._writer.append(Notice(kind, text))

    def snapshot_now(self, frames: list[FrameType] | None = None) -> None:
        # Not for ever: autograd's thread may ask while the watched one holds the lock and waits.
        if self._lock.acquire(timeout=5):
            try:
                if not self._busy:
                    self._exclusively("taking snapshots", self.snapshots.mid_step, frames)
                    self.flush()
            finally:
                self._lock.release()

    # What the step detector reports.

    def first_step_begins(self) -> None:
        """Or may: the last such moment is what the run's growth is measured from."""
        if not self.step or self._lead.counted == Sign.CLOCK:
            self._exclusively("recording", self._record_baseline)

    def _record_baseline(self) -> None:
        with undisturbed():
            self.append(Baseline(self._heap.counters(self._heap.level()) | self.rows.now()))

    def detected(self, sign: Sign) -> None:
        if sign != self._lead.counted:
            with self._lock:
                if sign < self._lead.heard:  # another thread has just heard a better one
                    return
                if sign != self._lead.counted:
                    self._count_by(sign)
        self.end_step()

    def count_explicitly(self) -> None:
        if self.detector is not None:
            self.detector.promote(Sign.EXPLICIT)
        if self._lead.counted != Sign.EXPLICIT:
            self._count_by(Sign.EXPLICIT)

    def follow_pass(self, current: Callable[[], Any]) -> None:
        """`current` gives our iterator, which no walk can see on a `for` loop's stack."""
        self.snapshots.snapshotter.roots.current_pass = current
        self.first_step_begins()

    def _count_by(self, sign: Sign) -> None:
        with self._lock:
            if self._lead.count_by(sign) and self.step:
                self.step = self._tick_step = 0
                self.rows.discard()
                self._scheduler.restart()
                self.snapshots.restart()
                self._course.restart()
                self.append(Mark(0, "restart"))
                self._notices.clear()
            elif self.step:  # training has begun at last, as it does after a replay buffer fills
                self._scheduler.reopen(self.step)
                self._tick_step = 0
            self._wind_clock()
            options = self.options
            text = f"run of {options.step_at}" if sign == Sign.NAMED else UNITS[sign]
            least = options.request_threshold if sign == Sign.REQUEST else options.threshold
            self._course.threshold = least
            self.append(Mark(self.step, "steps", text, least))

    def epoch_ended(self) -> None:
        self._exclusively("recording", self._end_epoch)

    def new_optimizer(self) -> None:
        with self._lock:
            step = self.step if self._lead.counted == Sign.OPTIMIZER else 0
            if self._repetitions.new_optimizer(step):
                self.append(Mark(step, "repetition"))
                self._scheduler.insist(step + 1)
                self._searcher.trigger.period, self._tick_step = self._repetitions.shortest, 0

    def fail(self, error: Exception, part: str = "step detection") -> None:
        self._barrier.fail(error, part)

    @property
    def faulted(self) -> bool:
        """Whether the user has been warned of a fault."""
        return bool(self._barrier.failed)

    # The end of a step.

    @uncompiled
    def end_step(self) -> None:
        self._end_step()
        if self.call_back is not None and not self._busy:
            self.call_back()
        if self.stop_after is not None:
            self._stop_if_due(self.step)

    @uncompiled
    def _end_step(self) -> None:
        compiler = set_eval_frame(None)
        try:
            with self._lock:
                if self._stopped or self._busy:
                    return
                step = self.step = self.step + 1
                now = perf_counter()
                rows = self.rows
                # The user's step leaves the caches cold, so each Python call costs microseconds.
                rss, took, self._step_ended = self._rss, now - self._step_ended, now
                if now >= self._rss_time or took >= _QUICK_STEP_SECONDS or not step % _LEVEL_STEPS:
                    before, rss = rss, rows.host.rss()
                    level = rss == before and step >= _EAGER_STEPS
                    self._rss, self._rss_time = rss, now + _LEVEL_SECONDS * level
                counters = rows.allocators.read() if cuda._initialized else ()
                rows.pending.append((step, now - self._began, rss, counters))
                self._ages.pending.append((step, sequence_nr()))
                self.budget.spent += perf_counter() - now
                if step >= self._tick_step or now >= self._tick_time or rss >= self._tick_rss:
                    self._exclusively("recording", self._tick, rss, at_step=True)
                    if self._stopped:  # by a signal's handler, and the tick may have begun a trace
                        self._tracing.stop()
                    if "recording" in self._barrier.failed:  # nothing will write them
                        del rows.pending[:-1], self._ages.pending[:]
                elif step >= self._peaks.due or rows.allocators.rose:
                    self._exclusively("recording", lambda: None, at_step=True)
        except Exception as error:
            self.fail(error, "sampling")
            self._stopped = True
            self._barrier.attempt("tracing", self._tracing.stop)
        finally:
            set_eval_frame(compiler)

    def _stop_if_due(self, steps: int) -> None:
        """Outside the lock and the fault barrier: the callback may end the program."""
        if (stop := self.stop_after) is None or steps < stop[0]:
            return
        counted = self._barrier.attempt("step detection", self._training.toward_limit, steps)
        if stop[0] and counted is not None and counted < stop[0]:
            return
        self._cut_short, self.stop_after = True, None
        self.last_look()
        if stop[1]() is False:  # these were only the seconds of a launcher
            self._cut_short, self.stop_after = False, stop

    def _exclusively(
        self, part: str, work: Callable[..., None], *arguments: object, at_step: bool = False
    ) -> None:
        with OwnWork(), self._lock:
            if not self._stopped and not self._busy:
                try:
                    self._busy, self._busy_since = True, perf_counter()
                    if part == "recording":
                        by_clock = at_step and self._lead.counted == Sign.CLOCK
                        self._barrier.attempt(PEAKS, self._peaks.pause, at_step, by_clock)
                    self._barrier.attempt(part, work, *arguments)
                    self._barrier.attempt(PEAKS, self._peaks.resume, self._tracing.metering)
                finally:
                    self._busy = False
                    self.budget.spent += perf_counter() - self._busy_since

    def _tick(self, rss: int) -> None:
        step, scheduler, snapshots, tracing = (
            self.step,
            self._scheduler,
            self.snapshots,
            self._tracing,
        )
        self.thread, collecting = get_ident(), gc.isenabled()
        self._ages.settle()
        if traced := tracing.tracing and self._barrier.attempt("tracing", tracing.end_step):
            scheduler.insist(step)
        if self._repetitions.may_end_soon(step) and tracing.reopen():
            scheduler.insist(step)
        with undisturbed():
            wanted = scheduler.wants_reading(step, rose=rss >= self._tick_rss)
            reading = snapshots.read() if wanted else None
            self._sensors.each(_ON_TICK)
            scheduler.observe(step, self.rows.newest())
            if scheduler.due(step):
                self._snapshot(reading or snapshots.read())
            elif traced:  # `snapshot_every` allows no snapshot now
                reading = reading or self._heap.level()
                self._barrier.attempt("tracing", tracing.conclude)
                self._heap.claim(reading, unusual=True)
            if self._searcher.due and not (
                self._lead.heard >= Sign.REQUEST and request_patch.is_serving()
            ):
                snapshots.search_a_slice(collecting)
        tracing.drop_notes()
        if (awaited := self._searcher.wanted_snapshot(step)) is not None:
            scheduler.insist(awaited)
        self.flush()
        self._plan_tick(step, rss)

    def _plan_tick(self, step: int, rss: int) -> None:
        scheduler = self._scheduler
        eager = step < _EAGER_STEPS and not scheduler.idle
        if eager or self._tracing.tracing or self._searcher.under_way:
            self._tick_step = step + 1
        else:
            look = min(scheduler.next_look(step), step + _TICK_STEPS)
            self._tick_step = self._repetitions.next_look(look)
        self._highest_rss = max(rss, self._highest_rss)
        self._tick_rss = self._highest_rss + (_DANGER if scheduler.climbing else _FIRST_SIGN)
        self._tick_time = perf_counter() + _TICK_SECONDS

    def _snapshot(self, reading: Reading) -> None:
        self.snapshots.at_step(reading)
        self._course.note_snapshot(self.snapshots.nodes)
        self._record_cost()
        self._barrier.attempt("tracing", self._tracing.begin)

    def request_ended(self) -> None:
        """Steps that end inside a request, as an optimizer's do, have left the search for now."""
        if self._searcher.due:
            self._outside_steps(self._search_between_requests)

    def _search_between_requests(self) -> None:
        collecting, self._tick_step = gc.isenabled(), 0
        with undisturbed():
            self.snapshots.search_a_slice(collecting)

    def _end_epoch(self) -> None:
        if self._epoch_ended_at == self.step:  # both the loader and the scope may say so
            return
        self._epoch_ended_at = self.step
        self.append(Mark(self.step, "epoch"))
        if self._scheduler.epoch_ended(self.step):
            self._snapshot_again()
        self._tick_step = min(self._tick_step, self._scheduler.next_look(self.step))

    def look_again(self) -> None:
        """Take a snapshot that stands in for the last step's, as after an epoch's clearing up."""
        self._exclusively("recording", self._snapshot_again)

    def _snapshot_again(self) -> None:
        with undisturbed():
            self._snapshot(self.snapshots.read() if self.rows.pending else self._heap.level())

    # Between steps, and after the last.

    def batch_between_steps(self) -> None:
        self._between.add_batch(self.step)
        if self._between.due or self._tracing.tracing:
            self._outside_steps(self._at_batch)
            if self.call_back is not None and not self._busy:
                self.call_back()

    def _at_batch(self) -> None:
        tracing, between, attempt = self._tracing, self._between, self._barrier.attempt
        self._tick_step = 0
        if tracing.tracing and attempt("tracing", tracing.end_step):
            attempt("tracing", tracing.conclude)
        if not between.due or not (between.free or self._scheduler.affords_snapshot):
            return
        grew = self.snapshots.between_steps(between.batches(self.step), sys._getframe(1), [])
        if grew is not None:
            between.looked()
            self._scheduler.insist(self.step + 1)  # to see what stayed
            attempt("tracing", tracing.begin)
        if grew:
            self.snapshots.tell(grew)

    def _returning(self, met_at: int, code: CodeType, read: Callable[[], Named | None]) -> None:
        """A call that has lasted much of the run may be the last to have the loop's variables."""
        batches = self._barrier.attempt("recording", self._between.batches, self.step) or 0
        if self.step + batches - met_at > max(1, self.step * _LONG_CALL):
            self._outside_steps(self._at_return, code, read)

    def _at_return(self, code: CodeType, read: Callable[[], Named | None]) -> None:
        if (variables := read()) is not None:
            space = Space(f"a local of {code.co_name}")
            self._last_look(sys._getframe(1), [Variables(space, variables, code)])

    def last_look(self, ending: SystemExit | None = None) -> None:
        """See what the last snapshot missed, before the program's variables go."""
        unwound = [frame for frame, _ in walk_tb(ending.__traceback__)] if ending else []
        self._outside_steps(self._last_look, unwound[-1] if unwound else sys._getframe(1), [])

    def _last_look(self, innermost: FrameType, returning: list[Variables]) -> None:
        batches = self._between.batches(self.step)
        if self.snapshots.between_steps(batches, innermost, returning, last=True) is not None:
            self._barrier.attempt("tracing", self._tracing.conclude)

    def _outside_steps(self, work: Callable[..., None], *arguments: object) -> None:
        self._exclusively("recording", self._searcher.let_go)
        self._exclusively("recording", work, *arguments)

    def _record_cost(self) -> None:
        spent = self.budget.spent + perf_counter() - self._busy_since
        self.append(Cost(self.step, round(spent, 4)))

    def flush(self) -> None:
        with self._lock:
            if not self._stopped:
                self._writer.flush(*self.rows.write())

    def close(self, error: BaseException | None, unfinished: bool) -> End:
        """Remove every hook and write all records but the last. `unfinished`: a step is open."""
        if error is None or isinstance(error, SystemExit):
            self.last_look(error)
        elif self._lead.serves and not request_patch.in_flight:  # else it cuts a step
            self.last_look()
        began, attempt = perf_counter(), self._barrier.attempt
        with self._lock:
            self._busy_since = began
            # A pass in another thread may have begun one just as a better sign took the count.
            weak = self._lead.heard <= Sign.LOADER
            unfinished |= weak and self.detector is not None and self.detector.unfinished
            cut_short = self._cut_short or not isinstance(error, SystemExit | None)
            if attempt("step detection", self._training.is_awaited):
                # A helper process, such as an actor, is often ended by the one that trains.
                early = self._cut_short or (cut_short and not self.options.followed)
                self.notice(
                    *("too-early", STOPPED_EARLY) if early else ("untrained", NEVER_STEPPED)
                )
            attempt("tracing", self._tracing.conclude, True)
            attempt("removing hooks", self._tracing.stores.close)
            self._tracing.stop()
            attempt("searching the heap", self._searcher.stop)
            if self.detector is not None:
                attempt("removing hooks", self.detector.close)
            attempt("removing hooks", self._stop_other_signs)
            if self._named is not None and self._lead.counted != Sign.NAMED:
                text = f"--step-at {self.options.step_at} never ran, so it ended no step. Check it."
                self.notice("step-at", text)
            attempt("removing marks", self._calls.close)
            self._sensors.close(error)
            self._stopped = True
            attempt("recording", self.rows.write, True)
            if unfinished and error is None:
                self.step += 1
                self.rows.blank(self.step, began - self._began)
            self.rows.host.close()
            self._record_cost()
            self._barrier.closed = True
            return End(self.step, round(self.budget.seconds, 4), cut_short)

    def abandon(self) -> None:
        """In a forked child, which inherits our hooks but is not the process being watched."""
        self._lock = RLock()
        self._stopped, self.stop_after, self.call_back = True, None, None
        self._peaks.abandon()
        self._tracing.stop()
        self._stop_other_signs()
        self._calls.close()
        if self.detector is not None:
            self.detector.close()
