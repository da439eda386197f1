"""Score leakscope on leaks that real libraries once had. See README.md."""

import argparse
import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import tomllib

HERE = Path(__file__).resolve().parent
LOCATIONS = ("stored_in_library", "stored_at", "made_at")


def installed(requirements, cache):
    """A folder with these releases and nothing else. The name makes them count as libraries."""
    folder = cache / hashlib.sha256(" ".join(requirements).encode()).hexdigest()[:12]
    if not (folder / "done").exists():
        target = ["--upgrade", "--no-deps", "--target", folder / "site-packages"]
        pip = [sys.executable, "-m", "pip", "install", "--quiet", *target, *requirements]
        subprocess.run(pip, check=True)
        (folder / "done").write_text("\n".join(requirements))
    return folder / "site-packages"


def watch(name, bug, side, cache, output):
    folders = [installed([each], cache) for each in (bug[side], *bug.get("needs", []))]
    folders.append(HERE / "site-packages")
    path = os.pathsep.join([*map(str, folders), *filter(None, [os.environ.get("PYTHONPATH")])])
    report = output / f"{name}.{side}.json"
    report.unlink(missing_ok=True)
    files = [f"-o{report.with_suffix(suffix)}" for suffix in (".json", ".txt", ".leaks")]
    done = subprocess.run(
        [sys.executable, "-m", "leakscope", "run", *files, f"{name}.py"],
        cwd=HERE / "programs",
        env={**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        last = done.stderr.strip().splitlines()[-12:]
        return {"verdict": "\n".join([f"status {done.returncode}", *last]), "findings": []}
    return json.loads(report.read_text())


def shows(report, lines):
    """Whether the largest finding shows one of these lines."""
    shown = [finding.get(field) for finding in report["findings"][:1] for field in LOCATIONS]
    return any(
        at["file"].endswith(file) and source in at["source"]
        for at in filter(None, shown)
        for file, source in lines
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="bugs to run (default: all)")
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache/leakscope-real-bugs")
    parser.add_argument("--output", type=Path, default=Path("reports/real_bugs"))
    args = parser.parse_args()
    bugs = tomllib.loads((HERE / "bugs.toml").read_text())
    if unknown := set(args.names) - set(bugs):
        parser.error(f"no bug named {', '.join(sorted(unknown))}")
    names, output = args.names or list(bugs), args.output.resolve()
    output.mkdir(parents=True, exist_ok=True)
    found = passed = 0
    for name in names:
        before, after = (
            watch(name, bugs[name], side, args.cache.resolve(), output)
            for side in ("before", "after")
        )
        lines = [key for key in ("changed", "creates") if shows(before, bugs[name].get(key, []))]
        found += before["verdict"] == "leak"
        passed += bool(lines) and after["verdict"] == "clean"
        line = f"line shown ({lines[0]})" if lines else "LINE MISSED"
        print(f"{name}: {before['verdict']}, {line}; fixed: {after['verdict']}", flush=True)
    print(f"{found}/{len(names)} called leaks; {passed} with the line, and clean once fixed")
    return 0 if passed >= 0.9 * len(names) else 1


if __name__ == "__main__":
    sys.exit(main())
