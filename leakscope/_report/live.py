"""Follows a job's run files until it ends or is killed."""

import time
from collections.abc import Callable, Iterator
from typing import TextIO

from leakscope._report.single import Report

_SHORTEST_WAIT = 0.5
_IDLE_SHARE = 9  # wait this many times as long as a reading took: the job needs the CPU more


def _readings(read: Callable[[], Report]) -> Iterator[Report]:
    """The last one is of the finished run."""
    while True:
        began = time.process_time()
        report = read()
        yield report
        if not report._diagnosis.running:
            return
        time.sleep(max(_SHORTEST_WAIT, _IDLE_SHARE * (time.process_time() - began)))


def follow(read: Callable[[], Report], file: TextIO) -> Report:
    """Show the run as it goes, then print its final report and return that."""
    from leakscope._render.live import live_view

    with live_view(file) as show:
        for report in _readings(read):
            if report._diagnosis.running:
                show(report._run, report._diagnosis)
    report._print(file)
    return report
