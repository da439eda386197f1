"""Real run files to cut and to mutate."""

from pathlib import Path

import pytest

PROGRAM = """
import contextlib, ctypes, gc, time, torch, leakscope
from collections import deque
from torch import nn
from torch.utils.data import DataLoader

model = nn.Sequential(nn.Linear(64, 64), nn.ReLU())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

def watch(name, **settings):
    return leakscope.watch(out=name + ".leaks", quiet=True, **settings)

def graphs():
    kept, recent, total = [], deque(maxlen=100), 0
    with contextlib.suppress(RuntimeError), watch("graphs", ignore="nothing") as scope:
        for _ in range(2):
            scope.phase("training")
            for _ in DataLoader(range(12)):
                kept.append((model(torch.ones(64, 64)), torch.ones(9000)[:1]))
                recent.append(torch.ones(4096))
                total += model(torch.ones(64)).sum()
                optimizer.step()
        model(torch.ones(3))

class Knot:
    def __init__(self):
        self.itself, self.data = self, torch.ones(50_000)

def cycles():
    gc.disable()
    with watch("cycles") as scope:
        for _ in scope.steps(range(45)):
            Knot()
            ctypes.CDLL(None).malloc(400_000)
    gc.enable()

class Caching(torch.utils.data.Dataset):
    def __init__(self):
        self.cache = {}
    def __len__(self):
        return 30
    def __getitem__(self, index):
        self.cache[index] = torch.ones(200_000)
        return index

def workers():
    dataset = Caching()
    with watch("workers"):
        for _ in DataLoader(dataset, num_workers=1, multiprocessing_context="fork"):
            time.sleep(0.01)

def calls():
    call = watch("calls")(lambda: None)
    for _ in range(6):
        call()
    call.scope.close()

graphs(), cycles(), workers(), calls()
"""


@pytest.fixture(scope="session")
def runs(forker, tmp_path_factory):
    """Their bytes by name. `cuda.leaks` is a leak that ran out of memory on the simulated GPU."""
    folder = tmp_path_factory.mktemp("runs")
    done = forker.script(folder, PROGRAM)
    assert (done.returncode, done.stderr) == (0, "")
    files = [*sorted(folder.glob("*.leaks")), Path(__file__).with_name("cuda.leaks")]
    return {file.stem: file.read_bytes() for file in files}
