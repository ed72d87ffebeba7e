"""Hand-offs, drafts, shared prefixes, preemption, aborts and faults, in a random mixture."""

import asyncio
import random

import pytest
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

from mixfleet.executor.engines.native.kv_transfer.transport import TcpTransport
from mixfleet.executor.types import Generation, SamplingParams
from mixfleet.planner.scheduling.drafting import DraftPolicy

pytestmark = pytest.mark.slow

VOCAB, REQUESTS = 5, 40


@pytest.mark.parametrize("kind", ["ngram", "model"])
def test_every_text_equals_an_undisturbed_runs(tiny, monkeypatch, kind):
    (model, _), generator, launcher = tiny(vocab_size=VOCAB), random.Random(0), ThreadLauncher()
    shared, send = generator.choices(range(VOCAB), k=40), TcpTransport.send
    asked = [
        Generation(
            shared[: generator.randint(0, 40)] + generator.choices(range(VOCAB), k=1 + index),
            generator.randint(1, 30),
            SamplingParams(generator.choice([0, 0.7]), seed=index),
            frozenset([0] if index % 5 == 0 else []),
        )
        for index in range(REQUESTS)
    ]

    def flaky(*arguments):
        if generator.random() < 0.02:
            raise ConnectionResetError
        send(*arguments)

    async def undisturbed(backend):
        return await asyncio.gather(*(rest_of(backend.generate(each)) for each in asked))

    async def disturbed(backend):
        tasks = [asyncio.create_task(rest_of(backend.generate(each))) for each in asked]
        for index in range(0, REQUESTS, 4):
            await until(lambda index=index: sum(task.done() for task in tasks) >= index // 2)
            tasks[index].cancel()
        launcher._workers[0]._process.kill()
        await asyncio.wait(tasks)
        for task, answer in zip(tasks, expected, strict=True):
            assert task.cancelled() or task.result() == answer
        assert holds_nothing(backend)
        drivers = [each.instance for each in backend._replicas.supervisors if each.up]
        assert not any(d._scheduled or d._hand_offs for d in drivers)
        return backend.status()

    expected = serving(plan_for(model, ONE_CARD), undisturbed)
    monkeypatch.setattr(TcpTransport, "send", flaky)
    monkeypatch.setattr(DraftPolicy, "depth", lambda *_: generator.randint(0, 3))
    layouts = [ONE_CARD, ONE_CARD, [(2, [1]), (2, [1])], ONE_CARD]
    plan = split(plan_for(model, *layouts, kv_tokens=192, max_context=128), prefillers=2)
    statuses = serving(speculating(plan, model if kind == "model" else None), disturbed, launcher)
    for total in ("hand_offs", "hand_off_failures", "accepted_tokens"):
        assert sum(getattr(status, total) for status in statuses) > 0
