"""Keeps each request's time, lengths and prefix hashes, and none of its text."""

import logging
import os
import secrets
import time
from abc import ABC, abstractmethod
from array import array
from collections import deque
from contextlib import aclosing, suppress
from hashlib import blake2b
from pathlib import Path
from typing import BinaryIO

from mixfleet.api.http.text.detokenizer import ChoiceDeltas
from mixfleet.common.errors import InputError
from mixfleet.executor.types import Generation
from mixfleet.planner.workload.traces import LENGTHS_ONLY_HEADER, RECORDED_HEADER, TraceRequest
from mixfleet.planner.workload.workload import BLOCK_TOKENS

log = logging.getLogger(__name__)

HEADER = RECORDED_HEADER.encode()
_LENGTHS_ONLY_HEADER = LENGTHS_ONLY_HEADER.encode()
_MOST_RECENT = 2000  # requests
_ID_BYTES = 6  # so that an id stays exact in a spreadsheet, and in any reader of JSON


def hash_ids(generation: Generation, secret: bytes) -> list[int]:
    """An id for each whole block of a prompt, which stands for that block and all before it.

    Prompts get equal ids only where they could share the prefix cache, so tenants have none in
    common. Without the secret, nobody can test a guess at a prompt against its ids.
    """
    salt = blake2b(generation.cache_salt.encode(errors="surrogatepass")).digest()
    prefix, tokens = blake2b(salt, key=secret, digest_size=_ID_BYTES), generation.prompt
    ids = []
    for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
        prefix.update(array("q", tokens[end - BLOCK_TOKENS : end]))
        ids.append(int.from_bytes(prefix.digest()))
    return ids


def _has_lengths_only(file: BinaryIO) -> bool:
    return os.pread(file.fileno(), len(_LENGTHS_ONLY_HEADER), 0) == _LENGTHS_ONLY_HEADER


class _Recorder(ABC):
    def __init__(self) -> None:
        self._secret = secrets.token_bytes(32)
        self.arrivals = 0

    async def recorded(
        self, pieces: ChoiceDeltas, generation: Generation, arrived_s: float
    ) -> ChoiceDeltas:
        """Pass on one choice's pieces. `arrived_s` is on the clock of `perf_counter`."""
        timestamp_s, tokens = time.time() - (time.perf_counter() - arrived_s), 0
        self.arrivals += 1
        try:
            async with aclosing(pieces):
                async for piece in pieces:
                    tokens += len(piece.token_ids)
                    yield piece
        finally:
            if tokens:
                blocks = tuple(hash_ids(generation, self._secret))
                self._add(TraceRequest(len(generation.prompt), tokens, timestamp_s, blocks))

    @abstractmethod
    def _add(self, request: TraceRequest) -> None: ...


class RecentTraffic(_Recorder):
    """Keeps the latest requests in memory, for `serve --adapt`."""

    def __init__(self) -> None:
        super().__init__()
        self._finished: deque[TraceRequest] = deque(maxlen=_MOST_RECENT)

    def take(self) -> tuple[int, list[TraceRequest]]:
        """How many have arrived since the last call, and those that have finished."""
        taken, self.arrivals = (self.arrivals, list(self._finished)), 0
        self._finished.clear()
        return taken

    def _add(self, request: TraceRequest) -> None:
        self._finished.append(request)


class TraceRecorder(_Recorder):
    """Appends a row to a file for each choice, for `serve --record-trace`.

    It opens the file each time, so that may be moved or removed. The secret of its hashes is made
    anew at each start, and is never stored.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path, self._failing = path, False
        try:
            with self._open() as file:
                if _has_lengths_only(file):
                    log.warning(
                        "%s has no hash_ids column, so prefix reuse is not recorded. To plan for "
                        "it, record to a new file.",
                        path,
                    )
        except OSError as error:
            raise InputError(f"Cannot record to {path}: {error.strerror or error}.") from None

    def _add(self, request: TraceRequest) -> None:
        """Add a whole row or nothing. A full disk fails no request."""
        lengths = f"{request.arrival_s:.3f},{request.input_tokens},{request.output_tokens}"
        ids = list(request.blocks)
        try:
            if torn := self._drop_torn_row():
                log.warning("Dropped an unfinished row from %s: %r.", self._path, torn[:80])
            with self._open() as file:
                row = f"{lengths}\n" if _has_lengths_only(file) else f'{lengths},"{ids}"\n'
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
        start = os.pread(file.fileno(), len(HEADER), 0)
        if not HEADER.startswith(start) and not _has_lengths_only(file):
            file.close()
            raise FileExistsError("it is not a recorded trace, so it is not added to")
        return file
