"""A long healthy stretch neither hides a later leak nor is taken for one."""

import inspect
import os

import psutil
import pytest
import torch

import leakscope

pytestmark = pytest.mark.isolated
N = 16_384
MIB = 1 << 20


@pytest.mark.parametrize(
    ("onset", "floats", "every", "steps_after", "budget"),
    [
        (500_000, N, 1, 300, 0.01),
        (20_000, 2048, 1, 3000, 0.01),
        (20_000, 16 * N, 50, 1500, 0.01),
        (20_000, N, 1, 300, 1e-9),
    ],
)
def test_a_late_leak_is_found_and_traced(onset, floats, every, steps_after, budget):
    kept = []
    with leakscope.watch(out=None, quiet=True, budget=budget) as scope:
        for step in scope.steps(range(onset + steps_after)):
            if step >= onset and step % every == 0:
                kept.append(torch.ones(floats))
                line = inspect.currentframe().f_lineno - 1
    (finding,) = scope.report.findings
    assert (finding.holder, finding.stored_at.line) == ("kept[*]", line)
    assert finding.bytes_per_step == pytest.approx(4 * floats / every, rel=0.2)
    assert finding.bytes_held == pytest.approx(sum(each.nbytes for each in kept), rel=0.3)


@pytest.mark.parametrize("most_kept", [1, 40])
def test_late_tensors_that_are_let_go_are_no_leak(most_kept):
    kept = []
    with leakscope.watch(out=None, quiet=True) as scope:
        for step in scope.steps(range(20_300)):
            if step >= 20_000:
                kept.append(torch.ones(N))
                del kept[:-most_kept]
    # No snapshot need have seen the longer window after it was full.
    allowed = ("clean",) if most_kept == 1 else ("clean", "inconclusive")
    assert scope.report.verdict in allowed, scope.report


def test_a_million_steps_stay_small_and_keep_their_peak():
    spike_step, spike_bytes, process = 765_432, 64 * MIB, psutil.Process()
    torch.ones(spike_bytes // 4)  # its first call also pages in megabytes of torch's code
    before = process.memory_info().rss
    with leakscope.watch(out="run.leaks", quiet=True, threshold=1) as scope:
        for step in scope.steps(range(1, 1_000_001)):
            _spike = torch.ones(spike_bytes // 4) if step == spike_step else None
        gained = process.memory_info().rss - before
    assert gained < 50 * MIB
    assert os.path.getsize("run.leaks") < 50e6
    report = leakscope.load("run.leaks")
    assert (report.verdict, report.to_dict()["steps"]) == ("clean", 1_000_000), report
    rss = report._run.reading("cpu.rss")
    peak = rss.high.index(max(rss.high))
    assert rss.steps[peak - 1] < spike_step <= rss.steps[peak]
    assert rss.high[peak] - rss.low[peak] == pytest.approx(spike_bytes, rel=0.05)


@pytest.mark.parametrize("leaking", [True, False])
def test_training_that_begins_late_gets_an_opening_of_its_own(leaking):
    model, losses = torch.nn.Linear(4, 1), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with leakscope.watch(out=None, quiet=True, budget=1e-9) as scope:
        for step in range(660):
            loss = model(torch.ones(4)).sum()
            if step >= 600:
                loss.backward()
                optimizer.step()
                losses.append(loss if leaking else loss.item())
    assert scope.report.verdict == ("leak" if leaking else "clean"), scope.report
    assert [finding.holder for finding in scope.report.findings] == ["losses[*]"] * leaking
