"""`leakscope run COMMAND`: the command runs as a child, and its Pythons watch themselves."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Sequence

import psutil

from leakscope import _settings
from leakscope._delivery import print_summary
from leakscope._errors import warn
from leakscope._launch.children import Children
from leakscope._launch.job import status_for
from leakscope._launch.program import NotFoundError
from leakscope._launch.signal_relay import SignalRelay
from leakscope._launch.supervisor import Supervisor
from leakscope._options import Options

_FIRST_LOOK_SECONDS, _SLOWEST_LOOK_SECONDS = 0.5, 10.0
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 10  # for the command to end once it has been asked to


class Command:
    def __init__(
        self,
        words: Sequence[str],
        options: Options,
        *,
        steps: int | None,
        fail_on_leak: bool,
        children: bool,
    ) -> None:
        self._words, self._fail_on_leak = list(words), fail_on_leak
        self._children = Children(options, steps, only_first=not children)
        if not _settings.disabled():
            _settings.check_outputs(options)

    def run(self) -> int:
        """The exit status. If a signal ended the command, it ends this process too."""
        environment, options = dict(os.environ), self._children.options
        if _settings.disabled():
            warn(f"{_settings.DISABLE_VARIABLE} is set, so {self._words[0]} runs unwatched")
            status = self._supervise(environment)
            return status_for("inconclusive") if self._fail_on_leak and not status else status
        self._children.orders.put_in(environment)
        supervisor = Supervisor(self._children, os.path.basename(self._words[0]))
        began = time.monotonic()
        try:
            status = self._supervise(environment)
        except NotFoundError:
            supervisor.discard()
            raise
        report, paths = supervisor.conclude(time.monotonic() - began, status != 0)
        if not options.quiet:
            print_summary(report, paths)
        if status < 0:
            with contextlib.suppress(OSError):  # SIGKILL has no other action
                signal.signal(-status, signal.SIG_DFL)
            os.kill(os.getpid(), -status)
        return status_for(report.verdict) if self._fail_on_leak and not status else status

    def _supervise(self, environment: dict[str, str]) -> int:
        try:
            # Descriptors stay open, as make's job server and `3<file` need.
            process = subprocess.Popen(self._words, env=environment, close_fds=False)
        except OSError as error:
            raise NotFoundError(f"cannot run {self._words[0]!r}: {error.strerror}.") from None
        began = time.monotonic()
        next_look = began + _FIRST_LOOK_SECONDS
        with SignalRelay(process) as relay:
            while process.poll() is None:
                relay.wait(_POLL_SECONDS)
                if self._children.orders.enough.exists():
                    return _end(process)
                if (now := time.monotonic()) >= next_look:
                    self._children.look()
                    pause = min((now - began) / 20, _SLOWEST_LOOK_SECONDS)
                    next_look = now + max(_FIRST_LOOK_SECONDS, pause)
        return process.returncode


def _end(process: subprocess.Popen[bytes]) -> int:
    """`--steps` is reached. Each process gets the signal, since a shell passes none on."""
    with contextlib.suppress(psutil.Error):
        family = [first := psutil.Process(process.pid), *first.children(recursive=True)]
        for member in family:
            with contextlib.suppress(psutil.Error):
                member.terminate()
        for member in psutil.wait_procs(family, _GRACE_SECONDS)[1]:
            member.kill()
    return 0
