"""What a driver keeps for each request that is on its replica."""

import asyncio
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field

from mixfleet.executor.engines.native.kv_transfer.routes import TransferRoute
from mixfleet.executor.engines.request import InflightRequest
from mixfleet.executor.launch.auth_socket import Address
from mixfleet.planner.scheduling.request import Request


@dataclass
class Shipment:
    """Where a prompt's KV goes, as it is computed."""

    transfers: list[TransferRoute]
    addresses: dict[str, Address]
    shipped: int  # the position up to which the target has it, or will


@dataclass(eq=False)
class ScheduledRequest:
    """Ties a request in flight to its entry in one replica's scheduler."""

    inflight: InflightRequest
    request: Request
    _: KW_ONLY
    suspect: bool = False  # it was in a step when the replica failed
    # The rest is for an end of a KV transfer. `on_change` also hears of the replica's failure.
    on_change: Callable[[], None] | None = None
    hand_off: int | None = None  # its number, while the workers know of it
    last_step: int | None = None  # to compute any of the prompt
    shipment: Shipment | None = None
    reserved: bool = False
    received: set[str] = field(default_factory=set)  # the cards that have all their KV
    lost: str | None = None  # why

    def changed(self) -> None:
        if self.on_change:  # once the driver has finished what it is doing
            asyncio.get_running_loop().call_soon(self.on_change)
