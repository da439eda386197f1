"""The search of the heap: what it finds, what it leaves alive, and how often it comes."""

import ctypes
import gc
import itertools
import random
import sys
import types
import weakref

import pytest
import torch

import leakscope
from leakscope._capture.search.trigger import Trigger
from leakscope._model.records import Census

isolated = pytest.mark.isolated
SIZE = 65_536
LIBRARY = """
import numpy, torch
class Registry:
    def __init__(self):
        self.table, self.head, self.bank = {}, None, torch.empty(0)
class Link:
    def __init__(self, rest):
        self.rest, self.value = rest, torch.ones(16_384)
texts, pairs, registry = [], [], Registry()
def add_text(step): texts.append(bytes(65_536))
def add_pair(step): pairs.append((step, (torch.ones(16_384),)))
def add_array(step): registry.table[step] = numpy.ones(8192)
def add_link(step): registry.head = Link(registry.head)
def regrow(step): registry.bank = torch.cat([registry.bank, torch.ones(16_384)])
"""


def watch():
    return leakscope.watch(out=None, quiet=True)


def install_library():
    library = sys.modules["vendor"] = types.ModuleType("vendor")
    library.__file__ = f"{torch.__path__[0]}/../vendor.py"
    exec(compile(LIBRARY, library.__file__, "exec"), vars(library))
    return library


@isolated
@pytest.mark.parametrize(
    ("function", "holder"),
    [
        ("add_text", "vendor.texts"),
        ("add_pair", "vendor.pairs"),
        ("add_array", "vendor.registry.table"),
        ("add_link", "vendor.registry.head"),
        ("regrow", "vendor.registry.bank"),
    ],
)
def test_a_librarys_state_is_found(function, holder):
    library = install_library()
    for leaking in (True, False):
        with watch() as scope:
            for step in scope.steps(range(60)):
                getattr(library, function)(step)
                if not leaking:
                    library.registry.__init__()
                    del library.texts[:], library.pairs[:]
        report = scope.report
        assert report.verdict == ("leak" if leaking else "clean"), str(report)
        for finding in report.findings:
            assert finding.holder.startswith(holder), str(report)
            assert finding.bytes_per_step == pytest.approx(SIZE, rel=0.1)


@isolated
def test_a_librarys_list_is_found_in_a_frozen_heap():
    library = install_library()
    gc.freeze()
    with watch() as scope:
        for step in scope.steps(range(60)):
            library.add_pair(step)
    assert [finding.holder[:12] for finding in scope.report.findings] == ["vendor.pairs"]


@isolated
def test_a_heap_that_takes_many_slices_is_searched_to_its_end():
    library = install_library()
    library.records = [[] for _ in range(700_000)]
    library.texts = []
    with watch() as scope:
        for step in scope.steps(range(80)):
            library.add_text(step)
    assert [finding.holder for finding in scope.report.findings] == ["vendor.texts[*]"]


@isolated
def test_what_the_program_drops_during_a_search_dies_at_once_or_with_the_step():
    class Item:
        pass

    library, malloc = install_library(), ctypes.CDLL(None).malloc
    library.records = [[] for _ in range(500_000)]
    library.old = [Item() for _ in range(60)]
    library.growing = [[Item()] for _ in range(60)]
    gc.disable()
    dropped = [lambda: None]
    with watch() as scope:
        for _ in scope.steps(range(60)):
            malloc(SIZE)
            for number in range(len(library.growing)):
                library.growing[number].append(None)
            assert dropped[-1]() is None
            dropped = [weakref.ref(library.old.pop()), weakref.ref(library.growing.pop()[0])]
            assert dropped[0]() is None
    assert len(scope.report._run.all(Census)) >= 2


@isolated
def test_what_is_dropped_after_the_last_step_dies_with_the_next_batch():
    class Item:
        pass

    library, malloc = install_library(), ctypes.CDLL(None).malloc
    library.growing = [Item()]
    with watch() as scope:
        searcher = scope._recorder.snapshots.searcher
        for _ in range(60):
            malloc(SIZE)
            library.growing.append(None)
            scope.step()
            held = getattr(searcher._round and searcher._round.holding(), "grown", ())
            if id(library.growing) in held:
                break
        item = weakref.ref(library.growing[0])
        del library.growing, held
        assert item() is not None
        for _ in torch.utils.data.DataLoader(range(4)):
            pass
        assert item() is None


@isolated
def test_every_object_made_after_a_marker_is_listed_after_it_whatever_is_collected():
    from leakscope._capture.search.listing import Marker

    gc.freeze()
    old = [[] for _ in range(100)]
    marker, young = Marker(), []
    for generation in itertools.islice(itertools.cycle((0, 1, 0, 2)), 8):
        young.append([young[-1:]])
        gc.collect(generation)
        listed = set(map(id, marker.newcomers(10_000)))
        assert listed >= set(map(id, young))
        assert listed.isdisjoint(map(id, old))


def rounds(residue, steps, affordable, beside_threads=False):
    trigger, begun = Trigger(4096), []
    trigger.beside_threads = beside_threads
    for step in range(1, steps, 4):
        for between in range(step - 3, step + 1):
            trigger.read({"cpu": residue(between)})
        if trigger.observe(step, {"cpu": residue(step)}, {}, affordable):
            begun.append(step)
        if trigger.take_search(step):
            trigger.searched(step)
    return begun


def test_growth_that_has_been_looked_into_is_left_alone_for_long():
    first, second = rounds(lambda step: step * SIZE, 1000, affordable=True)
    assert second >= 16 * first
    assert rounds(lambda step: step * SIZE, 10_000, affordable=False) == [first]


def test_new_growth_is_looked_into_whatever_it_costs():
    def residue(step):
        return (min(step, 30) + max(0, step - 100)) * SIZE

    first, second = rounds(residue, 1000, affordable=False)
    assert first < 30 < 100 < second < 130


def test_other_threads_tensors_seldom_start_a_search_and_a_leak_beside_them_does():
    def share(leak, beside_threads):
        begun = 0
        for draw in map(random.Random, range(200)):

            def residue(step, draw=draw):
                return draw.randrange(2**24) + leak * step

            begun += bool(rounds(residue, 80, False, beside_threads))
        return begun / 200

    assert 20 * share(0, beside_threads=True) < share(0, beside_threads=False)
    assert share(2**21, beside_threads=True) > 0.95
