"""The seconds that a stage's cards take for a step, and a fleet's peak rates.

docs/accuracy.md has the formulas.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import inf, log2

from mixfleet.hardware_profiles.engines import EngineProfile, SpeedConstants
from mixfleet.hardware_profiles.fleet import CardType, Fleet, Link
from mixfleet.planner.cost.amounts import Amount, maximum, minimum
from mixfleet.planner.cost.kernels import (
    AttentionCost,
    MatmulCost,
    capped_clock,
    generation_slowdown,
    has_halved_tensor_cores,
)
from mixfleet.planner.cost.memory import ModelShard
from mixfleet.planner.cost.work import (
    PLAIN_LAYER_KERNELS,
    LayerWork,
    StepSize,
    layer_kinds,
    layer_work,
    matmuls,
)
from mixfleet.planner.engines.capabilities import Launches
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.models.architecture import Architecture, Layer
from mixfleet.planner.models.formats import BYTES_PER_VALUE
from mixfleet.planner.plan.placement import Formats, Replica, Shard, Span

_GRAPH_TOKENS = 512  # the largest step that engines capture in a CUDA graph
_HOST_OVERLAP = 4  # the sharpness with which the host's launches hide behind the card's work
_ALL_REDUCE_LAUNCHES = 0.2  # the host's time to issue one, over that for a plain layer
_DECODE_LAUNCH_SHARE = 0.56  # a call's time in a decode, over that with a prompt: vllm-eager's fit
_LEAST_ROOT_BYTES_S = 15.75e9  # narrow slots leave a CPU's own lanes as wide as they were
_UNKNOWN_P2P_COPIES = 0.8  # assumed where nobody has said, since many hosts turn out to lack it


@dataclass(frozen=True)
class _Launching:
    """What launching a layer's kernels costs the card and its host."""

    kernel_ratio: float  # the kernels that the card runs in turn, over those of a plain layer
    host_s: Amount  # in a step that a CUDA graph holds
    ungraphed_s: Amount  # more of that, in one that it does not
    ungraphed_prefill: float = _GRAPH_TOKENS  # the prompt tokens from which all of that applies
    graphed_rows: float = inf

    def ungraphed(self, batch: StepSize) -> Amount:
        """How much of `ungraphed_s` a step takes, from 0 to 1."""
        beyond = batch.tokens > self.graphed_rows
        return minimum(batch.prefill_tokens / self.ungraphed_prefill + beyond, 1)

    @classmethod
    def fitted(
        cls, work: LayerWork, speed: SpeedConstants, card: CardType, all_reduces: int
    ) -> "_Launching":
        """For an engine like those that the constants were fitted to."""
        kernels = launches = work.kernel_ratio
        if card.device != "cpu":
            kernels -= work.hidden_kernel_ratio
            launches += all_reduces * _ALL_REDUCE_LAUNCHES
        return cls(
            kernels, speed.launch_s * launches, speed.prefill_launch_s * work.prefill_kernel_ratio
        )

    @classmethod
    def counted(cls, launches: Launches, speed: SpeedConstants, all_reduces: int) -> "_Launching":
        """For an engine that counts its launches, and makes its all-reduces outside any graph."""
        plain_s = speed.launch_s + speed.prefill_launch_s  # to launch a plain layer eagerly
        reduces = all_reduces * _ALL_REDUCE_LAUNCHES
        kernels = launches.kernels / PLAIN_LAYER_KERNELS
        eager_s = plain_s * (launches.eager / PLAIN_LAYER_KERNELS + reduces)
        if not launches.graphed_rows:
            return cls(kernels, eager_s, 0.0)
        calls = launches.replays / PLAIN_LAYER_KERNELS + reduces
        host_s = speed.launch_s * kernels + plain_s * _DECODE_LAUNCH_SHARE * calls
        ungraphed_s = maximum(eager_s - host_s, 0.0)
        return cls(kernels, host_s, ungraphed_s, launches.graphed_chunk + 1, launches.graphed_rows)


class _LayerCost:
    """The time of one rank's part of one kind of layer."""

    def __init__(
        self, engine: EngineProfile, card: CardType, part: ModelShard, layer: Layer, ranks: int
    ) -> None:
        speed, dtype, work = engine.speed(card), part.formats.dtype, layer_work(part, layer)
        self.projections = MatmulCost(work.projections, engine, card, dtype)
        self.attention = AttentionCost(
            work.attention.under(capabilities_of(engine)), speed, card, dtype
        )
        self.mlp = MatmulCost(work.mlp, engine, card, dtype)
        slowdown = generation_slowdown(speed, card)
        all_reduces, launches = layer.blocks if ranks > 1 else 0, None
        if card.device != "cpu":
            model, matrices = part.architecture, work.matrices
            launches = capabilities_of(engine).launches(card, model, layer, part.shard, matrices)
        if launches:
            self.launching = _Launching.counted(launches, speed, all_reduces)
        else:
            self.launching = _Launching.fitted(work, speed, card, all_reduces)
        # A GeForce card's clock is as high as the newest cards', so its kernels start as quickly.
        pace = 1 / capped_clock(card) if has_halved_tensor_cores(card) else slowdown
        self.overhead_s = speed.layer_overhead_s * self.launching.kernel_ratio * pace
        self.launch_s = self.launching.host_s * slowdown
        self.prefill_launch_s = self.launching.ungraphed_s * slowdown
        moved_bytes = part.activation_bytes_per_token(layer) * speed.activation_passes
        self.activations_token_s = moved_bytes / card.bandwidth_bytes_s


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
        self._blocks = [kind.blocks for kind in self.kinds]
        self._speed = engine.speed(cards[0])
        self._hop_tensors = capabilities_of(engine).hop_tensors
        self._picks_bytes = capabilities_of(engine).hop_pick_bytes * architecture.shared_picks
        self._value_bytes = BYTES_PER_VALUE[formats.dtype]
        parts = [ModelShard(architecture, shard, formats) for shard in shards]
        distinct = {
            (card, *(round(share, 4) for share in part.shares.values())): (card, part)
            for card, part in zip(cards, parts, strict=True)
        }.values()
        self._layers = [
            [_LayerCost(engine, card, part, kind, len(cards)) for card, part in distinct]
            for kind in self.kinds
        ]
        self._launch_s = [reduce(maximum, [r.launch_s for r in ranks]) for ranks in self._layers]
        self._prefill_launch_s = [
            reduce(maximum, [r.prefill_launch_s for r in ranks]) for ranks in self._layers
        ]
        self._heads = [
            MatmulCost(matmuls(part, architecture.head), engine, card, formats.dtype)
            for card, part in distinct
        ]
        self._reduce_s, byte_s = all_reduce_s(self._speed, link, cards)
        self._reduce_token_s = architecture.hidden * self._value_bytes * byte_s
        self._gather_token_s = architecture.vocab / len(cards) * self._value_bytes * byte_s
        self._sampler_token_s = 0.0
        if cards[0].device != "cpu":
            passed_values = capabilities_of(engine).sampler_passes * architecture.vocab
            self._sampler_token_s = passed_values * self._value_bytes / cards[0].bandwidth_bytes_s

    def layer_counts(self, layers: Span) -> list[tuple[int, int]]:
        """(kind, how many) for a range of layers."""
        return list(Counter(self._kind_of[slice(*layers)]).items())

    def layer_s(self, kind: int, batch: StepSize) -> Amount:
        """One layer's time. Each of its all-reduces waits for the slowest rank."""
        tokens = batch.tokens
        attention_s = mlp_s = None
        for rank in self._layers[kind]:
            first_s = rank.projections.seconds(tokens) + rank.attention.seconds(batch)
            second_s = (
                rank.mlp.seconds(tokens) + rank.activations_token_s * tokens + rank.overhead_s
            )
            attention_s = first_s if attention_s is None else maximum(attention_s, first_s)
            mlp_s = second_s if mlp_s is None else maximum(mlp_s, second_s)
        reduces_s = self._blocks[kind] * (self._reduce_s + self._reduce_token_s * tokens)
        card_s = reduces_s + attention_s + mlp_s
        ungraphed = self._layers[kind][0].launching.ungraphed(batch)
        host_s = self._launch_s[kind] + self._prefill_launch_s[kind] * ungraphed
        return (card_s**_HOST_OVERLAP + host_s**_HOST_OVERLAP) ** (1 / _HOST_OVERLAP)

    def fixed_s(self, batch: StepSize, *, last: bool) -> Amount:
        """The time to embed or broadcast a step, and on the last stage for logits and sampling."""
        speed = self._speed
        seconds = speed.step_overhead_s + self._reduce_s + self._reduce_token_s * batch.tokens
        if not last:
            return seconds
        head_s = reduce(maximum, [head.seconds(batch.sampled) for head in self._heads])
        sample_s = self._gather_token_s + self._sampler_token_s + speed.sequence_overhead_s
        return seconds + head_s + self._reduce_s + batch.sampled * sample_s

    def main_cost(self, kind: int, batch: StepSize) -> str:
        """What most of a layer's time goes on."""
        rank, tokens = self._layers[kind][0], batch.tokens
        seconds = {
            "reading weights": rank.projections.reading_s(tokens) + rank.mlp.reading_s(tokens),
            "arithmetic": rank.projections.arithmetic_s(tokens) + rank.mlp.arithmetic_s(tokens),
            "attention": rank.attention.seconds(batch),
            "all-reduce": self._blocks[kind] * (self._reduce_s + self._reduce_token_s * tokens),
        }
        return max(seconds, key=seconds.__getitem__)

    def output_bytes(self, tokens: Amount) -> Amount:
        """The bytes of activations that go to the next stage."""
        model = self.architecture
        tensors = max(model.residual_streams, self._hop_tensors)
        return tokens * (model.hidden * tensors * self._value_bytes + self._picks_bytes)


def all_reduce_s(
    speed: SpeedConstants, link: Link, cards: Sequence[CardType]
) -> tuple[Amount, Amount]:
    """Seconds for any message, and for each of its bytes, of which a card sends 2 (n - 1) / n."""
    ranks = len(cards)
    if ranks == 1:
        return 0.0, 0.0
    bytes_s = link.bandwidth_bytes_s
    wire_s = 1 / bytes_s
    if link.kind == "pcie":  # more senders share the bridges and the sockets' link
        doublings = log2((link.nvlink_islands or ranks) / 2)
        wire_s = wire_s + speed.pcie_contention * doublings / max(bytes_s, _LEAST_ROOT_BYTES_S)
    copies = 0.0 if cards[0].device == "cpu" else _host_copies(link, ranks)
    copying_s = copies * speed.host_copy_s * 1e-9
    # The host copies one chunk while the next is on the wire.
    sent_byte_s = ((wire_s / speed.all_reduce_efficiency) ** 2 + copying_s**2) ** 0.5
    # Over NVLink every card writes to all the others at once. Elsewhere they form a ring, and a
    # copy adds a turn into the host's memory and one out of it.
    turns = log2(ranks) if link.kind == "nvlink" else ranks + 2 * copies
    message_s = speed.all_reduce_overhead_s + turns * link.latency_s
    return message_s, 2 * (ranks - 1) / ranks * sent_byte_s


def _host_copies(link: Link, ranks: int) -> float:
    """How much of the cost of a copy through host memory falls on each byte, from 0 to 1."""
    if link.p2p or link.kind in ("nvlink", "network"):
        return 0.0
    if link.p2p is False:  # the cards of an island share the copying
        return (link.nvlink_islands or ranks) / ranks
    if link.kind == "pcie" and not link.nvlink_islands:
        return _UNKNOWN_P2P_COPIES
    return 0.0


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
