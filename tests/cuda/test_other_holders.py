"""GPU arrays of other libraries, on memory that torch's allocator never sees."""

import json

import pytest

MIB = 1 << 20
PROGRAM = """
import sys, torch, simgpu_ctl

def describe(pointer):
    return {"data": (pointer, False), "shape": (1024, 1024), "typestr": "<f4", "version": 3}

class Buffer:
    def __init__(self):
        self.pointer = simgpu_ctl.malloc(4 << 20)

    def __del__(self, free=simgpu_ctl.free):
        free(self.pointer)

class Described(Buffer):
    def __init__(self):
        super().__init__()
        self.__cuda_array_interface__ = describe(self.pointer)

class Computed(Buffer):
    @property
    def __cuda_array_interface__(self):
        sys.exit("leakscope ran the program's property")

class Sized(Computed):
    def __init__(self):
        super().__init__()
        self.nbytes = 4 << 20

class View(Computed):
    def __init__(self):
        self.nbytes = 4 << 20

    def __del__(self):
        pass

class OnTensor:
    def __init__(self):
        self.tensor = torch.empty(1024, 1024, device="cuda")
        self.__cuda_array_interface__ = describe(self.tensor.data_ptr())

def as_tensor():
    return torch.as_tensor(Described(), device="cuda")

def cupy_row():
    import cupy

    buffer = Buffer()  # CuPy brings a runtime of its own, which finds no simulated device
    memory = cupy.cuda.UnownedMemory(buffer.pointer, 4 << 20, buffer, device_id=0)
    return cupy.ndarray((1024,), "float32", cupy.cuda.MemoryPointer(memory, 4096))

model, make, features = torch.nn.Linear(8, 8).cuda(), globals()[sys.argv[1]], []
make()
for step in range(40):
    model(torch.zeros(2, 8, device="cuda"))
    features.append(make())
    if "fixed" in sys.argv:
        del features[:-2]
"""


def run(simulator, *args, **options):
    if "cupy_row" in args:
        pytest.importorskip("cupy")
    (simulator.folder / "job.py").write_text(PROGRAM)
    done = simulator.python("-m", "leakscope", "run", "-o", "job.json", "job.py", *args, **options)
    assert done.returncode == 0 and "leakscope: warning" not in done.stderr, done.stderr
    print(done.stderr)
    return json.loads((simulator.folder / "job.json").read_text())


@pytest.mark.parametrize(
    ("make", "nvml", "kind"),
    [
        ("cupy_row", "ok", "outside-allocator"),
        ("Described", "container", "outside-allocator"),
        ("Computed", "ok", "outside-allocator"),
        ("Sized", "ok", "outside-allocator"),
        ("Sized", "container", "outside-allocator"),
        ("as_tensor", "ok", "outside-allocator"),
        ("OnTensor", "ok", "accumulated-tensors"),
    ],
)
def test_kept_arrays_have_a_holder_a_line_and_their_bytes(simulator, make, nvml, kind):
    report = run(simulator, make, nvml=nvml)
    (finding,) = report["findings"]
    assert (finding["kind"], finding["device"]) == (kind, "cuda:0")
    assert finding["holder"].startswith("features[*]")
    assert finding["stored_at"]["source"] == "features.append(make())"
    assert finding["bytes_per_step"] == pytest.approx(4 * MIB, rel=0.01)
    assert finding["bytes_held"] == pytest.approx(160 * MIB, rel=0.05)
    assert min(report["unattributed_bytes"].values()) >= 0


@pytest.mark.parametrize(
    "args", [("cupy_row", "fixed"), ("Computed", "fixed"), ("as_tensor", "fixed"), ("View",)]
)
def test_arrays_that_are_let_go_or_are_only_views_are_clean(simulator, args):
    assert run(simulator, *args)["verdict"] == "clean"
