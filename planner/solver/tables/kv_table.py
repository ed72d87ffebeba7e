"""The KV cache that one rank needs at each operating point, in the solver's terms."""

from functools import cached_property
from math import ceil
from typing import Any

import numpy as np

from mixfleet.planner.cost.amounts import FloatArray
from mixfleet.planner.cost.queueing import OperatingPoints, ServingConfig
from mixfleet.planner.engines.kv_layout import HybridKvLayout, KvLayout, PoolLimits, Running
from mixfleet.planner.plan.placement import PAGE_TOKENS


class KvTable:
    """A rank's cache as a sum over its layers, which the solver's quick estimates need.

    That sum is exact for the native engine, and for a model on one stage. In vLLM a stage of a
    pipeline may need more, which `excess_bytes` gives once the stage's layers are known.
    """

    def __init__(
        self,
        layout: KvLayout,
        config: ServingConfig,
        points: OperatingPoints,
        step_tokens: FloatArray,
    ) -> None:
        self.layout, self._config, self._points = layout, config, points
        self._step_tokens = step_tokens
        self.is_hybrid = isinstance(layout, HybridKvLayout)
        self._before = np.append(0, layout.layer_block_bytes.cumsum())
        self._last_block_bytes = layout.block_bytes(0, layout.layers) - self._before[-1]
        self._blocks_by_stages: dict[int, FloatArray] = {}

    def at(self, points: np.ndarray) -> "KvTable":
        """The table for just the points of this mask."""
        return KvTable(self.layout, self._config, self._points[points], self._step_tokens[points])

    def limits(self, point: int, stages: int) -> PoolLimits:
        return PoolLimits(self._config.max_context, self._step_tokens[point], stages)

    def blocks(self, stages: int) -> FloatArray:
        """[point]: the blocks that a replica of so many stages needs."""
        if stages not in self._blocks_by_stages:
            self._blocks_by_stages[stages] = self._blocks(stages)
        return self._blocks_by_stages[stages]

    @cached_property
    def _least_blocks(self) -> FloatArray:
        """[point]: the blocks of the shallowest pipeline that has so many steps in flight."""
        per_stage = self._config.batching_rule.microbatch_per_stage
        return self._blocks(self._points.microbatches if per_stage else 1)

    def _blocks(self, stages: int | FloatArray) -> FloatArray:
        config, points, layout = self._config, self._points, self.layout
        limits = PoolLimits(config.max_context, self._step_tokens, stages)
        if "kv_tokens" in config.limits:
            return np.asarray(layout.blocks_for(points.kv_tokens, limits))
        generated = config.workload.generated_in_flight
        running = Running(points.held_sequences, points.held_tokens, generated)
        longest = ceil(config.max_context / PAGE_TOKENS) * PAGE_TOKENS
        needed = np.ceil(layout.blocks_to_run(running, limits))
        return np.asarray(np.maximum(needed, layout.blocks_for(longest, limits)))

    def layer_bytes(self, layer: int) -> FloatArray:
        """[point]"""
        pool_bytes = self.layout.layer_block_bytes[layer] * self._least_blocks
        return np.asarray(pool_bytes + self._side_bytes(layer))

    @property
    def last_stage_bytes(self) -> FloatArray:
        """[point]: what the last stage holds beyond its layers: a draft's, and any padding."""
        pool_bytes = self._last_block_bytes * self._least_blocks
        return np.asarray(pool_bytes + self._side_bytes(self.layout.layers))

    def _side_bytes(self, layer: int) -> Any:
        limits = self._least_blocks, self._points.max_sequences, self._step_tokens
        return self.layout.side_bytes(slice(layer, layer + 1), *limits)

    def transfer_bytes(self, layer: int) -> float:
        """What a KV transfer sends of one layer, for a mean request."""
        size = self.layout.transfer_size((layer, layer + 1))
        return size.total_bytes(self._config.workload.input_tokens)

    def excess_bytes(self, first: Any, end: Any, stages: int, point: Any) -> Any:
        """What these layers need beyond the sum. Either their ends or `point` may be arrays."""
        if not isinstance(self.layout, HybridKvLayout):
            return 0.0
        summed = self._before[end] - self._before[first]
        summed = summed + np.where(end == self.layout.layers, self._last_block_bytes, 0)
        exact = self.layout.block_bytes(first, end)
        excess = exact * self.blocks(stages)[point] - summed * self._least_blocks[point]
        return np.where(self.layout.starts_stage(first, end), excess, np.inf)
