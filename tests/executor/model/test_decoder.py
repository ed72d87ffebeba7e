import shutil

import pytest
import torch
from checkpoints import VARIANTS
from decoding import PROMPT_TOKENS, allocated_bytes, load, logits_of
from deployments import UNEVEN, plan_for, prompts

from mixfleet.common.errors import InputError
from mixfleet.executor.model.loader.checkpoint import Checkpoint
from mixfleet.planner.models.sharding import split_stage


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_equal_transformers_at_every_position(tiny, variant):
    model, reference = tiny(variant)
    (prompt,) = prompts(PROMPT_TOKENS)
    expected = reference(torch.tensor([prompt])).logits[0]
    torch.testing.assert_close(logits_of(model, prompt), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("layout", [UNEVEN, [(4, [2, 1])]], ids=["pipeline", "one stage"])
@pytest.mark.parametrize("variant", ["llama-tied", "llama-biased", "qwen3", "glm4"])
def test_a_rank_holds_the_bytes_that_its_plan_says(tiny, variant, layout):
    model, _ = tiny(variant)
    for stage in plan_for(model, layout).replicas[0].stages:
        for rank in stage.cards:
            held_bytes = allocated_bytes(load(model, rank, stage.layers))
            # A packed matrix may end in two spare vectors, which shows in so small a model.
            assert held_bytes == pytest.approx(rank.memory.weights_bytes, rel=0.03)


@pytest.mark.parametrize(
    ("other", "complaint"),
    [
        (
            {"intermediate_size": 96},
            r"gate_proj.weight in .* has shape \[96, 48\].* has \[88, 48\]",
        ),
        ({"tie_word_embeddings": True}, "has no tensor lm_head.weight"),
    ],
)
def test_weights_of_another_model_are_refused(tiny, other, complaint):
    (model, _), (impostor, _) = tiny(), tiny(**other)
    with pytest.raises(InputError, match=complaint):
        load(model, *split_stage(model.architecture, [1]), (0, 4), impostor.source)


@pytest.mark.parametrize("damaged", ["model-00001-*", "model.safetensors.index.json"])
def test_a_file_cut_short_is_named(tiny, tmp_path, damaged):
    model, _ = tiny(files="many")
    shutil.copytree(model.source, tmp_path, dirs_exist_ok=True)
    (file,) = tmp_path.glob(damaged)
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(InputError, match=file.name):
        Checkpoint(tmp_path)
