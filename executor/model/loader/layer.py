"""Reads the tensors of one layer, by their usual names."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from mixfleet.executor.model.layers.attention import Norm
from mixfleet.executor.model.layers.mlp import Linear
from mixfleet.executor.model.loader.projections import ProjectionReader
from mixfleet.executor.model.quantization.checkpoint_formats import Cut
from mixfleet.planner.models.architecture import Architecture, Layer
from mixfleet.planner.models.blocks.tensors import module_name
from mixfleet.planner.models.families import FAMILIES
from mixfleet.planner.plan.placement import Shard, Span


@dataclass(frozen=True)
class LayerReader:
    """Only `path` knows the family's own names."""

    reader: ProjectionReader
    layer: Layer
    index: int  # among the layers of its decoder
    prefix: str  # of its tensors' names

    @property
    def model(self) -> Architecture:
        return self.reader.slice.architecture

    @property
    def shard(self) -> Shard:
        return self.reader.slice.shard

    def linear(self, *cuts: Cut) -> Linear:
        """Load matrices that take the same input as one projection, side by side."""
        return self.reader.linear(*cuts, biased=[self._is_biased(cut) for cut in cuts])

    def partial(self, module: str, inputs: Span, expert: int = 0) -> Linear:
        """Load a row-parallel matrix. The ranks' results are summed, so only one has the bias."""
        cut = self.cut(module, None, inputs, expert)
        return self.reader.linear(cut, biased=[self._is_biased(cut) and inputs[0] == 0])

    def cut(
        self, module: str, outputs: Span | None = None, inputs: Span | None = None, expert: int = 0
    ) -> Cut:
        name = self._renamed(module)
        record, *fused = (each for each in self.layer.tensors if module_name(each) == name)
        hidden = self.model.hidden
        height, width = record.shape or (record.parameters // hidden, hidden)
        first, last = outputs or (0, height)
        # A checkpoint that fuses gate and up has up second.
        below = height if fused and module.endswith("up_proj") else 0
        return Cut(
            self.path(module).replace("*", str(expert)),
            record,
            (height * (1 + len(fused)), width),
            (below + first, below + last),
            inputs or (0, width),
        )

    def has(self, name: str) -> bool:
        return any(tensor.name == name for tensor in self.layer.tensors)

    def gain(self, module: str, size: int | None = None) -> Tensor:
        """The weights of one of the model's usual norms."""
        return self.reader.gain(f"{self.path(module)}.weight", size or self.model.hidden)

    def norm(self, gain: Tensor, eps: float) -> Norm:
        return partial(self.reader.operations.norm, weight=gain, eps=eps)

    def read(self, name: str, *shape: int) -> Tensor:
        """A small tensor, whole and in float32."""
        stored = self.reader.checkpoint.read(self.path(name), shape)
        return stored.to(self.reader.device, torch.float32, copy=True)

    def path(self, module: str) -> str:
        return f"{self.prefix}.{self._renamed(module)}"

    def _is_biased(self, cut: Cut) -> bool:
        return self.has(f"{module_name(cut.record)}.bias")

    def _renamed(self, module: str) -> str:
        return FAMILIES[self.model.family].renamed(module)


def times(span: Span, width: int) -> Span:
    return span[0] * width, span[1] * width
