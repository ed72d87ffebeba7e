"""Drafts change how many steps a text takes, and never the text."""

import asyncio
import copy
from ipaddress import ip_address
from itertools import product

import numpy as np
import psutil
import pytest
import torch
from checkpoints import VOCAB, greedy
from deployments import (
    GREEDY,
    ONE_CARD,
    UNEVEN,
    complete,
    holds_nothing,
    plan_for,
    prompts,
    rest_of,
    serving,
    speculating,
    split,
    until,
)
from scipy.stats import chisquare

from mixfleet.executor.engines.native.worker import model_runner
from mixfleet.executor.launch.local import LocalLauncher
from mixfleet.executor.model.decoder import Decoder
from mixfleet.executor.types import Generation, SamplingParams
from mixfleet.planner.cost.pipeline import ReplicaCost
from mixfleet.planner.models.sources import load_model
from mixfleet.planner.scheduling.drafting import DraftPolicy

pytestmark = pytest.mark.slow

FEW_TOKENS = 5  # a vocabulary in which any text repeats itself
TWO_STAGES = [(3, [1]), (1, [1, 1])]


@pytest.fixture
def always_drafting(monkeypatch):
    """A draft model as large as its target would never pay."""
    monkeypatch.setattr(DraftPolicy, "depth", lambda policy, decodes: policy._deepest)


@pytest.fixture
def blurred(tmp_path):
    """Gives a model with noise in its weights: a draft that is right only sometimes."""

    def blur(reference, noise=0.015):
        draft, generator = copy.deepcopy(reference), torch.Generator().manual_seed(1)
        for parameter in draft.parameters():
            parameter.data += noise * torch.randn(parameter.shape, generator=generator)
        draft.save_pretrained(tmp_path)
        return load_model(str(tmp_path))

    return blur


def in_vocabulary(texts, vocab):
    return [[token % vocab for token in text] for text in texts]


def assert_accepted_and_rejected(status):
    assert 0 < status.accepted_tokens < status.drafted_tokens


@pytest.mark.parametrize(
    "layouts",
    [[ONE_CARD], [UNEVEN], [[(1, [1]), (3, [1])], TWO_STAGES]],
    ids=["one card", "uneven", "split"],
)
@pytest.mark.parametrize("kind", ["request", "corpus", "model"])
def test_greedy_tokens(tiny, blurred, always_drafting, kind, layouts):
    model, reference = tiny(vocab_size=FEW_TOKENS) if kind == "request" else tiny()
    asked = in_vocabulary(prompts(1, 16, 27, 70), model.architecture.vocab)
    expected = [greedy(reference, prompt, 20) for prompt in asked]
    plan = plan_for(model, *layouts)
    plan = speculating(
        split(plan) if layouts[1:] else plan, blurred(reference) if kind == "model" else None
    )
    corpus = [[*answer[:9], (answer[9] + 1) % VOCAB, *answer[10:]] for answer in expected]

    async def session(backend):
        assert await complete(backend, asked, 20) == expected
        assert_accepted_and_rejected(backend.status()[-1])
        assert backend.status()[0].hand_offs == len(asked) * len(layouts[1:])
        assert holds_nothing(backend)

    serving(plan, session, corpus=corpus if kind == "corpus" else None)


@pytest.mark.parametrize("layouts", [[TWO_STAGES], [ONE_CARD, ONE_CARD]], ids=["whole", "split"])
def test_a_model_that_drafts_for_itself_is_always_right(tiny, always_drafting, layouts):
    """So its cache is whole: across pages, in a shared prefix, after hand-offs and preemption."""
    model, reference = tiny()
    shared, *endings = prompts(35, 3, 9, 14, 20)
    asked = [shared + ending for ending in endings]
    plan = plan_for(model, *layouts, kv_tokens=192, max_context=128)

    async def session(backend):
        assert await complete(backend, asked, 50) == [greedy(reference, p, 50) for p in asked]
        status = backend.status()[-1]
        assert status.preemptions > 0
        assert status.accepted_tokens == status.drafted_tokens > 0.6 * 50 * len(asked)

    serving(speculating(split(plan) if layouts[1:] else plan, model, tokens=4), session)


def test_drafts_take_no_more_logits_at_once_than_the_plan_has_room_for(
    tiny, always_drafting, monkeypatch
):
    (model, reference), asked, rows, run_head = tiny(), prompts(*[2] * 6), [], Decoder.run_head

    def count(decoder, hidden):
        rows.append(len(hidden))
        return run_head(decoder, hidden)

    monkeypatch.setattr(Decoder, "run_head", count)
    monkeypatch.setattr(model_runner, "FEW_LOGIT_ROWS", 1)
    plan = speculating(plan_for(model, [(4, [1, 1])], max_sequences=8), model, tokens=3)
    answers = serving(plan, lambda backend: complete(backend, asked, 14))
    assert answers == [greedy(reference, prompt, 14) for prompt in asked]
    assert 8 <= max(rows) <= 8 + 3


def test_a_stop_token_among_accepted_drafts_ends_the_text(tiny, always_drafting):
    model, reference = tiny()
    (prompt,) = prompts(10)
    expected = greedy(reference, prompt, 3)

    async def session(backend):
        stopped = Generation(prompt, 50, GREEDY, frozenset(expected[-1:]))
        outputs = [(t.ids, t.finish_reason) async for t in backend.generate(stopped)]
        assert outputs == [(expected[:1], None), (expected[1:], "stop")]
        assert holds_nothing(backend)

    serving(speculating(plan_for(model, ONE_CARD), model, tokens=4), session)


@pytest.mark.parametrize("kind", ["ngram", "model"])
def test_sampling_keeps_the_targets_distribution(tiny, blurred, always_drafting, kind):
    """Four tokens, of which the middle two are drafted, against their exact joint probabilities."""
    model, reference = tiny(vocab_size=FEW_TOKENS)
    prompt, draws, temperature = [0, 1, 2], 1500, 1.5
    endings = torch.tensor(list(product(range(FEW_TOKENS), repeat=3)))
    with torch.no_grad():
        logits = reference(
            torch.cat([torch.tensor(prompt).expand(len(endings), -1), endings], 1)
        ).logits
    chances = (logits[:, 2:-1].double() / temperature).softmax(2).gather(2, endings[..., None])
    expected = draws * chances.prod(1).flatten().numpy()

    async def session(backend):
        settings = [SamplingParams(temperature, seed=seed) for seed in range(draws)]
        streams = [backend.generate(Generation(prompt, 4, each)) for each in settings]
        return await asyncio.gather(*map(rest_of, streams)), backend.status()[0]

    plan = plan_for(model, ONE_CARD, max_sequences=100, max_batch_tokens=512, kv_tokens=4096)
    corpus = [[*prompt, first, 1, 3] for first in range(FEW_TOKENS)]
    draft = blurred(reference, noise=0.05) if kind == "model" else None
    answers, status = serving(speculating(plan, draft), session, corpus=corpus)
    assert status.drafted_tokens > draws
    assert 0.05 < status.accepted_tokens / status.drafted_tokens < 0.6
    assert answers == serving(plan, session)[0]

    counts = np.bincount(np.array(answers)[:, :3] @ [25, 5, 1], minlength=len(endings))
    rare = expected < 5  # pooled, as the test needs
    pooled = [np.append(each[~rare], each[rare].sum()) for each in (counts, expected)]
    assert chisquare(*pooled).pvalue > 1e-3


@pytest.mark.parametrize(
    ("right", "clients", "pays"), [(True, 1, True), (False, 1, False), (True, 8, False)]
)
def test_it_backs_off_when_drafts_are_wrong_or_the_batch_is_large(
    tiny, blurred, monkeypatch, right, clients, pays
):
    def decode_s(cost, decodes, depth, context):  # as on a card that saturates at four tokens
        return max(4, decodes * (1 + depth)) + depth

    monkeypatch.setattr(ReplicaCost, "decode_s", decode_s)
    (model, reference), tokens = tiny(), 160
    asked = prompts(*[2] * clients)

    async def session(backend):
        return await complete(backend, asked, tokens), backend.status()[0]

    draft = model if right else blurred(reference, noise=1)
    answers, status = serving(speculating(plan_for(model, ONE_CARD), draft), session)
    assert answers[0] == greedy(reference, asked[0], tokens)
    drafted_per_token = status.drafted_tokens / (clients * tokens)
    if pays:
        assert drafted_per_token > 0.6
    else:  # what is left is the probes, and the steps that it took to learn
        assert 0 < drafted_per_token < 0.35
    assert status.accepted_tokens == status.drafted_tokens or not right


def test_both_together_on_real_processes_until_the_prefill_replica_is_killed(
    tiny, blurred, always_drafting
):
    model, reference = tiny()
    asked, later = prompts(5, 27, 70), prompts(600, 40, seed=1)
    plan = speculating(
        split(plan_for(model, [(4, [1, 1])], [(1, [1]), (3, [1])])), blurred(reference)
    )

    async def session(backend):
        assert await complete(backend, asked, 20) == [greedy(reference, p, 20) for p in asked]
        prefill, decode = backend.status()
        assert (prefill.hand_offs, prefill.hand_off_failures) == (3, 0)
        assert_accepted_and_rejected(decode)
        workers = [psutil.Process(worker.pid) for worker in prefill.workers + decode.workers]
        sockets = [each for worker in workers for each in worker.net_connections()]
        assert all(ip_address(each.laddr.ip).is_loopback for each in sockets)

        answers = asyncio.create_task(complete(backend, later, 10))
        await until(lambda: backend.status()[1].running)
        workers[1].kill()
        assert await answers == [greedy(reference, prompt, 10) for prompt in later]
        assert backend.status()[0].hand_off_failures == 2
        assert holds_nothing(backend)

    serving(plan, session, LocalLauncher())
