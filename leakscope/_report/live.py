"""Follows a run file until its job ends or is killed."""

import time
from collections.abc import Iterator
from typing import TextIO

from leakscope._report.job import load
from leakscope._report.saving import PathLike
from leakscope._report.single import Report

_SHORTEST_WAIT = 0.5
_IDLE_SHARE = 9  # wait this many times as long as a reading took: the job needs the CPU more


def _readings(path: PathLike) -> Iterator[Report]:
    """The last one is of the finished run."""
    while True:
        began = time.process_time()
        report = load(path)
        yield report
        if not report._diagnosis.running:
            return
        time.sleep(max(_SHORTEST_WAIT, _IDLE_SHARE * (time.process_time() - began)))


def follow(path: PathLike, file: TextIO) -> Report:
    """Show the run as it goes, then print its final report and return that."""
    from leakscope._render.live import live_view

    with live_view(file) as show:
        for report in _readings(path):
            if report._diagnosis.running:
                show(report._run, report._diagnosis)
    report._print(file)
    return report
