"""Run with `python -m`, it prints this machine's accelerators as one line of JSON.

Arguments: the indices of any to leave out.
"""

import os
import sys
from collections.abc import Collection

import msgspec
import torch

from mixfleet.executor.launch.devices import Device, bare_uuid

_MASKS = {"rocm": ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"), "xpu": ("ZE_AFFINITY_MASK",)}


def accelerators(taken: Collection[int]) -> list[Device]:
    """List the accelerators. Opening one takes memory, so those `taken` by workers are skipped."""
    kind = torch.accelerator.current_accelerator(check_available=True)
    if kind is None:
        return []
    platform = "rocm" if kind.type == "cuda" and torch.version.hip else kind.type
    indices, devices = range(torch.accelerator.device_count()), []
    every = [torch.get_device_module(kind).get_device_properties(index) for index in indices]
    by_bus = sorted(indices, key=lambda index: _bus_address(every[index]))
    for index in sorted(set(indices) - set(taken)):
        properties = every[index]
        try:
            free, total = torch.accelerator.get_memory_info(index)
        except RuntimeError:  # too full to open, or in another's exclusive use; it may be unneeded
            free, total = 0, properties.total_memory
        uuid = str(getattr(properties, "uuid", ""))
        name, bus_index = properties.name, by_bus.index(index)
        selector = _selector(platform, index, uuid)
        devices.append(Device(platform, index, name, total, free, uuid, bus_index, selector))
    return devices


def _selector(platform: str, index: int, uuid: str) -> str:
    """What picks a card for a child.

    torch counts only those it is shown, and vLLM takes UUIDs for NVIDIA's alone.
    """
    if platform == "cuda":
        return f"GPU-{bare_uuid(uuid)}"
    shown = next(filter(None, map(os.environ.get, _MASKS.get(platform, ()))), None)
    return shown.split(",")[index].strip() if shown else str(index)


def _bus_address(properties: object) -> list[int]:
    """A card's PCI address, or zeros if its kind does not tell."""
    return [getattr(properties, f"pci_{part}_id", 0) for part in ("domain", "bus", "device")]


if __name__ == "__main__":
    print(msgspec.json.encode(accelerators(set(map(int, sys.argv[1:])))).decode())
