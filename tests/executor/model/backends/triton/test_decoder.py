"""Whole decoders on the Triton kernels, and their graphs, under the interpreter."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoints import VARIANTS
from decoding import CPU
from deployments import prompts

pytest.importorskip("triton")
from interpreter import TARGETS, NoWaiting, Tape

from mixfleet.executor.model.backends.self_check import REFERENCE, error_of
from mixfleet.executor.model.backends.triton.operations import CudaOperations
from mixfleet.executor.model.batch import ForwardBatch
from mixfleet.executor.model.cuda_graphs import DecodeGraphs, record_decodes
from mixfleet.executor.model.kv_cache import CacheSize
from mixfleet.executor.model.loader.assembly import load_decoder
from mixfleet.executor.model.loader.checkpoint import Checkpoint
from mixfleet.executor.model.loader.weights import WeightLoader
from mixfleet.executor.types import SamplingParams
from mixfleet.planner.cost.memory import GRAPH_BYTES, GRAPH_LAYER_BYTES
from mixfleet.planner.models.sharding import split_stage
from mixfleet.planner.plan.placement import Formats

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("strict_interpreter")]
TRITON = CudaOperations(replace(TARGETS["sm_80"], processors=1))  # each idle program takes time
SHALLOW = {"num_hidden_layers": 2}


def decoder_of(model, operations=TRITON, shares=(1,), layers=2, weights="fp32", kv="fp32"):
    """The first rank's."""
    shard = split_stage(model.architecture, shares)[0]
    checkpoint = Checkpoint(Path(model.source))
    loader = WeightLoader(
        checkpoint, model.architecture, shard, torch.float32, CPU, weights, operations
    )
    return load_decoder(
        loader,
        (0, layers),
        Formats(dtype="fp32", weights=weights, kv=kv),
        CacheSize(12, states=3, drafts=2),
    )


def batch_of(starts, counts, tokens=None):
    starts, counts = np.array(starts), np.array(counts)
    tokens = np.arange(counts.sum()) * 7 + starts.sum() if tokens is None else np.array(tokens)
    batch = ForwardBatch.on_own_pages(starts, counts, 3, tokens)
    return replace(batch, pages=11 - batch.pages, outputs=counts)


def logits_in_chunks(decoder, prompt):
    """A prompt's chunk, a decode, and a decode with drafts. No step may wait for the card."""
    logits = []
    for start, end in [(0, 20), (20, 21), (21, 23)]:
        batch = batch_of([start], [end - start], prompt[start:end])
        with NoWaiting():
            logits.append(decoder.logits(decoder.forward(decoder.embed(batch), batch), batch))
            draws = [SamplingParams(0.8, seed=1)]
            decoder.operations.sample(logits[-1][-1:], draws, batch.starts)
    return torch.cat(logits)


def shallow(tiny, variant):
    """Two layers, with one of each kind that the family has."""
    kinds = {"layer_types": slice(1, 3), "indexer_types": slice(2), "mlp_layer_types": slice(2)}
    config = VARIANTS[variant][1]
    return tiny(variant, **SHALLOW, **{k: tuple(config[k][kinds[k]]) for k in kinds if k in config})


@pytest.mark.parametrize(
    "variant",
    ["mistral", "glm4_moe", "glm4", "deepseek_v3", "glm_moe_dsa", "glm5_next", "qwen3_5"],
)
def test_logits_equal_transformers(tiny, variant):
    (model, reference), (prompt,) = shallow(tiny, variant), prompts(23)
    expected = reference(torch.tensor([prompt])).logits[0]
    found = logits_in_chunks(decoder_of(model), prompt)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_an_uneven_shard_in_small_formats_equals_the_reference(tiny):
    (model, _), batch = tiny("qwen3_moe", **SHALLOW), batch_of([0, 0], [3, 2])
    options = {"shares": (2, 1, 1), "layers": 1, "weights": "int4", "kv": "fp8"}
    decoders = [decoder_of(model, each, **options) for each in (TRITON, REFERENCE)]
    assert error_of(*(each.forward(each.embed(batch), batch) for each in decoders)) < 1e-4


class Counting:
    """Stands in for other ranks, and notes the rows that it is asked to sum."""

    def __init__(self, gain):
        self.gain, self.rows = gain, []

    def __call__(self, part):
        self.rows.append(len(part))
        return part * self.gain


@pytest.mark.parametrize(
    ("variant", "shares"),
    [("llama-longrope", (1,)), ("deepseek_v3", (1, 2)), ("glm5_next", (1, 2))],
    ids=["alone", "TP", "state"],
)
def test_replays_equal_unrecorded_steps(tiny, variant, shares):
    model, _ = shallow(tiny, variant)
    plain, recorded = (
        replace(decoder_of(model, shares=shares), all_reduce=Counting(len(shares)))
        for _ in range(2)
    )
    replayed = DecodeGraphs(recorded, [1, 4], Tape())
    assert not recorded.cache.parts["kv"].vectors.any() and not recorded.all_reduce.rows
    steps = [
        batch_of([0, 0, 0], [2, 1, 1]),
        batch_of([2, 1], [1, 2]),  # padded, over the last step's rows
        replace(batch_of([3], [1]), prompt_lengths=np.array([40])),
        batch_of([4, 3], [3, 2]),  # too large for any recording
    ]
    inputs = [torch.randn(len(batch.tokens), 48) for batch in steps]
    expected = list(map(plain.forward, inputs, steps))
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(type(recorded), "run_layers")
        found = list(map(replayed.forward, inputs[:3], steps))
    found.append(replayed.forward(inputs[3], steps[3]))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(recorded.cache.parts["kv"].vectors, plain.cache.parts["kv"].vectors)
    if len(shares) > 1:
        assert recorded.all_reduce.rows == plain.all_reduce.rows


class Hungry(Tape):
    """Each graph takes half of what a plan leaves for those of one layer."""

    taken_bytes = 0

    def begin(self):
        self.taken_bytes += (GRAPH_BYTES + GRAPH_LAYER_BYTES) // 2
        super().begin()

    def free_bytes(self):
        return -self.taken_bytes


def test_graphs_shrink_until_they_fit(tiny, caplog):
    decoder = decoder_of(tiny(**SHALLOW)[0], layers=1)
    assert record_decodes(decoder, 3, Hungry).sizes == [1, 2]
    assert "4 rows take too much memory" in caplog.text


def test_a_draft_models_graphs_get_what_the_stages_have_left(tiny):
    stage, draft = (decoder_of(tiny(**SHALLOW)[0], layers=1) for _ in range(2))
    held = record_decodes(stage, 1, Hungry)
    assert record_decodes(draft, 2, Hungry).sizes == held.sizes == [1]


def test_a_graph_that_replays_wrongly_is_dropped_aloud(tiny, caplog):
    class Forgetful(Tape):
        def end(self):
            super().end()
            return lambda: None

    assert record_decodes(decoder_of(tiny(**SHALLOW)[0], layers=1), 1, Forgetful) is None
    assert "the graph of a decode step is off by" in caplog.text


def test_the_reference_is_not_recorded(tiny):
    assert record_decodes(decoder_of(tiny(**SHALLOW)[0], REFERENCE), 4, Tape) is None
