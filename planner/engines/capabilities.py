"""The questions that planning, serving and exporting ask about an engine.

An engine's profile (a YAML file) holds its numbers, and its subclass of `EngineCapabilities` holds
its rules. A `*_refusal` method returns the reason against something as a clause, or None.

`plan_refusal` judges a finished plan, for `serve` and `export`. The solver asks the same rules of
each stage and pipeline that it tries, in `StageCostTable.refusal`, so a new kind goes in both.
"""

from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from math import inf
from typing import TYPE_CHECKING, Any, ClassVar

from mixfleet.hardware_profiles.fleet import CardType, Fleet
from mixfleet.planner.engines.batching import NATIVE_BATCHING, BatchingRule
from mixfleet.planner.engines.kv_layout import HybridPool, PoolLimits
from mixfleet.planner.engines.vllm_kv_groups import hybrid_layout
from mixfleet.planner.models.architecture import Architecture, Layer, Model, QuantScheme
from mixfleet.planner.models.sharding import divides_evenly, max_ranks
from mixfleet.planner.plan.placement import MTP, NGRAM, Formats, Limits, Replica, Shard, Speculation

if TYPE_CHECKING:  # the GPU checks import this module where there is no YAML reader
    from mixfleet.hardware_profiles.engines import Batching, EngineProfile
    from mixfleet.planner.plan.schema import Plan


@dataclass(frozen=True)
class TransferEnd:
    """What an engine's rules need to know of a replica that sends or receives KV."""

    formats: Formats  # of the first stage
    tp: int
    stages: int
    cards: frozenset[CardType]
    draft: str | None = None  # of its speculation, if that has a KV cache

    @classmethod
    def of(cls, fleet: Fleet, replica: Replica) -> "TransferEnd":
        first, speculation = replica.stages[0], replica.speculation
        return cls(
            Formats(dtype=first.dtype, weights=first.weights, kv=first.kv),
            tp=len(first.cards),
            stages=len(replica.stages),
            cards=frozenset(fleet.cards[rank.id].type for rank in replica.ranks),
            draft=speculation.draft if speculation and speculation.draft != NGRAM else None,
        )


@dataclass(frozen=True, kw_only=True)
class MatrixKind:
    """What decides which kernel multiplies a matrix."""

    format: str
    scheme: QuantScheme | None = None  # if it is held as it was published
    arithmetic: str | None = None  # the narrow format that it is meant to be multiplied in
    block_scaled: bool = False  # FP8 whose scales change along a row
    fusable: bool = True  # or else every engine dequantizes it in memory first
    routed: bool = False  # one of many experts


@dataclass(frozen=True)
class MatmulKernel:
    arithmetic: str  # the number format that it multiplies in
    fused: bool  # it reads quantized weights as they are stored
    scalar_rows: float = 0  # so many of a step's rows are multiplied without tensor cores


@dataclass(frozen=True)
class Launches:
    """The kernels that a rank launches for one layer, and the calls that its host makes."""

    kernels: int  # in a step of decodes
    replays: int  # of pieces of a CUDA graph, in such a step
    eager: int  # in a step that no graph holds, where the host launches each
    graphed_rows: int  # the most in a step that a graph holds
    graphed_chunk: int  # the most tokens that one request may bring to such a step


class EngineCapabilities:
    """What one engine can run. This base refuses no card or format, and serves nothing."""

    title: ClassVar[str] = "chosen"  # in messages, as in "With the vLLM engine"
    # Whether it can prepare a step while the one before runs. Where an engine always does so, its
    # fitted constants already include the gain, and this stays False.
    runs_ahead: ClassVar[bool] = False
    batching_rule: ClassVar[BatchingRule] = NATIVE_BATCHING  # `batching_rule_of` adds the details
    hop_tensors: ClassVar[int] = 1  # of the hidden size, that a stage sends on for each token
    hop_pick_bytes: ClassVar[int] = 0  # for each pick of an indexer, if those can cross a cut
    # Whether prompts attend in the latent's own space, as decodes do, and not in expanded heads.
    absorbs_latent_prefill: ClassVar[bool] = False
    # Whether linear attention takes a prompt's tokens in turn, and not in chunks on tensor cores.
    scans_token_by_token: ClassVar[bool] = False
    cpu_widens_bf16: ClassVar[bool] = False  # in registers, so that activations stay in float32
    loads_whole_checkpoint: ClassVar[bool] = True  # on each host, whichever layers it keeps
    runs_mtp_head: ClassVar[bool] = False
    shards_draft_model: ClassVar[bool] = True  # or else the card that samples holds all of it
    kv_transfer_library: ClassVar[str | None] = None  # that must be installed beside it
    max_temperature: ClassVar[float] = inf
    max_logprobs: ClassVar[float] = inf
    max_grammar_items: ClassVar[int] = 2000  # at one place, in llguidance's parser: its default
    resumes_grammars: ClassVar[bool] = False  # from the middle of an answer, on another replica
    # Whether every rank gets as much host memory for KV as the first, and so may need no more.
    first_stage_sizes_host_tier: ClassVar[bool] = False
    # Over each sampled row of logits on an accelerator, beyond what its fitted constants include.
    sampler_passes: ClassVar[float] = 0

    def __init__(self, profile: "EngineProfile") -> None:
        self.profile = profile

    @property
    def uniform_layout(self) -> bool:
        """Whether a replica needs one TP degree for all its stages, and equal shards."""
        return self.profile.layout == "uniform"

    @property
    def batching(self) -> "Batching":
        """How it forms batches when it is given no plan."""
        return self.profile.batching

    def batching_rule_of(self, replica: Replica, fleet: Fleet) -> BatchingRule:
        """How it forms this replica's steps."""
        return self.batching_rule

    def input_slots(
        self, max_batch_tokens: Any, max_sequences: Any, speculation: Speculation | None
    ) -> Any:
        """The tokens that it sizes a step's buffers for. The limits may be numbers or arrays."""
        return max_batch_tokens

    def pool_limits(
        self, limits: Limits, stages: int, speculation: Speculation | None = None
    ) -> PoolLimits:
        step_tokens = self.input_slots(limits.max_batch_tokens, limits.max_sequences, speculation)
        return PoolLimits(limits.max_context, int(step_tokens), stages)

    def hybrid_pool(
        self, replica: Replica, fleet: Fleet, model: Architecture, draft: Architecture | None = None
    ) -> HybridPool | None:
        """The replica's KV pool, or None if it was planned in pages that keep every token."""
        if not replica.kv_blocks:
            return None
        stage, speculation = replica.stages[0], replica.speculation
        layout = hybrid_layout(
            model,
            stage,
            tp=len(stage.cards),
            card=fleet.cards[stage.cards[0].id].type,
            drafter=speculation.drafter(model, draft) if speculation else None,
            draft_tokens=speculation.tokens if speculation else 0,
        )
        limits = self.pool_limits(replica.limits, len(replica.stages), speculation)
        return HybridPool(layout, limits, replica.kv_blocks)

    def has_fused_kernel(self, card: CardType, weights: str) -> bool:
        """Whether it multiplies by quantized weights without first dequantizing them in memory."""
        needed = self.profile.fused_weights.get(weights)
        if needed is None or card.device == "cpu":
            return False
        return (card.compute_capability or needed) >= needed

    def has_narrow_kernel(self, card: CardType, arithmetic: str, *, block_scaled: bool) -> bool:
        """Whether it multiplies a dense matrix in fp8, int8, mxfp8 or fp4, where the card can."""
        return True

    def matmul_kernel(self, card: CardType, dtype: str, matrix: MatrixKind) -> MatmulKernel:
        """The kernel for such a matrix on an accelerator, with activations in `dtype`."""
        fused = matrix.fusable and self.has_fused_kernel(card, matrix.format)
        if not fused or not (narrow := matrix.arithmetic):
            return MatmulKernel(dtype, fused)
        if not (
            matrix.routed or self.has_narrow_kernel(card, narrow, block_scaled=matrix.block_scaled)
        ):
            return MatmulKernel(dtype, fused)
        if narrow == "mxfp8":  # the cards with FP4 are those that apply its scales
            return MatmulKernel("fp8" if card.fp4_flops else dtype, fused)
        return MatmulKernel(narrow if card.flops(narrow) else dtype, fused)

    def launches(
        self,
        card: CardType,
        model: Architecture,
        layer: Layer,
        shard: Shard,
        matrices: Mapping[str, MatrixKind],
    ) -> Launches | None:
        """A layer's launches on an accelerator, or None if the fitted constants stand for them.

        `matrices` has the kind of most of the weights in each block: attention, mlp and experts.
        """
        return None

    def allows_pipeline(self, role: str) -> bool:
        """Whether a replica of this role may have several stages.

        An engine of uniform layouts is taken to receive KV only without a pipeline, as vLLM does.
        """
        return not (self.uniform_layout and role == "decode")

    def architecture_refusal(self, model: Architecture) -> str | None:
        return None

    def model_refusal(self, model: Model, draft: Model | None) -> str | None:
        if self.profile.server == "none":
            return (
                f"the profile {self.profile.name} is for predictions only, as its 'server' is "
                "none. Give --engine native or vllm"
            )
        if draft and draft.architecture.vocab != model.architecture.vocab:
            return f"the draft model {draft.source} has another vocabulary"
        return None

    def attention_backend(
        self, model: Architecture, formats: Formats, card: CardType, tp: int = 1
    ) -> str | None:
        """The name of the attention back end that it chooses, if it has several to choose from."""
        return None

    def formats_refusal(self, model: Architecture, formats: Formats, card: CardType) -> str | None:
        """Why this card cannot run the model in these formats: every rule about a single card."""
        return next(filter(None, self._formats_refusals(model, formats, card)), None)

    def _formats_refusals(
        self, model: Architecture, formats: Formats, card: CardType
    ) -> Iterator[str | None]:
        yield self.card_refusal(card)
        yield self.attention_refusal(model, card)
        yield self.dtype_refusal(model, formats, card)
        yield self.weights_refusal(model, formats, card)
        yield self.kv_refusal(model, formats, card)

    def card_refusal(self, card: CardType) -> str | None:
        return None

    def attention_refusal(self, model: Architecture, card: CardType) -> str | None:
        """Why this card cannot run the model's kind of attention, whatever the formats."""
        return None

    def dtype_refusal(self, model: Architecture, formats: Formats, card: CardType) -> str | None:
        return None

    def weights_refusal(self, model: Architecture, formats: Formats, card: CardType) -> str | None:
        return None

    def kv_refusal(self, model: Architecture, formats: Formats, card: CardType) -> str | None:
        return None

    def tp_refusal(self, model: Architecture, degree: int) -> str | None:
        """Why a stage cannot divide the model's layers among so many cards."""
        group = model.quantization_group
        if not self.uniform_layout:
            if degree <= max_ranks(model):
                return None
            return f"the model's layers can be cut in at most {max_ranks(model)}, not in {degree}"
        if divides_evenly(model, degree):
            return None
        if model.heads % degree:
            return f"its {model.heads} attention heads do not divide by {degree}"
        if max(model.kv_heads, degree) % min(model.kv_heads, degree):
            return f"its {model.kv_heads} KV heads do not divide among {degree} cards"
        if model.mlp_width % (degree * group) == 0:
            return (
                f"some of its layers have heads, or groups of them, that do not divide by {degree}"
            )
        if group == 1:
            return f"its MLP's width of {model.mlp_width:,} does not divide by {degree}"
        return (
            f"its MLP's {model.mlp_width:,} columns are quantized in groups of {group}, "
            f"and {model.mlp_width / group:g} groups do not divide by {degree}"
        )

    def pipeline_refusal(self, model: Architecture) -> str | None:
        """Why the model cannot have more than one stage."""
        return None

    def cut_refusal(self, model: Architecture, layer: int) -> str | None:
        """Why no stage may begin at this layer, which is not the first."""
        return None

    def stage_refusal(self, cards: Collection[CardType]) -> str | None:
        """Why these cards cannot be the tensor-parallel ranks of one stage."""
        return None

    def mixing_refusal(
        self, model: Architecture, formats: Formats, cards: Collection[CardType]
    ) -> str | None:
        """Why these cards, each of which runs these formats, cannot share a replica."""
        return None

    def speculation_refusal(self, model: Architecture, draft: str) -> str | None:
        """Why it cannot speculate for this model with this draft: ngram, mtp or a model's name."""
        if draft == MTP and not self.runs_mtp_head:
            return f"the {self.title} engine cannot draft with a model's MTP head"
        return None

    def draft_refusal(self, draft: Model, tp: int) -> str | None:
        return None

    def layout_refusal(self, plan: "Plan", replica: Replica) -> str | None:
        return None

    def kv_offload_refusal(self, card: CardType) -> str | None:
        """Why this card's cached prefixes cannot be kept in host memory."""
        return f"mixfleet does not know how the {self.profile.name} engine offloads KV"

    def host_tier_refusal(self, replica: Replica, fleet: Fleet) -> str | None:
        """Why this replica cannot keep cached prefixes in host memory."""
        first, *others = replica.ranks
        if self.first_stage_sizes_host_tier and any(
            rank.memory.kv_bytes > first.memory.kv_bytes for rank in others
        ):
            return f"{self.title} offloads KV only if no stage caches more than the first"
        reasons = (self.kv_offload_refusal(fleet.cards[rank.id].type) for rank in replica.ranks)
        return next(filter(None, reasons), None)

    def kv_transfer_refusal(
        self, model: Architecture, source: TransferEnd, target: TransferEnd
    ) -> str | None:
        return None

    def plan_refusal(self, plan: "Plan") -> str | None:
        """The first reason why the engine could not run this plan, whoever started it."""
        return next(self.plan_refusals(plan), None)

    def plan_refusals(self, plan: "Plan") -> Iterator[str]:
        return filter(None, self._plan_refusals(plan))

    def _plan_refusals(self, plan: "Plan") -> Iterator[str | None]:
        drafting = any(replica.uses_draft_model for replica in plan.replicas)
        if drafting and not plan.draft_model:
            yield "it speculates with a model that it does not describe"
        yield self.model_refusal(plan.model, plan.draft_model if drafting else None)
        accepted = set()  # a large fleet repeats a few replicas thousands of times
        for replica in plan.replicas:
            reasons = [self.layout_refusal(plan, replica)]
            if replica.host_kv_tokens:
                reasons.append(self.host_tier_refusal(replica, plan.fleet))
            if (build := _build_of(plan.fleet, replica)) not in accepted:
                reasons[:0] = own = list(filter(None, self._replica_refusals(plan, replica)))
                if not own:
                    accepted.add(build)
            yield from (f"in replica {replica.name}, {each}" for each in reasons if each)
        model = plan.model.architecture
        split = (each for each in plan.replicas if each.role != "both")
        ends = {each.name: TransferEnd.of(plan.fleet, each) for each in split}
        transfer_refusal = cache(partial(self.kv_transfer_refusal, model))
        for source in plan.replicas:
            for target in source.hands_off_to:
                if reason := transfer_refusal(ends[source.name], ends[target]):
                    yield (
                        f"{source.name} hands off to {target}, but {reason}. "
                        "Plan with --disaggregate never"
                    )

    def _replica_refusals(self, plan: "Plan", replica: Replica) -> Iterator[str | None]:
        model, cards = plan.model.architecture, plan.fleet.cards
        for stage in replica.stages:
            for rank in stage.cards:
                yield from self._formats_refusals(model, stage, cards[rank.id].type)
            yield self.stage_refusal([cards[rank.id].type for rank in stage.cards])
        for stage in replica.stages[1:]:
            yield self.cut_refusal(model, stage.layers[0])
        yield self.tp_refusal(model, max(len(stage.cards) for stage in replica.stages))
        if len(replica.stages) > 1:
            yield self.pipeline_refusal(model)
        types = dict.fromkeys(cards[rank.id].type for rank in replica.ranks)
        yield self.mixing_refusal(model, replica.stages[0], types)
        if replica.speculation:
            yield self.speculation_refusal(model, replica.speculation.draft)
        if plan.draft_model and replica.uses_draft_model:
            yield self.draft_refusal(plan.draft_model, len(replica.stages[0].cards))


def _build_of(fleet: Fleet, replica: Replica) -> Hashable:
    """What `_replica_refusals` reads of a replica: everything but where its cards are."""
    return replica.speculation, *(
        (s.layers, s.dtype, s.weights, s.kv, *(fleet.cards[rank.id].type for rank in s.cards))
        for s in replica.stages
    )
