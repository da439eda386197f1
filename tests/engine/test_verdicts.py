"""What counts as a leak, and whether the accounts add up."""

import asyncio
import collections
import ctypes
import functools
import gc
import itertools
import multiprocessing
import os
import queue
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import leakscope

pytestmark = pytest.mark.isolated
KIB = 1024


def block(kib=64):
    return torch.ones(kib * KIB // 4)


def watch(step, steps=60, **settings):
    with leakscope.watch(out=None, quiet=True, **settings) as scope:
        for number in scope.steps(range(steps)):
            step(number)
    return scope.report


def notes(report, kind):
    return [note for note in report.notes if note.kind == kind]


def test_five_steps_give_a_full_diagnosis():
    model, outputs = nn.Sequential(nn.Linear(64, 512), nn.Tanh(), nn.Linear(512, 1)), []
    (finding,) = watch(lambda _: outputs.append(model(torch.ones(32, 64))), steps=5).findings
    assert (finding.kind, finding.holder) == ("retained-graph", "outputs[*]")
    assert "outputs.append" in finding.stored_at.source
    assert finding.bytes_per_step == pytest.approx(32 * (64 + 512) * 4, rel=0.1)


def test_too_few_steps_are_inconclusive():
    report = watch(lambda _: None, steps=2)
    assert report.verdict == "inconclusive"
    assert "at least 5" in str(report)


def test_a_leak_that_has_only_just_begun_is_inconclusive():
    kept = []
    assert watch(lambda n: n > 52 and kept.append(block())).verdict == "inconclusive"


@pytest.mark.parametrize(("ends", "warned"), [((9, 19), True), ((), False)])
def test_a_holder_that_was_emptied_earlier_says_so(ends, warned):
    episode = []
    (finding,) = watch(lambda n: episode.clear() if n in ends else episode.append(block())).findings
    assert any("longer episode" in caveat for caveat in finding.caveats) == warned


def test_a_graph_counts_at_any_size():
    weight, total = torch.ones(1, requires_grad=True), [0.0]

    def step(_):
        total[0] = total[0] + weight

    (finding,) = watch(step).findings
    assert finding.kind == "growing-graph"
    assert finding.bytes_per_step < 4 * KIB
    assert "no activations" in finding.keeps


def test_the_threshold_is_a_setting():
    kept = []
    assert notes(watch(lambda _: kept.append(block(2))), "small-growth")
    assert watch(lambda _: kept.append(block(2)), threshold=1024).verdict == "leak"


@pytest.mark.parametrize(("capacity", "verdict"), [(1000, "clean"), (100_000, "leak")])
def test_a_bounded_container_is_a_note_unless_it_would_be_huge(capacity, verdict):
    recent = collections.deque(maxlen=capacity)
    report = watch(lambda _: recent.append(block()))
    assert report.verdict == verdict
    assert ["62.9 MiB when full" in note.text for note in notes(report, "bounded")] == (
        [True] if verdict == "clean" else []
    )


def test_a_bounded_cache_is_a_note():
    cached = functools.lru_cache(maxsize=500)(lambda _: block())
    report = watch(cached)
    assert (report.verdict, len(notes(report, "bounded"))) == ("clean", 1)


@pytest.mark.parametrize("kind", ["queue", "asyncio", "multiprocessing"])
@pytest.mark.parametrize(("limit", "verdict"), [(500, "clean"), (0, "leak")])
def test_a_queue_is_bounded_by_its_maxsize(kind, limit, verdict):
    waiting = {"queue": queue, "asyncio": asyncio, "multiprocessing": multiprocessing}[kind]
    waiting = waiting.Queue(limit)
    if kind == "multiprocessing":  # nobody reads its pipe
        waiting.cancel_join_thread()
    report = watch(lambda _: waiting.put_nowait(np.ones(16 * KIB)))
    assert (report.verdict, len(notes(report, "bounded"))) == (verdict, verdict == "clean")


@pytest.mark.parametrize(("stops_at", "verdict"), [(20, "leak"), (60, "clean")])
def test_a_list_may_stop_being_emptied_while_its_sibling_still_is(stops_at, verdict):
    batches = [[], []]

    def step(number):
        for batch in batches[: 2 if number < stops_at else 1]:
            batch.clear()
        for batch in batches:
            batch.extend(block() for _ in range(min(number, 4)))

    report = watch(step)
    assert report.verdict == verdict
    lines = [finding.stored_at.source[:12] for finding in report.findings]
    assert lines == ["batch.extend"] * (verdict == "leak")


def test_references_to_a_dataset_are_no_leak():
    dataset, seen = [block() for _ in range(5000)], []
    watch(lambda n: seen.extend(dataset[n * 20 : n * 20 + 20])).assert_clean()


def test_a_leak_is_not_hidden_by_something_large_being_freed_once():
    teacher, kept = [block(8192)], []

    def step(number):
        kept.append(block())
        if number == 30:
            teacher.clear()

    assert [finding.holder for finding in watch(step).findings] == ["kept[*]"]


def test_moving_items_between_lists_is_no_leak():
    waiting, done = [block() for _ in range(60)], []
    watch(lambda _: done.append(waiting.pop())).assert_clean()


@pytest.mark.parametrize("leaks", [True, False])
def test_large_entries_after_very_many_small_ones(leaks):
    held = [torch.empty(1) for _ in range(50_000)]
    report = watch(lambda _: held.append(block() if leaks else 0.5))
    rates = [finding.bytes_per_step for finding in report.findings]
    assert rates == ([pytest.approx(64 * KIB, rel=0.03)] if leaks else [])


@pytest.mark.parametrize("leaks", [True, False])
def test_without_proc_or_glibc_the_walk_still_judges(leaks):
    def hiding(function):
        def hidden(path, *arguments, **keywords):
            if str(path).startswith(("/proc/self/", "/sys/", "/dev/shm")):
                raise FileNotFoundError(path)
            return function(path, *arguments, **keywords)

        return hidden

    patch, kept = pytest.MonkeyPatch(), []
    for owner, name in ((os, "open"), (os, "statvfs"), (Path, "open")):
        patch.setattr(owner, name, hiding(getattr(owner, name)))
    patch.setattr(ctypes, "PyDLL", lambda _: ctypes.CDLL("no-such-libc"))
    report = watch(lambda _: leaks and kept.append(block()))
    assert [finding.holder for finding in report.findings] == (["kept[*]"] if leaks else [])
    assert report.verdict == ("leak" if leaks else "clean")
    assert notes(report, "no-heap-counter")


def test_many_rows_of_each_batch_are_counted_once():
    rows = []
    (finding,) = watch(lambda _: rows.extend(torch.ones(500, 256))).findings
    storage = 500 * 256 * 4
    assert storage < finding.bytes_per_step < storage + 500 * 700


def test_one_leak_through_two_holders_is_one_finding():
    first, second = [], {}

    def step(number):
        value = block()
        first.append(value)
        second[number] = value

    (finding,) = watch(step).findings
    assert {finding.holder, *finding.other_holders} == {"first[*]", "second[*]"}
    assert finding.bytes_per_step == pytest.approx(64 * KIB, rel=0.03)


def test_ignored_growth_moves_to_the_notes():
    wanted, unwanted = [], []

    def step(_):
        wanted.append(block(512))
        unwanted.append(np.ones(8 * KIB))

    report = watch(step, ignore=["wanted[*]"])
    assert report.verdict == "clean"  # a plain substring, which the second holder has too
    report = watch(step, ignore=["unwanted"])
    assert [finding.holder for finding in report.findings] == ["wanted[*]"]
    assert [note.holder for note in notes(report, "ignored")] == ["unwanted[*]"]


def test_a_known_leak_is_labelled_and_still_reported():
    stream = itertools.cycle(block() for _ in range(10**6))
    (finding,) = watch(lambda _: next(stream)).findings
    assert finding.holder == "stream[*]"
    assert any("Known in itertools" in caveat for caveat in finding.caveats)


@pytest.mark.parametrize(("epochs", "warned"), [(1, True), (3, False)])
def test_a_run_without_an_epoch_end_says_so(epochs, warned):
    kept = []
    with leakscope.watch(out=None, quiet=True) as scope:
        for _ in range(epochs):
            for _ in scope.steps(range(20)):
                kept.append(block())
    assert any("epoch" in caveat for caveat in scope.report.findings[0].caveats) == warned


@pytest.mark.parametrize("given", ["new", "new and dropped", "unfrozen"])
def test_an_optimizers_state_has_no_limit_if_it_keeps_getting_new_parameters(given):
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(31)))
    optimizer = torch.optim.Adam(model[0].parameters())
    with leakscope.watch(out=None, quiet=True) as scope:
        for step in scope.steps(range(60)):
            if step % 2:
                new = model[1 + step // 2].weight if given == "unfrozen" else block(16)
                optimizer.add_param_group({"params": [new.requires_grad_()]})
                new.sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                if given == "new and dropped":
                    del optimizer.param_groups[-1], optimizer.state[new]
    if given != "new":
        assert scope.report.verdict == "clean"
        return
    assert scope.report.findings[0].holder.startswith("optimizer.state")
    rate = sum(finding.bytes_per_step for finding in scope.report.findings)
    assert rate == pytest.approx(3 * 16 * KIB / 2, rel=0.1)  # each with its two moments


def test_copies_of_a_model_do_not_lift_its_optimizers_limit():
    experts = nn.ModuleList(nn.Linear(64, 64, bias=False) for _ in range(60))
    optimizer, recent = torch.optim.Adam(experts.parameters()), collections.deque(maxlen=100)

    def step(number):
        experts[number].weight.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        recent.append(nn.Linear(64, 64))

    watch(step).assert_clean()


def test_a_limit_that_keeps_rising_is_none():
    recent = collections.deque(maxlen=1)
    with leakscope.watch(out=None, quiet=True) as scope:
        for step in scope.steps(range(60)):
            recent = collections.deque([*recent, block()], maxlen=step + 10)
    assert [finding.holder for finding in scope.report.findings] == ["recent[*]"]


@pytest.mark.parametrize("window", [None, 8])
def test_several_tensors_that_get_larger_are_counted_and_a_first_step_is_no_episode(window):
    cache = [(block(1024)[:KIB], block(1024)[:KIB]) for _ in range(3)]
    with leakscope.watch(out=None, quiet=True) as scope:
        for step in scope.steps(range(60)):
            if step:
                cut = slice(window and -window * KIB, None)
                cache = [tuple(torch.cat([x[cut], block(4)]) for x in pair) for pair in cache]
    if window:
        assert scope.report.verdict == "clean"
        return
    (finding,) = scope.report.findings
    assert finding.summary == "6 tensors get larger with every step"
    assert finding.keeps == "6 tensors; one is now float32[61440]"
    assert not any("shrank" in caveat for caveat in finding.caveats)


@pytest.mark.skipif(sys.platform != "linux", reason="needs glibc's counter")
def test_memory_held_outside_python_is_unattributed_with_its_line():
    malloc, kept = ctypes.CDLL(None).malloc, []

    def step(_):
        kept.append(block(128))
        malloc(100 * KIB)

    gc.collect()  # what the imports left, or that would come off the growth
    report = watch(step)
    held, outside = report.findings
    assert (held.holder, outside.kind, outside.holder) == ("kept[*]", "unattributed", None)
    assert outside.stored_at.source == "malloc(100 * KIB)"
    assert outside.bytes_per_step == pytest.approx(100 * KIB, rel=0.03)
    data = report.to_dict()
    total = held.bytes_held + outside.bytes_held + data["unattributed_bytes"]["cpu"]
    assert total == pytest.approx(data["growth_bytes"]["cpu"], rel=0.01)
    assert total == pytest.approx(60 * 228 * KIB, rel=0.03)


def test_an_iterator_that_only_a_for_statement_holds():
    with leakscope.watch(out=None, quiet=True) as scope:
        for _ in zip(range(60), itertools.cycle(block() for _ in range(10**6)), strict=False):
            scope.step()
    (finding,) = scope.report.findings
    assert (finding.kind, finding.holder) == (
        "accumulated-tensors",
        "<loop iterator> itertools.cycle",
    )
    assert finding.stored_at.source.startswith("for _ in zip")


def test_a_list_begun_afresh_at_every_step_is_no_leak():
    with leakscope.watch(out=None, quiet=True) as scope:
        for episode in scope.steps(range(40)):
            rewards = []
            rewards.extend(block() for _ in range(episode + 1))
    scope.report.assert_clean()
    assert notes(scope.report, "replaced")


def test_cycles_that_the_collector_frees_are_no_leak():
    def step(_):
        for _ in range(100):  # each is garbage at once, so hardly any ages past a collection
            cycle = [block(1)]
            cycle.append(cycle)

    assert not watch(step, steps=300).findings


def test_a_late_one_off_allocation_is_no_leak():
    malloc = ctypes.CDLL(None).malloc
    watch(lambda number: number == 200 and malloc(12 << 20), steps=520).assert_clean()


def test_watching_a_leak_makes_no_garbage():
    kept = []
    watch(lambda _: kept.append(block()), steps=10)  # for the imports
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    watch(lambda _: kept.append(block()))
    gc.collect()
    assert [each for each in gc.garbage if isinstance(each, types.FrameType | torch.Tensor)] == []


def test_a_fingerprint_survives_other_sizes_and_lines():
    def first():
        outputs = []
        return watch(lambda _: outputs.append(block(64)))

    def second():
        other, outputs = [], []
        return watch(lambda _: (outputs.append(block(512)), other.append(np.ones(2000))), steps=30)

    (before,), (after, another) = first().findings, second().findings
    assert before.fingerprint == after.fingerprint != another.fingerprint


def test_every_step_has_its_tensors_on_request():
    kept = []
    tensors = watch(lambda _: kept.append(block()), steps=20, snapshot_every=1).to_pandas("tensors")
    counts = tensors[tensors["name"] == "kept[*]"].set_index("step")["count"]
    assert counts.to_dict() == {step: step for step in range(1, 21)}


def paused():
    hidden = block()
    yield hidden.shape


def paused_generator():
    generator = paused()
    next(generator)
    return generator


def own_frame():
    hidden = block()  # noqa: F841
    return sys._getframe()


@pytest.mark.parametrize("make", [paused_generator, own_frame])
@pytest.mark.parametrize("limit", [None, 2])
def test_a_frame_that_no_traceback_holds_is_not_called_an_exception(make, limit):
    kept = collections.deque(maxlen=limit)
    report = watch(lambda _: kept.append(make()))
    found = [(finding.kind, finding.holder[:7]) for finding in report.findings]
    assert found == ([] if limit else [("accumulated-tensors", "kept[*]")])


@pytest.mark.parametrize("kind", [queue.Queue, queue.LifoQueue, asyncio.Queue])
@pytest.mark.parametrize("drained", [False, True])
def test_the_source_alone_gives_the_line_that_fills_a_queue(kind, drained):
    def step(_):
        outbox.put_nowait(block())
        if drained:
            outbox.get_nowait()

    outbox = kind()
    sys.settrace(lambda *_: None)  # as under a debugger, which before Python 3.12 stops our trace
    lines = [finding.stored_at.source.strip() for finding in watch(step).findings]
    assert lines == ([] if drained else ["outbox.put_nowait(block())"])


@pytest.mark.parametrize("limit", [None, 2])
def test_a_loop_that_is_a_comprehension_over_a_name_that_a_closure_shares(limit):
    kept = collections.deque(maxlen=limit)
    with leakscope.watch(out=None, quiet=True) as scope:
        [kept.append(block()) for number in scope.steps(range(60))]
    number = 0 if limit else 1
    assert (lambda: number)() == len(scope.report.findings)
