"""The calls that depend on the kind of device, so that the reference runs unchanged on any."""

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def claim(name: str | torch.device) -> torch.device:
    """Make this the calling thread's device. Each thread that uses a card must.

    A new thread starts on the first card, and some of torch's calls open that on their way back,
    which takes hundreds of megabytes from the worker that owns it.
    """
    device = torch.device(name)
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
    return device


def free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        import psutil  # which the model itself does without

        return psutil.virtual_memory().available
    return torch.accelerator.get_memory_info(device)[0]


def upload(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    host = torch.from_numpy(array)
    # A copy from pageable memory may wait for the work that the card has queued.
    return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)


def download(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Start a copy to the host. What it returns waits for that copy, and not for later work."""
    if tensor.is_cpu:
        return lambda: tensor
    copy, done = tensor.to("cpu", non_blocking=True), torch.Event(tensor.device)
    done.record()

    def wait() -> torch.Tensor:
        done.synchronize()
        return copy

    return wait


def pin(tensor: torch.Tensor, device: torch.device) -> bool:
    """Lock host memory in place, so that the card copies it by DMA. False if the driver refuses.

    torch's own allocator of pinned memory would round its size up to a power of two.
    """
    if device.type != "cuda":
        return True
    return not int(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0))  # type: ignore[no-untyped-call]


def mark(device: torch.device) -> torch.Event | None:
    """An event after all the work that this thread has given the card. A CPU has done it."""
    if device.type == "cpu":
        return None
    event = torch.Event(device)
    event.record()
    return event


def use_side_stream(device: torch.device) -> None:
    """Give the calling thread a stream of its own, whose work runs beside that of the steps."""
    if device.type != "cpu":
        torch.accelerator.set_stream(torch.Stream(device))


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def multiplies_int8(device: torch.device) -> bool:
    """Whether torch's int8 matmul runs on instructions made for it."""
    if device.type == "cpu":
        allowed = torch.backends.cpu.get_cpu_capability() == "AVX512"
        return allowed and bool(torch.cpu._is_vnni_supported())
    return cuda_capability(device) >= (8, 0)


def cuda_capability(device: torch.device) -> tuple[int, int]:
    """The compute capability, or zeros on whatever is not an NVIDIA card."""
    nvidia = device.type == "cuda" and not torch.version.hip
    return torch.cuda.get_device_capability(device) if nvidia else (0, 0)


def collective_library(device: torch.device) -> str:
    """The fastest collectives. torch calls AMD's cards CUDA too, but RCCL cannot talk to NCCL."""
    if device.type != "cuda" or not torch.distributed.is_nccl_available():
        return "gloo"
    return "rccl" if torch.version.hip else "nccl"


def fuses_attention(device: torch.device) -> bool:
    """Whether SDPA with a mask is known to run without holding all of its scores."""
    return device.type in ("cpu", "cuda")
