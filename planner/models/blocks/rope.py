"""Reads rotary embeddings, from `rope_theta` and `rope_scaling` or the newer `rope_parameters`."""

from typing import Any

from mixfleet.planner.models.architecture import Rope
from mixfleet.planner.models.config import Config

REQUIRED_NUMBERS = {
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
}
OPTIONAL_NUMBERS = ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")
ORIGINAL_CONTEXT = "original_max_position_embeddings"


def read_rope(config: Config, head_dim: int, *, partial: bool, interleaved: bool) -> Rope:
    """Read RoPE's settings. `partial` is whether the family obeys `partial_rotary_factor`."""
    rope = config.section(
        "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    )
    if "full_attention" in rope:
        rope = rope.section("full_attention")
    if isinstance(thetas := config.values.get("rope_theta"), list):  # one for each layer
        config = config.overridden({"rope_theta": next(iter(thetas), None)})
    usual_theta = 10000 * config.number("rope_ratio", 1)  # ChatGLM states only this multiple
    theta = rope.number("rope_theta", config.number("rope_theta", usual_theta))
    share = rope.number("partial_rotary_factor", config.number("partial_rotary_factor", 1))
    if share > 1:
        config.fail(f"'partial_rotary_factor' must be at most 1, not {share}.")
    dims = int(head_dim * share) if partial else head_dim
    if dims % 2:
        config.fail(f"RoPE turns pairs of values, so it cannot cover {dims} of each head.")
    return Rope(theta, dims, interleaved, _scaling(config, rope, dims))


def _scaling(config: Config, rope: Config, dims: int) -> dict[str, Any]:
    """Read RoPE's scaling in full, so that the decoder needs nothing else from the config."""
    kind = rope.text("rope_type", rope.text("type", "default"))
    if kind == "default":
        return {}
    context = config.integer("max_position_embeddings")
    scaling: dict[str, Any] = {"rope_type": kind}
    scaling |= {key: rope.number(key) for key in REQUIRED_NUMBERS.get(kind, ())}
    # transformers takes a zero among these for an absent value.
    scaling |= {key: rope.number(key) for key in OPTIONAL_NUMBERS if rope.values.get(key)}
    if kind == "dynamic":
        scaling[ORIGINAL_CONTEXT] = context
    if kind in ("llama3", "yarn", "longrope"):
        original = config.integer(ORIGINAL_CONTEXT, rope.integer(ORIGINAL_CONTEXT, context))
        scaling |= {ORIGINAL_CONTEXT: original, "factor": rope.number("factor", context / original)}
    if kind == "yarn":
        scaling["truncate"] = rope.flag("truncate", True)
    if kind == "longrope":
        scaling |= {key: rope.numbers(key, dims // 2) for key in ("short_factor", "long_factor")}
    return scaling


def longest_context(config: Config, rope: Rope) -> int:
    """The stated context, or YaRN's if longer: users are told to add YaRN and change no more."""
    stated = config.integer("max_position_embeddings")
    if rope.scaling.get("rope_type") != "yarn":
        return stated
    return max(stated, int(rope.scaling[ORIGINAL_CONTEXT] * rope.scaling["factor"]))
