"""Times the link between two cards of a host, as the engine's ranks use it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from statistics import median
from time import perf_counter

import torch

from mixfleet.executor.engines.native.worker.distributed import LEADER, CommGroup, RankGroups
from mixfleet.executor.model.devices import synchronize
from mixfleet.executor.tools.probe.findings import LinkTimes
from mixfleet.executor.tools.probe.fit import formats_of
from mixfleet.executor.tools.probe.links import LEAST_BYTES, time_link
from mixfleet.executor.tools.probe.timing.assignments import assignment

_FOLLOWER = 1
_P2P_VALUES = 2**20
_RUNS, _ALL_REDUCES = 7, 10


def time_pair(
    card: str, ends: Mapping[str, str], meeting: Path, doing: Callable[[str], None]
) -> LinkTimes | None:
    """Time the link. Both ends call this, and the first gets the result."""
    link = RankGroups(assignment(card, ends, meeting, "short", formats_of("fp32")), 0, doing).stage
    device = torch.device(ends[card])
    all_reduce_s = median(_all_reduce_s(link, device) for _ in range(_RUNS))
    sizes = _Sizes(link, device)
    times = None
    if link.rank == LEADER:
        p2p = copies_directly(*map(torch.device, ends.values()))
        times = replace(time_link(sizes.deliver), all_reduce_s=all_reduce_s, p2p=p2p)
        sizes.announce(0)
    else:
        sizes.follow()
    _all_reduce_s(link, device)  # so that neither closes the link under the other's last message
    return times


def copies_directly(one: torch.device, other: torch.device) -> bool | None:
    """Test peer-to-peer access between two GPUs, both ways. None for other devices.

    A driver may claim it where an IOMMU or a PCIe switch loses the data, so a tensor is checked.
    """
    if {one.type, other.type} != {"cuda"}:
        return None
    pattern = torch.arange(_P2P_VALUES)
    return all(
        torch.cuda.can_device_access_peer(source, target)
        and torch.equal(pattern.to(source).to(target).cpu(), pattern)
        for source, target in ((one, other), (other, one))
    )


def _all_reduce_s(link: CommGroup, device: torch.device) -> float:
    start_s = perf_counter()
    for _ in range(_ALL_REDUCES):
        link.all_reduce(torch.zeros(1, 2, device=device))
    synchronize(device)
    return (perf_counter() - start_s) / _ALL_REDUCES


class _Sizes:
    """Sends tensors of any size. A receiver must know the size, so a small tensor announces it."""

    def __init__(self, link: CommGroup, device: torch.device) -> None:
        self._link, self._device = link, device
        self._payload = torch.empty(0, dtype=torch.uint8, device=device)

    def announce(self, size: int) -> None:
        self._link.send(torch.tensor([size], device=self._device), _FOLLOWER)

    def deliver(self, size: int) -> None:
        self.announce(size)
        if size > LEAST_BYTES:
            if len(self._payload) != size:
                self._payload = self._payload.new_zeros(size)
            self._link.send(self._payload, _FOLLOWER)
        self._link.receive((1,), torch.int64, _FOLLOWER).item()

    def follow(self) -> None:
        while size := int((header := self._link.receive((1,), torch.int64, LEADER)).item()):
            if size > LEAST_BYTES:
                self._link.receive((size,), torch.uint8, LEADER)
            self._link.send(header, LEADER)
