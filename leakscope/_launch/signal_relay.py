"""Passing on to a command the signals that were sent to this process alone.

One that went to the whole group, as Ctrl-C does, has reached the command already, and a second
would make a server skip its orderly shutdown. Nothing in a signal says how it was sent, so a
witness waits in the same group: what it has too was sent to all.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from typing import Any

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_WITNESS_SECONDS = 0.05


class SignalRelay:
    def __init__(self, command: subprocess.Popen[bytes]) -> None:
        self._command = command
        self._before: dict[int, Any] = {}
        self._received: list[int] = []

    def __enter__(self) -> SignalRelay:
        numbers = [getattr(signal, name) for name in _NAMES]
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        (questions, self._ask), (self._hear, answers) = os.pipe(), os.pipe()
        if not (witness := os.fork()):
            _witness(questions, answers)
        self._witness = witness
        os.close(questions)
        os.close(answers)
        for number in numbers:
            self._before[number] = signal.signal(number, lambda n, _: self._received.append(n))
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return self

    def wait(self, seconds: float) -> None:
        time.sleep(seconds)
        while self._received:
            number = self._received.pop(0)
            with contextlib.suppress(BrokenPipeError):
                os.write(self._ask, bytes([number]))
            if os.read(self._hear, 1) != b"\1":
                self._command.send_signal(number)

    def __exit__(self, *_: object) -> None:
        os.close(self._ask)
        os.close(self._hear)
        os.waitpid(self._witness, 0)
        for number, handler in self._before.items():
            signal.signal(number, handler)


def _witness(questions: int, answers: int) -> None:
    """It keeps the signals blocked, and holds no descriptor of the command's open."""
    try:
        os.closerange(0, min(questions, answers))
        os.closerange(min(questions, answers) + 1, max(questions, answers))
        os.closerange(max(questions, answers) + 1, os.sysconf("SC_OPEN_MAX"))
        while question := os.read(questions, 1):
            time.sleep(_WITNESS_SECONDS)
            if had := question[0] in signal.sigpending():
                signal.sigwait({question[0]})
            os.write(answers, bytes([had]))
    finally:
        os._exit(0)
