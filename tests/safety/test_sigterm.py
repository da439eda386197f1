"""A SIGTERM ends a watched program just as it would have, but with its reports written."""

import json
import signal

import pytest

import leakscope

PROGRAM = """
import multiprocessing, os, signal, sys, time, torch, leakscope
def terminate():
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(60)
def train(then):
    kept = []
    with leakscope.watch(out=["run.leaks", "run.json"], quiet=True) as scope:
        for _ in scope.steps(range(30)):
            kept.append(torch.ones(16_384))
        then()
"""
ENDINGS = {
    "no handler": ("train(terminate)", -signal.SIGTERM, ""),
    "ignored": (
        """
signal.signal(signal.SIGTERM, signal.SIG_IGN)
train(lambda: os.kill(os.getpid(), signal.SIGTERM))
print("went on")""",
        0,
        "went on\n",
    ),
    "a handler that is set only over the default": (
        """
def then():
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        print(signal.signal(signal.SIGTERM, lambda *_: sys.exit(5)).name)
    terminate()
train(then)""",
        5,
        "SIG_DFL\n",
    ),
    "a handler that signals again": (
        """
def handle(*_):
    print("saved", flush=True)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)
signal.signal(signal.SIGTERM, handle)
train(terminate)""",
        -signal.SIGTERM,
        "saved\n",
    ),
    "while the reports are written": (
        """
save = leakscope.Report.save
leakscope.Report.save = lambda *both: (os.kill(os.getpid(), signal.SIGTERM), save(*both))
train(lambda: None)
print("went on", flush=True)""",
        -signal.SIGTERM,
        "",
    ),
    "a pool's worker": (
        """
context = multiprocessing.get_context("fork")
trained = context.Event()
worker = context.Process(target=train, args=(lambda: (trained.set(), time.sleep(60)),))
worker.start()
trained.wait()
worker.terminate()
worker.join()
print(worker.exitcode)""",
        0,
        "-15\n",
    ),
    "children terminated as they start": (
        """
def then():
    for _ in range(10):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(5,))
        child.start()
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM
train(then)""",
        0,
        "",
    ),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_reports_are_written_and_the_status_is_the_programs(forker, tmp_path, ending):
    source, status, output = ENDINGS[ending]
    done = forker.script(tmp_path, PROGRAM + source)
    assert (done.returncode, done.stdout, done.stderr) == (status, output, "")
    written = json.loads((tmp_path / "run.json").read_text())
    for report in (written, leakscope.load(tmp_path / "run.leaks").to_dict()):
        assert (report["steps"], report["failure"]) == (30, None)
        assert [finding["holder"] for finding in report["findings"]] == ["kept[*]"]
