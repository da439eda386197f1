"""What a running job is told, and when."""

import contextlib
import io
import queue
import re
import threading

import psutil
import pytest
import torch

import leakscope

pytestmark = pytest.mark.isolated
N = 16_384


def printed_during(epochs, length, make, clear=False, stop=None):
    """What had gone to stderr when each epoch's last step ended."""
    kept, seen = [], []
    with contextlib.redirect_stderr(io.StringIO()) as text, leakscope.watch(out=None) as scope:
        for _ in range(epochs):
            for step in scope.steps(range(length)):
                kept.append(make())
                so_far = text.getvalue()
                if step == stop:
                    break
            seen.append(so_far)
            if clear:
                kept.clear()
    return seen


@pytest.mark.parametrize("leaking", [True, False])
def test_a_leak_is_announced_once_with_the_time_left(leaking):
    weight = torch.ones(N, requires_grad=True)

    def loss():
        value = weight.exp().sum()
        return value if leaking else value.item()

    (text,) = printed_during(1, 2000, loss)
    if leaking:
        assert text.count("leakscope: LEAK") == 1
        assert "kept[*]" in text
        assert "kept.append(make())" in text
        assert re.search(r"in about .*steps.* at this rate", text), text
    else:
        assert text == ""


@pytest.mark.parametrize("cleared", [True, False])
def test_plain_tensors_wait_for_the_end_of_the_first_epoch(cleared):
    first, *_, last = printed_during(3, 600, lambda: torch.ones(N), clear=cleared)
    assert first == ""
    assert last.count("leakscope: LEAK") == (0 if cleared else 1)


def test_plain_tensors_are_announced_if_the_epoch_cannot_fit():
    length = 2 * psutil.virtual_memory().total // (4 * N)
    (text,) = printed_during(1, length, lambda: torch.ones(N), stop=600)
    assert text.count("leakscope: LEAK") == 1


@pytest.mark.parametrize("long_enough", [False, True])
def test_another_threads_graph_is_announced_only_once_it_has_outlasted_any_pass(long_enough):
    def forward():
        hidden = torch.ones(N, requires_grad=True)
        while turns.get():
            hidden = hidden.tanh()
            done.put(None)

    if long_enough:
        leakscope._analysis.alerts._LONGEST_PASS_SECONDS = 0
    turns, done = queue.SimpleQueue(), queue.SimpleQueue()
    threading.Thread(target=forward, daemon=True).start()
    (text,) = printed_during(1, 70, lambda: turns.put(True) or done.get())
    assert ("leakscope: LEAK" in text) == long_enough, text
