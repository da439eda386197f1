"""The measurements, each as a job that gives rows of a table."""

import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

MIB = 1 << 20
HEAPS = Path(__file__).with_name("heaps")
PEERS = ("memlab", "profiler", "memray", "stormlog")
NAMES = {
    "mlp": "MLP",
    "transformer": "Transformer",
    "threads": "Transformers in two threads",
    "cuda": "Transformer on the simulator",
}
WORKLOADS = (*NAMES, "heaps")
LEAKS = {None: "healthy", "list": "leak in a list", "C": "leak held from C"}
HEADLINES = (  # the workload, its leak, seconds, and the target
    ("transformer", None, 40, 1.01),
    ("mlp", None, 40, 1.03),
    ("transformer", "list", 40, 1.03),
    ("transformer", "C", 40, 1.10),
    ("threads", None, 7, None),
    ("cuda", None, 7, 1.03),
)
PEER_RACES, PEER_SECONDS = (("mlp", None), ("transformer", "list"), ("cuda", None)), 4
BREAKDOWN_SECONDS = 40
STORE = ["training.outputs[*]", "self.outputs.append(output)"]
COLUMNS = {
    "headline": ("Run", "ms a step", "Cost", "Target", "Control", "Longest pause"),
    "breakdown": ("Part of the healthy transformer run", "Times", "ms"),
    "peers": ("Run", "leakscope", "pytorch_memlab", "`torch.profiler`", "memray", "stormlog"),
    "limits": ("Measure", "Figure", "Target"),
}


class Job(NamedTuple):
    part: str
    name: str
    seconds: float  # a guess, for the progress bar
    run: Callable[[], tuple[list[tuple[str, ...]], object]]  # rows, and the raw figures


def _against(target, met):
    return f"{target}, {'met' if met else 'missed'}"


def _milliseconds(seconds):
    return f"{1000 * seconds:.0f} ms"


def _race(children, workload, leak, tools, seconds):
    """Adds each tool's CPU time over the unwatched run's, for the same number of steps."""
    settings = {"workload": workload, "leak": leak, "seconds": seconds}
    results = children.measure("race", workload == "cuda", tools=["unwatched", *tools], **settings)
    plain = results["unwatched"]
    for result in results.values():
        scale = plain["steps"] / result["steps"] / plain["loop"]
        loop = result["loop"] * scale
        result["ratio"] = result["start"] / plain["loop"] + loop + result["end"] * scale
        result["loop_ratio"] = loop
    ours = results["leakscope"]
    name = f"{NAMES[workload]}, {LEAKS[leak]}, {seconds:g} s"
    found = leak != "list" or ours["findings"] == [STORE]
    if ours["verdict"] != ("leak" if leak else "clean") or not found:
        name += f" (unexpected verdict: {ours['verdict']} {ours['findings']})"
    return name, results


def _ratios(result, digits):
    return f"{result['ratio']:.{digits}f} ({result['loop_ratio']:.{digits}f})"


def headline(children, workload, leak, target, seconds):
    tools = ["leakscope"] if leak else ["control", "leakscope"]
    name, results = _race(children, workload, leak, tools, seconds)
    ours, step = results["leakscope"], results["unwatched"]["loop"] / results["unwatched"]["steps"]
    figures = (
        f"{1000 * step:.1f}",
        _ratios(ours, 3),
        _against(f"{target:.2f}", ours["ratio"] <= target) if target else "",
        "" if leak else f"{results['control']['ratio']:.3f}",
        _milliseconds(ours["longest_step"] - step),
    )
    return [(name, *figures)], results


def _watch_heap(children, script, count, name):
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        printed = children.python(
            "-m", "leakscope", "run", "-o", report, HEAPS / script, str(count)
        )
        verdict = json.loads(report.read_text())["verdict"]
    return name + f" (unexpected verdict: {verdict})" * (verdict != "leak"), json.loads(printed)


def big_heap(children, records):
    name, found = _watch_heap(children, "big_heap.py", records, f"{records:,} records, leak in C")
    pause, peak = found["longest_step"] / found["collection"], found["peak_mib"]
    figures = (
        f"{peak} MiB more at the peak",
        _against("64 MiB and 1 `gc.collect()`", peak <= 64 and pause <= 1),
        "",
        f"{_milliseconds(found['longest_step'])}, {pause:.2f} of a `gc.collect()`",
    )
    return [(name, "", *figures)], found


def fragmented_heap(children, holes):
    script, name = "fragmented_heap.py", f"{holes:,} holes in malloc's heap, leak in C, 60 steps"
    name, found = _watch_heap(children, script, holes, name)
    found["unwatched"] = json.loads(children.python(HEAPS / script, str(holes)))["seconds"]
    step, target = found["unwatched"] / 60, _against("1.5 s", found["seconds"] < 1.5)
    pause = _milliseconds(found["longest_step"] - step)
    return [(name, f"{1000 * step:.1f}", f"{found['seconds']:.2f} s", target, "", pause)], found


def peers(children, workload, leak, seconds):
    name, results = _race(children, workload, leak, ("leakscope", *PEERS), seconds)
    return [(name, *(_ratios(results[tool], 2) for tool in ("leakscope", *PEERS)))], results


def breakdown(children, seconds):
    found = children.measure("breakdown", workload="transformer", seconds=seconds)
    rows = [(label, f"{calls:,}", f"{1000 * spent:.0f}") for label, (calls, spent) in found.items()]
    return rows, found


def plain_step(children, device, steps):
    found = children.measure(
        "limits", device == "cuda", measure="plain_step", device=device, steps=steps
    )
    ours, bare = found["leakscope"], found["counters"]
    figure = f"{ours * 1e6:.1f} us, {ours / bare:.1f} times the counters' {bare * 1e6:.1f} us"
    return [(f"a step with no snapshot, {device}", figure, _against(3, ours <= 3 * bare))], found


def pause(children, container, tensors):
    found = children.measure("limits", measure="pause", container=container, tensors=tensors)
    ratio = found["pause"] / found["collect"]
    figure = f"{found['pause']:.3f} s, {ratio:.2f} times gc.collect()'s {found['collect']:.3f} s"
    met = ratio <= 2 and found["holders"] == ["held[*]"]
    name = f"longest pause, {tensors:,} tensors in a {container}"
    return [(name, figure, _against("2, and found", met))], found


def scaling(children, sizes):
    found = children.measure("limits", measure="scaling", sizes=sizes)
    rows = [
        (
            f"{sizes[name]:,} to {10 * sizes[name]:,} {name}",
            f"{small:.2f} to {large:.2f} s, {large / small:.1f} times",
            _against(12, large <= 12 * small),
        )
        for name, (small, large) in found.items()
    ]
    return rows, found


def long_run(children, steps):
    runs = []
    with tempfile.TemporaryDirectory() as folder:
        for count in (steps // 100, steps):
            path = f"{folder}/{count}.leaks"
            run = children.measure("limits", measure="long_run", steps=count, path=path)
            runs.append(run | children.measure("reporting", path=path))
    short, run = runs
    size, time = (run[key] / short[key] for key in ("file_bytes", "seconds"))
    rows = [
        (
            f"own memory after {steps:,} steps",
            f"{run['own_bytes'] / MIB:.1f} MiB, verdict {run['verdict']}",
            _against("50 MiB, clean", run["own_bytes"] < 50 * MIB and run["verdict"] == "clean"),
        ),
        (
            "its run file",
            f"{run['file_bytes'] / 1e6:.1f} MB, peak {'kept' if run['peak_kept'] else 'lost'}",
            _against("50 MB, peak kept", run["file_bytes"] < 50e6 and run["peak_kept"]),
        ),
        (
            "memory for a report from it",
            f"{run['peak_bytes'] / MIB:.0f} MiB",
            _against("500 MiB", run["peak_bytes"] < 500 * MIB),
        ),
        (
            "time for that report",
            f"{run['seconds']:.2f} s, {time:.1f} times that for a file {size:.1f} times smaller",
            _against("linear", time <= 1.2 * size),
        ),
    ]
    return rows, runs


def jobs(children, workloads, scale):
    def scaled(count):
        return max(100, round(count * scale))

    def job(part, name, seconds, function, *arguments):
        return Job(part, name, 5 + seconds * scale, partial(function, children, *arguments))

    for workload, leak, seconds, target in HEADLINES:
        if workload in workloads:
            arguments = workload, leak, target, seconds * scale
            yield job("headline", workload, (2 if leak else 3) * seconds, headline, *arguments)
    if "heaps" in workloads:
        yield job("headline", "a big heap", 10, big_heap, scaled(1_000_000))
        yield job("headline", "a fragmented heap", 7, fragmented_heap, scaled(40_000))
    if "transformer" in workloads:
        seconds = BREAKDOWN_SECONDS
        yield job("breakdown", "transformer", seconds, breakdown, seconds * scale)
    for workload, leak in PEER_RACES:
        if workload in workloads:
            seconds = PEER_SECONDS
            yield job("peers", workload, 9 * seconds, peers, workload, leak, seconds * scale)
    yield job("limits", "a plain step", 2, plain_step, "cpu", scaled(200_000))
    if "cuda" in workloads:
        yield job("limits", "a plain step", 4, plain_step, "cuda", scaled(50_000))
    for container in ("list", "dict"):
        yield job("limits", "pauses", 10, pause, container, scaled(1_000_000))
    sizes = {"steps": scaled(100_000), "tensors": scaled(100_000), "nodes": scaled(500)}
    yield job("limits", "scaling", 25, scaling, sizes)
    yield job("limits", "a long run", 15, long_run, scaled(1_000_000))
