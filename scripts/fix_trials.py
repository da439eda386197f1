#!/usr/bin/env python3
"""Give each trial of the `patch` group to `leakscope fix`, which must give a right diff or none.

    python scripts/fix_trials.py [--trials FOLDER] [--verbose] [TRIAL ...]

A right diff applies, leaves the unwatched program's output as it was, and leaves no leak.
"""

from __future__ import annotations

import argparse
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

import tomllib

TRIALS = Path(__file__).resolve().parents[1] / "tests" / "trials"
runner = runpy.run_path(str(TRIALS / "run.py"))
execute, patch_faults = runner["execute"], runner["patch_faults"]


def attempt(trial: dict, folder: Path, verbose: bool) -> tuple[str, list[str]]:
    command = trial["command"].replace("{run}", "python -m leakscope fix")
    done = execute(f"{command} >../diff", folder)
    diff = (folder.parent / "diff").read_bytes().decode("utf-8", "surrogateescape")
    if verbose:
        print(done.stderr + diff.encode(errors="replace").decode())
    faults = patch_faults(trial, diff, folder)
    if done.returncode not in ((0,) if diff else (3, 4)):  # each of them has growth to cure
        faults.append("wrong exit status")
    watched = trial["plain"].replace("python", "python -m leakscope run --fail-on-leak", 1)
    if diff and not faults and execute(watched, folder).returncode:
        faults.append("not cured")
    return f"{'a diff' if diff else 'no diff'}, exit {done.returncode}", faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", help="trials to run (default: the whole group)")
    parser.add_argument("--trials", type=Path, default=TRIALS)
    parser.add_argument("--verbose", action="store_true", help="show what fix printed")
    args = parser.parse_args()
    table = tomllib.loads((args.trials / "trials.toml").read_text())
    names = args.names or [name for name, trial in table.items() if trial["group"] == "patch"]
    if not names or not table.keys() >= set(names):
        sys.exit(f"no such trial in {args.trials}: {', '.join(names) or 'the patch group'}")
    passed = 0
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "job")
            shutil.copytree(args.trials / "programs", folder, copy_function=shutil.copyfile)
            outcome, faults = attempt(table[name], folder, args.verbose)
        print(f"{name}: {'; '.join([outcome, *faults])}", flush=True)
        passed += not faults
    print(f"{passed}/{len(names)} trials pass")
    return 0 if passed == len(names) else 1


if __name__ == "__main__":
    sys.exit(main())
