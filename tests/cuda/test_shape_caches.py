"""cuDNN's and cuFFT's plans for each new shape, with stand-ins for those libraries."""

import json
import runpy
from pathlib import Path

import pytest

KIB = 1024
WITH_PLANS = Path(__file__).parents[1] / "trials/gpu/programs/with_plans.py"
STAND_IN = runpy.run_path(str(WITH_PLANS))["STAND_IN"]
PROGRAM = """
import sys, torch, leakscope
from torch.nn import functional as F
exec(compile({stand_in!r}, "<shim>", "exec"))
{patch}
torch.backends.cuda.enable_cudnn_sdp("flash" not in sys.argv)
def main(steps):
    net, sessions = torch.nn.Conv2d(3, 4, 3).cuda(), []
    for step in steps:
        length = 64 if "padded" in sys.argv else 32 + step
        batch = torch.zeros(2, 3, length, 8, device="cuda")
        output = {call}
        if "leak" in sys.argv:
            sessions.append(torch.zeros(4096, device="cuda"))
with leakscope.watch(out="report.json", quiet=True) as scope, torch.no_grad():
    main(scope.steps(range(60)))
"""
CASES = {
    "cuDNN attention": (
        "F.scaled_dot_product_attention = with_plans(torch.addcmul, 8900 << 10, 512 << 10, "
        "torch.backends.cuda.cudnn_sdp_enabled)",
        "F.scaled_dot_product_attention(batch, batch, batch)",
    ),
    "cuDNN": ("F.conv2d = with_plans(F.conv2d, 940_000, 0)", "net(batch)"),
    "cuFFT": (
        "torch.fft.rfft = with_plans(torch.neg, 0, 922_000)",
        "torch.fft.rfft(batch)",
    ),
}


def watch(simulator, library, *args):
    patch, call = CASES[library]
    source = PROGRAM.format(stand_in=STAND_IN, patch=patch, call=call)
    done = simulator.script(source, *args, memory="16GiB")
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads((simulator.folder / "report.json").read_text())


@pytest.mark.parametrize(
    ("library", "device", "rate", "limit", "remedy"),
    [
        ("cuDNN", "cpu", 940_000, "10,000 plans", "TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT"),
        ("cuFFT", "cuda:0", 922_000, "4,096 plans", "cufft_plan_cache.max_size"),
    ],
)
def test_a_cache_with_a_large_limit(simulator, library, device, rate, limit, remedy):
    (finding,) = watch(simulator, library)["findings"]
    assert finding["summary"] == f"{library} keeps a plan for each new shape of input"
    assert finding["stored_at"]["source"] == f"output = {CASES[library][1]}"
    assert finding["device"] == device
    assert finding["bytes_per_step"] == pytest.approx(rate, rel=0.1)
    assert limit in finding["caveats"][0] and remedy in finding["fix"]
    assert watch(simulator, library, "padded")["verdict"] == "clean"


def test_attentions_cache_has_no_limit_and_ranks_below_a_smaller_leak(simulator):
    report = watch(simulator, "cuDNN attention", "leak")
    held, host, outside = report["findings"]
    assert (held["holder"], held["bytes_per_step"]) == ("sessions[*]", 16 * KIB)
    assert (host["device"], outside["kind"]) == ("cpu", "outside-allocator")
    for finding in (host, outside):
        assert finding["summary"].startswith("cuDNN attention keeps a plan for each new shape")
        assert "no limit" in finding["caveats"][0] and "enable_cudnn_sdp(False)" in finding["fix"]
    assert min(report["unattributed_bytes"].values()) >= 0
    assert watch(simulator, "cuDNN attention", "flash")["verdict"] == "clean"


def test_a_line_that_takes_memory_from_the_driver_is_named(simulator):
    source = """
        import ctypes, torch, leakscope
        runtime, pointer = ctypes.CDLL(None), ctypes.byref(ctypes.c_void_p())
        with leakscope.watch(out=None, quiet=True) as scope:
            for step in scope.steps(range(60)):
                batch = torch.zeros(32 + step, device="cuda")
                runtime.cudaMalloc(pointer, ctypes.c_size_t(2 << 20))
        (finding,) = scope.report.findings
        print(finding.kind, finding.summary.startswith("the process"), finding.stored_at.source)
    """
    assert simulator.script(source).stdout.startswith("outside-allocator True runtime.cudaMalloc(")
