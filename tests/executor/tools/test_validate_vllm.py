"""`validate` on vLLM plans, whose servers report only their likeliest tokens."""

import shutil

import numpy as np
import pytest
import torch
import transformers_vllm
from checkpoints import TINY
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from trials import made_up_prompts, save_tokenizer
from vllm_plans import CPU, pin, vllm_plan

from mixfleet.api.http.text.tokenizer import Tokenizer
from mixfleet.executor.tools.validate.metrics import compare, replayed_logprobs, served_logprobs
from mixfleet.executor.tools.validate.sample import Example, SampleRun, TopLogprobs
from mixfleet.executor.tools.validate.validate import Thresholds, validate
from mixfleet.planner.models.sources import load_model


@pytest.mark.parametrize("damage", [0, 0.1, 1, 10])
def test_twenty_logprobs_give_exact_choices_and_losses_and_most_of_the_divergence(damage):
    generator = torch.Generator().manual_seed(0)
    reference, noise = torch.randn(2, 300, 500, generator=generator)
    reference *= 4  # about as sure as a language model
    planned = reference + damage * noise
    tokens = torch.randint(500, (301,), generator=generator)
    example = Example(made_up_prompts(1)[0], tuple(tokens.tolist()))
    logs = planned.log_softmax(1)
    best = logs.topk(20)
    served = TopLogprobs(
        logs.gather(1, tokens[1:, None])[:, 0].numpy(), best.indices.numpy(), best.values.numpy()
    )
    whole = compare(example, replayed_logprobs([reference], [planned]))
    partial = compare(example, served_logprobs(example, reference.split(128), served))
    assert np.array_equal(partial.planned.best, whole.planned.best)
    assert np.array_equal(partial.planned.losses, whole.planned.losses)
    least = 0.9 if damage <= 1 else 0.5
    assert least * whole.kl.mean() <= partial.kl.mean() <= whole.kl.mean() + 1e-5


@pytest.mark.slow
def test_a_model_that_only_vllm_serves_is_scored_by_its_server(tmp_path, monkeypatch):
    for name, value in transformers_vllm.install(tmp_path).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("MIXFLEET_LOG_DIR", str(tmp_path / "logs"))
    torch.manual_seed(0)
    config = AutoConfig.for_model("gemma2", **TINY | {"initializer_range": 0.3})
    intact = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    intact.save_pretrained(original := save_tokenizer(tmp_path / "original"))
    shutil.copytree(original, broken := tmp_path / "broken")
    tensors = load_file(broken / "model.safetensors")
    tensors["model.layers.1.mlp.down_proj.weight"].neg_()
    save_file(tensors, broken / "model.safetensors")

    plan = vllm_plan(str(broken), {"a": [CPU]}, pin(("a/0", config.num_hidden_layers)))
    (prompt,) = prompts = made_up_prompts(300)
    result = validate(
        SampleRun(plan, Tokenizer),
        prompts,
        Thresholds(min_agreement=0.9, max_kl=0.05, max_perplexity_rise=0.05),
        answer_tokens=4,
        reference=load_model(str(original)),
    )
    ids = torch.tensor([[3, *(int(word[1:]) for word in prompt.turns[0].content.split()), 4]])
    damaged = AutoModelForCausalLM.from_pretrained(broken)
    expected = [each(ids, labels=ids).loss.exp().item() for each in (intact, damaged)]
    quality = result.kinds[0].quality
    assert [quality.reference_perplexity, quality.perplexity] == pytest.approx(expected, 1e-3)
    assert any("--max-kl" in failure for failure in result.failures)
    assert any("ran in transformers" in note for note in result.notes)
