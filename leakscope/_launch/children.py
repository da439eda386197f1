"""The other processes of a job, as its first process sees them."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
import tempfile
import time
from pathlib import Path

import psutil

from leakscope import _boot, _settings
from leakscope._errors import LeakscopeError
from leakscope._launch.orders import Orders
from leakscope._model.failures import Raised
from leakscope._model.records import Notice
from leakscope._options import RUN_SUFFIX, Options
from leakscope._report import Report
from leakscope._report.job import files_of_job, job_report
from leakscope._runfile import read_run

_RANKS_WAIT_SECONDS = 60  # they end together, but one may be saving a checkpoint


class Children:
    def __init__(self, options: Options, steps: int | None, only_first: bool = False) -> None:
        """`self.options` are then the first process's own."""
        job = os.urandom(8).hex()
        self.options = dataclasses.replace(options, job=job)
        scratch = Path(tempfile.gettempdir(), f"leakscope-{job}")
        named = (path for path in options.out if path.suffix == RUN_SUFFIX)
        run_file = next(named, scratch / f"run{RUN_SUFFIX}")
        self.orders = Orders(self.options, run_file, scratch, steps, only_first)
        self.files: list[Path] = []  # of those that are part of the report
        self._with_torch: dict[int, Notice] = {}

    def look(self) -> None:
        """Note each Python that has loaded torch, to learn later whether it was watched."""
        if self.orders.only_first or not _has_children():
            return
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error, OSError, AttributeError):
                if process.pid not in self._with_torch and _is_own_program_with_torch(process):
                    name = script_of(process.cmdline())
                    text = f"Process {process.pid} ({name}) was not watched: {_reason(process)}."
                    self._with_torch[process.pid] = Notice("unwatched", text, process.pid, name)

    def settle(self, wait: bool, keep_one: bool = False) -> list[Notice]:
        """Find their run files, and drop those with nothing in them. Returns the unwatched."""
        deadline = time.monotonic() + _RANKS_WAIT_SECONDS * wait
        idle: list[Path] = []
        for path, header in files_of_job(self.orders.run_file, self.options.job).items():
            self._with_torch.pop(header.pid, None)
            with contextlib.suppress(LeakscopeError, OSError):
                run = read_run(path)
                sibling = header.rank is not None and _settings.rank_in_name(path) is not None
                while run.running and sibling and time.monotonic() < deadline:
                    time.sleep(0.2)
                    run = read_run(path)
                busy = run.steps or run.running or run.last(Raised)
                (self.files if busy else idle).append(path)
        if keep_one and idle and not self.files:
            self.files.append(idle.pop())
        for path in idle:
            path.unlink(missing_ok=True)
        return list(self._with_torch.values())

    def report(self, own: Report) -> Report:
        return job_report(own, self.files)

    def lasting_files(self) -> list[Path]:
        return [path for path in self.files if path.parent != self.orders.scratch]

    def clean_up(self) -> None:
        """A process that outlives the job may still be writing there."""
        with contextlib.suppress(LeakscopeError):
            if not any(read_run(path).running for path in self.files):
                shutil.rmtree(self.orders.scratch, ignore_errors=True)


def _has_children() -> bool:
    """It spares most jobs a listing of all processes, and reaps nothing."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except (ChildProcessError, AttributeError):
        return False
    return True


def _is_own_program_with_torch(process: psutil.Process) -> bool:
    """Forks and multiprocessing's children are followed through their parent."""
    words, parent = process.cmdline(), process.parent()
    if "python" not in os.path.basename(process.exe()) or "from multiprocessing." in " ".join(
        words
    ):
        return False
    forked = parent is not None and parent.cmdline() == words
    return not forked and b"libtorch_python" in Path(f"/proc/{process.pid}/maps").read_bytes()


def script_of(words: list[str]) -> str:
    """Its other arguments may hold secrets."""
    script = next((word for word in words if word.endswith(".py")), words[0])
    return os.path.basename(script)


def _reason(process: psutil.Process) -> str:
    if _boot.VARIABLE not in process.environ():
        return f"it was started without the variable {_boot.VARIABLE}"
    if "-S" in process.cmdline():
        return "python -S runs nothing at start-up"
    return "leakscope is not installed for its Python, or could not start there"
