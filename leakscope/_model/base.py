"""What all records and results share."""

from dataclasses import dataclass

import msgspec


class Part(msgspec.Struct, omit_defaults=True, frozen=True):
    """A piece of a record."""


class Record(Part, tag_field="record", tag=str.lower, frozen=True):
    """One line of a run file. Field names are the file format: add fields only with defaults."""


@dataclass(frozen=True)
class Location:
    """A line of source. `file` is relative to the folder where the job started, if inside it."""

    file: str
    line: int
    function: str
    source: str


@dataclass(frozen=True)
class LibraryLocation(Location):
    """A line of an installed package. `version` is None where the package has no metadata."""

    package: str
    version: str | None

    @property
    def release(self) -> str:
        return f"{self.package} {self.version}" if self.version else self.package
