"""A busy program that knows nothing of leakscope: `python target.py KIND [leaky]`.

It repeats one seeded job until the file `stop` exists, and exits 1 if a result ever differs from
the first. After each round it writes to `state.json` all that attaching must leave as it was.
"""

import contextlib
import gc
import hashlib
import http.client
import json
import os
import random
import signal
import socket
import sys
import threading
import time
import warnings
from pathlib import Path

import torch
from torch.nn.modules import module
from torch.optim import optimizer
from torch.utils.data import DataLoader, TensorDataset, dataloader

KIND, LEAKY = sys.argv[1], "leaky" in sys.argv
DEVICE = "cuda" if KIND == "cuda" else "cpu"
GRAPH_BYTES = 64 * (32 + 256) * 4  # each loss in `history` keeps its input and a ReLU's output
history = []


def network():
    return torch.nn.Sequential(torch.nn.Linear(32, 256), torch.nn.ReLU()).to(DEVICE)


def remember(model):
    score = model(torch.ones(64, 32, device=DEVICE)).mean()
    history.append(score if LEAKY else None)


def train():
    torch.manual_seed(0)
    random.seed(0)
    model, data = network(), TensorDataset(torch.randn(320, 32))
    sgd = torch.optim.SGD(model.parameters(), lr=0.01)
    for (batch,) in DataLoader(data, 16, shuffle=True, num_workers=2 * (KIND == "workers")):
        sgd.zero_grad()
        (model(batch.to(DEVICE)).mean() * random.random()).backward()
        sgd.step()
        remember(model)
        time.sleep(float(os.environ.get("PAUSE", 0)))
    weights = [] if DEVICE == "cuda" else model[0].weight.tolist()  # the simulator runs no kernel
    return weights, torch.rand(1).item(), random.random()


def learn_beside():
    weight = torch.ones(64, 64, requires_grad=True)
    while True:
        (weight @ weight).sum().backward()
        if weight.grad.mean() != 128:
            os._exit(1)
        weight.grad = None


def serve():
    import uvicorn
    from fastapi import FastAPI

    app, model = FastAPI(), network()
    listener = socket.create_server(("127.0.0.1", 0))

    @app.get("/")
    def predict():
        remember(model)
        return model(torch.ones(1, 32)).sum().item()

    def ask():
        connection = http.client.HTTPConnection(*listener.getsockname())
        connection.request("GET", "/")
        answer = connection.getresponse().read()
        connection.close()
        time.sleep(float(os.environ.get("PAUSE", 0)))
        return answer

    threading.Thread(target=repeat, args=(lambda: [ask() for _ in range(20)],)).start()
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


def state():
    files = []
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):  # another thread has just closed it
            if os.path.isfile(link := f"/proc/self/fd/{number}"):
                files.append(os.readlink(link))
    status = Path("/proc/self/status").read_text().splitlines()
    return {
        "hooks": [
            len(table)
            for owner in (module, optimizer)
            for name, table in vars(owner).items()
            if name.startswith("_global_") and isinstance(table, dict)
        ],
        "loader": id(dataloader._BaseDataLoaderIter.__next__),
        "tracing": repr([sys.gettrace(), sys.getprofile(), threading.gettrace()]),
        "threads": [len(sys._current_frames()), threading.active_count()],
        "files": sorted(files),
        # The first 32 only: glibc takes one of its own with the first thread.
        "signals": [line[-8:] for line in status if line.startswith(("SigCgt", "SigIgn"))],
        "handlers": [repr(signal.getsignal(number)) for number in range(1, 32)],
        "finders": len(sys.meta_path),
        "collector": [gc.isenabled(), len(gc.callbacks), gc.get_freeze_count()],
        "warnings": len(warnings.filters),
        "names": sorted(globals()),
    }


def repeat(job):
    digests, rounds = set(), 0
    while not os.path.exists("stop") and len(digests) < 2:
        digests.add(hashlib.sha256(repr(job()).encode()).hexdigest())
        rounds += 1
        Path("draft").write_text(json.dumps({"rounds": rounds, "state": state()}))
        os.replace("draft", "state.json")
    os._exit(len(digests) - 1)


if __name__ == "__main__":
    if LEAKY:  # what hours of work have left
        model = network()
        for _ in range(500):
            remember(model)
    if KIND == "threads":
        threading.Thread(target=learn_beside, daemon=True).start()
    serve() if KIND == "server" else repeat(train)
