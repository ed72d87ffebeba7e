"""One rank's KV pages in host memory, and the threads that copy them beside the steps."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from queue import SimpleQueue
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from mixfleet.common.errors import InputError
from mixfleet.common.threads import in_background
from mixfleet.common.units import format_bytes
from mixfleet.executor.engines.native.messages import Copied, Copy
from mixfleet.executor.model.devices import claim, mark, pin, upload, use_side_stream
from mixfleet.executor.model.kv_cache import RankCache
from mixfleet.planner.plan.placement import PAGE_TOKENS
from mixfleet.planner.scheduling.host_tier import Table, hosted_count

PARCEL_BYTES = 2**23  # the most that a copy takes on the card at once, unless one page is more

_Queue = SimpleQueue[tuple[Copy, torch.Event | None] | None]  # None ends its thread


class HostPool:
    """Pages of one of the cache's tensors, as raw bytes, with each page's layers side by side."""

    def __init__(self, cached: Tensor, host_pages: int) -> None:
        """`cached` is [pages, layers, bytes]."""
        self._card = cached
        # Zeroed, so that the memory is taken now and not under load.
        self._host = torch.zeros(host_pages, *self._card.shape[1:], dtype=torch.uint8)
        if not pin(self._host, cached.device):
            raise InputError(
                f"The driver cannot lock {format_bytes(self._host.nbytes)} of host memory for KV. "
                "Lower 'kv_offload' in the fleet file, and plan again."
            )
        self._parcel_pages = max(PARCEL_BYTES // self._host[0].nbytes, 1)

    def copy(self, order: Copy) -> None:
        """Queue the copy on this thread's stream. Only whole pages cross the bus, one at a time."""
        for first in range(0, len(order.pages), self._parcel_pages):
            part = slice(first, first + self._parcel_pages)
            pages = upload(np.array(order.pages[part]), self._card.device)
            rows = [self._host[page] for page in order.host_pages[part]]
            if order.direction == "store":
                for row, page in zip(rows, self._card.index_select(0, pages), strict=True):
                    row.copy_(page, non_blocking=True)
            else:
                parcel = self._card.new_empty(len(rows), *self._card.shape[1:])
                for row, page in zip(rows, parcel, strict=True):
                    page.copy_(row, non_blocking=True)
                self._card.index_copy_(0, pages, parcel)


class HostCopier:
    """Makes the driver's copies. Each direction has a thread and a stream, as PCIe has lanes."""

    def __init__(
        self,
        caches: Sequence[RankCache],
        host_tokens: int,
        report: Callable[[Copied], None],
        reporting_failure: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """The first cache is the model's. Of any other, only the main pages are copied."""
        self._device, size = caches[0].device, caches[0].size
        self._pools: dict[Table, list[HostPool]] = {}
        for table in get_args(Table):
            held = caches if table == "pages" else caches[:1]
            count = hosted_count(size.count(table), size.pages * PAGE_TOKENS, host_tokens)
            tensors = (each for cache in held for each in cache.by_page(table))
            self._pools[table] = [HostPool(each, count) for each in tensors if count]
        self._report, self._reporting_failure = report, reporting_failure
        self._queues: dict[str, _Queue] = {"store": SimpleQueue(), "load": SimpleQueue()}
        for queue in self._queues.values():
            in_background(partial(self._copy_all, queue))

    def start(self, order: Copy) -> None:
        """Begin a copy once the card has run the steps that it was given so far."""
        self._queues[order.direction].put((order, mark(self._device)))

    def close(self) -> None:
        for queue in self._queues.values():
            queue.put(None)

    def _copy_all(self, queue: _Queue) -> None:
        with self._reporting_failure(), torch.inference_mode():
            use_side_stream(claim(self._device))
            for order, steps_done in iter(queue.get, None):
                if steps_done:
                    steps_done.wait()  # the stream waits, and not this thread
                for pool in self._pools[order.table]:
                    pool.copy(order)
                if copied := mark(self._device):
                    copied.synchronize()
                self._report(Copied(order.id))
