"""One rank's KV cache, in any format."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mixfleet.executor.model.devices import DTYPES
from mixfleet.executor.model.quantization.formats import CODES, decode, encode
from mixfleet.planner.models.architecture import Attention
from mixfleet.planner.models.cache import CacheSpec
from mixfleet.planner.plan.placement import Formats, Span, length

# As wide in range as float32. Codes are rounded against the stored scale, so no precision is lost.
SCALE_DTYPE = torch.bfloat16


@dataclass(frozen=True)
class KvCache:
    """The slots of a rank's layers and KV heads, in one tensor that `spec` shapes.

    A slot is `page * PAGE_TOKENS + offset`. In 8 bits, each vector has a scale of its own.
    """

    spec: CacheSpec  # the first layer's; the others may differ from it only in their windows
    layers: Span
    kv_heads: Span
    dtype: torch.dtype  # of what goes in and comes out
    vectors: Tensor  # [layers, slots, 2 or 1, kv_heads, width]
    scales: Tensor | None = None  # the same, with a width of one

    @classmethod
    def allocate(
        cls,
        attention: Attention,
        layers: Span,
        kv_heads: Span,
        tokens: int,
        formats: Formats,
        device: torch.device,
    ) -> "KvCache":
        spec = attention.cache_spec()
        assert not spec.indexer_values and not spec.state_bytes, "only vectors have a place here"
        shape = (length(layers), tokens, spec.vectors, length(kv_heads))
        # Zeroed, so that a CPU's memory is taken now and not under load.
        vectors = torch.zeros(*shape, spec.width, dtype=(DTYPES | CODES)[formats.kv], device=device)
        scaled = formats.kv in CODES
        scales = torch.zeros(*shape, 1, dtype=SCALE_DTYPE, device=device) if scaled else None
        return cls(spec, layers, kv_heads, DTYPES[formats.dtype], vectors, scales)

    @property
    def nbytes(self) -> int:
        return self.vectors.nbytes + (0 if self.scales is None else self.scales.nbytes)

    @property
    def gather_bytes(self) -> int:
        """The most that `gather` takes for each slot. FP8 passes through 16 bits."""
        held = self.vectors[0, 0]
        if held.dtype == self.dtype:
            return held.nbytes
        return held.numel() * (max(held.itemsize, 3) + self.dtype.itemsize + 1)

    def read(self, layer: int, kv_heads: Span, slots: Tensor) -> Tensor:
        """Copy some slots of one layer out, as [slots, kv_heads, spec.head_width].

        Layers and heads are numbered as in the whole model, and latent attention has one head.
        """
        held = self.gather(layer - self.layers[0], slots, self._local(kv_heads))
        return held.transpose(1, 2).flatten(2).contiguous()

    def write(self, layer: int, kv_heads: Span, slots: Tensor, entries: Tensor) -> None:
        """Take what any cache's `read` gave, whatever its format and dtype."""
        parts = torch.unflatten(entries, 2, (self.spec.vectors, -1)).transpose(1, 2)
        self.store(layer - self.layers[0], slots, parts, self._local(kv_heads))

    def gather(self, index: int, slots: Tensor, heads: slice = slice(None)) -> Tensor:
        """Decode some slots of the stage's layer `index`, as [slots, 2 or 1, kv_heads, width]."""
        held = self.vectors[index, :, :, heads]
        if self.scales is None:
            return held.index_select(0, slots).to(self.dtype)
        codes = held.view(torch.uint8).index_select(0, slots).view(held.dtype)
        return decode(codes, self.scales[index, :, :, heads].index_select(0, slots), self.dtype)

    def store(self, index: int, slots: Tensor, new: Tensor, heads: slice = slice(None)) -> None:
        held = self.vectors[index, :, :, heads]
        if self.scales is None:
            held.index_copy_(0, slots, new.to(held.dtype))
            return
        codes, scales = encode(new, held.dtype, SCALE_DTYPE)
        # As bytes, because a CPU cannot index FP8.
        held.view(torch.uint8).index_copy_(0, slots, codes.view(torch.uint8))
        self.scales[index, :, :, heads].index_copy_(0, slots, scales)

    def _local(self, kv_heads: Span) -> slice:
        return slice(kv_heads[0] - self.kv_heads[0], kv_heads[1] - self.kv_heads[0])
