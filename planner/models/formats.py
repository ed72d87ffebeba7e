"""Number formats: their sizes, and which of them a set of cards runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

from mixfleet.hardware_profiles.fleet import CardType
from mixfleet.planner.plan.placement import Formats

FLOAT_FORMATS = ("fp32", "bf16", "fp16")

INT4_GROUP = 128
# int4 keeps a 16-bit scale and a 4-bit zero point for each group.
BYTES_PER_VALUE = {
    "fp32": 4.0,
    "bf16": 2.0,
    "fp16": 2.0,
    "fp8": 1.0,
    "int8": 1.0,
    "w8a8": 1.0,
    "int4": 0.5 + 2.5 / INT4_GROUP,
}


def weight_bytes_per_value(held_as: str, inputs: int) -> float:
    """A weight's bytes with its share of the scales, in a matrix whose rows are `inputs` long."""
    if held_as == "int4":
        return 0.5 + 3 * ceil(inputs / INT4_GROUP) / inputs  # a zero point takes a whole byte
    return BYTES_PER_VALUE[held_as] + (0 if held_as in FLOAT_FORMATS else 4 / inputs)


@dataclass(frozen=True)
class FormatChoice:
    """A replica's formats. None is the checkpoint's own float format, or each card's stand-in."""

    weights: str | None = None
    kv: str | None = None
    cpu_widens_bf16: bool = False  # the engine's CPU kernels take such weights with float32 rows


def stage_formats(choice: FormatChoice, own: str, cards: Sequence[CardType]) -> Formats | None:
    """What these cards hold under `choice`, for a checkpoint in `own`; None if they cannot."""
    on_cpus = all(card.device == "cpu" for card in cards)
    widens = choice.weights == "bf16" and choice.cpu_widens_bf16 and on_cpus
    if choice.weights in FLOAT_FORMATS and not widens:
        usable = [choice.weights] if all(card.flops(choice.weights) for card in cards) else []
    else:
        usable = [
            dtype
            for dtype in (own, "bf16", "fp16", "fp32")  # bf16 has the range of an fp32 checkpoint
            if all(_is_fast(card, dtype) for card in cards)
        ]
    has_int8 = all(card.int8_flops or card.device == "cpu" for card in cards)
    if not usable or (choice.weights == "w8a8" and not has_int8):
        return None
    dtype = usable[0]
    return Formats(dtype=dtype, weights=choice.weights or dtype, kv=choice.kv or dtype)


def _is_fast(card: CardType, dtype: str) -> bool:
    rate = card.flops(dtype)
    return rate is not None and rate >= (card.fp32_flops or 0)
