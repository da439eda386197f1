"""Writing a run: to memory always, and to its files for as long as they can be written."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterable
from pathlib import Path

import msgspec

from leakscope._model.base import Part
from leakscope._model.errors import LeakscopeError, warn
from leakscope._model.records import End, Header, Notice
from leakscope._runfile.files import RunFile

_encode = msgspec.json.Encoder().encode


def _line(record: Part) -> bytes:
    try:
        return _encode(record) + b"\n"
    except UnicodeEncodeError:  # a lone surrogate, as in a file name that is not UTF-8
        import json

        text = json.dumps(msgspec.to_builtins(record), ensure_ascii=False, separators=(",", ":"))
        return text.encode(errors="replace") + b"\n"


class RunWriter:
    """The bytes of a run file. The copy in memory serves `scope.report` and outlives a full disk.

    Its size grows with the logarithm of the run's length, as rows widen and snapshots thin out.
    """

    def __init__(self, header: Header, paths: Iterable[Path]) -> None:
        self.header = header
        self.content = bytearray(_line(header))
        self.warned: set[int | None] = set()  # error numbers; None stands for a deletion
        self._tail = (0, b"")  # the length of the content that it follows, and its records
        self._end: End | None = None
        self._files: list[RunFile] = []
        for path in paths:
            try:
                self._files.append(RunFile(path))
            except OSError as error:
                self.abandon()
                raise LeakscopeError(f"cannot write {path}: {error.strerror}") from None
        self.flush()

    def append(self, record: Part) -> None:
        if self._end is not None:  # a signal handler closed the run in the middle of a step
            return
        self.content += _line(record)
        if isinstance(record, End):
            self._end = record

    def relabel(self, header: Header, paths: list[Path]) -> None:
        """Give the run another header, and its files these names."""
        self.header = header
        self.content[: self.content.index(b"\n") + 1] = _line(header)
        for file, path in zip(self._files, paths, strict=False):  # none is left after `close`
            with contextlib.suppress(OSError):  # the flush tries again, and warns
                file.move(path)
        self.flush()

    def flush(self, *unfinished: Part) -> None:
        """`unfinished` records go at the end of the file until the next flush replaces them."""
        self._tail = len(self.content), b"".join(map(_line, unfinished))
        for file in list(self._files):
            lost = not file.reopen()
            if self._files:
                self._update(file, lost)
                file.rest()

    def _update(self, file: RunFile, lost: bool) -> bool:
        try:
            if lost:
                file.create()
                self._warn(None, f"{file.path} went missing during the run, so it is written again")
            file.update(self.content, self._tail[1])
        except OSError as error:
            if error.errno is None:  # a TimeoutError from the program's own signal handler
                raise
            text = "the run is kept in memory, and no file of it is whole until that is put right"
            self._warn(error.errno, f"cannot write {file.path}: {error.strerror}; {text}")
            return False
        return True

    def _warn(self, cause: int | None, text: str) -> None:
        if cause not in self.warned:
            self.warned.add(cause)
            warn(text)

    def read(self) -> io.BytesIO:
        (follows, tail), content = self._tail, bytes(self.content)
        return io.BytesIO(content + tail if follows == len(content) else content)

    def close(self) -> list[Path]:
        """Returns the files that hold the whole run."""
        end = self._end or End(0, 0.0)
        self.append(end)
        self._tail = (0, b"")
        whole = []
        for file in self._files:
            if self._update(file, not (file.reopen() and file.locate())):
                whole.append(file.path)
            else:  # without an end, it would say that the process was killed
                text = "The run file could not be written in full, so the report ends early."
                with contextlib.suppress(OSError):
                    file.seal(self.content, _line(Notice("damaged-file", text)) + _line(end))
        self.abandon()
        return whole

    def abandon(self) -> None:
        """Let go of the files without writing, as a forked child must."""
        while self._files:
            self._files.pop().close()
