"""CUDA graphs and private pools: a replay is a step, and a kept graph holds its pool."""

import io
import json
import textwrap

import pytest

from leakscope._analysis.failures.logs import explain_log

MIB = 1 << 20
PRELUDE = """
import json, sys, torch
from torch import nn

FIXED = "fixed" in sys.argv
model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64)).cuda()
batch = torch.zeros(256, 64, device="cuda")

def block(mib):
    return torch.empty(mib << 20, dtype=torch.uint8, device="cuda")

def capture(work, **options):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        result = work()
    return graph, result
"""


def run(gpu, source, *args, flags=(), status=0, **options):
    (gpu.folder / "job.py").write_text(PRELUDE + textwrap.dedent(source))
    command = ("-m", "leakscope", "run", "-o", "job.json", *flags, "job.py", *args)
    done = gpu.python(*command, **options)
    assert done.returncode == status and "leakscope: warning" not in done.stderr, done.stderr
    return json.loads((gpu.folder / "job.json").read_text()), done


TRAINING = """
optimizer = torch.optim.Adam(model.parameters(), capturable=True)
table = torch.zeros(256, dtype=torch.long).cuda()

def train():
    optimizer.zero_grad()
    output = model(batch[table])
    output.sum().backward()
    optimizer.step()
    return output.detach()

with torch.cuda.stream(torch.cuda.Stream()):
    for _ in range(3):
        train()
graph, output = capture(train)
outputs = []
for step in range(60):
    graph.replay()
    outputs.append(output.clone())
    if FIXED:
        outputs.clear()
"""


def test_a_replayed_training_step_is_a_step(gpu):
    report, _ = run(gpu, TRAINING)
    (finding,) = report["findings"]
    assert (report["steps"], finding["holder"]) == (63, "outputs[*]")
    assert finding["bytes_per_step"] == 256 * 64 * 4
    assert finding["stored_at"]["source"] == "outputs.append(output.clone())"
    report, _ = run(gpu, TRAINING, "fixed", flags=["--guard"])  # which must not spoil the capture
    assert (report["steps"], report["verdict"]) == (63, "clean")


@pytest.mark.parametrize(
    "step",
    [
        "graphs[step % 3].replay()",
        "[graph.replay() for graph in pieces]",
        "runner(batch)",
        "pieces[0].replay(); optimizer.step()",
    ],
    ids=["one graph for each shape", "a step in pieces", "inside a module", "eager optimizer"],
)
def test_a_step_is_counted_once(gpu, step):
    source = f"""
    torch.set_grad_enabled(False)
    torch.addmm(batch[0], batch, batch[:64])  # cuBLAS cannot start during a capture
    graphs = [capture(lambda: model(batch[: 8 << n]))[0] for n in range(3)]
    pieces = [capture(lambda: batch + n)[0] for n in range(3)]
    optimizer = torch.optim.SGD(model.parameters())

    class Runner(nn.Module):
        def forward(self, batch):
            for graph in pieces:
                graph.replay()

    runner = Runner()
    for step in range(60):
        {step}
    """
    report, _ = run(gpu, source)
    assert (report["steps"], report["verdict"]) == (60, "clean")


KEPT = """
def pooled():
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        block(12)
    return pool

def graphed():
    return capture(lambda: block(12)[:1024].clone(), pool=shared)

shared = torch.cuda.graph_pool_handle() if FIXED else None
make, kept = globals()[sys.argv[1]], {}
for step in range(int(sys.argv[2])):
    model(batch)
    kept[0 if FIXED and make is pooled else step] = make()
segments = torch.cuda.memory_snapshot()
print(sum(each["total_size"] for each in segments if any(each["segment_pool_id"])))
"""


@pytest.mark.parametrize("make", ["graphed", "pooled"])
def test_kept_pools_have_a_holder_a_line_and_their_bytes(gpu, make):
    report, done = run(gpu, KEPT, make, 40)
    (finding,) = report["findings"]
    assert (finding["holder"], finding["device"]) == ("kept[*]", "cuda:0")
    assert finding["stored_at"]["source"].startswith("kept[0 if FIXED")
    assert finding["bytes_held"] == pytest.approx(int(done.stdout), rel=0.03)
    assert "private pool" in done.stderr and "expandable" not in done.stderr
    assert min(report["unattributed_bytes"].values()) >= 0


@pytest.mark.parametrize("make", ["graphed", "pooled"])
def test_a_shared_or_replaced_pool_is_no_leak(simulator, make):
    report, _ = run(simulator, KEPT, make, 40, "fixed")
    assert report["verdict"] == "clean"


def test_kept_graphs_that_fill_the_device_are_a_leak(simulator):
    failure = run(simulator, KEPT, "graphed", 99, status=1, memory="1GiB")[0]["failure"]
    assert failure["reason"] == "leak" and "kept[*]" in failure["cause"]


def test_pools_that_no_variable_holds_are_not_fragmentation(gpu):
    source = """
    import ctypes
    for step in range(40):
        model(batch)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(capture(lambda: block(12).zero_().numel())[0]))
    """
    report, done = run(gpu, source)
    (finding,) = [each for each in report["findings"] if each["device"] != "cpu"]
    assert (finding["kind"], finding["bytes_per_step"]) == ("unattributed", 12 * MIB)
    assert "private pools" in done.stderr and "expandable" not in finding["fix"]


def test_a_capture_cannot_release_the_cache(simulator):
    source = """
    for step in range(5):
        model(batch)
    block(500)
    if FIXED:
        torch.cuda.empty_cache()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            block(400)
        finally:
            graph.capture_end()
    """
    report, done = run(simulator, source, status=1, memory="1GiB")
    failure = report["failure"]
    assert "capture" in failure["cause"] and "empty_cache(), before" in failure["advice"][0]
    assert "capture" in explain_log(io.BytesIO(done.stderr.encode()))[0].fix
    assert run(simulator, source, "fixed", memory="1GiB")[0]["failure"] is None


def test_the_simulator_spoils_a_capture_that_waits_for_the_device(simulator):
    _, done = run(simulator, "capture(torch.cuda.synchronize)", status=1)
    assert "not permitted when stream is capturing" in done.stderr
