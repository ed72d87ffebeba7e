"""Steps that start before the one before them has ended, as on a GPU, but here on CPU cards."""

import asyncio
import threading
from dataclasses import replace

import pytest
import torch
from checkpoints import greedy
from deployments import (
    GREEDY,
    ONE_CARD,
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

from mixfleet.executor.control import supervisor
from mixfleet.executor.engines.native import worker_group
from mixfleet.executor.engines.native.worker.model_runner import ModelRunner
from mixfleet.executor.types import (
    NOT_FINITE,
    Generation,
    GenerationError,
    LogitsOptions,
    SamplingParams,
)
from mixfleet.planner.scheduling.scheduler import runs_ahead

pytestmark = pytest.mark.slow


@pytest.fixture
def early(monkeypatch):
    """Makes every replica run ahead. Gives the steps that took a token not yet reported."""
    steps, send = [], worker_group.WorkerGroup.send

    def record(self, step):
        steps.extend([step] * any(chunk.tokens[0] < 0 for chunk in step.chunks))
        send(self, step)

    monkeypatch.setattr(worker_group, "runs_ahead", lambda *_: True)
    monkeypatch.setattr(worker_group.WorkerGroup, "send", record)
    return steps


def test_only_a_lone_stage_of_accelerators_without_drafts_runs_ahead(tiny):
    model, _ = tiny()
    on_gpus = plan_for(model, ONE_CARD, [(4, [1, 1])], [(2, [1]), (2, [1])], card="L4")
    plans = [on_gpus, speculating(plan_for(model, ONE_CARD, card="L4")), plan_for(model, ONE_CARD)]
    verdicts = [runs_ahead(replica, plan.fleet) for plan in plans for replica in plan.replicas]
    assert verdicts == [True, True, False, False, False]


@pytest.mark.parametrize(
    "arrange",
    [
        lambda model: plan_for(model, ONE_CARD, kv_tokens=128),
        lambda model: plan_for(model, [(4, [3, 1])]),
        lambda model: split(plan_for(model, ONE_CARD, ONE_CARD)),
    ],
    ids=["short of pages", "tensor parallel", "split phases"],
)
def test_tokens_equal_transformers(tiny, early, arrange):
    (model, reference), asked = tiny(), prompts(30, 3, 16, 8, 15)
    expected = [greedy(reference, prompt, 40) for prompt in asked]
    stops = [frozenset({text[9 * index]}) for index, text in enumerate(expected)]

    async def session(backend):
        assert await complete(backend, asked, 40) == expected
        for prompt, text, stop in zip(asked, expected, stops, strict=True):
            said = await rest_of(backend.generate(Generation(prompt, 40, GREEDY, stop)))
            assert said == text[: text.index(*stop) + 1]
            # The next turn shares its pages, the last of which a wasted row wrote to.
            after = await complete(backend, [prompt + said], 2)
            assert after == [text[len(said) : len(said) + 2]]
        await until(lambda: holds_nothing(backend))

    serving(arrange(model), session)
    assert len(early) > 40


def test_a_step_starts_while_the_one_before_is_awaited(tiny, early, monkeypatch):
    start, finish, started = (
        ModelRunner.start,
        ModelRunner.finish,
        [threading.Event() for _ in range(9)],
    )

    def noted(runner, step):
        result = start(runner, step)
        started[step.id].set()
        return result

    def held(runner, step):
        assert step.step.id in (0, 7) or started[step.step.id + 1].wait(60)
        return finish(runner, step)

    monkeypatch.setattr(ModelRunner, "start", noted)
    monkeypatch.setattr(ModelRunner, "finish", held)
    (model, reference), asked = tiny(), prompts(5)
    answers = serving(plan_for(model, ONE_CARD), lambda backend: complete(backend, asked, 8))
    assert answers == [greedy(reference, asked[0], 8)]


def test_penalties_and_logprobs_see_the_token_before(tiny, request):
    steered = SamplingParams(0.8, seed=3, logits_options=LogitsOptions(2, 2, 1.5), logprobs=2)

    async def session(backend):
        async def chosen(prompt, sampling):
            stream = backend.generate(Generation(prompt, 40, sampling))
            return [(each.ids, len(each.logprobs)) async for each in stream]

        settings = (steered, replace(steered, logprobs=None), GREEDY)
        return await asyncio.gather(*map(chosen, prompts(5, 6, 7), settings))

    plan = plan_for(tiny()[0], ONE_CARD)
    in_turn, early = serving(plan, session), request.getfixturevalue("early")
    assert serving(plan, session) == in_turn
    assert len(early) > 30


def test_a_token_that_is_not_finite_fails_its_request_alone(tiny, early, monkeypatch):
    sample = ModelRunner._sample

    def spoiled(runner, hidden, batch, *rest):
        tokens = sample(runner, hidden, batch, *rest)
        fault = (batch.starts == 9) & (batch.prompt_lengths == 5)
        return tokens.masked_fill(torch.from_numpy(fault[batch.outputs > 0]), NOT_FINITE)

    monkeypatch.setattr(ModelRunner, "_sample", spoiled)
    (model, reference), (bad, good) = tiny(), prompts(5, 6)

    async def session(backend):
        doomed = asyncio.create_task(
            complete(backend, [bad], 20, SamplingParams(logits_options=LogitsOptions(1)))
        )
        assert await complete(backend, [good], 20) == [greedy(reference, good, 20)]
        with pytest.raises(GenerationError, match="not finite"):
            await doomed
        assert backend.status()[0].restarts == 0

    serving(plan_for(model, ONE_CARD), session)


def test_an_error_that_comes_out_while_waiting_is_reported(tiny, early, monkeypatch):
    def faulted(runner, step):
        raise RuntimeError("an illegal memory access")

    async def session(backend):
        with pytest.raises(GenerationError, match="illegal memory access"):
            await complete(backend, prompts(5), 5)

    monkeypatch.setattr(supervisor, "FIRST_PAUSE_S", 0.01)
    monkeypatch.setattr(ModelRunner, "finish", faulted)
    serving(plan_for(tiny()[0], ONE_CARD), session)
