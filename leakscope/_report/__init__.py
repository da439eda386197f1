"""From a run file to a report in any format. Nothing here imports torch."""

from leakscope._report.job import load
from leakscope._report.single import Report

__all__ = ["Report", "load"]
