"""Holds a CPU card to an instruction set, so that its kernels use nothing newer."""

from collections.abc import Mapping

# Each library reads its own variable once, when it loads. mixfleet's kernels follow ATen's.
_VARIABLES = (
    "ATEN_CPU_CAPABILITY",
    "ONEDNN_MAX_CPU_ISA",
    "MKL_ENABLE_INSTRUCTIONS",
    "FBGEMM_ENABLE_INSTRUCTIONS",
)
INSTRUCTION_SETS = {
    "sse4": ("default", "SSE41", "SSE4_2", "AVX2"),  # FBGEMM has nothing older
    "avx2": ("avx2", "AVX2", "AVX2", "AVX2"),
}


def instruction_environment(instructions: str | None) -> Mapping[str, str]:
    """Return what to add to the environment of a card's process, before it imports torch."""
    if instructions is None:
        return {}
    return dict(zip(_VARIABLES, INSTRUCTION_SETS[instructions], strict=True))
