"""How a rank's KV cache is laid out in blocks, and how many of them requests take.

A replica has one pool of blocks. Its layers form groups, each with a block table of its own, and
any block can serve any group. So a block is as large as the group that is fullest on that rank.

`KvLayout` is the native engine's: one group, beside the pools that `SidePools` sizes.
`HybridKvLayout` is that of vLLM's hybrid KV cache manager, which `vllm_kv_groups.py` builds.
Counts of tokens and blocks may be numbers or arrays.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import ceil
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixfleet.planner.models.architecture import Architecture
from mixfleet.planner.plan.placement import PAGE_TOKENS, Replica, Span, Speculation

# What a group keeps of a request: every token, a sliding window, the current chunk, recurrent
# state, or a ring of one block.
Kind = Literal["full", "window", "chunk", "state", "ring"]

# A pool has this much beyond its `kv_tokens`, for the null block of any attention back end.
_LARGEST_KERNEL_BLOCK_TOKENS = 128
_SPARE_STATES = 4  # so that even a replica for one request at a time keeps a few conversations


class PoolLimits(NamedTuple):
    """The limits of a replica that decide what its longest request takes."""

    max_context: int
    step_tokens: Any  # that one step may hold: vLLM's --max-num-batched-tokens
    stages: Any


class Running(NamedTuple):
    """The requests that hold KV at once, in steady state."""

    sequences: Any
    tokens: Any  # of them all, with a shared prefix once
    generated: float  # of each one's tokens, on average


class TransferSize(NamedTuple):
    """The bytes of a KV transfer."""

    token_bytes: float  # for each token of the prompt
    state_bytes: float
    windows: tuple[tuple[int, float], ...]  # the tokens in each, and the bytes of one of them

    def final_bytes(self, prompt_tokens: float) -> float:
        """What can be sent only when the prompt has ended: its last windows, and its state."""
        return self.state_bytes + sum(min(prompt_tokens, n) * each for n, each in self.windows)

    def total_bytes(self, prompt_tokens: float) -> float:
        return prompt_tokens * self.token_bytes + self.final_bytes(prompt_tokens)

    @classmethod
    def on_wire(cls, ranks: Sequence["TransferSize"], link_efficiency: float) -> "TransferSize":
        """The sum over some ranks, grossed up for protocol overhead."""
        return cls(
            sum(rank.token_bytes for rank in ranks) / link_efficiency,
            sum(rank.state_bytes for rank in ranks) / link_efficiency,
            tuple((n, each / link_efficiency) for rank in ranks for n, each in rank.windows),
        )


class SidePools(NamedTuple):
    """The native engine's pools for what does not grow with the context: windows and states.

    Each holds twice what the running requests can need. So it never limits them, and the rest keeps
    what a cached prefix must have beside its pages.
    """

    window: int = 0  # of the model's sliding-window layers, if it has any
    has_state: bool = False
    drafts: int = 0
    idle: int = 0  # further sequences that it has room for: a replica's `idle_sessions`

    @classmethod
    def of_replica(cls, model: Architecture, replica: Replica) -> "SidePools":
        return cls.of(model, replica.speculation)._replace(idle=replica.idle_sessions)

    @classmethod
    def of(cls, model: Architecture, speculation: Speculation | None = None) -> "SidePools":
        caches = [layer.cache_spec() for layer in model.distinct_layers]
        window = max((cache.window or 0 for cache in caches if cache.slides), default=0)
        has_state = any(cache.recent_values for cache in caches)
        return cls(window, has_state, speculation.tokens if speculation else 0)

    def window_pages(
        self, pages: Any, max_sequences: Any, step_tokens: Any, page_tokens: int = PAGE_TOKENS
    ) -> Any:
        """The size of the windows' pool, beside a main pool of so many pages."""
        each = ceil((self.window + self.drafts) / page_tokens) + 2  # both ends may be inside a page
        windows = 2 * (max_sequences + self.idle)
        return np.minimum(pages, windows * each + np.ceil(step_tokens / page_tokens))

    def state_slots(self, max_sequences: Any) -> Any:
        return 2 * (max_sequences + self.idle) + _SPARE_STATES


@dataclass(frozen=True)
class KvGroup:
    """Layers that share a block table."""

    kind: Kind
    block_tokens: int
    # Each layer's index, and its bytes in a block. A draft's layers have the index after the last.
    pages: tuple[tuple[int, float], ...]
    window: int = 0
    draft_tokens: int = 0  # each needs a state of its own, until it is accepted

    def blocks_held(self, tokens: int, prompt_tokens: int) -> int:
        """The blocks of a request that has so many tokens, between two steps."""
        blocks = -(-tokens // self.block_tokens)
        if self.kind == "state":
            # The state at the last block boundary that its answer crossed is kept for reuse.
            crossed = blocks > -(-prompt_tokens // self.block_tokens)
            return self.draft_tokens + (2 if crossed else 1)
        if self.kind == "ring":
            return 1
        return blocks if self.kind == "full" else min(blocks, self._window_blocks)

    def mean_blocks(self, running: Running) -> Any:
        """The blocks of all the running requests, whose lengths fall anywhere in a block."""
        if self.kind == "state":
            crossed = min(running.generated / self.block_tokens, 1)
            return running.sequences * (1 + self.draft_tokens + crossed)
        if self.kind == "ring":
            return running.sequences
        every_token = running.tokens / self.block_tokens + running.sequences / 2
        if self.kind == "full":
            return every_token
        return np.minimum(every_token, running.sequences * self._window_blocks)

    @cached_property
    def _window_blocks(self) -> int:
        if self.kind == "chunk":
            return ceil(self.window / self.block_tokens)
        return ceil((self.window - 1) / self.block_tokens) + 1  # it may start inside a block


@dataclass(frozen=True, kw_only=True)
class KvLayout:
    """The pages of one rank, were it to hold every layer. A stage holds a range of them."""

    groups: tuple[KvGroup, ...]
    layers: int
    block_tokens: int = PAGE_TOKENS
    side: SidePools = field(default_factory=SidePools)
    # Of each layer, and then of a draft's: its bytes in a slot of state, and in a window's page.
    state_bytes: tuple[float, ...] = ()
    window_bytes: tuple[float, ...] = ()

    @property
    def state_block_tokens(self) -> int | None:
        """The tokens between two saved recurrent states, if the pool holds any."""
        return self.block_tokens if any(group.kind == "state" for group in self.groups) else None

    @cached_property
    def _bytes_before(self) -> NDArray[np.float64]:
        """[group, layer]: the bytes of a group's pages before a layer. A draft's come last."""
        before = np.zeros((len(self.groups), self.layers + 2))
        for row, group in zip(before, self.groups, strict=True):
            for layer, page_bytes in group.pages:
                row[layer + 1] += page_bytes
        return before.cumsum(axis=1)

    def block_bytes(self, first: Any, end: Any) -> Any:
        """A block's bytes on a stage with these layers. The last stage holds the draft too."""
        before = self._bytes_before
        return (before[:, end + (end == self.layers)] - before[:, first]).max(axis=0)

    @cached_property
    def layer_block_bytes(self) -> NDArray[np.float64]:
        """[layer]: each layer's part of a block that holds them all, in proportion to its pages.

        With several groups, `block_bytes` of a range may be up to a few pages more than its sum.
        """
        pages = np.diff(self._bytes_before)[:, : self.layers]
        return np.asarray(pages.sum(axis=0) * (pages.sum(axis=1).max() / (pages.sum() or 1)))

    def pool_bytes(self, layers: Span, blocks: Any, max_sequences: Any, step_tokens: Any) -> Any:
        """All the cache of a stage with these layers."""
        first, end = layers
        held = slice(first, end + (end == self.layers))
        side_bytes = self.side_bytes(held, blocks, max_sequences, step_tokens)
        return blocks * self.block_bytes(first, end) + side_bytes

    def side_bytes(self, layers: slice, blocks: Any, max_sequences: Any, step_tokens: Any) -> Any:
        """What some layers take beyond their blocks: their states, less what windows free."""
        slots = self.side.state_slots(max_sequences) + 1  # a graph's padding writes to the last
        side_bytes = slots * sum(self.state_bytes[layers])
        if page_bytes := sum(self.window_bytes[layers]):
            kept = self.side.window_pages(blocks, max_sequences, step_tokens)
            return side_bytes - (blocks - kept) * page_bytes
        return side_bytes

    def transfer_size(self, layers: Span) -> TransferSize:
        """What a KV transfer sends of these layers."""
        state_bytes = float(sum(self.state_bytes[slice(*layers)]))
        window_bytes = sum(self.window_bytes[slice(*layers)]) / PAGE_TOKENS
        token_bytes = -window_bytes
        windows = [(self.side.window, window_bytes)] if window_bytes else []
        for group, before in zip(self.groups, self._bytes_before, strict=True):
            page_bytes = float(before[layers[1]] - before[layers[0]])
            if group.kind == "full":
                token_bytes += page_bytes / group.block_tokens
            elif group.window:
                windows.append((group.window, page_bytes / group.block_tokens))
            else:
                state_bytes += page_bytes
        return TransferSize(token_bytes, state_bytes, tuple(windows))

    def kv_tokens(self, blocks: Any, limits: PoolLimits) -> Any:
        """The size in tokens of a pool of so many blocks."""
        return blocks * self.block_tokens

    def blocks_for(self, kv_tokens: Any, limits: PoolLimits) -> Any:
        """The fewest blocks that make a pool of this size, and that the engine will start with."""
        return np.ceil(np.maximum(kv_tokens, limits.max_context) / self.block_tokens)

    def blocks_to_run(self, running: Running, limits: PoolLimits) -> Any:
        """The pool that these requests need."""
        return running.tokens / self.block_tokens


@dataclass(frozen=True, kw_only=True)
class HybridKvLayout(KvLayout):
    """vLLM's pool, which frees what has left a window, and holds recurrent state in blocks.

    A token then has no one size. As in vLLM's log, the pool's `kv_tokens` is `max_context` times
    the number of requests of that length that it has blocks for.
    """

    on_cpu: bool = False  # it then schedules no step ahead, and takes no state in mid-step
    # Each worker chooses its block size from its own layers, so it must hold one of these.
    sizing_layers: tuple[int, ...]
    alignment_bytes: int = 1  # that a block is a multiple of

    def block_bytes(self, first: Any, end: Any) -> Any:
        return (
            np.ceil(super().block_bytes(first, end) / self.alignment_bytes) * self.alignment_bytes
        )

    def starts_stage(self, first: Any, end: Any) -> Any:
        """Whether vLLM can size the cache of a stage with these layers."""
        return np.searchsorted(self.sizing_layers, end) > np.searchsorted(self.sizing_layers, first)

    def longest_request_blocks(self, limits: PoolLimits) -> Any:
        """The most blocks that one request holds, at the peak of its prefill."""
        return sum(self._peak_blocks(group, limits) for group in self.groups)

    def reserved_blocks(self, limits: PoolLimits) -> Any:
        """The null block, which no request gets, and those that only steps in flight hold."""
        settled = sum(group.blocks_held(limits.max_context, 0) for group in self.groups)
        return 1 + self.longest_request_blocks(limits) - settled

    def _peak_blocks(self, group: KvGroup, limits: PoolLimits) -> Any:
        if group.kind == "ring":
            return 1
        if group.kind == "state":  # the step's, the one before, and a checkpoint of the prompt
            return group.draft_tokens + (2 if self.on_cpu else 3)
        if group.kind == "full":
            return ceil(limits.max_context / group.block_tokens)
        # Blocks leave a window only when the steps that are in flight have finished.
        steps = limits.stages if self.on_cpu else limits.stages + 1
        tokens = group.window + steps * limits.step_tokens
        if group.kind == "chunk":
            return np.ceil(np.minimum(tokens, limits.max_context) / group.block_tokens)
        return np.ceil(np.minimum(tokens - 1, limits.max_context) / group.block_tokens) + 1

    def kv_tokens(self, blocks: Any, limits: PoolLimits) -> Any:
        counted = np.maximum(blocks - self._spare_blocks, 0)
        return counted * limits.max_context // self.longest_request_blocks(limits)

    def blocks_for(self, kv_tokens: Any, limits: PoolLimits) -> Any:
        longest = self.longest_request_blocks(limits)
        counted = np.ceil(kv_tokens * longest / limits.max_context)
        return np.maximum(counted + self._spare_blocks, longest + max(self._spare_blocks, 1))

    @property
    def _spare_blocks(self) -> int:
        return _LARGEST_KERNEL_BLOCK_TOKENS // self.block_tokens

    def blocks_to_run(self, running: Running, limits: PoolLimits) -> Any:
        held = sum(group.mean_blocks(running) for group in self.groups)
        return held + self.reserved_blocks(limits)


@dataclass(frozen=True)
class HybridPool:
    """A planned replica's pool under vLLM, counted in the pages that our scheduler hands out.

    A page stands for the blocks that its tokens take in the layers that keep them longest. So
    prefixes are shared and evicted page by page, and the rest of a request is a surcharge.
    """

    layout: HybridKvLayout
    limits: PoolLimits
    blocks: int

    @cached_property
    def _pages_per_block(self) -> float:
        groups = self.layout.groups
        lasting = [group for group in groups if group.kind == "full"] or groups
        return 1 / sum(PAGE_TOKENS / group.block_tokens for group in lasting)

    @cached_property
    def pages(self) -> int:
        """The pages that running requests can take."""
        return int((self.blocks - self.layout.reserved_blocks(self.limits)) * self._pages_per_block)

    @property
    def has_surcharges(self) -> bool:
        """Whether any request takes more or less than its pages, as none does in a plain model."""
        return [(g.kind, g.block_tokens) for g in self.layout.groups] != [("full", PAGE_TOKENS)]

    def surcharge(self, pages: int, prompt_tokens: int) -> int:
        """The further pages that a request takes. It is negative where all layers have windows."""
        if not pages:
            return 0
        tokens = min(pages * PAGE_TOKENS, self.limits.max_context)
        blocks = sum(group.blocks_held(tokens, prompt_tokens) for group in self.layout.groups)
        return int(blocks * self._pages_per_block) - pages

    def most_sequences(self, context: float, shared: float, generated: float) -> int:
        """How many requests of this mean context fit at once, if `shared` tokens are common."""

        def blocks_needed(count: int) -> float:
            running = Running(count, shared + count * (context - shared), generated)
            return float(self.layout.blocks_to_run(running, self.limits))

        return bisect_right(range(1, self.blocks + 1), float(self.blocks), key=blocks_needed)
