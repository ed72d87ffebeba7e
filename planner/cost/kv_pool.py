"""The KV pool of a rank or of a replica, under the engine that will run it."""

from mixfleet.hardware_profiles.engines import EngineProfile
from mixfleet.hardware_profiles.fleet import CardType
from mixfleet.planner.cost.memory import ModelShard
from mixfleet.planner.engines.kv_layout import KvGroup, KvLayout
from mixfleet.planner.engines.vllm_kv_groups import hybrid_layout
from mixfleet.planner.plan.placement import PAGE_TOKENS, Speculation


def kv_layout(
    engine: EngineProfile,
    part: ModelShard,
    card: CardType | None = None,
    speculation: Speculation | None = None,
    draft: ModelShard | None = None,
) -> KvLayout:
    """The layout on a rank that holds `part`, and `draft` too if its stage is the last."""
    if not engine.memory.pads_layer_groups:
        return paged_layout(part, draft)
    return hybrid_layout(
        part.architecture,
        part.formats,
        tp=round(1 / part.shares["heads"]),
        card=card,
        drafter=draft.architecture if draft else None,
        draft_tokens=speculation.tokens if speculation else 0,
    )


def paged_layout(part: ModelShard, draft: ModelShard | None = None) -> KvLayout:
    """The layout in which a page holds its tokens for every layer, even past a window."""
    layers = part.architecture.layers
    kinds = {id(layer): layer for layer in part.architecture.distinct_layers}
    token_bytes = {key: part.kv_bytes_per_token(layer) for key, layer in kinds.items()}
    state_bytes = {key: part.state_bytes_per_sequence(layer) for key, layer in kinds.items()}
    pages = [(index, PAGE_TOKENS * token_bytes[id(layer)]) for index, layer in enumerate(layers)]
    if draft:
        draft_bytes = sum(map(draft.kv_bytes_per_token, draft.architecture.layers))
        pages.append((len(layers), PAGE_TOKENS * draft_bytes))
    return KvLayout(
        groups=(KvGroup("full", PAGE_TOKENS, tuple(pages)),),
        layers=len(layers),
        state_bytes=tuple(state_bytes[id(layer)] for layer in layers),
    )
