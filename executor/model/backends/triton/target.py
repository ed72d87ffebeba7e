"""The properties of a card that decide the size of a kernel's tiles."""

from dataclasses import dataclass

import torch

LEAST_CAPABILITY = (7, 5)


@dataclass(frozen=True)
class Target:
    capability: tuple[int, int]
    processors: int
    shared_bytes: int  # the most that one program may use

    @classmethod
    def of(cls, device: torch.device) -> "Target":
        card = torch.cuda.get_device_properties(device)
        shared_bytes = card.shared_memory_per_block_optin  # type: ignore[attr-defined]
        return cls((card.major, card.minor), card.multi_processor_count, shared_bytes)

    @property
    def tensor_cores(self) -> bool:
        """Whether Triton uses them. It leaves Turing's idle, so padding costs time there."""
        return self.capability >= (8, 0)

    @property
    def fp8_tensor_cores(self) -> bool:
        return self.capability >= (8, 9)

    @property
    def programs(self) -> int:
        """How many programs must run at once to hide the latency of memory."""
        return 4 * self.processors


def power_below(count: int) -> int:
    """The largest power of two that is no more than `count`, or one."""
    return 1 << max(count.bit_length() - 1, 0)


def power_above(count: int) -> int:
    return 1 << (count - 1).bit_length()


def parts_of(count: int, size: int) -> int:
    """How many parts of this size cover `count`."""
    return -(-count // size)
