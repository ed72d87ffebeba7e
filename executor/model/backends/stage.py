"""Brings together a stage's kinds of attention, each with the back end for its pool."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from mixfleet.executor.model.backends.base import Operations
from mixfleet.executor.model.backends.torch.attention import Attend
from mixfleet.executor.model.backends.torch.linear_attention import Recur
from mixfleet.executor.model.backends.torch.ring import Ring
from mixfleet.executor.model.backends.torch.sparse_attention import KeyPooling, PoolKeys
from mixfleet.executor.model.batch import ForwardBatch, Ints
from mixfleet.executor.model.kv_cache import RankCache
from mixfleet.executor.model.pools import PoolName
from mixfleet.planner.models.architecture import Architecture, LatentAttention, LinearAttention


class Backend(Protocol):
    def prepare(self, batch: ForwardBatch) -> Any:
        """Do once for a step what its layers have in common."""


@runtime_checkable
class Replayable(Protocol):
    """A back end that can take a step from buffers of fixed size, as a graph needs."""

    def lay_out(self, batch: ForwardBatch, rows: int) -> list[Ints] | None:
        """Flat arrays whose sizes depend on `rows` alone, or None if the batch does not fit."""

    def bind(self, pages: Tensor, *arrays: Tensor) -> Any:
        """Make a step that reads those arrays, and the page tables, when it runs."""


@dataclass(frozen=True)
class AttentionStep:
    """What each of a stage's back ends has prepared for one step."""

    cache: RankCache
    by_pool: Mapping[PoolName, Any]

    def paged(self, layer: int) -> tuple[Attend, int]:
        """The attention of a layer that caches tokens, and the layer's index in its pool."""
        windows = self.cache.parts.get("window")
        name: PoolName = "window" if windows and layer in windows.layers else "kv"
        return self.by_pool[name], self.cache.parts[name].index_of(layer)

    @property
    def recur(self) -> Recur:
        return self.by_pool["recurrence"]  # type: ignore[no-any-return]

    @property
    def pool_keys(self) -> PoolKeys:
        return self.by_pool["unpooled"]  # type: ignore[no-any-return]


class StageAttention:
    def __init__(
        self, model: Architecture, cache: RankCache, heads: int, operations: Operations
    ) -> None:
        self.cache = cache
        self.backends = dict(_backends(model, cache, heads, operations))
        self._array_counts: dict[PoolName, int] = {}

    @property
    def replayable(self) -> bool:
        return all(isinstance(backend, Replayable) for backend in self.backends.values())

    def prepare(self, batch: ForwardBatch) -> AttentionStep:
        return self._step(lambda name, backend: backend.prepare(_seen_by(name, batch)))

    def lay_out(self, batch: ForwardBatch, rows: int) -> list[Ints] | None:
        arrays = []
        for name, backend in self.backends.items():
            assert isinstance(backend, Replayable)
            if (own := backend.lay_out(_seen_by(name, batch), rows)) is None:
                return None
            self._array_counts[name] = len(own)
            arrays += own
        return arrays

    def bind(self, pages: Tensor, *arrays: Tensor) -> AttentionStep:
        left, counts = iter(arrays), self._array_counts
        return self._step(lambda name, backend: backend.bind(pages, *islice(left, counts[name])))

    def _step(self, make: Callable[[PoolName, Any], Any]) -> AttentionStep:
        steps = {name: make(name, backend) for name, backend in self.backends.items()}
        return AttentionStep(self.cache, steps)


def _seen_by(name: PoolName, batch: ForwardBatch) -> ForwardBatch:
    return batch.in_windows if name == "window" else batch


def _backends(
    model: Architecture, cache: RankCache, heads: int, operations: Operations
) -> Iterator[tuple[PoolName, Backend]]:
    def ring(name: PoolName) -> Ring:
        return Ring(cache.parts[name], cache.pools[name].page_slots, cache.pools[name].reach)

    for name, part in cache.parts.items():
        shapes = [model.layers[layer].attention for layer in part.layers]
        match name, shapes[0]:
            case "kv", LatentAttention(indexer=indexer) if indexer:
                keys = cache.parts.get("index")
                yield name, operations.sparse_attention(indexer, part, keys, heads)
            case "kv" | "window", _:
                yield name, operations.attention(part, [each.window for each in shapes], heads)
            case "recurrence", LinearAttention() as shape:
                yield name, operations.delta_rule(shape, part, ring("recent"))
            case "unpooled", _:
                yield name, KeyPooling(ring(name))
