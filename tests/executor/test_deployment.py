"""What a request can rely on, with workers on threads."""

import asyncio
import math

import pytest
import torch
from checkpoints import VOCAB, build_checkpoint, greedy
from deployments import (
    GREEDY,
    ONE_CARD,
    UNEVEN,
    ThreadLauncher,
    complete,
    plan_for,
    prompts,
    rest_of,
    run,
    serving,
)

from mixfleet.common.errors import InputError
from mixfleet.executor.control import supervisor
from mixfleet.executor.deployment import Deployment
from mixfleet.executor.engines.native.worker import model_runner
from mixfleet.executor.engines.native.worker_group import WorkerGroup
from mixfleet.executor.model.kv_cache import KvCache
from mixfleet.executor.types import Generation, GenerationError, SamplingParams
from mixfleet.planner.models.sources import load_model

pytestmark = pytest.mark.slow


def test_steps_are_chunked_and_overlap_within_the_limits(tiny, monkeypatch):
    model, reference = tiny()
    sent, send = [], WorkerGroup.send

    def record(crew, step):
        send(crew, step)
        sent.append((step, crew._steps_in_flight))

    monkeypatch.setattr(WorkerGroup, "send", record)
    asked = prompts(100, 3, 50, 8, 30)
    plan = plan_for(model, UNEVEN, max_batch_tokens=16, max_sequences=3)
    answers = serving(plan, lambda backend: complete(backend, asked, 8))
    assert answers == [greedy(reference, prompt, 8) for prompt in asked]
    assert max(sum(len(chunk.tokens) for chunk in step.chunks) for step, _ in sent) == 16
    assert max(in_flight for _, in_flight in sent) == 3
    assert any(not chunk.outputs for step, _ in sent for chunk in step.chunks)
    assert any(len(step.chunks) > 1 for step, _ in sent)


def test_each_rank_has_the_kv_pool_that_its_plan_says(tiny, monkeypatch):
    pools, allocate = [], KvCache.allocate

    def record(*arguments):
        cache = allocate(*arguments)
        pools.append(cache.nbytes)
        return cache

    monkeypatch.setattr(KvCache, "allocate", record)
    plan = plan_for(tiny()[0], [(1, [1], "bf16"), (3, [3, 1, 2])])
    serving(plan, lambda backend: complete(backend, prompts(5), 1))
    assert sorted(pools) == sorted(rank.memory.kv_bytes for rank in plan.replicas[0].ranks)


def test_a_prefix_goes_back_to_the_replica_that_holds_it(tiny):
    model, reference = tiny()
    shared, *endings = prompts(70, 5, 9, 2)

    async def session(backend):
        cached = []
        for ending in endings:
            outputs = [t async for t in backend.generate(Generation(shared + ending, 6, GREEDY))]
            assert [id for t in outputs for id in t.ids] == greedy(reference, shared + ending, 6)
            cached.append(outputs[0].cached_tokens)
        assert cached == [0, 64, 64]
        assert min(status.steps for status in backend.status()) == 0
        await complete(backend, prompts(*[30] * 6, seed=1), 4)
        assert min(status.steps for status in backend.status()) > 0

    serving(plan_for(model, ONE_CARD, ONE_CARD), session)


def test_seeded_text_survives_batching_preemption_and_layout(tiny):
    model, _ = tiny()
    asked, sampling = prompts(20, 9, 31, 14), SamplingParams(1.5, 0.95, 50, seed=-(10**30))

    async def one_by_one(backend):
        return [(await complete(backend, [prompt], 40, sampling))[0] for prompt in asked]

    async def crowded(backend):
        answers = await complete(backend, asked, 40, sampling)
        assert backend.status()[0].preemptions > 0
        return answers

    tight = plan_for(model, UNEVEN, kv_tokens=128, max_context=128)
    assert serving(tight, crowded) == serving(plan_for(model, ONE_CARD), one_by_one)


@pytest.mark.parametrize("sampling", [SamplingParams(), SamplingParams(math.inf, top_k=10**30)])
def test_unseeded_requests_differ(tiny, sampling):
    plan = plan_for(tiny()[0], ONE_CARD)
    first, second = serving(plan, lambda backend: complete(backend, prompts(5) * 2, 30, sampling))
    assert first != second


def test_a_stop_token_ends_the_stream_and_is_in_it(tiny):
    model, reference = tiny()
    (prompt,) = prompts(10)
    expected = greedy(reference, prompt, 4)

    async def session(backend):
        stopped = Generation(prompt, 50, GREEDY, frozenset(expected[-1:]))
        for generation, reason in [(stopped, "stop"), (Generation(prompt, 4, GREEDY), "length")]:
            outputs = [tokens async for tokens in backend.generate(generation)]
            assert [id for tokens in outputs for id in tokens.ids] == expected
            assert [tokens.finish_reason for tokens in outputs] == [None, None, None, reason]

    serving(plan_for(model, ONE_CARD), session)


def test_a_request_that_is_given_up_frees_its_pages(tiny):
    model, reference = tiny()
    decoding, prefilling, queued, unstarted, later = prompts(40, 600, 30, 30, 50)

    async def session(backend):
        def load():
            (status,) = backend.status()
            return status.running, status.waiting, status.kv_tokens_in_use > 0

        backend.generate(Generation(unstarted, 900, GREEDY))
        assert load() == (0, 0, False)
        stream = backend.generate(Generation(decoding, 900, GREEDY))
        await anext(stream)
        task = asyncio.create_task(complete(backend, [prefilling, queued], 400))
        while load() != (2, 1, True):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        await stream.aclose()
        assert load() == (0, 0, False)
        assert await complete(backend, [later], 10) == [greedy(reference, later, 10)]

    serving(plan_for(model, UNEVEN, max_sequences=2), session)


def test_logits_that_are_not_finite_fail_that_request_alone(tmp_path):
    reference, poison = build_checkpoint(tmp_path), VOCAB - 1
    reference.model.embed_tokens.weight.data[poison] = torch.inf
    reference.save_pretrained(tmp_path)
    shared, other = list(range(40)), list(range(50, 60))

    async def session(backend):
        bystander = asyncio.create_task(complete(backend, [other], 10))
        with pytest.raises(GenerationError, match="not finite"):
            await complete(backend, [[*shared, poison]], 5)
        assert await bystander == [greedy(reference, other, 10)]
        # The failed request's first pages hold NaNs too, so they must not be found in the cache.
        assert await complete(backend, [shared], 5) == [greedy(reference, shared, 5)]
        assert backend.status()[0].kv_tokens_in_use == 0

    serving(plan_for(load_model(str(tmp_path)), ONE_CARD, max_batch_tokens=64), session)


def test_a_request_that_raises_in_every_worker_is_told_why(tiny, monkeypatch):
    def out_of_memory(self, step):
        raise torch.OutOfMemoryError("no room")

    async def session(backend):
        with pytest.raises(GenerationError, match="box/0 reports: OutOfMemoryError: no room"):
            await complete(backend, prompts(5), 5)
        assert backend.status()[0].state == "failed"

    monkeypatch.setattr(supervisor, "FIRST_PAUSE_S", 0.01)
    monkeypatch.setattr(model_runner.ModelRunner, "run", out_of_memory)
    serving(plan_for(tiny()[0], ONE_CARD), session)


def test_leaving_ends_open_streams(tiny):
    async def main():
        async with Deployment(plan_for(tiny()[0], ONE_CARD), ThreadLauncher()) as backend:
            stream = backend.generate(Generation([1], 1000, GREEDY))
            await anext(stream)
        with pytest.raises(GenerationError, match="shut down"):
            await rest_of(stream)

    run(main())


@pytest.mark.parametrize(
    ("generation", "complaint"),
    [
        (Generation([], 1), "at least one prompt token"),
        (Generation([1], 0), "one output token"),
        (Generation([1] * 1000, 25), "1,025 tokens, and no replica holds more than 1,024"),
        (Generation([1, VOCAB], 1), "from 0 to 210"),
        (Generation([-1], 1), "from 0 to 210"),
        (Generation([1], 1, SamplingParams(temperature=math.nan)), "temperature"),
        (Generation([1], 1, SamplingParams(top_p=1.5)), "top_p"),
        (Generation([1], 1, SamplingParams(top_k=-(10**30))), "top_k"),
    ],
)
def test_a_bad_request_is_refused_by_the_call(tiny, generation, complaint):
    async def session(backend):
        with pytest.raises(InputError, match=complaint):
            backend.generate(generation)

    serving(plan_for(tiny()[0], ONE_CARD), session)
