"""Our work hangs nothing, whatever cuts into it: a fork, or a second call to the main thread."""

import sys

import pytest

forks = pytest.mark.skipif(sys.platform == "win32", reason="it forks")
FORK = """
    import faulthandler, os, sys, threading, time, warnings
    import torch, leakscope
    warnings.filterwarnings("ignore", ".*fork")
    faulthandler.dump_traceback_later(120, exit=True)
    inside, over = threading.Event(), threading.Event()

    def fork(job):
        inside.wait()
        if not (pid := os.fork()):
            import signal
            signal.alarm(60)
            print(job(), flush=True)
            os._exit(0)
        print(os.waitpid(pid, 0)[1], flush=True)
        over.set()
"""


@forks
def test_a_fork_waits_for_a_snapshot_in_another_thread(forker, tmp_path):
    source = """
    from leakscope._capture.snapshots import Snapshots
    at_step, lock = Snapshots.at_step, threading.Lock()

    def slowly(*arguments):
        with lock:  # as an import's is held
            inside.set()
            time.sleep(0.5)
            return at_step(*arguments)

    Snapshots.at_step = slowly
    threading.Thread(target=fork, args=[lock.locked]).start()
    with leakscope.watch(out=None, quiet=True) as scope:
        scope.step()
        over.wait()
    """
    done = forker.script(tmp_path, FORK + source)
    assert (done.returncode, done.stdout) == (0, "False\n0\n"), done.stderr


@forks
def test_a_lock_that_the_program_takes_for_each_fork_stops_neither_side(forker, tmp_path):
    source = """
    lock = threading.Lock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release)
    threading.Thread(target=fork, args=[int]).start()
    with leakscope.watch(out=None, quiet=True) as scope:
        with lock:
            inside.set()
            time.sleep(0.2)
            scope.step()
        over.wait()
    """
    done = forker.script(tmp_path, FORK + source)
    assert (done.returncode, done.stdout) == (0, "0\n0\n"), done.stderr


@forks
def test_a_child_that_is_forked_during_the_profilers_timer_goes_on(forker, tmp_path):
    source = """
    from leakscope._capture.peaks.profiler import profiler
    tell = profiler.tell

    def slowly(event):
        if event == "on_timer" and not inside.is_set():
            inside.set()
            over.wait()
        tell(event)

    def train():
        model, kept = torch.nn.Linear(8, 8), []
        with leakscope.watch(out=None, quiet=True) as scope:
            for _ in scope.steps(range(30)):
                kept.append(model(torch.ones(2048, 8)).detach())
                time.sleep(0.03)
        return [finding.holder for finding in scope.report.findings]

    profiler.tell = slowly
    threading.Thread(target=fork, args=[train]).start()
    with leakscope.watch(out=None, quiet=True):
        while not over.is_set():
            time.sleep(0.01)
    """
    done = forker.script(tmp_path, FORK + source)
    assert (done.returncode, done.stdout) == (0, "['kept[*]']\n0\n"), done.stderr


def test_a_call_to_the_main_thread_may_come_during_another_under_a_trace(forker, tmp_path):
    source = """
    import faulthandler, sys, time
    from leakscope._platform.bootstrap import in_main_thread
    faulthandler.dump_traceback_later(60, exit=True)
    done, traced = [], []

    def note(what):
        done.append(what)

    def first():
        in_main_thread(lambda: note("second"))
        time.sleep(0.01)
        note("first")

    def later():
        pass

    sys.settrace(lambda frame, *_: traced.append(frame.f_code.co_name))
    in_main_thread(first)
    while len(done) < 2:
        time.sleep(0.01)
    later()
    print(*done, traced[-1])
    """
    done = forker.script(tmp_path, source)
    assert (done.returncode, done.stdout) == (0, "first second later\n"), done.stderr


def test_the_profilers_timer_does_not_cut_into_our_own_work(forker, tmp_path):
    source = """
    import time, leakscope
    from leakscope._capture.peaks.ledger import Ledger
    pause, on_timer, inside, heard = Ledger.pause, Ledger.on_timer, [], set()

    def slowly(ledger):
        inside.append(True)
        for _ in range(60):
            time.sleep(0.01)
        pause(ledger)
        inside.pop()

    Ledger.pause = slowly
    Ledger.on_timer = lambda ledger: (heard.add(bool(inside)), on_timer(ledger))
    with leakscope.watch(out=None, quiet=True) as scope:
        scope.step()
        while False not in heard:
            time.sleep(0.01)
    print(heard)
    """
    done = forker.script(tmp_path, source)
    assert (done.returncode, done.stdout) == (0, "{False}\n"), done.stderr


def test_work_whose_exit_an_interrupt_has_skipped_is_over():
    from leakscope._platform.own_work import OwnWork, in_own_work

    work = OwnWork()
    work.__enter__()
    assert in_own_work()
    del work
    assert not in_own_work()
