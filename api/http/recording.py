"""`serve --record-trace`: when each request came and how long it was, and none of its text."""

import logging
import os
import time
from contextlib import aclosing, suppress
from pathlib import Path
from typing import BinaryIO

from mixfleet.api.http.text.detokenizer import ChoiceDeltas
from mixfleet.common.errors import InputError
from mixfleet.planner.workload.traces import RECORDED_HEADER

log = logging.getLogger(__name__)

HEADER = RECORDED_HEADER.encode()


class TraceRecorder:
    """Appends a row for each choice.

    It opens the file each time, so that may be moved or removed.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._failing = path, False
        try:
            self._open().close()
        except OSError as error:
            raise InputError(f"Cannot record to {path}: {error.strerror or error}.") from None

    async def recorded(
        self, pieces: ChoiceDeltas, prompt_tokens: int, arrived_s: float
    ) -> ChoiceDeltas:
        """Pass on one choice's pieces. `arrived_s` is on the clock of `perf_counter`."""
        timestamp_s, tokens = time.time() - (time.perf_counter() - arrived_s), 0
        try:
            async with aclosing(pieces):
                async for piece in pieces:
                    tokens += len(piece.token_ids)
                    yield piece
        finally:
            if tokens:
                self._append(f"{timestamp_s:.3f},{prompt_tokens},{tokens}\n")

    def _append(self, row: str) -> None:
        """Add a whole row or nothing. A full disk fails no request."""
        try:
            if torn := self._drop_torn_row():
                log.warning("Dropped an unfinished row from %s: %r.", self._path, torn[:80])
            with self._path.open("ab") as file:
                file.write((b"" if file.tell() else HEADER) + row.encode())
            self._failing = False
        except OSError as error:
            with suppress(OSError):
                self._drop_torn_row()
            if not self._failing:
                log.error("Cannot record to %s: %s.", self._path, error.strerror or error)
            self._failing = True

    def _drop_torn_row(self) -> bytes:
        """Cut off whatever follows the last line end, and return it."""
        with self._open() as file:
            size = whole = file.seek(0, os.SEEK_END)
            while whole and os.pread(file.fileno(), 1, whole - 1) != b"\n":
                whole -= 1
            if torn := os.pread(file.fileno(), size - whole, whole):
                file.truncate(whole)
            return torn

    def _open(self) -> BinaryIO:
        """Open the file to add to it. Raises OSError for a file of another kind."""
        file = self._path.open("a+b")
        if not HEADER.startswith(os.pread(file.fileno(), len(HEADER), 0)):
            file.close()
            raise FileExistsError("it is not a recorded trace, so it is not added to")
        return file
