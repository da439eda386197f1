"""One run file on disk. It catches up after a failed write, and comes back after a deletion."""

from __future__ import annotations

import contextlib
import glob
import itertools
import os
from pathlib import Path

from leakscope._model.units import MIB
from leakscope._platform import folders


def _claim(path: Path) -> int | None:
    try:
        return folders.open_to_write(path, new=True)
    except FileExistsError:
        return None


def _rename_aside(path: Path) -> None:
    """The new name is claimed first, so that jobs which start together overwrite nothing."""
    for number in itertools.count(1):
        aside = path.with_name(f"{path.stem}.{number}{path.suffix}")
        if (descriptor := _claim(aside)) is not None:
            os.close(descriptor)
            break
    try:
        path.replace(aside)
    except OSError as error:
        aside.unlink()
        if not isinstance(error, FileNotFoundError):  # else another job has just moved it
            raise


class RunFile:
    """Every method but `close` may raise OSError, and may be called again afterwards."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None
        self._resting = False
        self.create()

    def create(self) -> None:
        self.close()
        self._settled = self._size = 0  # bytes that will not change, and all bytes
        folders.make(self.path.parent)
        while (descriptor := _claim(self.path)) is None:
            _rename_aside(self.path)
        self._identity, self._descriptor = os.fstat(descriptor), descriptor

    def _status(self) -> os.stat_result | None:
        """None once the host has closed our descriptor, whose number may now be its own file's."""
        try:
            status = None if self._descriptor is None else os.fstat(self._descriptor)
        except OSError as error:
            if error.errno is None:  # a TimeoutError from the program's own signal handler
                raise
            return None
        return status if status and os.path.samestat(status, self._identity) else None

    def rest(self) -> None:
        """Between two writes, stand in the way of nothing that the program does to the folder."""
        if folders.OPEN_FILES_PIN and self._descriptor is not None:
            self.close()
            self._resting = True

    def reopen(self) -> bool:
        """Before each write. Returns whether the file is still there to write to."""
        if self._resting and self.locate():
            with contextlib.suppress(OSError):
                self._descriptor = folders.open_to_write(self.path, new=False)
        self._resting = False
        status = self._status()
        return status is not None and status.st_nlink > 0

    def locate(self) -> bool:
        """Whether it can be found by name. A later run may have renamed it aside."""
        path = self.path
        asides = path.parent.glob(f"{glob.escape(path.stem)}.*{path.suffix}")
        for name in itertools.chain([path], asides):
            with contextlib.suppress(OSError):
                if os.path.samestat(name.stat(), self._identity):
                    self.path = name
                    return True
        return False

    def move(self, path: Path) -> None:
        """Start again under this name. The old one may be another machine's file by now."""
        old, self.path = self.path if self.locate() else None, path
        self.close()
        if old is not None:
            old.unlink()
        self.create()

    def update(self, content: bytearray, tail: bytes) -> None:
        """Make the file `content`, which only ever grows, followed by `tail`."""
        while len(content) - self._settled > MIB:
            self._put(self._settled, content[self._settled : self._settled + MIB])
            self._settled += MIB
        fresh = content[self._settled :]
        self._end_with(self._settled, fresh + tail)
        self._settled += len(fresh)

    def seal(self, content: bytearray, ending: bytes) -> None:
        """On a full disk, put `ending` over the last records, in space that the file owns."""
        status = self._status()
        room = 0 if status is None else status.st_size - len(ending)
        if start := content.rfind(b"\n", 0, max(0, min(room, self._settled))) + 1:
            self._size = room + len(ending)
            self._end_with(start, ending)

    def _end_with(self, offset: int, data: bytes | bytearray) -> None:
        # One write blanks what is left of the old tail, so a kill at any point leaves a sound file.
        size = offset + len(data)
        self._put(offset, data.ljust(self._size - offset))
        if self._size > size and self._descriptor is not None:
            os.ftruncate(self._descriptor, size)
        self._size = size

    def _put(self, offset: int, data: bytes | bytearray) -> None:
        if (descriptor := self._descriptor) is not None:
            os.lseek(descriptor, offset, os.SEEK_SET)
            rest = memoryview(data)
            while rest:
                rest = rest[os.write(descriptor, rest) :]
                self._size = max(self._size, offset + len(data) - len(rest))

    def close(self) -> None:
        ours, descriptor = self._status() is not None, self._descriptor
        self._descriptor, self._resting = None, False
        if ours and descriptor is not None:
            with contextlib.suppress(OSError):
                os.close(descriptor)
