"""Penalties, biases, min_p, grammars and logprobs, against transformers' logits and processors."""

import asyncio
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from deployments import (
    ONE_CARD,
    ThreadLauncher,
    holds_nothing,
    plan_for,
    rest_of,
    serving,
    speculating,
    split,
    until,
)
from markups import END, save_tokenizer
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    SequenceBiasLogitsProcessor,
    TemperatureLogitsWarper,
)

from mixfleet.common.errors import InputError
from mixfleet.executor.engines.request import InflightRequest
from mixfleet.executor.model.layers.sampler import sample
from mixfleet.executor.types import Generation, Grammar, LogitsOptions, SamplingParams
from mixfleet.executor.vocabulary import load_vocabulary, matcher_for
from mixfleet.planner.scheduling.drafting import DraftPolicy

pytestmark = pytest.mark.slow

VOCAB = 347  # more than the tokenizer has, as is usual
DIGITS = {"type": "array", "items": {"enum": [1, 2, None]}, "minItems": 3, "maxItems": 6}
GRAMMARS = [f"start: %json {json.dumps(DIGITS)}", "start: /(ab|ba| ){12,}/"]


@pytest.fixture(scope="module")
def checkpoint(tiny):
    """The model, transformers' copy of it, and its end tokens."""
    model, reference = tiny(vocab_size=VOCAB)
    end = save_tokenizer(Path(model.source), template=None).token_to_id(END)
    Path(model.source, "generation_config.json").write_text(json.dumps({"eos_token_id": end}))
    return model, reference, frozenset([end])


def random_generation(rng, index, ends):
    favoured = rng.sample(range(1, VOCAB), 3)  # so that there are repeats to penalise and draft
    changes = {
        "presence_penalty": rng.uniform(-2, 2),
        "frequency_penalty": rng.uniform(-0.5, 2),
        "repetition_penalty": rng.uniform(0.6, 2),
        "min_p": rng.uniform(0.05, 0.5),
        "logit_bias": tuple((token, rng.uniform(3, 6)) for token in favoured),
        "grammar": Grammar(rng.choice(GRAMMARS), ends),
    }
    chosen = {name: value for name, value in changes.items() if rng.random() < 0.5}
    logits_options = LogitsOptions(**chosen) if index % 6 else None
    logprobs = rng.choice([None, 0, 3])
    sampling = SamplingParams(
        rng.choice([0, 0.7]), seed=index, logits_options=logits_options, logprobs=logprobs
    )
    return Generation(rng.choices(favoured, k=rng.randint(1, 40)), 24, sampling, ends)


@torch.inference_mode()
def check(checkpoint, generation, output, logprobs):
    """Each token is the one drawn from transformers' logits for the text before it."""
    model, reference, ends = checkpoint
    prompt, sampling = generation.prompt, generation.sampling
    logits_options, ids = (
        sampling.logits_options or LogitsOptions(),
        torch.tensor([prompt + output]),
    )
    logits = reference(ids).logits[0, len(prompt) - 1 : -1]
    vocabulary = load_vocabulary(Path(model.source), ends)
    matcher = logits_options.grammar and matcher_for(logits_options.grammar.lark, vocabulary)
    assert len(output) == generation.max_tokens or output[-1] in ends
    for at, token in enumerate(output):
        before, scores = ids[:, : len(prompt) + at], logits[at : at + 1].clone()
        if logits_options.logit_bias:
            biases = [[[id], bias] for id, bias in logits_options.logit_bias]
            scores = SequenceBiasLogitsProcessor(biases)(before, scores)
        scores = RepetitionPenaltyLogitsProcessor(logits_options.repetition_penalty)(before, scores)
        counts = before[0, len(prompt) :].bincount(minlength=VOCAB)  # OpenAI's formula
        scores -= (
            counts * logits_options.frequency_penalty
            + (counts > 0) * logits_options.presence_penalty
        )
        if matcher:
            allowed = list(
                matcher.compute_logit_bias()[: vocabulary.vocab_size].ljust(VOCAB, b"\0")
            )
            scores[0, torch.tensor(allowed) == 0] = -torch.inf
            matcher.consume_token(token)
        warmed = TemperatureLogitsWarper(sampling.temperature or 1.0)(before, scores)
        scores[MinPLogitsWarper(logits_options.min_p)(before, warmed).isinf()] = -1e30
        assert sample(scores, [sampling], np.array([len(prompt) + at])).item() == token
    if sampling.logprobs is None:
        assert not logprobs
        return
    for row, token, (chosen, best) in zip(logits.log_softmax(1), output, logprobs, strict=True):
        assert chosen == pytest.approx(row[token].item(), abs=1e-3)
        values = pytest.approx([value for _, value in best], abs=1e-3)
        assert row.topk(sampling.logprobs).values.tolist() == values
        assert [row[id].item() for id, _ in best] == values


async def answer(backend, generation):
    pieces = [tokens async for tokens in backend.generate(generation)]
    return [id for p in pieces for id in p.ids], [each for p in pieces for each in p.logprobs]


def test_through_preemption_and_beside_a_grammar_that_fails(checkpoint):
    (model, _, ends), rng = checkpoint, random.Random(0)
    asked = [random_generation(rng, index, ends) for index in range(18)]
    broken = Generation(
        [1], 5, SamplingParams(logits_options=LogitsOptions(grammar=Grammar("start: lost", ends)))
    )

    async def session(backend):
        loads = load_vocabulary.cache_info().misses
        answers = asyncio.gather(*(answer(backend, each) for each in asked))
        with pytest.raises(InputError, match=r"format failed.*lost"):
            await rest_of(backend.generate(broken))
        results = await answers
        assert load_vocabulary.cache_info().misses == loads  # it would stop the heartbeat
        return results, backend.status()[0].preemptions

    load_vocabulary.cache_clear()
    results, preemptions = serving(
        plan_for(model, ONE_CARD, kv_tokens=128, max_context=64), session
    )
    assert preemptions
    for generation, result in zip(asked, results, strict=True):
        check(checkpoint, generation, *result)


@pytest.mark.parametrize("kind", ["ngram", "model"])
def test_through_hand_offs_pipelines_drafts_and_a_fault(checkpoint, monkeypatch, kind):
    (model, _, ends), rng, launcher = checkpoint, random.Random(1), ThreadLauncher()
    asked = [random_generation(rng, index, ends) for index in range(20)]
    gain, interrupt, replayed, victims = InflightRequest.gain, InflightRequest.interrupt, [], []

    def gain_and_kill(job, *rest):
        """Once half of the requests have had their turn, half-way through a steered one."""
        gain(job, *rest)
        logits_options, late = (
            job.sampling.logits_options or LogitsOptions(),
            job.sampling.seed >= 10,
        )
        if (
            victims
            and late
            and logits_options.grammar
            and logits_options.penalises
            and len(job.output) > 3
        ):
            victims.pop().kill()

    def note_replay(job, *rest):
        replayed.append(bool(job.output and job.sampling.logits_options))
        interrupt(job, *rest)

    async def session(backend):
        sampler = backend.status()[1].workers[1].pid
        victims.extend(each for each in launcher._workers if each._process.pid == sampler)
        results = await asyncio.gather(*(answer(backend, each) for each in asked))
        await until(lambda: holds_nothing(backend))
        prefill, decode = backend.status()
        assert prefill.hand_offs and 0 < decode.accepted_tokens < decode.drafted_tokens
        assert any(replayed)
        return results

    monkeypatch.setattr(InflightRequest, "gain", gain_and_kill)
    monkeypatch.setattr(InflightRequest, "interrupt", note_replay)
    monkeypatch.setattr(DraftPolicy, "depth", lambda *_: rng.randint(0, 3))
    layouts = ONE_CARD, [(2, [1]), (2, [1, 2])]
    plan = split(plan_for(model, *layouts, max_sequences=4))
    results = serving(speculating(plan, model if kind == "model" else None), session, launcher)
    for generation, result in zip(asked, results, strict=True):
        check(checkpoint, generation, *result)


@pytest.mark.parametrize(
    ("limits", "survivors"),
    [
        ({"MASK_S_IN_A_REQUEST": -0.2}, 0),  # each mask is 0.2 s over, so three are too many
        ({"LARGE_GRAMMAR_CHARS": 0, "MASK_DEADLINE_S": 60}, 2),
        ({"MASK_S_IN_A_STEP": -1}, 1),  # one mask uses up the time of its grammar in that step
    ],
)
def test_a_grammar_that_holds_up_the_batch_fails_its_own_requests(
    checkpoint, monkeypatch, limits, survivors
):
    model, _, ends = checkpoint
    for name, value in limits.items():
        monkeypatch.setattr(
            f"mixfleet.executor.engines.native.worker.logits_processors.{name}", value
        )
    steered = SamplingParams(
        0, logits_options=LogitsOptions(grammar=Grammar("start: /a{99}/", ends))
    )

    async def session(backend):
        asked = [Generation([1], 9, sampling) for sampling in (SamplingParams(0), steered, steered)]
        streams = [rest_of(backend.generate(each)) for each in asked]
        return await asyncio.gather(*streams, return_exceptions=True)

    bystander, *others = serving(plan_for(model, ONE_CARD), session)
    assert len(bystander) == 9
    assert sum("takes too long" not in str(each) for each in others) == survivors
