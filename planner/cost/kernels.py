"""The time of the matmul and attention kernels that an engine runs on one card.

docs/accuracy.md has the formulas, and the timings behind the constants here.
"""

from collections.abc import Sequence
from math import cbrt, inf
from typing import NamedTuple

from mixfleet.hardware_profiles.engines import EngineProfile, SpeedConstants, quantized_constants
from mixfleet.hardware_profiles.fleet import CardType
from mixfleet.planner.cost.amounts import Amount, maximum, minimum
from mixfleet.planner.cost.work import AttentionWork, Matmuls, StepSize
from mixfleet.planner.engines.capabilities import MatmulKernel
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.models.formats import BYTES_PER_VALUE, FLOAT_FORMATS

# Compute capabilities.
_TURING, _AMPERE, _HOPPER, _SMALL_BLACKWELL = 7.5, 8.0, 9.0, 12.0

_IDLE_W = 40  # of a board's power, that its memory and fans take
_REFERENCE_W = 700  # the power at which a profile states `power_limit_s`
_USUAL_W_PER_FLOPS = 1e-12  # of its peak, beyond idling, for a card whose power is not given
_ENERGY_PER_FLOP = {"fp8": 0.7, "int8": 0.4, "fp4": 0.4}  # over that of 16 bits
_NO_INLINE_ECC_GAIN = 1.1  # of bandwidth, on GeForce cards and with GDDR7
_MMA_ROWS = 16  # the least that a tensor core multiplies, where it has no larger instruction
_INSTANT_S = 1e-30  # keeps an empty step from dividing by zero


def generation_slowdown(speed: SpeedConstants, card: CardType) -> Amount:
    """`older_card_slowdown`, once for each generation of chip before Hopper's."""
    capability = card.compute_capability or _AMPERE
    if card.device == "cpu" or capability >= _HOPPER:
        return 1.0
    return speed.older_card_slowdown ** (1 if capability >= _AMPERE else 2)


def has_halved_tensor_cores(card: CardType) -> bool:
    """Whether its tensor cores are held to half of what the chip could feed, as on GeForce."""
    # Integers are not halved, so they run at four times the 16-bit rate and not the usual two.
    return card.device == "cuda" and (card.int8_flops or 0) > 3 * (card.fp16_flops or inf)


def capped_clock(card: CardType) -> float:
    """The share of its clock that a card keeps under its owner's limit. Power goes as the cube."""
    if not (card.power_limit_w and card.rated_power_w):
        return 1.0
    return cbrt(min(card.power_limit_w / card.rated_power_w, 1.0))


def _is_halved(card: CardType, number_format: str) -> bool:
    return number_format in ("bf16", "fp16", "fp8") and has_halved_tensor_cores(card)


def _lacks_large_tiles(card: CardType) -> bool:
    """Whether it is an NVIDIA card that cannot run the kernels written for Hopper and B200."""
    capability = card.compute_capability
    return capability is not None and not _HOPPER <= capability < _SMALL_BLACKWELL


def _lacks_flash_attention(card: CardType) -> bool:
    """Whether it has Turing's tensor cores, which neither FlashAttention nor Triton uses."""
    has_tensor_cores = (card.fp16_flops or 0) > 2 * (card.fp32_flops or 0)
    return card.compute_capability == _TURING and has_tensor_cores


def _scalar_flops(card: CardType) -> float:
    """Its peak without tensor cores. On Turing those are eight times as fast, unless halved."""
    gain = 4 if has_halved_tensor_cores(card) else 8
    return card.fp32_flops or (card.fp16_flops or inf) / gain


def _byte_s(card: CardType, efficiency: float) -> Amount:
    if has_halved_tensor_cores(card) or card.compute_capability == _SMALL_BLACKWELL:
        efficiency = efficiency * _NO_INLINE_ECC_GAIN
    return 1 / (card.bandwidth_bytes_s * efficiency)


def _flop_s(speed: SpeedConstants, card: CardType, number_format: str, efficiency: float) -> Amount:
    """The time of a FLOP in a kernel that reaches this share of the chip's peak."""
    peak_flops = card.flops(number_format) or 0.0
    power_s = throttled_s(speed, card) * _ENERGY_PER_FLOP.get(number_format, 1.0)
    if not _is_halved(card, number_format):
        return 1 / (peak_flops * efficiency) + power_s
    halved_s = 1 / (peak_flops * capped_clock(card))
    return maximum(1 / (2 * peak_flops * efficiency) + power_s, halved_s)


def throttled_s(speed: SpeedConstants, card: CardType) -> Amount:
    """What the power limit adds to a 16-bit FLOP: its energy, over the power left for it."""
    if card.device == "cpu":
        return speed.power_limit_s * 1e-15
    if power_w := card.power_limit_w or card.rated_power_w:
        spare_w = max(power_w - _IDLE_W, power_w / 3)
    else:
        spare_w = _USUAL_W_PER_FLOPS * (card.fp16_flops or card.bf16_flops or card.fp32_flops or 1)
    energy_j = speed.power_limit_s * 1e-15 * (_REFERENCE_W - _IDLE_W)
    return energy_j * generation_slowdown(speed, card) / spare_w


class _Roofline(NamedTuple):
    reading_s: Amount  # all of the matrices
    token_s: Amount  # one token's arithmetic
    padding_s: Amount  # the arithmetic that fills every matrix's last tile
    missed: float  # the chance that a token passes a matrix by
    scalar_rows: float  # of a step, that are multiplied without tensor cores
    scalar_token_s: Amount  # what that adds for each


class MatmulCost:
    """The time of some matmuls on one card."""

    def __init__(
        self, groups: Sequence[Matmuls], engine: EngineProfile, card: CardType, dtype: str
    ) -> None:
        speed = engine.speed(card)
        self._sharpness = speed.roofline_sharpness
        self._routing = 1.0 if card.device == "cpu" else speed.routing_exponent
        self._rooflines = [_roofline(group, engine, card, dtype) for group in groups]
        self._known_s: dict[int, Amount] = {}  # the simulator asks for the same counts many times

    def seconds(self, tokens: Amount) -> Amount:
        if type(tokens) is not int:
            return self._seconds(tokens)
        if (seconds := self._known_s.get(tokens)) is None:
            seconds = self._known_s[tokens] = self._seconds(tokens)
        return seconds

    def _seconds(self, tokens: Amount) -> Amount:
        sharpness, total_s = self._sharpness, 0.0
        for reading_s, token_s, padding_s, missed, scalar_rows, scalar_s in self._rooflines:
            touched = 1 - missed ** (tokens**self._routing if missed else tokens)
            useful_s, tile_s = token_s * tokens, padding_s * touched
            # Kernels choose smaller tiles for fewer rows, so padding never exceeds the rows.
            arithmetic_s = useful_s + useful_s * tile_s / (useful_s + tile_s + _INSTANT_S)
            if scalar_rows:
                rows = tokens if scalar_rows == inf else minimum(tokens, scalar_rows)
                arithmetic_s = arithmetic_s + rows * scalar_s
            overlapped = (reading_s * touched) ** sharpness + arithmetic_s**sharpness
            total_s = total_s + overlapped ** (1 / sharpness)
        return total_s

    def reading_s(self, tokens: float) -> Amount:
        picks = tokens**self._routing
        return sum(each.reading_s * (1 - each.missed**picks) for each in self._rooflines)

    def arithmetic_s(self, tokens: float) -> Amount:
        return sum(
            each.token_s * tokens + each.scalar_token_s * min(tokens, each.scalar_rows)
            for each in self._rooflines
        )


def _roofline(group: Matmuls, engine: EngineProfile, card: CardType, dtype: str) -> _Roofline:
    speed, scalar_rows, scalar_flop_s = engine.speed(card), 0.0, 0.0
    if card.device == "cpu":
        reading_s, flop_s = _cpu_matmul(group, speed, card, dtype)
    else:
        kernel = capabilities_of(engine).matmul_kernel(card, dtype, group.kind)
        reading_s, flop_s = _accelerator_matmul(group, kernel, speed, card, dtype)
        if scalar_rows := kernel.scalar_rows:
            scalar_flop_s = maximum(
                1 / (_scalar_flops(card) * speed.matmul_efficiency) - flop_s, 0.0
            )
    tile_tokens = speed.tile_tokens
    if has_halved_tensor_cores(card):  # small tiles are enough to keep halved tensor cores busy
        tile_tokens = _MMA_ROWS
    padding_s = 2 * group.parameters * tile_tokens * flop_s
    flops, missed = group.flops(1), 1 - group.routed_share
    return _Roofline(
        reading_s, flops * flop_s, padding_s, missed, scalar_rows, flops * scalar_flop_s
    )


def _cpu_matmul(
    group: Matmuls, speed: SpeedConstants, card: CardType, dtype: str
) -> tuple[Amount, Amount]:
    """The seconds to read the matrices, and for each FLOP."""
    read_bytes = group.stored_bytes
    if group.format not in FLOAT_FORMATS:
        reading, multiplying = (getattr(speed, n, 0) for n in quantized_constants(group.format))
        if reading and multiplying and dtype == "fp32":
            return read_bytes * _byte_s(card, reading), _flop_s(speed, card, dtype, multiplying)
        read_bytes = group.parameters * BYTES_PER_VALUE[dtype]
    reading_s = read_bytes * _byte_s(card, speed.weight_efficiency)
    return reading_s, _flop_s(speed, card, dtype, speed.matmul_efficiency)


def _accelerator_matmul(
    group: Matmuls, kernel: MatmulKernel, speed: SpeedConstants, card: CardType, dtype: str
) -> tuple[Amount, Amount]:
    """The seconds to read the matrices, and for each FLOP, in the kernel that the card has."""
    read_bytes, routed = group.stored_bytes, group.routed_share < 1
    efficiency, slowdown = speed.matmul_efficiency, 1.0
    if group.format not in FLOAT_FORMATS:
        if not kernel.fused:
            read_bytes = group.parameters * BYTES_PER_VALUE[dtype]
        elif kernel.arithmetic != dtype:
            efficiency = speed.matmul_8bit_efficiency
            if group.block_scaled and not routed:  # the experts' kernel is one for all scales
                slowdown = speed.block_fp8_slowdown ** (1 if _lacks_large_tiles(card) else 0.5)
        else:  # it widens the weights as it multiplies them, as Marlin does
            slowdown = speed.unpacking_slowdown
            read_bytes = read_bytes * slowdown
    if routed:
        efficiency = efficiency / speed.expert_slowdown
    flop_s = _flop_s(speed, card, kernel.arithmetic, efficiency) * slowdown
    return read_bytes * _byte_s(card, speed.weight_efficiency), flop_s


class AttentionCost:
    """The time of one rank's attention in one layer."""

    def __init__(
        self, work: AttentionWork, speed: SpeedConstants, card: CardType, dtype: str
    ) -> None:
        self._work, self._sharpness = work, speed.roofline_sharpness
        self._byte_s = _byte_s(card, speed.kv_efficiency)
        flop_s = _flop_s(speed, card, dtype, speed.attention_efficiency)
        self._prefill_flop_s = self._decode_flop_s = flop_s
        if _lacks_flash_attention(card):
            self._prefill_flop_s = self._decode_flop_s = flop_s * speed.fallback_attention_slowdown
        elif work.latent and _lacks_large_tiles(card):
            self._decode_flop_s = flop_s * speed.latent_decode_slowdown
        idle_heads = speed.query_tile_heads
        if _lacks_large_tiles(card):
            idle_heads = max(_MMA_ROWS - work.queries_per_key, 0)
        idle_flops = work.decode_flops_per_pair * idle_heads / work.queries_per_key
        self._padding_key_s = idle_flops * self._decode_flop_s
        moved = work.scanned_values * speed.linear_attention_passes + work.copied_values
        self._moving_token_s = 0.0  # a CPU keeps a chunk's values in its caches
        if card.device != "cpu":
            self._moving_token_s = moved * BYTES_PER_VALUE[dtype] * self._byte_s
            scalar_flops = _scalar_flops(card) * speed.attention_efficiency
            self._moving_token_s += work.scalar_flops_per_token / scalar_flops

    def seconds(self, batch: StepSize) -> Amount:
        work, sharpness = self._work, self._sharpness
        reading_s = work.decode_bytes(batch) * self._byte_s
        padding_s = work.keys_read(batch) * self._padding_key_s
        arithmetic_s = work.decode_flops(batch) * self._decode_flop_s + padding_s
        decode_s = (reading_s**sharpness + arithmetic_s**sharpness) ** (1 / sharpness)
        moving_s = batch.prefill_tokens * self._moving_token_s
        return decode_s + work.prefill_flops(batch) * self._prefill_flop_s + moving_s
