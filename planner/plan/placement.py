"""A replica as plain data: which card holds which slice of the model, under which limits."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from mixfleet.hardware_profiles.fleet import Role

if TYPE_CHECKING:  # the models package imports this module
    from mixfleet.planner.models.architecture import Architecture

PAGE_TOKENS = 16
NGRAM = "ngram"  # the draft that needs no model
MTP = "mtp"  # the draft that is the model's own multi-token prediction head

Span = tuple[int, int]  # half-open


def length(span: Span) -> int:
    return span[1] - span[0]


def replica_name(model: str | None, number: int) -> str:
    """Such as r0. One of several models has its name in front, as in chat.r0."""
    return f"{model}.r{number}" if model else f"r{number}"


@dataclass(frozen=True, kw_only=True)
class Shard:
    """One rank's part of every layer in its stage.

    It is either whole KV groups, or one KV head with some of that head's queries.
    """

    heads: Span
    kv_heads: Span
    mlp: Span
    vocab: Span  # rows of the embedding on the first stage, and of the head on the last


@dataclass(frozen=True, kw_only=True)
class Formats:
    """The number formats of activations, weights and the KV cache."""

    dtype: str  # of activations, which go to the next stage in it too
    weights: str
    kv: str


@dataclass(frozen=True)
class Memory:
    """How one card's memory is budgeted."""

    usable_bytes: int
    weights_bytes: int
    kv_bytes: int
    workspace_bytes: int
    host_kv_bytes: int = 0  # of its host's memory, and so no part of `used_bytes`

    @property
    def used_bytes(self) -> int:
        return self.weights_bytes + self.kv_bytes + self.workspace_bytes


@dataclass(frozen=True, kw_only=True)
class Rank(Shard):
    """One card of a stage, with its tensor-parallel shard and its memory budget."""

    id: str
    type: str
    memory: Memory


@dataclass(frozen=True, kw_only=True)
class Stage(Formats):
    """One pipeline stage: consecutive layers, split over cards of one host. The first card leads.

    Its formats are the replica's, except where its cards lack them.
    """

    layers: Span
    cards: tuple[Rank, ...]


@dataclass(frozen=True)
class Limits:
    """The limits that a replica's scheduler keeps to."""

    max_sequences: int  # running at once, over all microbatches
    max_batch_tokens: int  # in one step
    max_context: int  # prompt and output of one request
    kv_tokens: int  # a multiple of PAGE_TOKENS
    microbatches: int  # steps in flight


@dataclass(frozen=True)
class Speculation:
    """Speculative decoding: the draft, and how many tokens it proposes in each step."""

    draft: str
    tokens: int
    acceptance: float  # the chance that one more draft token is accepted

    @property
    def uses_draft_model(self) -> bool:
        """Whether the draft is a checkpoint of its own."""
        return self.draft not in (NGRAM, MTP)

    def drafter(
        self, model: "Architecture", draft_model: "Architecture | None"
    ) -> "Architecture | None":
        """The layers that make its drafts: the draft model's, the MTP head's, or none."""
        if self.draft == MTP:
            return replace(model, layers=model.mtp_layers) if model.mtp_layers else None
        return draft_model if self.uses_draft_model else None

    @property
    def tokens_per_step(self) -> float:
        """The mean tokens that a request gains: the accepted drafts, and the target's own."""
        return sum(self.acceptance**count for count in range(self.tokens + 1))


@dataclass(frozen=True, kw_only=True)
class Replica:
    """One whole copy of the model, as a pipeline of stages."""

    name: str
    role: Role = "both"
    share: float  # of the fleet's requests
    hands_off_to: tuple[str, ...] = ()  # the decode replicas that it transfers KV to
    weights: str
    kv: str
    speculation: Speculation | None = None
    limits: Limits
    # The blocks of its pool, where windows and recurrent state are kept as vLLM keeps them. None
    # where every layer is charged for each of `kv_tokens`.
    kv_blocks: int | None = None
    host_kv_tokens: int = 0  # that its prefix cache holds in host memory; a multiple of PAGE_TOKENS
    # Beyond `max_sequences`, how many sessions' windows or states the native engine has room for.
    idle_sessions: int = 0
    stages: tuple[Stage, ...]

    @property
    def ranks(self) -> tuple[Rank, ...]:
        return tuple(rank for stage in self.stages for rank in stage.cards)

    @property
    def hosts(self) -> frozenset[str]:
        return frozenset(stage.cards[0].id.rpartition("/")[0] for stage in self.stages)

    @property
    def uses_draft_model(self) -> bool:
        return self.speculation is not None and self.speculation.uses_draft_model


def cards_of(replica: Replica) -> frozenset[str]:
    return frozenset(rank.id for rank in replica.ranks)


def workers_of(replica: Replica) -> Replica:
    """A replica without its name and routing, and so equal to any with the same workers."""
    return replace(replica, name="", share=0.0, hands_off_to=())
