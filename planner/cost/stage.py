"""The seconds that a stage's cards take for a step, and a fleet's peak rates.

docs/accuracy.md has the formulas.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import inf, log2

from mixfleet.hardware_profiles.engines import EngineProfile, SpeedConstants, quantized_constants
from mixfleet.hardware_profiles.fleet import CardType, Fleet, Link
from mixfleet.planner.cost.amounts import Amount, maximum, minimum
from mixfleet.planner.cost.memory import ModelShard
from mixfleet.planner.cost.work import Matmuls, StepSize, layer_kinds, layer_work, matmuls
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.models.architecture import Architecture, Layer
from mixfleet.planner.models.formats import BYTES_PER_VALUE, FLOAT_FORMATS
from mixfleet.planner.plan.placement import Formats, Replica, Shard, Span

_GRAPH_TOKENS = 512  # the largest step that engines capture in a CUDA graph
_UNPACKING_SLOWDOWN = 1.1  # assumed, where a kernel widens its weights as it multiplies them
_HOPPER = 9.0  # a compute capability
_8BIT_ARITHMETIC = {"fp8": "fp8", "w8a8": "int8"}
_INSTANT_S = 1e-30  # keeps an empty step from dividing by zero
_HOST_OVERLAP = 4  # the sharpness with which the host's launches hide behind the card's work

# Seconds to read all of it, for one token's arithmetic and for its tiles' padding, and the chance
# that a token passes a matrix by.
_Roofline = tuple[Amount, Amount, Amount, float]


class _Matmuls:
    """The time of some matmuls on one card."""

    def __init__(
        self, groups: Sequence[Matmuls], engine: EngineProfile, card: CardType, dtype: str
    ) -> None:
        self._sharpness = engine.speed(card).roofline_sharpness
        self._rooflines = [_roofline(group, engine, card, dtype) for group in groups]

    def seconds(self, tokens: Amount) -> Amount:
        sharpness, total_s = self._sharpness, 0.0
        for reading_s, token_s, padding_s, missed in self._rooflines:
            touched = 1 - missed**tokens
            useful_s, tile_s = token_s * tokens, padding_s * touched
            # Kernels choose smaller tiles for fewer rows, so padding never exceeds the rows.
            arithmetic_s = useful_s + useful_s * tile_s / (useful_s + tile_s + _INSTANT_S)
            overlapped = (reading_s * touched) ** sharpness + arithmetic_s**sharpness
            total_s = total_s + overlapped ** (1 / sharpness)
        return total_s

    def reading_s(self, tokens: float) -> Amount:
        return sum(whole_s * (1 - missed**tokens) for whole_s, _, _, missed in self._rooflines)

    def arithmetic_s(self, tokens: float) -> Amount:
        return sum(token_s * tokens for _, token_s, _, _ in self._rooflines)


def _roofline(group: Matmuls, engine: EngineProfile, card: CardType, dtype: str) -> _Roofline:
    speed, read_bytes = engine.speed(card), group.stored_bytes
    flop_s = _flop_s(speed, card, dtype, speed.matmul_efficiency)
    efficiency = speed.weight_efficiency
    if group.format not in FLOAT_FORMATS:
        reading, multiplying = (getattr(speed, n, 0) for n in quantized_constants(group.format))
        if reading and multiplying and dtype == "fp32":
            efficiency, flop_s = reading, _flop_s(speed, card, dtype, multiplying)
        elif not capabilities_of(engine).has_fused_kernel(card, group.format):
            read_bytes = group.parameters * BYTES_PER_VALUE[dtype]
        elif (narrow := _8BIT_ARITHMETIC.get(group.format)) and card.flops(narrow):
            flop_s = _flop_s(speed, card, narrow, speed.matmul_8bit_efficiency)
        else:
            flop_s, read_bytes = flop_s * _UNPACKING_SLOWDOWN, read_bytes * _UNPACKING_SLOWDOWN
    reading_s = read_bytes / (card.bandwidth_bytes_s * efficiency)
    tile_s = 2 * group.parameters * speed.tile_tokens * flop_s
    return reading_s, group.flops(1) * flop_s, tile_s, 1 - group.routed_share


def _flop_s(speed: SpeedConstants, card: CardType, number_format: str, efficiency: float) -> Amount:
    peak_flops = card.flops(number_format) or 0.0
    halved = number_format not in ("fp32", "int8") and _has_halved_tensor_cores(card)
    chip_flops = 2 * peak_flops if halved else peak_flops
    flop_s = 1 / (chip_flops * efficiency) + speed.power_limit_s * 1e-15
    return maximum(flop_s, 1 / peak_flops) if halved else flop_s


def _has_halved_tensor_cores(card: CardType) -> bool:
    """Whether, as on GeForce, the chip could feed twice its rate, so kernels reach its peak."""
    # Integers are not halved, so they run at four times the 16-bit rate and not the usual two.
    return card.device == "cuda" and (card.int8_flops or 0) > 3 * (card.fp16_flops or inf)


def _slowdown(speed: SpeedConstants, card: CardType) -> Amount:
    older = card.device != "cpu" and (card.compute_capability or 0) < _HOPPER
    return speed.older_card_slowdown if older else 1.0


class _LayerCost:
    """The time of one rank's part of one kind of layer."""

    def __init__(
        self, engine: EngineProfile, card: CardType, part: ModelShard, layer: Layer
    ) -> None:
        speed, dtype, work = engine.speed(card), part.formats.dtype, layer_work(part, layer)
        self.projections = _Matmuls(work.projections, engine, card, dtype)
        self.mlp = _Matmuls(work.mlp, engine, card, dtype)
        kernels = work.kernel_ratio * _slowdown(speed, card)
        self.overhead_s = speed.layer_overhead_s * kernels
        self.launch_s = speed.launch_s * kernels
        self.prefill_launch_s = speed.prefill_launch_s * kernels
        moved_bytes = part.activation_bytes_per_token(layer) * speed.activation_passes
        self.activations_token_s = moved_bytes / card.bandwidth_bytes_s
        self._attention = attention = work.attention
        self._sharpness = speed.roofline_sharpness
        self._flop_s = _flop_s(speed, card, dtype, speed.attention_efficiency)
        self._byte_s = 1 / (card.bandwidth_bytes_s * speed.kv_efficiency)
        idle_share = speed.query_tile_heads / attention.queries_per_key
        self._padding_key_s = attention.decode_flops_per_pair * idle_share * self._flop_s

    def attention_s(self, batch: StepSize) -> Amount:
        work, sharpness = self._attention, self._sharpness
        reading_s = work.decode_bytes(batch) * self._byte_s
        padding_s = work.keys_read(batch) * self._padding_key_s
        arithmetic_s = work.decode_flops(batch) * self._flop_s + padding_s
        decode_s = (reading_s**sharpness + arithmetic_s**sharpness) ** (1 / sharpness)
        return decode_s + work.prefill_flops(batch) * self._flop_s


class StageCost:
    """A stage's time for a step: `fixed_s`, plus `layer_s` for each layer.

    The solver relies on that sum. Layers are named by `kind`, an index into `kinds`.
    """

    def __init__(
        self,
        architecture: Architecture,
        engine: EngineProfile,
        cards: Sequence[CardType],
        shards: Sequence[Shard],
        formats: Formats,
        link: Link,
    ) -> None:
        self.architecture = architecture
        self.kinds, self._kind_of = layer_kinds(architecture)
        self._speed = engine.speed(cards[0])
        self._value_bytes = BYTES_PER_VALUE[formats.dtype]
        parts = [ModelShard(architecture, shard, formats) for shard in shards]
        distinct = {
            (card, *(round(share, 4) for share in part.shares.values())): (card, part)
            for card, part in zip(cards, parts, strict=True)
        }.values()
        self._layers = [
            [_LayerCost(engine, card, part, kind) for card, part in distinct] for kind in self.kinds
        ]
        self._launch_s = [reduce(maximum, [r.launch_s for r in ranks]) for ranks in self._layers]
        self._prefill_launch_s = [
            reduce(maximum, [r.prefill_launch_s for r in ranks]) for ranks in self._layers
        ]
        self._heads = [
            _Matmuls(matmuls(part, architecture.head), engine, card, formats.dtype)
            for card, part in distinct
        ]
        self._reduce_s, byte_s = _all_reduce(self._speed, link, len(cards))
        self._reduce_token_s = architecture.hidden * self._value_bytes * byte_s
        self._gather_token_s = architecture.vocab / len(cards) * self._value_bytes * byte_s

    def layer_counts(self, layers: Span) -> list[tuple[int, int]]:
        """(kind, how many) for a range of layers."""
        return list(Counter(self._kind_of[slice(*layers)]).items())

    def layer_s(self, kind: int, batch: StepSize) -> Amount:
        """One layer's time. Each of its all-reduces waits for the slowest rank."""
        tokens = batch.tokens
        attention_s = mlp_s = None
        for rank in self._layers[kind]:
            first_s = rank.projections.seconds(tokens) + rank.attention_s(batch)
            second_s = (
                rank.mlp.seconds(tokens) + rank.activations_token_s * tokens + rank.overhead_s
            )
            attention_s = first_s if attention_s is None else maximum(attention_s, first_s)
            mlp_s = second_s if mlp_s is None else maximum(mlp_s, second_s)
        reduces_s = self.kinds[kind].blocks * (self._reduce_s + self._reduce_token_s * tokens)
        card_s = reduces_s + attention_s + mlp_s
        ungraphed = minimum(batch.prefill_tokens / _GRAPH_TOKENS, 1)
        host_s = self._launch_s[kind] + self._prefill_launch_s[kind] * ungraphed
        return (card_s**_HOST_OVERLAP + host_s**_HOST_OVERLAP) ** (1 / _HOST_OVERLAP)

    def fixed_s(self, batch: StepSize, *, last: bool) -> Amount:
        """The time to embed or broadcast a step, and on the last stage for logits and sampling."""
        speed = self._speed
        seconds = speed.step_overhead_s + self._reduce_s + self._reduce_token_s * batch.tokens
        if not last:
            return seconds
        head_s = reduce(maximum, [head.seconds(batch.sampled) for head in self._heads])
        sample_s = self._gather_token_s + speed.sequence_overhead_s
        return seconds + head_s + self._reduce_s + batch.sampled * sample_s

    def main_cost(self, kind: int, batch: StepSize) -> str:
        """What most of a layer's time goes on."""
        rank, tokens = self._layers[kind][0], batch.tokens
        seconds = {
            "reading weights": rank.projections.reading_s(tokens) + rank.mlp.reading_s(tokens),
            "arithmetic": rank.projections.arithmetic_s(tokens) + rank.mlp.arithmetic_s(tokens),
            "attention": rank.attention_s(batch),
            "all-reduce": self.kinds[kind].blocks
            * (self._reduce_s + self._reduce_token_s * tokens),
        }
        return max(seconds, key=seconds.__getitem__)

    def output_bytes(self, tokens: Amount) -> Amount:
        """The bytes of activations that go to the next stage."""
        model = self.architecture
        return tokens * model.hidden * model.residual_streams * self._value_bytes


def _all_reduce(speed: SpeedConstants, link: Link, cards: int) -> tuple[Amount, Amount]:
    """Seconds for any message, and for each of its bytes, of which a card sends 2 (n - 1) / n."""
    if cards == 1:
        return 0.0, 0.0
    byte_s = 2 * (cards - 1) / cards / (link.bandwidth_bytes_s * speed.all_reduce_efficiency)
    if link.kind == "pcie":  # more cards share the bridges and the sockets' link
        byte_s = byte_s * (1 + speed.pcie_contention * log2(cards / 2))
    # Over NVLink every card writes to all the others at once. Elsewhere they form a ring.
    turns = log2(cards) if link.kind == "nvlink" else cards
    return speed.all_reduce_overhead_s + turns * link.latency_s, byte_s


@dataclass(frozen=True)
class Peaks:
    """The peak rates of a fleet's cards, idle ones included: the denominators of MFU and MBU."""

    cards: int
    flops: float
    bandwidth_bytes_s: float


def peaks_of(fleet: Fleet, replicas: Sequence[Replica]) -> Peaks:
    stages = (stage for replica in replicas for stage in replica.stages)
    dtypes = {rank.id: stage.dtype for stage in stages for rank in stage.cards}
    cards = fleet.cards.values()
    return Peaks(
        cards=len(cards),
        flops=sum(_peak_flops(card.type, dtypes.get(card.id, "fp32")) for card in cards),
        bandwidth_bytes_s=sum(card.type.bandwidth_bytes_s for card in cards),
    )


def _peak_flops(card: CardType, dtype: str) -> float:
    """A GPU's 16-bit rate. A CPU is slower in 16 bits than in 32, so it has that of `dtype`."""
    own = card.flops(dtype) if card.device == "cpu" else None
    return own or card.bf16_flops or card.fp16_flops or card.fp32_flops or 0.0
