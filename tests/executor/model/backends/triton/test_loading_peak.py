"""Loading holds little more than the weights, since a plan may fill a card with them."""

import weakref
from pathlib import Path

import pytest
import torch
from decoding import CPU, allocated_bytes
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

pytest.importorskip("triton")

from interpreter import TARGETS

from mixfleet.executor.model.backends.triton.experts import GroupedExperts
from mixfleet.executor.model.backends.triton.operations import CudaOperations
from mixfleet.executor.model.loader.checkpoint import Checkpoint
from mixfleet.executor.model.loader.weights import WeightLoader
from mixfleet.planner.models.sharding import split_stage

EXPERTS = 64


class PeakMemory(TorchDispatchMode):
    """Follows every storage that an operation allocates, until it is freed."""

    def __init__(self):
        super().__init__()
        self.peak, self._live = 0, {}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        given = {each.data_ptr() for each in self._storages((args, kwargs))}
        for storage in self._storages(result):
            if (address := storage.data_ptr()) not in given | self._live.keys():
                self._live[address] = storage.nbytes()
                weakref.finalize(storage, self._live.pop, address)
        self.peak = max(self.peak, sum(self._live.values()))
        return result

    @staticmethod
    def _storages(tree):
        return [each.untyped_storage() for each in tree_leaves(tree) if torch.is_tensor(each)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "count_key", "weights"),
    [
        ("mixtral", "num_local_experts", None),
        ("qwen3_moe", "num_experts", None),
        ("qwen3_moe", "num_experts", "int8"),
        ("glm4_moe", "n_routed_experts", None),
        ("glm4_moe_lite", "n_routed_experts", "fp8"),
        ("deepseek_v3", "n_routed_experts", None),
    ],
)
def test_a_layer_of_experts_is_never_held_twice(tiny, family, count_key, weights):
    model, _ = tiny(family, **{count_key: EXPERTS})
    (shard,), operations = split_stage(model.architecture, [1]), CudaOperations(TARGETS["sm_86"])
    checkpoint = Checkpoint(Path(model.source))
    loader = WeightLoader(
        checkpoint, model.architecture, shard, torch.float16, CPU, weights, operations
    )
    with PeakMemory() as memory:
        loaded = loader.load((1, 2), lambda share: None)
    experts = loaded.layers[0].mlp.experts
    assert isinstance(experts, GroupedExperts)
    assert 0 <= memory.peak - allocated_bytes(loaded) < 0.25 * allocated_bytes(experts)
