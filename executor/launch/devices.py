"""This machine's accelerators, and which of a plan's cards each of them is."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from subprocess import PIPE

import msgspec
import psutil

from mixfleet.common.errors import InputError, MixfleetError
from mixfleet.common.units import format_bytes
from mixfleet.executor.launch.process import last_line, running
from mixfleet.hardware_profiles.cards import same_card
from mixfleet.hardware_profiles.fleet import Card, torch_device
from mixfleet.planner.plan.placement import Rank

# Drivers and ECC settings move a card's reported memory by a few percent.
MEMORY_TOLERANCE = 0.05
CARDS_NAMED = 24


@dataclass(frozen=True)
class Device:
    """An accelerator, as torch sees it."""

    platform: str  # as a card type's
    index: int
    name: str
    memory_bytes: int
    free_bytes: int
    uuid: str = ""
    bus_index: int | None = None  # as nvidia-smi numbers it; torch puts the fastest cards first
    selector: str = ""  # what picks it in CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES

    @property
    def torch_name(self) -> str:
        return f"{torch_device(self.platform)}:{self.index}"


def bare_uuid(uuid: str) -> str:
    """A UUID without the prefix that nvidia-smi writes and torch leaves out."""
    return uuid.lower().removeprefix("gpu-")


def usable_cores() -> set[int]:
    if sys.platform == "linux":
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def physical_cores() -> int:
    """How many threads can compute at once."""
    return min(len(usable_cores()), psutil.cpu_count(logical=False) or sys.maxsize)


async def list_devices(taken: Sequence[int] = ()) -> list[Device]:
    """List the accelerators that are not `taken`. A child looks, so that we hold no card."""
    async with running(
        "mixfleet.executor.launch.list_devices", *map(str, taken), stderr=PIPE
    ) as process:
        listing, complaints = await process.communicate()
    if process.returncode:
        cause = last_line(complaints.decode(errors="replace"))
        raise MixfleetError(f"torch cannot list this machine's cards: {cause}")
    return msgspec.json.decode(listing.splitlines()[-1], type=list[Device])


def require_memory(ranks: Sequence[Rank], free_bytes: int) -> None:
    """Raise InputError unless these ranks, which share one pool of memory, fit in what is free."""
    needed_bytes = sum(rank.memory.used_bytes for rank in ranks)
    if needed_bytes > free_bytes:
        raise InputError(
            f"The plan needs {format_bytes(needed_bytes)} on {', '.join(r.id for r in ranks)}, "
            f"but only {format_bytes(free_bytes)} is free: "
            f"{format_bytes(needed_bytes - free_bytes)} short. "
            "End what else uses it, or set 'reserved' in the fleet file and plan again."
        )


def require_host_memory(ranks: Sequence[Rank], free_bytes: int) -> None:
    """Raise InputError unless the KV that these ranks of one host offload fits in what is free."""
    if (needed_bytes := sum(rank.memory.host_kv_bytes for rank in ranks)) > free_bytes:
        raise InputError(
            f"The plan keeps {format_bytes(needed_bytes)} of KV in this host's memory, but only "
            f"{format_bytes(free_bytes)} is free. Lower 'kv_offload' in the fleet file, and plan "
            "again."
        )


def match_cards(cards: Sequence[Card], present: Sequence[Device]) -> dict[str, Device]:
    """A device of its own for each card that is not a CPU. Raises InputError naming any without."""
    cores = usable_cores()
    for card in cards:
        if card.cores and sys.platform != "linux":
            raise InputError(f"Only Linux can hold {card.id} to its 'cores'. Give it 'threads'.")
        if absent_cores := set(card.cores) - cores:
            raise InputError(
                f"The plan puts {card.id} on cores {sorted(absent_cores)}, "
                f"but this process may use only {sorted(cores)}."
            )
    wanted = [card for card in cards if card.type.device != "cpu"]
    matched = _assign(wanted, present) if wanted and present else {}
    if absent := [card for card in wanted if card.id not in matched]:
        named = [f"{card.id} ({card.uuid or card.type.name})" for card in absent[:CARDS_NAMED]]
        more = f" and {len(absent) - len(named):,} more" if len(absent) > len(named) else ""
        found = ", ".join(f"{d.name} ({format_bytes(d.memory_bytes)})" for d in present)
        raise InputError(
            f"The plan uses cards that are not on this machine: {', '.join(named)}{more}. "
            f"torch finds {found or 'no accelerator'} here.{_platform_hint(absent[0], present)}"
        )
    return matched


def _platform_hint(card: Card, present: Sequence[Device]) -> str:
    stated = card.type.platform
    if not present or stated == present[0].platform:
        return ""
    return f" That is 'device: {present[0].platform}', and {card.type.name} has 'device: {stated}'."


def _assign(cards: Sequence[Card], present: Sequence[Device]) -> dict[str, Device]:
    """Match as many cards as possible. Each keeps its index if it can, and so its planned links."""
    from scipy.optimize import linear_sum_assignment  # slow to import, and CPUs need none

    no_match = len(present) + 1
    indices = {each: each.index if each.bus_index is None else each.bus_index for each in present}
    costs = [
        [int(card.index != indices[each]) if _can_be(card, each) else no_match for each in present]
        for card in cards
    ]
    pairs = zip(*linear_sum_assignment(costs), strict=True)
    return {
        cards[row].id: present[column] for row, column in pairs if costs[row][column] < no_match
    }


def _can_be(card: Card, device: Device) -> bool:
    if card.type.platform != device.platform:
        return False
    if card.uuid:
        return bare_uuid(card.uuid) == bare_uuid(device.uuid)
    big_enough = device.memory_bytes >= card.type.memory_bytes * (1 - MEMORY_TOLERANCE)
    return big_enough and same_card(device.name, card.type)
