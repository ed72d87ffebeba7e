"""The model's own multi-token head: its drafts, and that they change no text."""

import json
import re
import shutil
from pathlib import Path

import pytest
from checkpoints import greedy
from deployments import ONE_CARD, UNEVEN, complete, plan_for, prompts, serving, speculating
from published import publish
from safetensors import safe_open
from safetensors.torch import load_file

from mixfleet.common.errors import InputError
from mixfleet.executor.checkpoints import files_by_host, needed_files
from mixfleet.executor.tools.validate.replay import LayerwiseReplay, layouts_of
from mixfleet.executor.tools.validate.sample import Example
from mixfleet.executor.types import SamplingParams
from mixfleet.planner.models.sources import load_model
from mixfleet.planner.plan.placement import MTP
from mixfleet.planner.scheduling.drafting import DraftPolicy
from mixfleet.planner.scheduling.scheduler import Scheduler

pytestmark = pytest.mark.slow

FAMILIES = [
    *("glm4_moe", "glm4_moe_lite", "glm_moe_dsa", "glm5_next", "deepseek_v3", "deepseek_v32"),
    *("qwen3_next", "qwen3_5", "qwen3_5_moe"),
]


@pytest.mark.parametrize("variant", FAMILIES)
def test_drafts_equal_those_of_a_head_on_transformers_layers(with_mtp, variant, monkeypatch):
    (model, reference, drafts_after), asked = with_mtp(variant), prompts(43, 6)
    proposed, propose, depths = [], Scheduler.propose, iter([3, 0, 2] * 100)

    def noted(scheduler, request, drafts):
        proposed.append((list(request.tokens), drafts))
        propose(scheduler, request, drafts)

    monkeypatch.setattr(Scheduler, "propose", noted)
    monkeypatch.setattr(DraftPolicy, "depth", lambda *_: next(depths))
    plan = speculating(plan_for(model, [(1, [1]), (3, [2, 1])]), MTP)
    answers = serving(plan, lambda backend: complete(backend, asked, 8))
    assert answers == [greedy(reference, prompt, 8) for prompt in asked]
    assert len(proposed) > 6
    for text, drafts in proposed:
        assert drafts == drafts_after(text, len(drafts))


def test_seeded_text_is_the_same_with_and_without_drafts(with_mtp, monkeypatch):
    model, *_ = with_mtp("glm5_next", vocab_size=7)
    asked = [[token % 7 for token in prompt] for prompt in prompts(30, 4, 19)]
    monkeypatch.setattr(DraftPolicy, "depth", lambda *_: 3)

    async def session(backend):
        answers = await complete(backend, asked, 50, SamplingParams(0.7, seed=3))
        return answers, backend.status()[0].accepted_tokens

    plan = plan_for(model, ONE_CARD)
    (expected, _), (answers, accepted) = (
        serving(each, session) for each in (plan, speculating(plan, MTP))
    )
    assert answers == expected and accepted > 5


@pytest.mark.parametrize("variant", ["glm5_next", "qwen3_5"])
def test_validate_replays_the_drafts_that_a_server_would_make(with_mtp, variant):
    (model, _, drafts_after), (asked, answer) = with_mtp(variant), prompts(21, 6)
    (replica,) = plan_for(model, UNEVEN).replicas
    layouts = layouts_of(replica, {rank.id: "cpu" for rank in replica.ranks})
    examples = [Example(None, asked, answer)]
    replay = LayerwiseReplay(model.architecture, Path(model.source), layouts, examples, "")
    assert replay.mtp_drafts(3) == [[drafts_after(asked + answer[:n], 3) for n in range(1, 6)]]


@pytest.mark.parametrize("variant", ["glm4_moe", "qwen3_5"])
def test_a_quantized_head_drafts_as_the_floats_that_it_stands_for(with_mtp, variant, tmp_path):
    (source, *_), examples = with_mtp(variant), [Example(None, *prompts(21, 12))]
    publish(Path(source.source), "fp8 by tensor", tmp_path / "packed", tmp_path / "twin")

    def drafts(folder):
        model = load_model(str(folder))
        formats = {"weights": model.architecture.quantization or "fp32"}
        (replica,) = plan_for(model, [(4, [1], "fp32", formats)]).replicas
        layouts = layouts_of(replica, {rank.id: "cpu" for rank in replica.ranks})
        return LayerwiseReplay(model.architecture, folder, layouts, examples, "").mtp_drafts(3)

    packed = load_file(tmp_path / "packed" / "model.safetensors")
    assert any(re.search(r"(eh_proj|mtp\.fc)\.weight_scale", name) for name in packed)
    assert drafts(tmp_path / "packed") == drafts(tmp_path / "twin")


@pytest.fixture
def indexed(with_mtp, tmp_path):
    """A model, and an index that puts each of its tensors in a file of that name."""

    def make(variant, rename=lambda name: name):
        model, *_ = with_mtp(variant)
        shutil.copy(f"{model.source}/config.json", tmp_path)
        with safe_open(f"{model.source}/model.safetensors", "pt") as file:
            names = list(map(rename, file.keys()))
        index = {"weight_map": dict(zip(names, names, strict=True))}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
        return model

    return make


@pytest.mark.parametrize(("variant", "head"), [("qwen3_5_moe", "mtp."), ("glm5_next", "layers.4.")])
def test_a_host_fetches_the_head_only_to_draft_and_never_a_vision_tower(
    indexed, tmp_path, variant, head
):
    plan = plan_for(model := indexed(variant), ONE_CARD)
    plain, drafting = (
        needed_files(tmp_path, model, files_by_host(each)["box"].layers)
        for each in (plan, speculating(plan, MTP))
    )
    every = needed_files(tmp_path, model, None)
    assert set(drafting) - set(plain) == {name for name in every if head in name} != set()
    assert set(every) - set(drafting) == {name for name in every if "visual" in name} != set()


def test_an_unknown_layout_is_refused_from_the_index_alone(indexed, tmp_path):
    model = indexed("qwen3_5_moe", lambda name: name.replace("gate_up_proj", "gate_up_proj_blocks"))
    with pytest.raises(InputError, match=r"layers.2.mlp.experts.0.gate_proj in a layout"):
        needed_files(tmp_path, model, {2, 3})


def test_a_head_that_was_left_out_is_named(indexed, tmp_path):
    model = indexed("qwen3_5", lambda name: name.replace("mtp.", "other."))
    with pytest.raises(InputError, match="without --speculate mtp"):
        needed_files(tmp_path, model, {3, 4})
