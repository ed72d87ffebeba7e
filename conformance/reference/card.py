"""Makes vLLM believe that it runs on an NVIDIA card of a chosen compute capability.

vLLM reads the capability while it is imported, so a process imitates one card for its whole life.
"""

import os
import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock, patch

# A card of each capability, from the catalogue.
CARDS = {
    7.5: "T4",
    8.0: "A100-SXM-80GB",
    8.6: "A10",
    8.9: "L40S",
    9.0: "H100-SXM",
    10.0: "B200",
    12.0: "RTX-5090",
}
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_PLUGINS": "",
}
MEMORY_BYTES = 80 * 2**30

EXTENSIONS = (
    *("vllm._C_stable_libtorch", "vllm._moe_C_stable_libtorch", "vllm._deepselect_C"),
    *("vllm._flashmla_C", "vllm._flashmla_extension_C", "vllm._flashkda_C"),
    *("vllm.vllm_flash_attn._vllm_fa2_C", "vllm.vllm_flash_attn._vllm_fa3_C"),
)
# What `pip install vllm` brings, and only a card or an image would use.
PACKAGES = (
    *("flashinfer", "flashinfer_cubin", "cutlass", "cuda", "quack", "tilelang", "nixl"),
    *("torchvision", "vllm.third_party.deep_gemm", "vllm.vllm_flash_attn.cute"),
)
# These checks are C++, so their answers are assumed: the least capability, times ten.
CUTLASS_CHECKS = {
    "cutlass_scaled_mm_supports_fp8": 89,
    "cutlass_scaled_mm_supports_block_fp8": 90,
    "cutlass_group_gemm_supported": 90,
    "cutlass_scaled_mm_supports_fp4": 100,
}


def imitate(capability: float) -> None:
    """Import vLLM for a card of this capability. Nothing may have imported it before."""
    assert "vllm" not in sys.modules, "vLLM has already chosen its platform"
    os.environ.update(ENVIRONMENT)
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    sys.addaudithook(_refuse_the_network)
    # These two must learn which packages are missing before the mocks stand in for them.
    import_module("tvm_ffi")
    import_module("transformers.utils.import_utils").is_torchvision_available()
    major, minor = divmod(round(capability * 10), 10)
    sys.modules.update({name: ModuleType(name) for name in EXTENSIONS})
    sys.meta_path.insert(0, _MockPackages())
    _imitate_flashinfer()
    _imitate_torch(major, minor)
    _imitate_platform()


def _refuse_the_network(event: str, arguments: tuple) -> None:
    if event != "socket.connect" or not isinstance(arguments[1], tuple):
        return
    if (host := arguments[1][0]) not in ("localhost", "127.0.0.1", "::1"):
        raise PermissionError(f"the reference may not connect to {host}")


class _MockPackages(MetaPathFinder, Loader):
    """Imports each of `PACKAGES`, and any module below it, as a mock."""

    def find_spec(self, name, path=None, target=None):
        mocked = any(f"{name}.".startswith(f"{package}.") for package in PACKAGES)
        return ModuleSpec(name, self, is_package=True) if mocked else None

    def exec_module(self, module):
        mock = MagicMock(name=module.__name__)
        module.__getattr__ = lambda name: getattr(mock, name)


def _imitate_flashinfer() -> None:
    """vLLM computes with one of its answers, and reads a feature from a function's signature."""
    import_module("flashinfer.utils").get_trtllm_gen_multi_ctas_kv_counter_bytes = lambda *_: 1
    wrapper = import_module("flashinfer.mla").BatchMLAPagedAttentionWrapper
    wrapper.run = lambda *inputs, ckv_scale_arr=None: None


def _imitate_torch(major: int, minor: int) -> None:
    import torch

    properties = SimpleNamespace(
        name="reference card",
        major=major,
        minor=minor,
        total_memory=MEMORY_BYTES,
        multi_processor_count=108,
    )
    torch.version.cuda = "13.0"
    torch.cuda.get_device_properties = lambda device=None: properties
    torch.cuda.get_device_capability = lambda device=None: (major, minor)
    torch.cuda.get_device_name = lambda device=None: properties.name
    torch.cuda.current_device = torch.accelerator.current_device_index = lambda: 0
    torch.accelerator.empty_cache = torch.accelerator.synchronize = lambda *device: None
    torch.cuda.Stream = torch.cuda.Event = torch.Event = _Inert
    torch.cuda.current_stream = _Inert
    torch.cuda.set_stream = lambda stream: None
    torch.ops._C = _Operations(torch.ops._C)
    torch.ops._flashkda_C = SimpleNamespace(get_workspace_size=lambda *sizes: 1)
    register_fake = torch.library.register_fake

    def register_unless_mocked(operation, *arguments, **options):
        if isinstance(operation, str) and operation.startswith("_C::"):
            return lambda function: function
        return register_fake(operation, *arguments, **options)

    torch.library.register_fake = register_unless_mocked


class _Inert:
    """A stream or an event, on which nothing ever waits."""

    def __init__(self, *arguments, **options):
        pass


class _Operations:
    """Stands for `torch.ops._C`, in which the extensions would register their kernels."""

    def __init__(self, registered):
        self._registered, self._mocks = registered, MagicMock(name="torch.ops._C")

    def __getattr__(self, name):
        if name in CUTLASS_CHECKS:
            return lambda capability: capability >= CUTLASS_CHECKS[name]
        return getattr(self._registered, name, None) or getattr(self._mocks, name)


def _imitate_platform() -> None:
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    class ReferencePlatform(NonNvmlCudaPlatform):
        @classmethod
        def device_count(cls) -> int:
            return 8

        @classmethod
        def set_device(cls, device) -> None:
            pass

        @classmethod
        def is_pin_memory_available(cls) -> bool:
            return False

        @classmethod
        def num_compute_units(cls, device_id: int = 0) -> int:
            return 108

    vllm.platforms._current_platform = ReferencePlatform()

    with patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):  # then it keeps Triton without a driver
        import_module("vllm.triton_utils")

    from vllm.model_executor.models import registry
    from vllm.v1.attention.ops import cp_common

    cp_common.symm_mem_available = False  # asking for it takes a collective
    registry._run_in_subprocess = lambda function: function()  # a child would find no card
