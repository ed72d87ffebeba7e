import math
import random
import shutil
import weakref
from dataclasses import replace

import pytest
import torch
from checkpoints import greedy
from deployments import ONE_CARD, UNEVEN, complete, plan_for, serving, speculating, split
from published import publish
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from trials import chat_model, made_up_prompts, save_tokenizer, trial_of

from mixfleet.common.errors import InputError, MixfleetError
from mixfleet.executor.model.loader.weights import WeightLoader
from mixfleet.executor.tools.validate.metrics import measure, model_acceptance, ngram_acceptance
from mixfleet.executor.tools.validate.sample import Example
from mixfleet.executor.tools.validate.validate import Thresholds, validate
from mixfleet.planner.models.sources import load_model
from mixfleet.planner.plan.placement import Speculation

pytestmark = pytest.mark.slow

THRESHOLDS = Thresholds(min_agreement=0.9, max_kl=0.05, max_perplexity_rise=0.05)
PROMPTS = made_up_prompts(9, 30, 300)  # the last takes two chunks
ANSWER_TOKENS, END = 10, 1


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("llama"))


def check(plan, prompts=PROMPTS, thresholds=THRESHOLDS, **options):
    return validate(trial_of(plan), prompts, thresholds, answer_tokens=ANSWER_TOKENS, **options)


def altered(model, folder, change, tensor="model.layers.2.mlp.down_proj.weight"):
    shutil.copytree(model.source, folder)
    tensors = load_file(folder / "model.safetensors")
    tensors[tensor] = change(tensors[tensor]).contiguous()
    save_file(tensors, folder / "model.safetensors")
    return load_model(str(folder))


def ids_of(prompt):
    return [3, *(int(word[1:]) for word in prompt.turns[0].content.split()), 4]


@pytest.mark.parametrize("variant", ["llama-tied", "llama-longrope", "mistral", "deepseek_v3"])
def test_an_unquantized_plan_agrees_and_has_transformers_perplexity(tmp_path, variant):
    model, reference = chat_model(tmp_path, variant)
    result = check(plan_for(model, UNEVEN), PROMPTS[2:])
    quality, ids = result.kinds[0].quality, torch.tensor([ids_of(PROMPTS[2])])
    assert (result.failures, result.served_agreement, quality.top1_agreement) == ((), 1, 1)
    assert quality.kl < 1e-6
    expected = reference(ids, labels=ids).loss.exp().item()
    assert (quality.perplexity, quality.reference_perplexity) == pytest.approx([expected] * 2, 1e-4)


@torch.inference_mode()
def test_a_damaged_model_fails_with_the_figures_that_transformers_gives(llama, tmp_path):
    model, intact = llama
    broken = altered(model, tmp_path / "broken", lambda weight: 3 * weight.flip(0))
    result = check(plan_for(broken, UNEVEN), reference=model)

    damaged = AutoModelForCausalLM.from_pretrained(broken.source)
    kl, agrees, served, losses = [], [], [], {intact: [], damaged: []}
    for asked in map(ids_of, PROMPTS):
        answer = greedy(damaged, asked, ANSWER_TOKENS)
        ids = torch.tensor(asked + answer[: [*answer, END].index(END) + 1])
        logs = {each: each(ids[None]).logits[0, :-1].log_softmax(1) for each in losses}
        p, q = (torch.distributions.Categorical(logits=each) for each in logs.values())
        kl.append(torch.distributions.kl_divergence(p, q))
        agrees += (p.mode == q.mode).tolist()
        served += (p.mode == ids[1:])[len(asked) - 1 :].tolist()
        for each in losses:
            losses[each] += [-logs[each][n, token].item() for n, token in enumerate(asked[1:])]
    before, after = (math.exp(sum(each) / len(each)) for each in losses.values())

    quality = result.kinds[0].quality
    assert (quality.tokens, result.answer_tokens) == (len(agrees), len(served))
    assert quality.top1_agreement == pytest.approx(sum(agrees) / len(agrees))
    assert result.served_agreement == pytest.approx(sum(served) / len(served))
    assert quality.kl == pytest.approx(torch.cat(kl).mean().item(), 1e-3)
    assert quality.kl_p99 == pytest.approx(torch.cat(kl).quantile(0.99).item(), 1e-3)
    assert quality.perplexity_change == pytest.approx(after / before - 1, abs=1e-4)
    ranked = sorted(zip(kl, PROMPTS, strict=True), key=lambda pair: -pair[0].mean())
    assert [worst.where for worst in quality.worst] == [prompt.where for _, prompt in ranked]
    assert quality.worst[0].kl == pytest.approx(ranked[0][0].max().item(), 1e-3)
    assert all(flag in " ".join(result.failures) for flag in ("--min-agreement", "--max-kl"))


def test_a_rise_in_perplexity_fails_by_itself(llama, tmp_path):
    overconfident = altered(llama[0], tmp_path / "model", lambda w: 2 * w, "lm_head.weight")
    lax = replace(THRESHOLDS, max_kl=100)
    result = check(plan_for(overconfident, ONE_CARD), PROMPTS[:2], lax, reference=llama[0])
    assert ["--max-perplexity-rise" in failure for failure in result.failures] == [True]


def test_each_kind_of_replica_is_measured_in_its_own_formats(llama):
    formats = [{}, {"kv": "int8"}, {}, {"weights": "int4"}]
    plan = plan_for(llama[0], *([(4, [1], "fp32", each)] for each in formats))
    result = check(split(plan), PROMPTS[:2])
    assert [kind.replicas for kind in result.kinds] == [("r0", "r2"), ("r1",), ("r3",)]
    exact, int8_kv, int4 = (kind.quality.kl for kind in result.kinds)
    assert exact < 1e-6 < int8_kv < THRESHOLDS.max_kl < int4
    assert {f[:2] for f in result.failures if f.startswith("r")} == {"r3"}


def test_a_shared_opening_counts_once(llama):
    first, second = made_up_prompts(6, 6)
    system = replace(PROMPTS[1].turns[0], role="system")
    prompts = [replace(each, turns=(system, *each.turns)) for each in (first, second, first)]
    result = check(plan_for(llama[0], ONE_CARD), [*prompts, *made_up_prompts(1100)])
    opening, own = 1 + 30 + 1, 6 + 1
    assert result.kinds[0].quality.tokens == opening - 1 + 2 * own + result.answer_tokens
    assert result.prompts == 2
    assert ["repeat" in result.notes[0], "1,024 tokens" in result.notes[1]] == [True, True]


def test_only_one_layer_is_held_at_a_time(llama, monkeypatch):
    load, loaded, held = WeightLoader.load, [], []

    def watched(loader, layers, progress):
        weights = load(loader, layers, progress)
        if layers != (0, 4):  # the worker's
            loaded.extend(map(weakref.ref, weights.layers))
            held.append(sum(layer() is not None for layer in loaded))
        return weights

    monkeypatch.setattr(WeightLoader, "load", watched)
    check(plan_for(llama[0], ONE_CARD), PROMPTS[:1])
    assert held == [1] * 8


def test_a_rank_that_cannot_load_stops_the_others(llama, monkeypatch):
    load = WeightLoader.load

    def second_fails(loader, layers, progress):
        if layers == (2, 3) and loader.shard.heads[0]:
            raise InputError("unreadable")
        return load(loader, layers, progress)

    monkeypatch.setattr(WeightLoader, "load", second_fails)
    with pytest.raises(InputError, match="unreadable"):
        check(plan_for(llama[0], [(4, [1, 1])]), PROMPTS[:1])


def test_a_published_checkpoint_is_compared_with_its_reference(tmp_path):
    original, _ = chat_model(tmp_path / "original", hidden_size=96, intermediate_size=160)
    publish(tmp_path / "original", "awq", tmp_path / "awq", tmp_path / "twin")
    awq, twin = (load_model(str(save_tokenizer(tmp_path / name))) for name in ("awq", "twin"))
    plan = plan_for(awq, [(4, [1, 1], "fp32", {"weights": "int4"})])
    with pytest.raises(InputError, match=r"published in int4.*--reference"):
        check(plan)
    lossy, exact, own = (check(plan, PROMPTS[:1], reference=m) for m in (original, twin, awq))
    assert lossy.failures and exact.kinds[0].quality.kl < 1e-4
    assert "itself in int4" in own.notes[0]


def test_logits_that_are_not_finite_fail(llama, tmp_path):
    poisoned = altered(llama[0], tmp_path / "poisoned", lambda weight: weight * math.nan)
    with pytest.raises(MixfleetError, match="line 1: the reference gives NaN"):
        check(plan_for(llama[0], ONE_CARD), PROMPTS[:1], reference=poisoned)


def test_refusals(llama, tmp_path):
    plan = plan_for(llama[0], ONE_CARD)
    other, _ = chat_model(tmp_path, vocab_size=300)
    for role in ("reference", "draft"):
        with pytest.raises(InputError, match=f"The {role} .* vocabulary of 300"):
            check(plan, **{role: other})
    with pytest.raises(InputError, match="All the prompts leave no room"):
        check(plan, made_up_prompts(1022))


@pytest.mark.parametrize("chance", [0, 0.3, 0.8, 1])
def test_acceptance_is_the_figure_that_the_planner_takes(chance):
    chooser = random.Random(0)

    def drafter(text, depth):
        return [int(chooser.random() < chance) for _ in range(depth)]

    found = measure("x", [Example(PROMPTS[0], (1,), (1,) * 2001)] * 3, [drafter] * 3, depth=3)
    assert found.acceptance == pytest.approx(chance, abs=0.02)
    planned = Speculation("x", 3, found.acceptance).tokens_per_step
    assert found.tokens_per_step == pytest.approx(planned, 0.01)


def test_ngrams_are_accepted_where_the_answer_copies(llama):
    plan, asked = plan_for(llama[0], ONE_CARD), tuple(range(100))
    copied, new = (Example(PROMPTS[0], asked, answer) for answer in (asked, asked[::-1]))
    assert ngram_acceptance(plan, [copied]).acceptance > 0.95
    assert ngram_acceptance(plan, [new]).acceptance == 0


def test_a_drafts_acceptance_is_what_serving_finds(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("mixfleet.planner.scheduling.drafting.DraftPolicy.depth", lambda *_: 3)
    draft = altered(llama[0], tmp_path / "draft", lambda weight: 0.5 * weight)
    plan = speculating(plan_for(llama[0], ONE_CARD), draft, tokens=3)
    trial = trial_of(plan)
    (example,), _ = trial.encode(PROMPTS[:1])

    async def session(backend):
        (answer,) = await complete(backend, [example.asked], 120)
        return tuple(answer), backend.status()[0].accepted_tokens

    answer, accepted = serving(plan, session)
    found = model_acceptance(trial, [replace(example, answer=answer)], draft)
    assert 0.2 < found.acceptance < 0.95
    # Serving has no use for a draft of the very last token.
    assert round(found.acceptance * found.judged_tokens) - accepted in (0, 1)
