"""Over the whole corpus, a watched run computes and frees exactly what an unwatched one does."""

import gc
import hashlib
import importlib.util
import json
import multiprocessing
import os
import random
import sys
import traceback
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import leakscope

CORPUS = Path(__file__).parents[1] / "corpus"
CASES = sorted([*CORPUS.glob("cases/*.py"), *CORPUS.glob("field/cases/*.py")])
STEPS = 24  # enough for tracing and for a search of the heap


def observe(case, watched):
    """Digests of the modules' outputs and weights, and the step in which each output died."""

    def digest(name, tensor):
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided:
            # On a copy: `numpy` would leave the program's storage unable to resize.
            data = tensor.detach().clone().contiguous().reshape(-1).view(torch.uint8).numpy()
            digests[name].update(data)
            return True

    def after_forward(module, inputs, output):
        if digest("outputs", output):
            number = len(deaths)
            deaths.append(None)
            finaliser = weakref.finalize(
                output.untyped_storage(), lambda: deaths.__setitem__(number, now[0])
            )
            finaliser.atexit = False

    def after_optimizer(optimizer, *_):
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                digest("weights", parameter)

    def counted():
        for step in range(STEPS):
            now[0] = step
            yield step
        now[0] = STEPS

    digests, deaths, now = {"outputs": hashlib.sha256(), "weights": hashlib.sha256()}, [], [-1]
    multiprocessing.set_start_method("fork", force=True)  # no other could import the case
    spec = importlib.util.spec_from_file_location(case.stem, case)
    module = sys.modules[case.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    torch.nn.modules.module.register_module_forward_hook(after_forward)
    register_optimizer_step_post_hook(after_optimizer)
    gc.set_threshold(0)  # any allocation, ours too, moves the moment at which cycles are collected
    if watched:
        with leakscope.watch(out=None, quiet=True) as scope:
            module.run(scope.steps(counted()))
    else:
        module.run(counted())
    states = random.getstate(), np.random.get_state()[1:], torch.get_rng_state().tolist()
    return {
        **{name: value.hexdigest() for name, value in digests.items()},
        "random state": hashlib.sha256(repr(states).encode()).hexdigest(),
        "deaths": deaths,
    }


def in_child(case, watched):
    answer = Path(f"{watched}.json")
    if not (pid := os.fork()):
        try:
            answer.write_text(json.dumps(observe(case, watched)))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.waitpid(pid, 0)
    return json.loads(answer.read_text())


@pytest.mark.slow
@pytest.mark.isolated
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.stem)
def test_watching_changes_nothing(case):
    watched, unwatched = in_child(case, True), in_child(case, False)
    for name in watched:
        assert watched[name] == unwatched[name], f"{name}: {watched[name]}\n{unwatched[name]}"
