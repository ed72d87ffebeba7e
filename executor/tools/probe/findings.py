"""What is known of one host, whether a driver said it, a saved file did, or it was measured."""

from collections.abc import Mapping
from dataclasses import dataclass, field

# What `nvidia-smi topo -m` calls the ways through PCIe, from the nearest to the farthest.
PCIE_PATHS = {
    "PIX": "one PCIe switch",
    "PXB": "a tree of PCIe switches",
    "PHB": "one PCIe host bridge",
    "NODE": "one socket",
    "SYS": "the link between sockets",
}
SELF = "X"
CUT = "..."  # ends a name that was too long for its column

Paths = tuple[tuple[str, ...], ...]  # between every two cards: SELF, one of PCIE_PATHS, or NV#


@dataclass(frozen=True, kw_only=True)
class Found:
    """What was found out about one card. None is for whatever its source does not say."""

    name: str | None = None  # as the device gives it
    device: str = "cuda"  # as a fleet file gives it
    uuid: str | None = None
    total_bytes: int | None = None  # as the driver counts it
    driver_bytes: int | None = None  # the part of that which the driver keeps
    usable_bytes: int | None = None  # as torch counts it
    used_bytes: int | None = None  # by other programs, at the time
    compute_capability: float | None = None
    pcie_generation: int | None = None  # the most that the card and its slot allow
    pcie_lanes: int | None = None  # likewise
    mig: bool | None = None
    mig_slices_bytes: tuple[int, ...] | None = None
    power_limit_w: float | None = None
    has_fan: bool | None = None
    numa_node: str | None = None
    # A CPU card's:
    threads: int | None = None
    cores: tuple[int, ...] | None = None
    instructions: str | None = None


@dataclass(frozen=True)
class LinkTimes:
    """The measured speed of a link."""

    bandwidth_bytes_s: float
    latency_s: float  # one way
    all_reduce_s: float = 0.0  # of a few bytes, if its ends are ranks
    p2p: bool | None = None  # whether a tensor crossed intact by peer-to-peer access, between GPUs


@dataclass(frozen=True)
class CardTimes:
    """The measured speed of a card."""

    steps_s: tuple[float, ...]  # of the native engine, one for each of its trials
    # An accelerator's:
    bandwidth_bytes_s: float | None = None  # streaming a matrix past one row
    flops: tuple[tuple[str, float], ...] = ()  # of a large matmul, in each format that it ran


@dataclass(frozen=True, kw_only=True)
class HostFindings:
    """All that was found or measured on one host."""

    name: str
    source: str  # where it all came from, in a sentence
    cards: tuple[Found, ...]
    paths: Paths | None = None
    # What the driver says of peer-to-peer access. A pair has its lower index first.
    p2p: Mapping[tuple[int, int], bool] = field(default_factory=dict)
    address: str | None = None
    card_times: Mapping[int, CardTimes] = field(default_factory=dict)  # by index
    link_times: Mapping[tuple[int, int], LinkTimes] = field(default_factory=dict)
    nic_times: LinkTimes | None = None
    warnings: tuple[str, ...] = ()

    def has_p2p(self, pair: tuple[int, int]) -> bool | None:
        """Whether two cards reach each other's memory: as measured, or else as the driver says."""
        times = self.link_times.get(pair)
        return self.p2p.get(pair) if times is None or times.p2p is None else times.p2p


def nvlinks(path: str) -> int:
    """How many NVLinks a path bonds."""
    return int(path[2:]) if path.startswith("NV") else 0
