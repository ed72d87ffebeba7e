"""The totals in a replica's status."""

import pytest
from deployments import ONE_CARD, complete, plan_for, prompts, serving, speculating, split, until

from mixfleet.executor.engines.native import meter
from mixfleet.planner.cost.pipeline import ReplicaCost
from mixfleet.planner.cost.work import StepSize
from mixfleet.planner.scheduling.drafting import DraftPolicy


def test_totals_are_the_cost_models_for_the_steps_that_ran(tiny, monkeypatch):
    monkeypatch.setattr(meter, "MOST_UNPRICED", 3)
    plan = plan_for(tiny()[0], [(1, [1]), (3, [1, 1])])
    stages = ReplicaCost(plan.fleet, plan.model.architecture, plan.engine, plan.replicas[0]).stages
    chunks = [StepSize(0, 0, 24, sum(range(25)), 0), StepSize(0, 0, 6, sum(range(25, 31)), 1)]
    steps = [*chunks, StepSize(1, 31, 0, 0, 1), StepSize(1, 32, 0, 0, 1)]

    async def session(backend):
        await complete(backend, prompts(30), 3)
        await until(lambda: all(backend.status()[0].busy_s.values()))
        return backend.status()[0]

    def total(price):
        return pytest.approx(sum(getattr(each, price)(step) for each in stages for step in steps))

    status = serving(plan, session)
    assert status.steps == len(steps)
    assert status.predicted_step_s == total("step_s")
    assert status.useful_flops == total("flops")
    assert status.bytes_read == total("bytes_read")
    assert status.measured_step_s == status.busy_s["box/0"] + status.busy_s["box/1"]


def test_useful_work_is_the_same_however_it_was_done(tiny, monkeypatch):
    monkeypatch.setattr(DraftPolicy, "depth", lambda policy, decodes: 3)
    (model, _), (poor_draft, _) = tiny(), tiny(num_hidden_layers=3)

    async def session(backend):
        await complete(backend, prompts(20, 9, 31, 14), 40)
        return backend.status()

    (plain,) = serving(plan_for(model, ONE_CARD), session)
    tight = plan_for(model, ONE_CARD, ONE_CARD, kv_tokens=128, max_context=128)
    prefill, decode = serving(speculating(split(tight), poor_draft), session)
    assert decode.preemptions > 0
    assert decode.drafted_tokens > decode.accepted_tokens + 100
    assert prefill.useful_flops + decode.useful_flops == pytest.approx(plain.useful_flops, rel=0.01)
