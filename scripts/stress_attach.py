"""Attach again and again to busy programs, and check that each goes on as it was.

    python scripts/stress_attach.py [--attaches 200] [KIND ...]

The kinds are those of `tests/attach/target.py`. `cuda` needs the CUDA build of torch, and runs on
the simulator: name that Python with --cuda-python.
"""

import argparse
import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from leakscope._attach.command import attach

TESTS = Path(__file__).resolve().parents[1] / "tests"
KINDS = ("training", "threads", "workers", "server")
ATTACHES_EACH = 10  # only the first of a process imports leakscope
SECONDS = 60


class Target:
    def __init__(self, folder, *words, launcher=(sys.executable,), pause=0):
        self.folder = Path(folder)
        with open(self.folder / "output", "w") as output:
            self.process = subprocess.Popen(
                [*launcher, TESTS / "attach/target.py", *words],
                cwd=folder,
                env={**os.environ, "OMP_NUM_THREADS": "1", "PAUSE": str(pause)},
                stdout=output,
                stderr=output,
            )
        self.pid = self.process.pid

    def __enter__(self):
        try:
            self.before = self.wait_for(lambda now: now["rounds"] >= 3)["state"]
        except BaseException:
            self.process.kill()
            raise
        return self

    def wait_for(self, condition):
        deadline, now = time.monotonic() + SECONDS, None
        while time.monotonic() < deadline and self.process.poll() is None:
            with contextlib.suppress(FileNotFoundError):
                if condition(now := json.loads((self.folder / "state.json").read_text())):
                    return now
            time.sleep(0.02)
        before = getattr(self, "before", {})
        changed = {k: (v, now["state"][k]) for k, v in before.items() if v != now["state"][k]}
        output = (self.folder / "output").read_text()
        raise AssertionError(f"status {self.process.poll()}, changed {changed}: {output}")

    def check_as_it_was(self):
        rounds = self.wait_for(bool)["rounds"]
        self.wait_for(lambda now: now["rounds"] > rounds and now["state"] == self.before)

    def __exit__(self, kind, *_):
        try:
            if kind is None:
                self.check_as_it_was()
                (self.folder / "stop").touch()
                assert self.process.wait(SECONDS) == 0
                assert not (output := (self.folder / "output").read_text()), output
        finally:
            self.process.kill()
            self.process.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(KINDS))
    parser.add_argument("--attaches", type=int, default=200)
    parser.add_argument("--cuda-python", type=os.path.abspath)
    args = parser.parse_args()
    kinds = args.kinds + ["cuda"] * bool(args.cuda_python)
    each = min(ATTACHES_EACH, -(-args.attaches // len(kinds)))
    chance, done = random.Random(0), 0
    while done < args.attaches:
        kind, launcher = kinds[done // each % len(kinds)], (sys.executable,)
        if kind == "cuda":
            launcher = (TESTS / "simgpu/simgpu", args.cuda_python)
        with (
            tempfile.TemporaryDirectory() as folder,
            Target(folder, kind, launcher=launcher) as one,
        ):
            for _ in range(each):
                report, _ = attach(one.pid, SECONDS, chance.randint(1, 30), out=None)
                found = report.to_dict()
                assert found["steps"], str(report)
                assert [each["pid"] for each in found["processes"]] == [one.pid], str(report)
                assert not any(note.kind == "internal-error" for note in report.notes), str(report)
                one.check_as_it_was()
        done += each
        print(f"{done} attaches, the last {each} to {kind}: no crash, hang or change", flush=True)


if __name__ == "__main__":
    main()
