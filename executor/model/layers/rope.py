"""Rotary position embeddings, with each scaling as transformers defines it."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mixfleet.planner.models.architecture import Rope


@dataclass(frozen=True)
class Rotation:
    """The angles of one step's rows, which every layer applies."""

    cos: Tensor
    sin: Tensor  # negated for the first of each pair
    rope: Rope

    def apply_(self, heads: Tensor) -> None:
        """Rotate [rows, heads, head_dim] in place."""
        if not self.rope.dims:
            return
        pairs = torch.unflatten(heads[..., : self.rope.dims], -1, self.cos.shape[-2:])
        swapped = pairs.flip(_pair_axis(self.rope))
        pairs.mul_(self.cos).addcmul_(swapped, self.sin)

    def paired(self, *, interleaved: bool) -> "Rotation":
        """The same angles, for heads whose pairs are neighbours, or else halves."""
        if interleaved == self.rope.interleaved:
            return self
        return Rotation(self.cos.mT, self.sin.mT, replace(self.rope, interleaved=interleaved))


class Rotary:
    """Computes the rotation for any positions."""

    def __init__(self, rope: Rope, dtype: torch.dtype, device: torch.device) -> None:
        self._rope, self._dtype = rope, dtype
        self._kind = rope.scaling.get("rope_type", "default")
        self._gain = _gain(rope)
        self._frequencies = _frequencies(rope).to(device)
        if self._kind == "longrope":
            self._long_frequencies = _stretched(rope, "long_factor").to(device)

    def at(self, positions: Tensor, prompt_lengths: Tensor) -> Rotation:
        angles = positions[:, None, None] * self._frequencies_at(positions, prompt_lengths)
        cos, sin = angles.cos() * self._gain, angles.sin() * self._gain
        axis = _pair_axis(self._rope)
        return Rotation(
            torch.stack((cos, cos), axis).to(self._dtype),
            torch.stack((-sin, sin), axis).to(self._dtype),
            self._rope,
        )

    def _frequencies_at(self, positions: Tensor, prompt_lengths: Tensor) -> Tensor:
        """Pick frequencies. LongRoPE goes by the length so far, which counts a whole prompt."""
        if self._kind != "longrope":
            return self._frequencies
        lengths = torch.maximum(positions + 1, prompt_lengths)[:, None, None]
        long = lengths > self._rope.scaling["original_max_position_embeddings"]
        return torch.where(long, self._long_frequencies, self._frequencies)


def _pair_axis(rope: Rope) -> int:
    return -1 if rope.interleaved else -2


def _stretched(rope: Rope, factors: str | None = None) -> Tensor:
    """The plain frequencies, each slowed by its entry in one of the scaling's lists."""
    periods = torch.pow(rope.theta, torch.arange(0, rope.dims, 2) / rope.dims)
    return (periods * torch.tensor(rope.scaling[factors] if factors else 1.0)).reciprocal()


def _frequencies(rope: Rope) -> Tensor:
    scaling, plain = rope.scaling, _stretched(rope)
    match scaling.get("rope_type", "default"):
        case "default" | "dynamic":  # which differs only past the model's longest context
            return plain
        case "longrope":
            return _stretched(rope, "short_factor")
        case "linear":
            slowed = torch.ones_like(plain)
        case "llama3":
            turns = plain * scaling["original_max_position_embeddings"] / math.tau
            low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
            slowed = (high - turns) / (high - low)
        case "yarn":
            slowed = _yarn_ramp(rope)
        case unknown:
            raise ValueError(f"unknown RoPE scaling {unknown!r}")
    return torch.lerp(plain, plain / scaling["factor"], slowed.clamp(0, 1))


def _yarn_ramp(rope: Rope) -> Tensor:
    scaling = rope.scaling

    def pair_that_turns(times: float) -> float:
        period = scaling["original_max_position_embeddings"] / (times * math.tau)
        return rope.dims / 2 * math.log(period, rope.theta)

    low = pair_that_turns(scaling.get("beta_fast") or 32)
    high = pair_that_turns(scaling.get("beta_slow") or 1)
    if scaling.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, rope.dims - 1)
    return (torch.arange(rope.dims // 2) - low) / (high - low or 0.001)


def _gain(rope: Rope) -> float:
    """What queries and keys are multiplied by, to keep attention as sharp over a longer context."""
    scaling = rope.scaling
    if scaling.get("rope_type") not in ("yarn", "longrope"):
        return 1.0
    if scaling.get("attention_factor") is not None:
        return float(scaling["attention_factor"])
    growth = math.log(max(scaling["factor"], 1))
    if scaling["rope_type"] == "longrope":
        return math.sqrt(1 + growth / math.log(scaling["original_max_position_embeddings"]))
    if (mscale := scaling.get("mscale")) and (overall := scaling.get("mscale_all_dim")):
        return float((1 + 0.1 * mscale * growth) / (1 + 0.1 * overall * growth))
    return 1 + 0.1 * growth
