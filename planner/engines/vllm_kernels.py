"""Which kernels vLLM takes on an NVIDIA card, by its compute capability.

`make conformance` compares these choices with those that vLLM's own code makes.
"""

from mixfleet.planner.models.architecture import (
    Architecture,
    CompressedAttention,
    GroupedAttention,
    LatentAttention,
)
from mixfleet.planner.plan.placement import Formats

AMPERE, ADA, HOPPER, BLACKWELL = 8.0, 8.9, 9.0, 10.0
_HOPPER, _BLACKWELL, _RTX_BLACKWELL = 9, 10, 12  # the major versions with kernels of their own
_FLASHINFER_HEAD_SIZES = {64, 128, 256, 512}


def has_sparse_mla(model: Architecture) -> bool:
    """Whether it has DeepSeek's sparse attention, or that of DeepSeek V4."""
    kinds = (layer.attention for layer in model.distinct_layers)
    indexed = any(isinstance(each, LatentAttention) and each.indexer for each in kinds)
    return indexed or model.has(CompressedAttention)


def head_sizes(model: Architecture) -> set[int]:
    """Those of the layers with grouped attention. Gemma 4 has two."""
    kinds = (layer.attention for layer in model.distinct_layers)
    return {each.head_dim for each in kinds if isinstance(each, GroupedAttention)}


def attention_backend(model: Architecture, formats: Formats, capability: float, tp: int) -> str:
    """The back end of the layers that cache tokens, by the name that vLLM's log gives it."""
    major, fp8_kv = int(capability), formats.kv == "fp8"
    kinds = [layer.attention for layer in model.distinct_layers]
    if model.has(CompressedAttention):
        return "FLASHINFER_MLA_SPARSE_DSV4" if major == _RTX_BLACKWELL else "FLASHMLA_SPARSE_DSV4"
    if latent := next((each for each in kinds if isinstance(each, LatentAttention)), None):
        if latent.indexer:
            return _sparse_mla_backend(latent, formats, major, tp)
        if major == _HOPPER:
            return "FLASHMLA" if fp8_kv else "FLASH_ATTN_MLA"
        return "FLASHINFER_MLA" if major == _BLACKWELL else "TRITON_MLA"
    return _grouped_backend(model, formats, capability)


def _sparse_mla_backend(attention: LatentAttention, formats: Formats, major: int, tp: int) -> str:
    fp8_kv = formats.kv == "fp8"
    if major == _RTX_BLACKWELL:
        return "FLASHINFER_MLA_SPARSE_SM120"
    if major == _BLACKWELL:
        if fp8_kv or not attention.rope_dim:
            return "FLASHINFER_MLA_SPARSE"
        if attention.heads // tp <= 16:
            return "FLASH_ATTN_MLA_SPARSE_FA4"
        return "FLASHMLA_SPARSE" if formats.dtype == "bf16" else "FLASHINFER_MLA_SPARSE"
    if not attention.rope_dim and formats.dtype == "bf16":
        return "FLASHINFER_MLA_SPARSE_SM90"
    return "FLASHMLA_SPARSE" if fp8_kv else "FLASH_ATTN_MLA_SPARSE"


def _grouped_backend(model: Architecture, formats: Formats, capability: float) -> str:
    kinds = (layer.attention for layer in model.distinct_layers)
    layers = [each for each in kinds if isinstance(each, GroupedAttention)]
    major = int(capability)
    has_fa3_or_fa4 = major in (_HOPPER, _BLACKWELL)
    sizes = head_sizes(model)
    sinks = any(layer.sinks for layer in layers)
    if any(layer.value_dim not in (None, layer.head_dim) for layer in layers):
        return "FLASH_ATTN_DIFFKV" if has_fa3_or_fa4 else "TRITON_ATTN_DIFFKV"
    if capability < AMPERE or formats.dtype == "fp32" or formats.kv in ("int8", "int4"):
        return "TRITON_ATTN"
    if len(sizes) > 1 and not has_fa3_or_fa4:
        return "TRITON_ATTN"
    flashinfer = sizes <= _FLASHINFER_HEAD_SIZES and (capability >= HOPPER or not sinks)
    if flashinfer and major == _BLACKWELL:
        return "FLASHINFER"
    if has_fa3_or_fa4 or not (sinks or formats.kv == "fp8"):
        return "FLASH_ATTN"
    return "FLASHINFER" if flashinfer else "TRITON_ATTN"


def has_narrow_kernel(arithmetic: str, capability: float, *, block_scaled: bool) -> bool:
    """Whether a dense matrix is multiplied in fp8, int8, mxfp8 or fp4.

    Otherwise Marlin widens the weights as it reads them, and multiplies in 16 bits.
    """
    if arithmetic == "fp8":
        return capability >= (HOPPER if block_scaled else ADA)
    return arithmetic == "int8" or capability >= BLACKWELL
