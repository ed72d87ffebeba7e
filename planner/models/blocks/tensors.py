"""Makes the records of a block's tensors."""

from dataclasses import dataclass, replace

from mixfleet.planner.models.architecture import (
    Attention,
    Block,
    DenseMlp,
    Experts,
    Split,
    TensorSpec,
)

AttentionPart = tuple[Attention, list[TensorSpec]]
MlpPart = tuple[DenseMlp | Experts, list[TensorSpec]]


@dataclass(frozen=True)
class Module:
    """Makes the tensors below a name such as `self_attn`, each with its tensor-parallel split."""

    name: str
    block: Block
    copies: int = 1

    def column(
        self, name: str, inputs: int, outputs: int, split: Split, bias: bool = False
    ) -> list[TensorSpec]:
        """A projection whose outputs are divided, and its bias with them."""
        weight = TensorSpec(
            self._below(f"{name}.weight"),
            self.copies * inputs * outputs,
            self.block,
            split,
            shape=(outputs, inputs),
        )
        return [weight, *(self.vector(f"{name}.bias", outputs, split) if bias else [])]

    def row(
        self, name: str, inputs: int, outputs: int, split: Split, bias: bool = False
    ) -> list[TensorSpec]:
        """A projection whose inputs are divided. Its bias follows the all-reduce, so is whole."""
        (weight,) = self.column(name, inputs, outputs, split)
        return [
            replace(weight, cut_by_inputs=True),
            *(self.vector(f"{name}.bias", outputs) if bias else []),
        ]

    def gate(self, name: str, parameters: int) -> list[TensorSpec]:
        """A small matrix, such as a router, that every rank holds and no quantizer touches."""
        return [TensorSpec(self._below(name), parameters, self.block, "none")]

    def vector(self, name: str, parameters: int, split: Split = "none") -> list[TensorSpec]:
        total = self.copies * parameters
        return [TensorSpec(self._below(name), total, self.block, split, matrix=False)]

    def _below(self, name: str) -> str:
        return f"{self.name}.{name}" if self.name else name


def norm(name: str, width: int, block: Block) -> TensorSpec:
    return TensorSpec(f"{name}.weight", width, block, "none", matrix=False)


def module_name(tensor: TensorSpec) -> str:
    return tensor.name.removesuffix(".weight")


SELF_ATTN = Module("self_attn", "attention")
INDEXER = Module("self_attn.indexer", "attention")
