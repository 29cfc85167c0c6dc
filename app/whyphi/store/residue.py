"""What SQLite leaves of entries that it has moved, and no statement can reach.

`secure_delete` zeroes an entry where it stands. But when SQLite repacks a page it leaves the old
bytes in the page's unallocated space, so about one index entry in a thousand has a stale copy.
This zeroes that space, which SQLite never reads: see "B-tree Pages" in sqlite.org/fileformat2.html.
The log must be empty, so that the file is the whole database.
"""

import os
import struct
from collections.abc import Iterable, Iterator

_INTERIOR, _LEAF = (2, 5), (10, 13)  # a page's first byte, in an index and in a table
_HEADER = struct.Struct(">B2xHH")  # that byte, the count of cells, and where they start


class Pages:
    """Of a database file, by their numbers."""

    def __init__(self, descriptor: int, size: int) -> None:
        self._descriptor = descriptor
        self._size = size

    def of_trees(self, roots: Iterable[int]) -> Iterator[int]:
        """Reads few leaves, since all of a tree's are at one depth."""
        for root in roots:
            level = [root]
            while self._read(level[0])[0] in _INTERIOR:
                yield from level
                level = [child for number in level for child in self._children(number)]
            yield from level

    def residue(self, number: int) -> range:
        """A page's unallocated bytes, if any of them is not zero."""
        page = self._read(number)
        kind, cells, stop = _HEADER.unpack_from(page)
        if kind not in _INTERIOR + _LEAF:
            return range(0)
        start = (12 if kind in _INTERIOR else 8) + 2 * cells
        span = range(start, stop or self._size)
        return range(0) if page[span.start : span.stop] == bytes(len(span)) else span

    def clean(self, numbers: Iterable[int]) -> None:
        """Each must be a page of a tree, and nothing else may be writing."""
        for number in numbers:
            if span := self.residue(number):
                os.pwrite(self._descriptor, bytes(len(span)), self._offset(number) + span.start)
        os.fsync(self._descriptor)

    def _children(self, number: int) -> list[int]:
        page = self._read(number)
        cells = struct.unpack_from(f">{_HEADER.unpack_from(page)[1]}H", page, 12)
        return [int.from_bytes(page[start : start + 4]) for start in (*cells, 8)]

    def _read(self, number: int) -> bytes:
        # A page that `compact` has cut off since it was listed reads as zeros.
        return os.pread(self._descriptor, self._size, self._offset(number)).ljust(self._size, b"\0")

    def _offset(self, number: int) -> int:
        return (number - 1) * self._size
