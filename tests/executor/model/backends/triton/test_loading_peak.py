"""Loading stays within the plan, which may fill a card. Real shapes load on the meta device."""

import weakref
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig

pytest.importorskip("triton")

from interpreter import TARGETS

from mixfleet.executor.model.backends.triton.operations import CudaOperations
from mixfleet.executor.model.loader.checkpoint import Checkpoint
from mixfleet.executor.model.loader.weights import WeightLoader
from mixfleet.hardware_profiles.cards import card_type
from mixfleet.hardware_profiles.engines import load_engine
from mixfleet.planner.cost.memory import GRAPH_BYTES, ModelShard, RankMemory
from mixfleet.planner.engines.native import NATIVE_FAMILIES
from mixfleet.planner.models.reader import read_architecture
from mixfleet.planner.models.sharding import split_stage
from mixfleet.planner.plan.placement import Formats

META = torch.device("meta")
EXPERTS = 40  # enough to show a second copy, and quicker than hundreds


class PeakMemory(TorchDispatchMode):
    """Follows every storage that an operation allocates, until it is freed."""

    def __init__(self, checkpoint):
        super().__init__()
        self.peak, self.live, self._checkpoint = 0, {}, checkpoint

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        given = {each._cdata for each in self._storages((args, kwargs))}
        for storage in () if self._checkpoint.reading else self._storages(result):
            if (address := storage._cdata) not in given | self.live.keys():
                self.live[address] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, address)
        self.peak = max(self.peak, sum(self.live.values()))
        return result

    @staticmethod
    def _storages(tree):
        return [each.untyped_storage() for each in tree_leaves(tree) if torch.is_tensor(each)]


class Shapes(Checkpoint):
    """Has every tensor, in files that take none of the card's memory."""

    def __init__(self):
        self.reading = False

    def read(self, name, shape, *index):
        self.reading = True
        whole = torch.empty(tuple(shape), dtype=torch.bfloat16, device=META)
        self.reading = False
        return whole[index or ...]


def last_layers_of(family):
    """The family at transformers' default size, cut down to the last layer of each kind."""
    config = AutoConfig.for_model(family).to_dict() | {"model_type": family}
    if family == "glm4_moe":
        config["head_dim"] = 128  # as published; the default leaves it out
    for key in "n_routed_experts", "num_experts":
        if config.get(key, 0) > EXPERTS:
            config[key] = EXPERTS
    model = read_architecture(config, family)
    kinds = {layer.attention.kind: layer for layer in model.layers}
    return replace(model, layers=(model.layers[0], *kinds.values(), model.layers[0]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "weights"),
    [*((each, "bf16") for each in NATIVE_FAMILIES), ("glm5_next_text", "fp8"), ("qwen3", "int4")],
)
def test_loading_takes_the_planned_bytes_and_peaks_within_the_room_for_graphs(family, weights):
    model, checkpoint, card = last_layers_of(family), Shapes(), card_type("A10")
    shard, layers = split_stage(model, [2, 1])[0], (1, len(model.layers) - 1)
    part = ModelShard(model, shard, Formats(dtype="bf16", weights=weights, kv="bf16"))
    rank = RankMemory(part, load_engine("native"), card, card.memory_bytes)
    planned = sum(map(rank.layer_weights_bytes, model.layers[slice(*layers)]))
    operations = CudaOperations(TARGETS["sm_86"])
    loader = WeightLoader(checkpoint, model, shard, torch.bfloat16, META, weights, operations)
    with PeakMemory(checkpoint) as memory:
        loaded = loader.load(layers, lambda share: None)
    assert len(loaded.layers) > 0
    assert sum(memory.live.values()) == pytest.approx(planned, rel=0.01)
    assert memory.peak <= planned + GRAPH_BYTES  # which are recorded only afterwards
