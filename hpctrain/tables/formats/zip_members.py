"""Reading an uncompressed member of a zip archive in place, so that ranks can share the reading.

zipfile reads all that a seek skips, because the member's checksum covers every byte. Here each rank
checks one range of the member instead, and the ranges' checksums are combined.
"""

from __future__ import annotations

import contextlib
import struct
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from hpctrain.errors import InputError
from hpctrain.guard import Guard
from hpctrain.tables.formats import streams

_BLOCK_BYTES = 1 << 19
_LOCAL_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of the name and the extra field.


class StoredMember(NamedTuple):
    name: str
    path: Path
    entry: zipfile.ZipInfo

    @classmethod
    def of(cls, name: str, path: streams.AnyPath, entry: zipfile.ZipInfo) -> StoredMember | None:
        is_plain = entry.compress_type == zipfile.ZIP_STORED and not entry.flag_bits & 1
        return cls(name, path, entry) if is_plain and isinstance(path, Path) else None

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Yield the archive, at the member's first byte."""
        with streams.explaining(self.name), self.path.open("rb") as file:
            file.seek(self.entry.header_offset)
            file.seek(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))), 1)
            yield file

    def verify(self, guard: Guard) -> None:
        """Raise an InputError unless the member matches its checksum. Collective."""
        from zlib_ng.zlib_ng import crc32, crc32_combine  # A graph in memory does not need it.

        size, checksum = self.entry.file_size, 0
        start, stop = (size * rank // guard.size for rank in (guard.rank, guard.rank + 1))
        with guard.internals.busy(f"verifying {self.name}"), self.open() as file:
            file.seek(start, 1)
            for done in range(start, stop, _BLOCK_BYTES):
                checksum = crc32(file.read(min(_BLOCK_BYTES, stop - done)), checksum)
        whole = 0
        for theirs, length in guard.allgather((checksum, stop - start)):
            whole = crc32_combine(whole, theirs, length)
        if whole != self.entry.CRC:
            raise InputError(
                f"{self.name} is damaged (Bad CRC-32 for file {self.entry.filename!r}).\n"
                "Copy it again."
            )
