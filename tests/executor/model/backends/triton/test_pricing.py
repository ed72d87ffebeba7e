"""The planner prices the kernels that the real decoder picks, and as many as it launches."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from decoding import CPU
from published import PACKINGS, publish
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("triton")
from interpreter import TARGETS, Tape
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

from mixfleet.executor.model.backends.triton import matmul
from mixfleet.executor.model.backends.triton.operations import CudaOperations
from mixfleet.executor.model.batch import ForwardBatch
from mixfleet.executor.model.cuda_graphs import SIZES, DecodeGraphs
from mixfleet.executor.model.devices import DTYPES
from mixfleet.executor.model.kv_cache import CacheSize
from mixfleet.executor.model.loader.assembly import load_decoder
from mixfleet.executor.model.loader.checkpoint import Checkpoint
from mixfleet.executor.model.loader.weights import WeightLoader
from mixfleet.executor.model.quantization.formats import FP8
from mixfleet.executor.types import SamplingParams
from mixfleet.hardware_profiles.cards import card_type
from mixfleet.hardware_profiles.engines import load_engine
from mixfleet.planner.cost.memory import ModelShard
from mixfleet.planner.cost.work import layer_work
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.models.sharding import split_stage
from mixfleet.planner.models.sources import load_model
from mixfleet.planner.plan.placement import Formats

pytestmark = pytest.mark.slow
NATIVE = capabilities_of(load_engine("native"))
CARDS = {
    "T4": "sm_75",
    "A100-SXM-80GB": "sm_80",
    "RTX-3090": "sm_86",
    "L40S": "sm_89",
    "H100-SXM": "sm_90",
    "B200": "sm_100",
    "RTX-5090": "sm_120",
}
WIDE = {"hidden_size": 64, "intermediate_size": 128, "moe_intermediate_size": 64}
LONG_CHUNK = matmul.FEW_ROWS + 1


def batch_of(*counts):
    counts = np.array(counts)
    return ForwardBatch.on_own_pages(counts * 0 + 20, counts, 10, np.zeros(counts.sum(), np.int64))


class Rank:
    """A rank on some card, as the executor loads it and as the planner sees it."""

    def __init__(self, model, card, weights=None, shares=(1,)):
        self.model, self.card = model, card_type(card)
        self.operations = CudaOperations(TARGETS[CARDS[card]])
        self.shard = split_stage(model.architecture, shares)[0]
        weights = weights or model.architecture.quantization or "fp16"
        self.formats = Formats(dtype="fp16", weights=weights, kv="fp16")

    def decoder(self, layers):
        checkpoint, model = Checkpoint(Path(self.model.source)), self.model.architecture
        loader = WeightLoader(
            checkpoint, model, self.shard, torch.float16, CPU, self.formats.weights, self.operations
        )
        return load_decoder(loader, (0, layers), self.formats, CacheSize(20, states=2))

    def matrices(self, index):
        model = self.model.architecture
        return layer_work(ModelShard(model, self.shard, self.formats), model.layers[index]).matrices

    def priced(self, index):
        model = self.model.architecture
        return NATIVE.launches(
            self.card, model, model.layers[index], self.shard, self.matrices(index)
        )


class Counter(TorchDispatchMode):
    """Notes each operation of torch that would launch a kernel, and each Triton launch."""

    def __init__(self):
        super().__init__()
        self.launched = []

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        name, named = function.overloadpacket.__name__, named or {}
        if name != "rms_norm":  # which is one kernel on CUDA
            with self:
                parts = function.decompose(*arguments, **named)
            if parts is not NotImplemented:
                return parts
        if not (function.is_view or name == "_unsafe_view" or "empty" in name):
            self.launched.append(name)
        return function(*arguments, **named)

    @torch.inference_mode()
    def launches(self, forward, batch, hidden):
        rows = torch.zeros(len(batch.tokens), hidden, dtype=torch.float16)
        forward(rows, batch)  # whatever is made once
        self.launched.clear()
        with self:
            forward(rows, batch)
        return list(self.launched)


@pytest.fixture
def counter(monkeypatch):
    """No Triton kernel runs, and tiny matrices are split as real ones are."""
    counter = Counter()

    def launch(self, *arguments, **named):
        counter.launched.append(self.fn.__name__)

    monkeypatch.setattr(GridExecutor, "__call__", launch)
    monkeypatch.setattr(matmul, "LEAST_SPLIT", 1)
    return counter


@pytest.fixture(scope="module")
def published(tiny, tmp_path_factory):
    models = {}

    def build(packing):
        if packing not in models:
            folder, (source, _) = tmp_path_factory.mktemp("packed"), tiny("glm4_moe", **WIDE)
            publish(Path(source.source), packing, folder / "packed", folder / "twin")
            models[packing] = load_model(str(folder / "packed"))
        return models[packing]

    return build


def check_each_layer(rank, counter, after=0):
    """A layer's launches are what it adds to those before it."""
    model, before = rank.model.architecture, None
    for index in range(after, len(model.layers)):
        # With this span, it ends alike whichever layer follows.
        forward = replace(rank.decoder(index + 1), layers=(0, 0)).forward
        steps = batch_of(1, 4), batch_of(1, LONG_CHUNK)  # either fills a pool of an indexer
        found = [counter.launches(forward, step, model.hidden) for step in steps]
        if before:
            added = [len(now) - len(then) for now, then in zip(found, before, strict=True)]
            priced = rank.priced(index)
            expected = [priced.kernels - 2 * priced.replays, priced.eager]
            own = [now[len(then) - 1 : -1] for now, then in zip(found, before, strict=True)]
            assert added == expected, f"layer {index} launches {own}: update `BLOCKS`"
        before = found


@pytest.mark.parametrize(
    "variant",
    [
        "llama-biased",
        "qwen2",
        "glm4",
        "mixtral",
        "qwen3_moe",
        "glm4_moe_lite",
        "deepseek_v3",
        "glm_moe_dsa",
        "glm5_next",
        "qwen3_next",
        "qwen3_5",
    ],
)
def test_the_launches_of_each_kind_of_layer(tiny, counter, variant):
    check_each_layer(Rank(tiny(variant)[0], "L40S"), counter)


@pytest.mark.parametrize("card", ["RTX-3090", "L40S"])
@pytest.mark.parametrize("weights", ["int4", "w8a8", "fp8", "fp8 by block", "gptq act-order"])
def test_the_launches_of_each_format(tiny, published, counter, card, weights):
    if weights in PACKINGS:
        # One matrix of the second layer is left unquantized, which the counts do not follow.
        check_each_layer(Rank(published(weights), card), counter, after=1)
    else:
        check_each_layer(Rank(tiny("glm4_moe", **WIDE)[0], card, weights), counter)


@pytest.mark.parametrize("shares", [(1, 1), (2, 1)], ids=["whole experts", "a cut expert"])
def test_the_launches_of_a_rank(tiny, counter, shares):
    check_each_layer(Rank(tiny("qwen3_moe")[0], "L40S", shares=shares), counter)


@pytest.mark.parametrize("shares", [(1,), (1, 1)], ids=["alone", "TP"])
def test_which_steps_replay_and_in_how_many_pieces(tiny, counter, shares):
    class Noting(Tape):
        def end(self):
            replay = super().end()
            return lambda: (counter.launched.append("replay"), replay())

    rank = Rank(tiny()[0], "L40S", shares=shares)
    priced, hidden = rank.priced(0), rank.model.architecture.hidden
    assert priced.graphed_rows == max(SIZES)

    def added_by_a_layer(chunk):
        one, two = (
            counter.launches(DecodeGraphs(each, [24], Noting()).forward, batch_of(chunk), hidden)
            for each in map(rank.decoder, (1, 2))
        )
        replays = two.count("replay") - one.count("replay")
        return "replay" in two, replays

    assert added_by_a_layer(priced.graphed_chunk) == (True, priced.replays)
    assert added_by_a_layer(priced.graphed_chunk + 1) == (False, 0)


@pytest.mark.parametrize("weights", ["fp16", "int8", "w8a8", "fp8", "int4", *PACKINGS])
def test_each_card_is_priced_in_the_arithmetic_that_it_runs(tiny, published, monkeypatch, weights):
    def launch(self, *arguments, **named):
        if self.fn.__name__ == "multiply":
            kinds = {FP8: "fp8", torch.int8: "int8", DTYPES["fp16"]: "fp16"}
            if named["order"] is not None or named["scales"] is not None:  # not the router
                ran.add((named["order"] is not None, kinds[named["rows"].dtype]))

    monkeypatch.setattr(GridExecutor, "__call__", launch)
    model = published(weights) if weights in PACKINGS else tiny("glm4_moe", **WIDE)[0]
    for card in CARDS:
        rank, ran = Rank(model, card, None if weights in PACKINGS else weights), set()
        rank.decoder(2).forward(torch.zeros(1, 64).half(), batch_of(1))
        kernels = {
            (matrix.routed, NATIVE.matmul_kernel(rank.card, "fp16", matrix))
            for matrix in rank.matrices(1).values()
            if matrix.routed or weights != "fp16"  # cuBLAS has the others
        }
        assert {(routed, kernel.arithmetic) for routed, kernel in kernels} == ran, card
        tensor_cores = TARGETS[CARDS[card]].tensor_cores
        for routed, kernel in kernels:
            scalar_rows = np.inf if routed else matmul.FEW_ROWS
            assert kernel.scalar_rows == (0 if tensor_cores else scalar_rows)


def test_the_samplers_passes_over_the_vocabulary(monkeypatch):
    def loading(self, pointers, mask, *rest):
        read.append(mask.data.sum())
        return load(self, pointers, mask, *rest)

    read, load = [], InterpreterBuilder.create_masked_load
    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", loading)
    logits = torch.randn(8, 8192) * 3
    draws = [SamplingParams(0.8, top_p=0.95, top_k=40, seed=seed) for seed in range(8)]
    CudaOperations(TARGETS["sm_80"]).sample(logits, draws, np.arange(8))
    assert round(sum(read) / logits.numel()) == NATIVE.sampler_passes
