"""Our MTP head against vLLM's: which tensors join what, in which order, and what a draft passes on.

vLLM's own `forward` runs, on modules that hold the checkpoint's tensors of their names. The decoder
layer between them is ours, which other tests hold to transformers'.
"""

from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from checkpoints import add_mtp_head, build_checkpoint
from safetensors.torch import load_file

from mixfleet.executor.model.backends.base import Operations
from mixfleet.executor.model.batch import ForwardBatch
from mixfleet.executor.model.kv_cache import CacheSize
from mixfleet.executor.model.loader.assembly import load_mtp_decoder
from mixfleet.executor.model.loader.checkpoint import Checkpoint
from mixfleet.executor.model.loader.weights import WeightLoader
from mixfleet.planner.models.sharding import split_stage
from mixfleet.planner.models.sources import load_model
from mixfleet.planner.plan.placement import Formats

pytestmark = pytest.mark.slow

ROWS = 9
PREDICTORS = {
    "deepseek_v3": ("deepseek_mtp", "DeepSeekMultiTokenPredictorLayer"),
    "glm_moe_dsa": ("deepseek_mtp", "DeepSeekMultiTokenPredictorLayer"),
    "glm4_moe": ("glm4_moe_mtp", "Glm4MoeMultiTokenPredictorLayer"),
    "qwen3_next": ("qwen3_next_mtp", "Qwen3NextMultiTokenPredictor"),
    "qwen3_5_moe": ("qwen3_5_mtp", "Qwen3_5MultiTokenPredictor"),
}


class Module:
    """The norm or projection that a checkpoint holds under this name, and the modules below it."""

    def __init__(self, name, tensors, eps, offset):
        self._name, self._held = name, (tensors, eps, offset)

    def __getattr__(self, child):
        return Module(f"{self._name}.{child}", *self._held)

    def __call__(self, rows, residual=None):
        tensors, eps, offset = self._held
        if (weight := tensors.get(f"{self._name}.weight")) is None:  # `SharedHead` is its norm
            return self.norm(rows)
        if weight.dim() == 2:
            return rows @ weight.T
        total = rows if residual is None else rows + residual
        normed = torch.rms_norm(total, weight.shape, weight + offset, eps)
        return normed if residual is None else (normed, total)


@pytest.mark.parametrize("variant", PREDICTORS)
@torch.inference_mode()
def test_the_state_that_a_draft_passes_on_equals_vllms(variant, tmp_path, monkeypatch):
    build_checkpoint(tmp_path, variant)
    add_mtp_head(tmp_path, variant)
    model, cpu = load_model(str(tmp_path)).architecture, torch.device("cpu")
    shard, checkpoint = split_stage(model, [1])[0], Checkpoint(Path(tmp_path))
    loader = WeightLoader(checkpoint, model, shard, torch.float32, cpu, None, Operations())
    ends, fp32 = (
        loader.load((3, 4), lambda share: None),
        Formats(dtype="fp32", weights="fp32", kv="fp32"),
    )
    head = load_mtp_decoder(loader, ends, fp32, CacheSize(1))
    batch = ForwardBatch.on_own_pages(np.array([0]), np.array([ROWS]), 1, np.arange(ROWS))
    tokens = torch.from_numpy(batch.tokens)
    states = torch.randn(ROWS, model.hidden, generator=torch.Generator().manual_seed(0))
    ours = head.normed(head.forward(head.join(states, tokens), batch))

    def block(positions, hidden_states, residual):
        return head.forward(hidden_states, batch), torch.zeros_like(hidden_states)

    block.use_sequence_parallel_moe = block.use_attn_reduce_scatter_for_moe = False
    source, kind = PREDICTORS[variant]
    theirs = import_module(f"vllm.model_executor.models.{source}")
    alone = SimpleNamespace(is_first_rank=True, is_last_rank=True)
    monkeypatch.setattr(theirs, "get_pp_group", lambda: alone, raising=False)
    is_qwen, tensors = variant.startswith("qwen"), load_file(tmp_path / "model.safetensors")
    predictor = Module(
        "mtp" if is_qwen else "model.layers.4", tensors, model.norm_eps, int(is_qwen)
    )
    predictor.mtp_block, predictor.layers, predictor.num_mtp_layers = block, [block], 1
    # From position 1, since vLLM alone blanks the embedding at position 0.
    expected = getattr(theirs, kind).forward(
        predictor, tokens, tokens + 1, states, inputs_embeds=head.embed_tokens(tokens)
    )
    torch.testing.assert_close(ours, expected if is_qwen else expected[-1], atol=1e-4, rtol=0)
