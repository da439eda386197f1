"""A sensor's slice of the time budget."""

import contextlib
import time
from collections.abc import Iterator


class TimeBudget:
    """Open while the time spent is under `share` of the time passed, plus `advance` seconds."""

    def __init__(self, share: float, advance: float) -> None:
        self._share = share
        self._started = time.perf_counter()
        self._spent = -advance

    @property
    def open(self) -> bool:
        return self._spent <= self._share * (time.perf_counter() - self._started)

    def charge(self, seconds: float) -> None:
        self._spent += seconds

    @contextlib.contextmanager
    def spend(self) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.charge(time.perf_counter() - started)
