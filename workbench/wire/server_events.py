"""Server-sent events: lines of `field: value`, with an empty line after each event."""

from __future__ import annotations

import codecs


class EventReader:
    """Puts events together from a body's bytes, however they are cut. Only their data is kept."""

    def __init__(self) -> None:
        self._line = bytearray()  # the start of a line whose end has not come
        self._data: list[bytes] = []
        self._after_return = False  # a line may end in CR, LF or both

    @property
    def between_events(self) -> bool:
        return not self._data and self._line[:1] in (b"", b":")

    def feed(self, chunk: bytes) -> list[bytes]:
        """The data of each event that these bytes complete."""
        if not chunk:
            return []
        rest = chunk.removeprefix(b"\n") if self._after_return else chunk
        self._after_return = chunk.endswith(b"\r")
        events = []
        for line in rest.splitlines(keepends=True):
            if not line.endswith((b"\n", b"\r")):
                self._line += line
                break
            if self._line:
                line = bytes(self._line) + line
                self._line.clear()
            line = line.rstrip(b"\r\n").removeprefix(codecs.BOM_UTF8)
            field, _, value = line.partition(b":")
            if field == b"data":
                self._data.append(value.removeprefix(b" "))
            elif not line and self._data:
                events.append(b"\n".join(self._data))
                self._data = []
        return events
