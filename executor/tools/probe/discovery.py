"""Finds this machine's cards and the paths between them, by asking NVML and torch."""

import asyncio
import socket
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any

import psutil
import pynvml

from mixfleet.common.errors import InputError, MixfleetError
from mixfleet.executor.launch.devices import (
    Device,
    bare_uuid,
    list_devices,
    physical_cores,
    usable_cores,
)
from mixfleet.executor.tools.probe.findings import SELF, Found, HostFindings, Paths

_PATHS = {
    pynvml.NVML_TOPOLOGY_INTERNAL: "PIX",  # two GPUs on one board
    pynvml.NVML_TOPOLOGY_SINGLE: "PIX",
    pynvml.NVML_TOPOLOGY_MULTIPLE: "PXB",
    pynvml.NVML_TOPOLOGY_HOSTBRIDGE: "PHB",
    pynvml.NVML_TOPOLOGY_NODE: "NODE",
    pynvml.NVML_TOPOLOGY_SYSTEM: "SYS",
}
_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
_UNANSWERABLE = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_INVALID_ARGUMENT,  # such as a link beyond the card's last
    pynvml.NVML_ERROR_NOT_FOUND,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,  # in an older driver
)
_SWITCH = "switch"
_P2P_READ = 0  # NVML_P2P_CAPS_INDEX_READ, which some releases of pynvml define as a tuple
CPU_MEMORY_SHARE = 0.75  # of what is available; the rest is for the front and for torch itself
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def find_gpus() -> tuple[tuple[Found, ...], Paths | None, dict[tuple[int, int], bool]]:
    """Ask NVIDIA's driver, if there is one, for the cards, their paths and their p2p."""
    try:
        pynvml.nvmlInit()
        try:
            handles = list(
                map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            )
            return tuple(map(_card, handles)), _paths(handles), _p2p(handles)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        if error.value in _NO_DRIVER:
            return (), None, {}
        raise MixfleetError(
            f"NVIDIA's driver cannot list the cards: {error}. See what `nvidia-smi` says, "
            "or probe the processor alone with --cpu."
        ) from None


def _ask(question: Callable[..., Any], *arguments: object) -> Any:
    """Call NVML. Return None if this card or this driver has no answer."""
    try:
        return question(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _UNANSWERABLE:
            return None
        raise


def _card(handle: object) -> Found:
    # Only the second version tells the driver's reserve from what programs use.
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    memory = memory or _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    capability = _ask(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    modes = _ask(pynvml.nvmlDeviceGetMigMode, handle)
    mig = bool(modes) and modes[0] == pynvml.NVML_DEVICE_MIG_ENABLE
    limit_mw = _ask(pynvml.nvmlDeviceGetEnforcedPowerLimit, handle)
    return Found(
        name=pynvml.nvmlDeviceGetName(handle),
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        total_bytes=getattr(memory, "total", None),
        driver_bytes=getattr(memory, "reserved", None),
        used_bytes=getattr(memory, "used", None),
        compute_capability=float("{}.{}".format(*capability)) if capability else None,
        pcie_generation=_ask(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, handle),
        pcie_lanes=_ask(pynvml.nvmlDeviceGetMaxPcieLinkWidth, handle),
        power_limit_w=round(limit_mw / 1000) if limit_mw else None,
        mig=mig,
        mig_slices_bytes=_slices_bytes(handle) if mig else None,
    )


def _slices_bytes(handle: object) -> tuple[int, ...]:
    places = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle))
    slices = (_ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, each) for each in places)
    return tuple(pynvml.nvmlDeviceGetMemoryInfo(each).total for each in slices if each)


def _paths(handles: list[object]) -> Paths | None:
    buses = [_bus(_ask(pynvml.nvmlDeviceGetPciInfo, handle)) for handle in handles]
    ends = [_nvlink_ends(handle) for handle in handles]

    def path(one: int, other: int) -> str | None:
        if one == other:
            return SELF
        direct = min(ends[one][buses[other]], ends[other][buses[one]])
        if links := direct + min(ends[one][_SWITCH], ends[other][_SWITCH]):
            return f"NV{links}"
        level = _ask(pynvml.nvmlDeviceGetTopologyCommonAncestor, handles[one], handles[other])
        return _PATHS.get(level)

    indices = range(len(handles))
    paths = tuple(tuple(filter(None, (path(one, other) for other in indices))) for one in indices)
    return paths if all(len(row) == len(handles) for row in paths) else None


def _p2p(handles: list[object]) -> dict[tuple[int, int], bool]:
    statuses = {
        (one, other): _ask(pynvml.nvmlDeviceGetP2PStatus, handles[one], handles[other], _P2P_READ)
        for one, other in combinations(range(len(handles)), 2)
    }
    return {
        pair: status == pynvml.NVML_P2P_STATUS_OK
        for pair, status in statuses.items()
        if status not in (None, pynvml.NVML_P2P_STATUS_UNKNOWN)
    }


def _nvlink_ends(handle: object) -> Counter[object]:
    """Count a card's active NVLinks to each other card's bus, and to NVSwitches."""
    ends: Counter[object] = Counter()
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        if _ask(pynvml.nvmlDeviceGetNvLinkState, handle, link) == pynvml.NVML_FEATURE_ENABLED:
            kind = _ask(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link)
            bus = _bus(_ask(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link))
            # A switch that a virtual machine cannot see has no address.
            ends[_SWITCH if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH or not bus else bus] += 1
    return ends


def _bus(pci: Any) -> tuple[int, int, int] | None:
    return None if pci is None else (pci.domain, pci.bus, pci.device)


def host_name() -> str:
    return socket.gethostname().partition(".")[0] or "local"


def discover(name: str, cpus: Sequence[Found]) -> tuple[HostFindings, list[str]]:
    """Find the cards, and their torch devices if torch can use them. Any `cpus` replace them."""
    if cpus:
        return _processor(name, cpus, "Its cores were divided as asked.")
    gpus, paths, p2p = find_gpus()
    if devices := asyncio.run(list_devices()):
        # torch decides the cards and their order, since CUDA_VISIBLE_DEVICES may hide some.
        places = {bare_uuid(gpu.uuid or ""): place for place, gpu in enumerate(gpus)}
        found = [places.get(bare_uuid(device.uuid)) for device in devices]
        known = [place for place in found if place is not None]
        if paths and len(known) == len(found):
            paths = tuple(tuple(paths[one][other] for other in known) for one in known)
        else:
            paths = None
        index_of = {place: index for index, place in enumerate(found)}
        shown = {
            (min(index_of[one], index_of[other]), max(index_of[one], index_of[other])): works
            for (one, other), works in p2p.items()
            if one in index_of and other in index_of
        }
        cards = tuple(
            _with_device(Found() if place is None else gpus[place], device)
            for place, device in zip(found, devices, strict=True)
        )
        source = f"Found by {'NVML' if known else 'torch'}."
        host = HostFindings(name=name, source=source, cards=cards, paths=paths, p2p=shown)
        return host, [device.torch_name for device in devices]
    if not gpus:
        whole = Found(name="cpu", device="cpu", threads=physical_cores())
        return _processor(name, [whole], "It has no accelerator, so its processor is the card.")
    warning = (
        "torch cannot use these cards, so they were not measured. "
        "Serving needs a CUDA build of torch, and CUDA_VISIBLE_DEVICES must not hide them."
    )
    host = HostFindings(name=name, source="Found by NVML.", cards=gpus, paths=paths, p2p=p2p)
    return replace(host, warnings=(warning,)), []


def _with_device(gpu: Found, device: Device) -> Found:
    return replace(
        gpu,
        name=gpu.name or device.name,
        device=device.platform,
        uuid=gpu.uuid or device.uuid or None,
        usable_bytes=device.memory_bytes,
    )


def _processor(name: str, cpus: Sequence[Found], source: str) -> tuple[HostFindings, list[str]]:
    usable = usable_cores()
    if absent := {core for cpu in cpus for core in cpu.cores or ()} - usable:
        raise InputError(
            f"{name} has no core {min(absent)} for this process, which may use {sorted(usable)}."
        )
    each_bytes = int(_available_bytes() * CPU_MEMORY_SHARE / len(cpus))
    cards = tuple(replace(cpu, usable_bytes=each_bytes) for cpu in cpus)
    return HostFindings(name=name, source=source, cards=cards), ["cpu"] * len(cards)


def _available_bytes() -> int:
    limits = [psutil.virtual_memory().available]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int(Path(path).read_text(encoding="ascii")))
    return min(limits)
