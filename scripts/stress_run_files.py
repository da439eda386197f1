"""Renders the dearest run files that the limits let through, each under a cap on memory.

Every shape fills one product of two counts. `--scale 0.1` is a quick look, and with `--scale 1.1`
every file must be refused.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from leakscope._runfile.limits import LIMITS

CAP_BYTES = 2 << 30
CAP_SECONDS = 60
UNSCALED = {"devices", "characters in a device's name", "characters in one path"}
AT = {"file": "a.py", "line": 1, "function": "f", "source": "kept.append(x)"}


def record(name, **fields):
    return {"record": name, **fields}


def rows(count, values=(1,)):
    return (record("row", step=step, seconds=step, values=values) for step in range(count))


def tensors(count, **fields):
    return [{"device": "cpu", "dtype": "float32", "shape": [9], "count": count, **fields}]


def variables(count):
    return (record("path", id=path, parent=None, label=f"v{path}") for path in range(count))


def held(paths):
    return [{"path": path, "count": 1, "tensors": tensors(1, bytes=36)} for path in paths]


def counters(most):
    devices = LIMITS["devices"] - 1
    yield record("channels", names=[f"cuda:{n}.requested" for n in range(devices)])
    yield from rows(most["rows times devices"] // devices, [1] * devices)


def channels(most):
    yield record("channels", names=[f"cpu.c{n}" for n in range(most["counters"])])
    yield from rows(10_000)


def long_run(most):
    yield record("channels", names=["cpu.heap", "cpu.rss"])
    yield from rows(most["rows"], (1, 1))


def snapshots(most):
    paths = most["paths times snapshots"] // 480
    yield from (*variables(paths), *rows(480))
    yield record("snapshot", step=1, changed=held(range(paths)))
    yield from (record("snapshot", step=step) for step in range(2, 481))


def wide(most):
    yield from (*variables(most["paths"]), *rows(20))
    yield record("snapshot", step=1, changed=held(range(most["paths"])))
    yield from (record("snapshot", step=step) for step in range(2, 20))


def names(most):
    """Long names, deep down, that many paths share."""
    for depth in range(15):
        yield record("path", id=depth, parent=depth - 1 if depth else None, label="x" * 1000)
    paths = range(15, 7 + most["characters in all paths"] // 15_000)
    yield from (record("path", id=path, parent=14, label="") for path in paths)
    yield from rows(20)
    yield from (record("snapshot", step=step, changed=held(paths)) for step in range(1, 20))


def deep(most):
    """Lists inside lists that all grow, with many tensors at the bottom."""
    for depth in range(40):
        yield record("path", id=depth, parent=depth - 1 if depth else None, label=".a")
    paths = range(40, most["paths in changing containers times snapshots"] // 4000)
    yield from (record("path", id=path, parent=39, label=f".b{path}") for path in paths)
    yield from rows(100)
    for step in range(1, 100):
        changed = [{"path": depth, "count": 1, "items": step} for depth in range(40)]
        yield record("snapshot", step=step, changed=changed + held(paths if step == 1 else ()))


def leaks(most, count=None, far=1):
    """Lists that all grow, each with a line and an edit."""
    count = count or int((most["edits times changes in snapshots"] / 14) ** 0.5)
    yield from (*variables(count), *rows(20))
    for path in range(count):
        yield record("path", id=count + path, parent=path, label="[*]")
        edit = {"path": count + path, "file": f"{path}.py", "first_line": far, "atom": True}
        edit |= {"lines": ["kept.append(x)\n"], "start": [far, 12], "end": [far, 13]}
        at = AT | {"file": f"{path}.py", "line": far}
        yield record("store", step=3, path=path, at=at, observed=True, edits=[edit])
    for step in range(1, 20, 3):
        entries = tensors(step, bytes=step << 20, used_bytes=36 * step)
        changed = [{"path": path, "count": 1, "items": step} for path in range(count)]
        changed += [{"path": count + n, "count": step, "tensors": entries} for n in range(count)]
        yield record("snapshot", step=step, changed=changed)


def far_lines(most):
    return leaks(most, 4, most["lines of source before its edits"] // 4)


def profile(most):
    lines = [["x" * 60_000, 1, 1], *[["", 1, 1]] * (most["profiled lines"] - 1)]
    yield record("lineprofile", file="a.py", function="f", device="cpu", first_line=1, lines=lines)


def notices(most):
    yield from (record("notice", kind=f"k{n}", text=f"t{n}") for n in range(most["notices"]))


SHAPES = (
    counters,
    channels,
    long_run,
    snapshots,
    wide,
    names,
    deep,
    leaks,
    far_lines,
    profile,
    notices,
)


def write(path, shape, scale):
    most = {name: round(limit * scale) for name, limit in LIMITS.items()}
    with open(path, "w") as file:
        for line in ({"leakscope_run": 1}, *shape(most), record("end", step=1, seconds=1)):
            print(json.dumps(line), file=file)


def cap(cap_bytes):
    resource.setrlimit(resource.RLIMIT_AS, (cap_bytes, cap_bytes))
    resource.setrlimit(resource.RLIMIT_CPU, (CAP_SECONDS, CAP_SECONDS))


def report(path, cap_bytes=CAP_BYTES):
    """The exit status, stderr, CPU seconds and peak MiB of `leakscope report`, in every format."""
    suffixes = (".html", ".json", ".csv", ".md")
    outputs = [word for suffix in suffixes for word in ("-o", path.with_suffix(suffix))]
    with subprocess.Popen(
        [sys.executable, "-m", "leakscope", "report", path, *outputs],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: cap(cap_bytes),
    ) as child:
        errors = child.stderr.read()
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
    return child.returncode, errors, usage.ru_utime + usage.ru_stime, usage.ru_maxrss >> 10


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="default: all")
    parser.add_argument("--scale", type=float, default=1.0, help="of each limit")
    args = parser.parse_args()
    failed = False
    for shape in (one for one in SHAPES if one.__name__ in args.names or not args.names):
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder, "run.leaks"), shape, args.scale)
            status, errors, seconds, peak = report(path)
            megabytes = path.stat().st_size / 1e6
        failed |= status != (2 if args.scale > 1 else 0)
        last = errors.strip().rpartition("\n")[2] or f"status {status}" if status else ""
        figures = f"{megabytes:6.1f} MB {seconds:6.1f} s {peak:5} MiB"
        print(f"{shape.__name__:10} {figures}  {last}", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
