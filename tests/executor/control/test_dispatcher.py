"""Where the dispatcher puts requests: by their prompts, in fair shares, and each tenant apart."""

import asyncio
import random
from dataclasses import replace

import pytest
from checkpoints import VOCAB, greedy
from deployments import (
    GREEDY,
    ONE_CARD,
    holds_nothing,
    plan_for,
    prompts,
    rest_of,
    serving,
    speculating,
    split,
    until,
)

from mixfleet.executor.control import running_plan
from mixfleet.executor.engines import request
from mixfleet.executor.types import Generation, SamplingParams
from mixfleet.planner.workload.workload import Workload

pytestmark = pytest.mark.slow

NEVER = frozenset({VOCAB})  # a stop token that does not come


def with_contexts(plan, *contexts, shares=None):
    replicas = tuple(
        replace(each, share=share, limits=replace(each.limits, max_context=context))
        for each, context, share in zip(
            plan.replicas, contexts, shares or [r.share for r in plan.replicas], strict=True
        )
    )
    return replace(plan, replicas=replicas, workload=Workload(8, 8))


def choices(prompt, count, tokens, parent="large"):
    return [Generation(prompt, tokens, SamplingParams(seed=n), parent=parent) for n in range(count)]


def start(backend, generations):
    return [asyncio.create_task(rest_of(backend.generate(each))) for each in generations]


@pytest.mark.parametrize("open_ended", [True, False])
def test_requests_that_allow_a_long_answer_follow_the_planned_shares(tiny, open_ended):
    async def session(backend):
        asked = [
            Generation(prompt, 1000, GREEDY, NEVER, open_ended) for prompt in prompts(*[8] * 20)
        ]
        tasks = start(backend, asked)
        await asyncio.sleep(0)
        counts = [status.running + status.waiting for status in backend.status()]
        for task in tasks:
            task.cancel()
        await until(lambda: holds_nothing(backend))
        return counts

    plan = with_contexts(plan_for(tiny()[0], ONE_CARD, ONE_CARD), 64, 1024, shares=(0.9, 0.1))
    assert serving(plan, session) == [18, 2]


@pytest.mark.parametrize("form", [speculating, split])
def test_an_answer_that_outgrows_replica_after_replica_is_unchanged(tiny, form):
    async def session(backend):
        output = await asyncio.gather(
            *start(backend, [Generation(prompt, 70, GREEDY, NEVER) for prompt in asked])
        )
        await until(lambda: holds_nothing(backend))
        assert all(status.steps and not status.restarts for status in backend.status())
        return output

    (model, reference), asked = tiny(), prompts(3, 16, 23, 31)
    plan = form(plan_for(model, ONE_CARD, ONE_CARD, ONE_CARD))
    contexts = (32, 48, 128) if form is speculating else (64, 32, 128)
    plan = with_contexts(plan, *contexts, shares=(0.9, 0.09, 0.01))
    assert serving(plan, session) == [greedy(reference, prompt, 70) for prompt in asked]


@pytest.mark.parametrize("form", [lambda plan: replace(plan, replicas=plan.replicas[:1]), split])
def test_many_choices_leave_slots_for_others_and_share_the_rest(tiny, form):
    async def session(backend):
        def running():
            return backend.status()[-1].running

        (prompt,) = prompts(20)
        large = start(backend, choices(prompt, 128, 1000))
        await until(lambda: running() == 6)
        assert len(await rest_of(backend.generate(Generation(prompt, 3)))) == 3
        await asyncio.gather(*start(backend, choices(prompt, 4, 3, parent="small")))
        assert not any(task.done() for task in large)
        for task in large:
            task.cancel()
        await until(lambda: holds_nothing(backend))

    serving(form(plan_for(tiny()[0], ONE_CARD, ONE_CARD, kv_tokens=16_384)), session)


def test_choices_that_grow_past_their_share_of_kv_give_way_and_lose_nothing(tiny, monkeypatch):
    monkeypatch.setattr(running_plan, "TICK_S", 0.001)

    async def session(backend):
        asked = [replace(each, stop_token_ids=NEVER) for each in choices(prompts(20)[0], 6, 150)]
        tasks, most = start(backend, asked), 0
        while not all(task.done() for task in tasks):
            most = max(most, backend.status()[0].running)
            await asyncio.sleep(0.001)
        alone = [await rest_of(backend.generate(replace(each, parent=None))) for each in asked[-2:]]
        assert [task.result() for task in tasks[-2:]] == alone
        return most, backend.status()[0].preemptions

    plan = with_contexts(plan_for(tiny()[0], ONE_CARD, kv_tokens=640), 256)
    assert serving(plan, session) == (6, 0)


def test_a_choice_whose_client_falls_behind_waits_off_its_replica(tiny, monkeypatch):
    monkeypatch.setattr(request, "MOST_UNREAD", 5)

    async def session(backend):
        stream = backend.generate(Generation(prompt, 30, GREEDY, parent="slow"))
        first = await anext(stream)
        await until(lambda: holds_nothing(backend))
        assert backend.status()[0].steps < 30
        return [*first.ids, *await rest_of(stream)]

    (model, reference), (prompt,) = tiny(), prompts(20)
    assert serving(plan_for(model, ONE_CARD), session) == greedy(reference, prompt, 30)


def test_a_list_of_prompts_does_not_fill_the_prefill_queue(tiny):
    async def session(backend):
        tasks = start(backend, [Generation(each, 1, parent="a") for each in prompts(*[100] * 12)])
        most = 0
        while not all(task.done() for task in tasks):
            most = max(most, (status := backend.status()[0]).running + status.waiting)
            await asyncio.sleep(0)
        return most

    assert serving(plan_for(tiny()[0], ONE_CARD), session) == 1


def test_any_mix_of_requests_and_hang_ups_ends_with_nothing_held(tiny, monkeypatch):
    monkeypatch.setattr(running_plan, "TICK_S", 0.01)

    async def session(backend):
        rng, kept = random.Random(0), {}
        for number in range(14):
            prompt, tokens = prompts(rng.randint(1, 60), seed=number)[0], rng.randint(1, 40)
            asked = choices(prompt, rng.choice([1, 2, 9]), tokens, parent=str(number))
            tasks = start(backend, [replace(each, stop_token_ids=NEVER) for each in asked])
            await asyncio.sleep(0.01)
            for task in tasks:
                if rng.random() < 0.3:
                    task.cancel()
                else:
                    kept[task] = tokens
        assert [len(each) for each in await asyncio.gather(*kept)] == list(kept.values())
        await until(lambda: holds_nothing(backend))

    plan = plan_for(tiny()[0], ONE_CARD, ONE_CARD, ONE_CARD, kv_tokens=256, max_sequences=4)
    serving(with_contexts(split(plan), 128, 48, 128), session)


@pytest.mark.parametrize("form", [lambda plan: replace(plan, replicas=plan.replicas[:1]), split])
def test_only_requests_with_the_same_salt_share_cached_pages(tiny, form):
    async def session(backend):
        async def cached(salt):
            stream = backend.generate(Generation(prompts(40)[0], 2, cache_salt=salt))
            return [tokens.cached_tokens async for tokens in stream][-1]

        return [await cached(salt) for salt in ("", "a", "b", "a", "", "b")]

    assert serving(form(plan_for(tiny()[0], ONE_CARD, ONE_CARD)), session) == [0, 0, 0, 32, 32, 32]
