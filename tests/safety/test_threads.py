"""Snapshots beside other threads: no crash, and as much detail as can safely be had."""

import contextlib
import faulthandler
import os
import queue
import re
import subprocess
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import optimizer as optimizers

import leakscope

isolated = pytest.mark.isolated
ROOT = Path(__file__).parents[2]
SAVED_BYTES = 128 * 128 * 4


def watch(**settings):
    return leakscope.watch(**{"out": None, "quiet": True, **settings})


@contextlib.contextmanager
def stuck_in_a_write():
    """A thread halfway through `detach_`, which takes no CPU and allocates nothing.

    Its tensor points at a node that is being freed, so one read of its grad_fn would crash.
    """

    class Slow:
        def __del__(self):
            entered.set()
            leave.wait()

    entered, leave = threading.Event(), threading.Event()
    values = [torch.ones(1, requires_grad=True) * 2]
    values[0].grad_fn.metadata["slow"] = Slow()
    thread = threading.Thread(target=lambda cut=values[0].detach_: cut())
    thread.start()
    entered.wait()
    try:
        yield
    finally:
        leave.set()
        thread.join()


@contextlib.contextmanager
def busy_with(work):
    def repeat():
        while not stop.is_set():
            work()

    stop = threading.Event()
    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def keep_graphs(leaking=True, busy_at=(), earlier=0):
    weight = torch.ones(128, 128, requires_grad=True)
    kept = [weight.exp().sum() for _ in range(earlier)]
    with watch() as scope:
        for step in range(40):
            score = weight.exp().sum()
            kept.append(score if leaking else score.item())
            with stuck_in_a_write() if step in busy_at else contextlib.nullcontext():
                scope.step()
    return scope.report


def assert_found(report, skipped):
    (finding,) = report.findings
    assert (finding.kind, finding.holder) == ("retained-graph", "kept[*]"), str(report)
    assert finding.stored_at.source.startswith("kept.append(")
    assert finding.bytes_per_step == pytest.approx(SAVED_BYTES, rel=0.1)
    assert ("other-threads" in {note.kind for note in report.notes}) == skipped


def test_varied_threaded_programs_neither_crash_nor_hang(forker, tmp_path):
    script = str(ROOT / "scripts" / "stress_threads.py")
    done = forker.run(tmp_path, argv=[script, "--runs", "12", "--steps", "8"])
    assert done.stdout == "12 ended, 0 raised, 0 crashed, 0 hung\n", done.stderr


@isolated
def test_beside_a_thread_at_work_the_counters_size_a_leak():
    with stuck_in_a_write():
        assert_found(keep_graphs(), skipped=True)
        assert keep_graphs(leaking=False).verdict == "clean"


@isolated
def test_a_thread_that_works_now_and_then_does_not_look_like_a_release():
    assert_found(keep_graphs(busy_at=(11, 22, 36)), skipped=True)


@isolated
def test_graphs_from_before_are_no_growth_when_they_can_first_be_read():
    report = keep_graphs(busy_at=range(10), earlier=200)
    assert_found(report, skipped=True)
    assert report.findings[0].bytes_held == pytest.approx(40 * SAVED_BYTES, rel=0.1)
    assert keep_graphs(leaking=False, busy_at=range(10), earlier=200).verdict == "clean"


@isolated
@pytest.mark.parametrize("holder", ["total", "meter.total", "totals['loss']", "pairs[*][1]"])
def test_beside_a_thread_at_work_a_graph_keeps_its_holder(holder):
    def train(leaking):
        weight = torch.ones(128, 128, requires_grad=True)
        total, meter, totals, pairs = 0, types.SimpleNamespace(total=0), {"loss": 0}, []
        with stuck_in_a_write(), watch() as scope:
            for step in scope.steps(range(40)):
                loss = weight.exp().sum()
                loss = loss if leaking else loss.item()
                if holder == "total":
                    total = total + loss
                elif holder == "meter.total":
                    meter.total += loss
                elif holder == "totals['loss']":
                    totals["loss"] += loss
                else:
                    pairs.append((step, loss))
        return scope.report

    (finding,) = train(leaking=True).findings
    kind = "retained-graph" if "*" in holder else "growing-graph"
    assert (finding.kind, finding.holder) == (kind, holder)
    assert finding.bytes_per_step == pytest.approx(SAVED_BYTES, rel=0.1)
    assert train(leaking=False).verdict == "clean"


@isolated
def test_a_graph_that_can_be_read_only_at_the_end_has_not_grown():
    weight = torch.ones(128, 128, requires_grad=True)
    steady = (weight.exp().exp().exp().exp().sum(),)  # in a tuple, which no busy moment can read
    with watch() as scope:
        for step in range(40):
            with stuck_in_a_write() if step < 30 else contextlib.nullcontext():
                scope.step()
    assert steady[0].requires_grad
    assert scope.report.verdict == "clean", str(scope.report)


@isolated
def test_an_in_place_layer_on_a_view_in_another_thread_hangs_nothing():
    def probe():
        hidden = encoder(torch.randn(2, 4, 16))
        for _ in range(20):
            activation(hidden)

    faulthandler.dump_traceback_later(120, exit=True)
    encoder, activation = nn.Linear(16, 16), nn.ReLU(inplace=True)
    with busy_with(probe), watch(snapshot_every=1) as scope:
        for _ in scope.steps(range(40)):
            time.sleep(0.0005)
    assert not scope.report.findings, str(scope.report)


@isolated
def test_a_thread_of_torchs_own_counts_as_at_work():
    from leakscope._capture.base.threads import settle

    script = """
def spin(flag):
    while bool(flag[0] == 0):
        flag[1] += 1
    return flag

def begin(flag):
    return torch.jit._fork(spin, flag)
"""
    flag, unit = torch.zeros(2), torch.jit.CompilationUnit(script)
    future = unit.begin(flag)
    while not flag[1]:
        time.sleep(0.001)
    settled = settle()
    flag[0] = 1
    future.wait()
    assert not settled
    while not settle():
        time.sleep(0.001)


@isolated
def test_without_the_kernels_word_only_a_thread_that_waits_for_a_condition_is_idle():
    from leakscope._platform import thread_states

    thread_states.known = lambda: False
    done = threading.Event()
    threading.Thread(target=done.wait, daemon=True).start()
    assert_found(keep_graphs(), skipped=False)
    threading.Thread(target=lambda: time.sleep(600), daemon=True).start()
    assert_found(keep_graphs(), skipped=True)


@isolated
def test_without_a_gil_no_other_threads_frames_are_read():
    from leakscope._capture.base import threads

    def forbidden():
        raise AssertionError("another thread's frames were asked for")

    threads._has_gil, sys._current_frames = lambda: False, forbidden
    assert_found(keep_graphs(), skipped=False)
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    report = keep_graphs()
    assert_found(report, skipped=True)
    assert any("without the GIL" in note.text for note in report.notes)
    assert keep_graphs(leaking=False).verdict == "clean"


@isolated
def test_waiting_threads_cost_no_detail():
    from tqdm import tqdm

    def poll():
        while not done.is_set():
            time.sleep(max(0.0, 60.0))

    done, inbox = threading.Event(), queue.SimpleQueue()
    pipe = os.pipe()
    threads = [
        threading.Thread(target=poll, daemon=True),
        threading.Thread(target=lambda: inbox.get(), daemon=True),
        threading.Thread(target=os.read, args=(pipe[0], 1), daemon=True),
    ]
    with ThreadPoolExecutor(2) as pool, tqdm(total=1):
        pool.submit(int).result()
        for thread in threads:
            thread.start()
        time.sleep(0.2)
        report = keep_graphs()
    assert all(thread.is_alive() for thread in threads)
    assert_found(report, skipped=False)


@isolated
def test_an_action_is_refused_once_an_idle_thread_has_set_to_work():
    from leakscope._capture.base.threads import REFUSED, settle, unless_at_work

    def work():
        started.append(True)
        while started:
            torch.ones(1)

    started = []
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        while not settle():
            time.sleep(0.001)
        assert unless_at_work(abs, -1) == 1
        pool.submit(work)
        while not started:
            time.sleep(0.001)
        outcome = unless_at_work(abs, -1)
        started.clear()
    assert outcome is REFUSED


@isolated
def test_scopes_open_and_close_while_a_thread_is_inside_its_optimizers_hooks():
    def slow_hook(*_):
        inside.set()
        time.sleep(0.05)

    def step_once():
        inside.clear()
        stepping = pool.submit(optimizer.step)
        inside.wait()
        return stepping

    inside, optimizer = threading.Event(), torch.optim.SGD(nn.Linear(2, 2).parameters())
    watch().__enter__().close()
    for hook in (slow_hook, lambda *_: None):
        optimizers.register_optimizer_step_post_hook(hook)
    with ThreadPoolExecutor(1) as pool:
        stepping = step_once()
        with watch():
            stepping.result()
            stepping = step_once()
        stepping.result()
    watch().__enter__().close()
    assert len(optimizers._global_optimizer_post_hooks) == 2


LOOKUP = 'view_base = _private("_C.TensorBase._base.__get__"'  # which reads nothing


def test_only_one_module_makes_the_reads_that_race():
    racy = re.compile(
        r"TensorBase\.(grad|grad_fn|is_leaf|shape|_base)\b|_raw_saved"
        r"|\w(?<!racy_reads)\.(grad_fn|is_leaf)\b"
    )
    package = ROOT / "leakscope"
    files = [*(package / "_capture").rglob("*.py"), *(package / "integrations").rglob("*.py")]
    texts = {file: file.read_text().replace(LOOKUP, "") for file in files}
    assert [file.name for file in files if racy.search(texts[file])] == ["racy_reads.py"]
    users = {file.name for file in files if re.search(r"\bview_base\b", texts[file])}
    assert users == {"racy_reads.py"}


@isolated
def test_what_another_thread_frees_during_our_work_does_not_raise_the_count():
    from leakscope._capture.base.torch_private import undisturbed

    def work():
        block = torch.ones(1 << 20)
        stage.append("holding")
        while "free" not in stage:
            torch.ones(1)
        del block
        torch.ones(300, 300).matrix_power(4)
        stage.append("freed")

    def wait_for(word):
        while word not in stage:
            time.sleep(0.001)

    stage = []
    with ThreadPoolExecutor(1) as pool, watch() as scope, undisturbed():
        gauge = scope._recorder._heap
        pool.submit(work)
        wait_for("holding")
        own, level = gauge._own.bytes, gauge.level()
        stage.append("free")
        wait_for("freed")
        gauge.claim(level, unusual=True)
        assert gauge.level().bytes < level.bytes - (1 << 20)
        assert abs(gauge._own.bytes - own) < 100_000


@isolated
def test_a_pool_that_frees_a_checkpoint_in_no_time_does_not_raise_the_count():
    from leakscope._capture.base.torch_private import undisturbed

    with ThreadPoolExecutor(1) as pool, watch() as scope, undisturbed():
        gauge, checkpoints = scope._recorder._heap, [torch.ones(4 << 20)]
        pool.submit(int).result()
        own, level = gauge._own.bytes, gauge.level()
        pool.submit(checkpoints.clear).result()
        gauge.claim(level, unusual=True)
        assert gauge.level().bytes < level.bytes - (15 << 20)
        assert abs(gauge._own.bytes - own) < 100_000


@isolated
def test_what_we_keep_is_ours_beside_a_heartbeat_and_its_tensors_cause_no_drift():
    from leakscope._capture.base.torch_private import undisturbed

    def beat():
        while (size := orders.get()) is not None:
            theirs.append(torch.ones(size, dtype=torch.uint8))
            answers.put(sum(range(100_000)))  # long enough to be noticed

    def count_after(work, their_bytes=0):
        level = gauge.level()
        work()
        orders.put(their_bytes)
        answers.get()
        gauge.claim(level, unusual=True)
        return gauge.level().bytes - gauge._own.bytes

    orders, answers, ours, theirs = queue.SimpleQueue(), queue.SimpleQueue(), [], []
    threading.Thread(target=beat, daemon=True).start()
    with watch() as scope, undisturbed():
        gauge = scope._recorder._heap
        start = count_after(int)
        assert abs(count_after(lambda: ours.append(bytearray(400_000))) - start) < 50_000
        assert abs(count_after(ours.clear) - start) < 50_000
        counts = [count_after(int, 200_000) for _ in range(60)]
    assert counts[-1] - counts[-31] == pytest.approx(30 * 200_000, rel=0.02)


def test_a_line_that_waited_for_the_trace_to_stop_adds_nothing_to_it():
    from leakscope._capture.base.usercode import UserCode
    from leakscope._capture.trace.tracer import Tracer
    from leakscope._capture.walk.node_ages import NodeAges

    class StopsFirst:
        def acquire(self, timeout):
            tracer._lock = threading.RLock()
            tracer.stop()
            return tracer._lock.acquire()

    for stops in (False, True):
        tracer = Tracer(UserCode((), str(ROOT)), NodeAges(), [], False, None)
        tracer._lock = StopsFirst() if stops else tracer._lock
        tracer._on_event(sys._getframe(), False, None)
        assert bool(tracer.ran) != stops


FORKS = """\
import multiprocessing, sys, threading
import torch, leakscope

class Slow:
    def __del__(self):
        entered.set()
        leave.wait()

def job():
    weight, kept = torch.ones(128, 128, requires_grad=True), []
    with leakscope.watch(out=None, quiet=True) as scope:
        for _ in scope.steps(range(30)):
            kept.append(weight.exp().sum())
    skipped = "other-threads" in {note.kind for note in scope.report.notes}
    assert bool(scope.report.peaks) != skipped
    print(*(finding.holder for finding in scope.report.findings), skipped, flush=True)

def fork():
    child = multiprocessing.get_context("fork").Process(target=job)
    child.start()
    child.join()
    print(child.exitcode, flush=True)

if "loaded" in sys.argv:
    with leakscope.watch(out=None, quiet=True):
        pass
fork()
entered, leave = threading.Event(), threading.Event()
values = [torch.ones(1, requires_grad=True) * 2]
values[0].grad_fn.metadata["slow"] = Slow()
threading.Thread(target=leave.wait).start()
if "loaded" in sys.argv:
    fork()
threading.Thread(target=lambda cut=values[0].detach_: cut()).start()
entered.wait()
fork()
leave.set()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it forks, and asks the kernel of threads")
@pytest.mark.parametrize(("parent", "whole"), [("loaded", 2), ("never-watched", 1)])
def test_a_child_never_reads_what_a_frozen_thread_was_writing(tmp_path, parent, whole):
    (tmp_path / "train.py").write_text(FORKS)
    command = [sys.executable, "train.py", parent]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    expected = ["kept[*] False", "0"] * whole + ["kept[*] True", "0"]
    assert done.stdout.splitlines() == expected, done.stderr


@isolated
def test_a_task_that_was_under_way_at_a_reading_counts_though_no_snapshot_meets_it():
    from leakscope._capture.walk.snapshot import Snapshotter
    from leakscope._model.records import Snapshot

    def task():
        begun.set()
        walking.wait()

    def walk_alone(*arguments, walk=Snapshotter.walk):
        walking.set()
        running.result()
        return walk(*arguments)

    Snapshotter.walk = walk_alone
    with ThreadPoolExecutor(1) as pool, watch(snapshot_every=1) as scope:
        for _ in scope.steps(range(5)):
            begun, walking = threading.Event(), threading.Event()
            running = pool.submit(task)
            begun.wait()
    assert [each.other_threads for each in scope.report._run.all(Snapshot)][:5] == [True] * 5
