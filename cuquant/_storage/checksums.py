"""Holds a tensor's bytes to their checksum as they are read, without keeping them."""

import zlib
from typing import Any

from .files import Readable, Stored


class CheckedTensor:
    """Stands in for a file while one tensor is read from it, in order and once.

    The read that brings the last bytes raises if any differed, so that a damaged tensor is never whole.
    """

    def __init__(self, stream: Readable, name: str, stored: Stored, checksum: int) -> None:
        self._stream, self._name, self._checksum = stream, name, checksum
        self._unread, self._running_sum = stored.size, 0

    def seek(self, offset: int) -> int:
        return self._stream.seek(offset)

    def readinto(self, data: Any) -> int:
        count = self._stream.readinto(data)
        self._running_sum = zlib.crc32(data[:count], self._running_sum)
        self._unread -= count
        if not self._unread and self._running_sum != self._checksum:
            raise ValueError(f"is damaged: the bytes of {self._name!r} do not match their checksum")
        return count
