"""Chooses a card's backend: the compiled CPU kernels, Triton, or the reference."""

import os
from functools import cache

import torch

from mixfleet.executor.model.backends.base import Operations
from mixfleet.executor.model.backends.cpu.compiler import BuildError, instruction_flags
from mixfleet.executor.model.backends.cpu.library import load_library
from mixfleet.executor.model.backends.cpu.operations import CpuOperations
from mixfleet.executor.model.backends.self_check import CheckedOperations, warn
from mixfleet.executor.model.backends.triton.target import LEAST_CAPABILITY, Target
from mixfleet.executor.model.devices import cuda_capability

REFERENCE_SWITCH = "MIXFLEET_REFERENCE_KERNELS"


@cache
def choose_operations(device: torch.device, dtype: torch.dtype) -> Operations:
    """The fastest operations that the card has, for activations in `dtype`."""
    fast = None if os.environ.get(REFERENCE_SWITCH) == "1" else _fast_operations(device, dtype)
    return CheckedOperations(fast, device, dtype) if fast else Operations()


def _fast_operations(device: torch.device, dtype: torch.dtype) -> Operations | None:
    if device.type == "cpu" and dtype == torch.float32:
        try:
            return CpuOperations(load_library(instruction_flags()))
        except BuildError as error:
            warn(device, f"the kernels need a C++ compiler with OpenMP, but {error}")
    if cuda_capability(device) >= LEAST_CAPABILITY:
        try:
            from mixfleet.executor.model.backends.triton.operations import CudaOperations
        except ImportError as error:
            warn(device, f"Triton cannot be loaded ({error})")
            return None
        return CudaOperations(Target.of(device))
    return None
