"""The KV pool of a rank or of a replica, under the engine that will run it."""

import numpy as np

from mixfleet.hardware_profiles.engines import EngineProfile
from mixfleet.hardware_profiles.fleet import CardType
from mixfleet.planner.cost.memory import ModelShard
from mixfleet.planner.engines.kv_layout import KvGroup, KvLayout, SidePools
from mixfleet.planner.engines.vllm_kv_groups import hybrid_layout
from mixfleet.planner.models.architecture import Layer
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
        return paged_layout(part, speculation, draft)
    return hybrid_layout(
        part.architecture,
        part.formats,
        tp=round(1 / part.shares["heads"]),
        card=card,
        drafter=draft.architecture if draft else None,
        draft_tokens=speculation.tokens if speculation else 0,
    )


def paged_layout(
    part: ModelShard, speculation: Speculation | None = None, draft: ModelShard | None = None
) -> KvLayout:
    """The native engine's layout. A draft's layers keep every token, even past a window."""
    model = part.architecture
    side = SidePools.of(model, speculation)

    def sizes(holder: ModelShard, layer: Layer) -> tuple[float, float, float]:
        """A layer's bytes in a page, in a slot of state, and in a window's page."""
        cache, page_bytes = layer.cache_spec(), PAGE_TOKENS * holder.kv_bytes_per_token(layer)
        share = holder.shares["key_heads"]
        state_bytes = cache.state_slot_bytes(holder.formats.dtype, side.drafts, share)
        return page_bytes, state_bytes, page_bytes if cache.slides and holder is part else 0.0

    by_kind = {id(layer): sizes(part, layer) for layer in model.distinct_layers}
    rows = [by_kind[id(layer)] for layer in model.layers]
    if draft:
        rows.append(tuple(np.sum([sizes(draft, each) for each in draft.architecture.layers], 0)))
    page_bytes, state_bytes, window_bytes = zip(*rows, strict=True)
    return KvLayout(
        groups=(KvGroup("full", PAGE_TOKENS, tuple(enumerate(page_bytes))),),
        layers=len(model.layers),
        side=side,
        state_bytes=state_bytes,
        window_bytes=window_bytes,
    )
