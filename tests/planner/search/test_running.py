"""From what runs today to a plan: the gain over it, what is kept, and `mixfleet diff`."""

import json
from dataclasses import replace

import pytest
from commands import command_line

import mixfleet
from mixfleet.planner.entry import for_serving, options_for, solve
from mixfleet.planner.replanning import replan
from mixfleet.planner.search.running import sets_to_keep

pytestmark = pytest.mark.simulation_effort(0.2)

FLAGS = {"model": "Qwen/Qwen3-8B", "input_tokens": 400, "output_tokens": 40, "ttft": "2s"}
FLAGS |= {"disaggregate": "never"}
HOSTS = [{"name": "a", "cards": "2x L40S"}, {"name": "b", "cards": "L40S"}]


def plan(hosts=HOSTS, current=(), **flags):
    return mixfleet.plan({"hosts": hosts, "current": list(current)}, **FLAGS | flags)


def replica(*cards, **limits):
    return {"stages": [{"cards": list(cards)}], "limits": limits}


@pytest.fixture(scope="module")
def best():
    return plan()


def test_todays_deployment_is_a_baseline_that_leaves_other_cards_idle():
    today = replica("a/0", max_sequences=2)
    made = plan(current=[today], weights="bf16,fp8")
    alone = mixfleet.plan({"hosts": [{"name": "a", "cards": "L40S"}], "pin": [today]}, **FLAGS)
    assert made.baselines["current"].requests_per_s == pytest.approx(alone.predicted.requests_per_s)
    assert made.transition.stop == (("a/0",),) and not made.transition.keep


def test_a_replica_is_kept_if_that_costs_under_three_percent(best):
    limits = next(each.limits for each in best.replicas if each.hosts == {"b"})
    good = replica(
        "b/0", max_sequences=limits.max_sequences + 7, max_batch_tokens=limits.max_batch_tokens
    )
    made = plan(current=[replica("a/0", max_sequences=2), good])
    (kept,) = (each for each in made.replicas if each.name in made.transition.keep)
    assert kept.limits.max_sequences == limits.max_sequences + 7
    assert made.transition.stop == (("a/0",),) and not made.fleet.pins
    assert made.predicted.requests_per_s >= 0.97 * best.predicted.requests_per_s


def test_the_cheapest_plan_stays_on_the_card_that_runs_today():
    made = plan(current=[replica("a/1")], objective="cost", rate=1)
    assert made.cards_in_use == {"a/1"} and not made.transition.start


def test_the_plan_keeps_todays_context_and_says_if_today_cannot_run():
    made = plan([{"name": "a", "cards": "L40S, T4"}], [replica("a/1", max_context=16384)])
    assert {each.limits.max_context for each in made.replicas} == {16384}
    assert made.baselines["current"].reason and not made.baselines["current"].requests_per_s


def test_a_server_restarts_nothing_for_a_small_change_of_traffic(best):
    fleet, flags = (
        mixfleet.load_fleet({"hosts": HOSTS}),
        FLAGS | {"input_tokens": 430, "ttft": "1.8s"},
    )
    assert mixfleet.diff(best, mixfleet.plan(fleet, **flags)).models[0].stop
    (changes,) = mixfleet.diff(best, solve(for_serving(options_for(fleet, flags), best))).models
    assert len(changes.keep) == len(best.replicas) and not changes.start


def test_halving_finds_the_replicas_that_cost_little():
    assert sets_to_keep(range(8), lambda some: 5 not in some)[0] == [0, 1, 2, 3, 6, 7, 4]
    assert sets_to_keep(range(8), lambda _: False) == []


def test_a_server_remembers_the_targets_that_it_dropped():
    hosts = [{"name": "fast", "cards": "L40S"}, {"name": "slow", "cards": "L4", "count": 2}]
    made = plan(hosts, tpot="35ms")
    without_fast = replan(made, {"fast"})
    assert without_fast.dropped_targets == made.targets and not made.dropped_targets
    assert replan(without_fast, {"slow-0"}).dropped_targets == made.targets


def test_diff_lists_what_to_keep_stop_and_start(best, tmp_path, monkeypatch, capsys):
    first, *others = best.replicas
    smaller = replace(first, limits=replace(first.limits, max_sequences=3))
    slower = replace(best.predicted, requests_per_s=best.predicted.requests_per_s / 2)
    renamed = [replace(each, name=f"new-{each.name}") for each in others]
    monkeypatch.chdir(tmp_path)
    mixfleet.save_plan(best, "old.json")
    mixfleet.save_plan(replace(best, replicas=(smaller, *renamed), predicted=slower), "new.json")
    run = command_line(monkeypatch, capsys)

    (model,) = json.loads(run("diff old.json new.json --json")[1])["models"]
    names = {verb: [each["name"] for each in model[verb]] for verb in ("keep", "stop", "start")}
    assert names == {"keep": [each.name for each in renamed], "stop": ["r0"], "start": ["r0"]}
    code, out, _ = run("diff old.json new.json")
    assert code == 0 and "-50%" in out and "Stop   r0 on " in out
    (tmp_path / "fleet.yaml").write_text("hosts: [{cards: L4}]")
    assert run("diff fleet.yaml new.json")[0] == 2


def test_another_model_keeps_nothing(best):
    other = replace(best, model=replace(best.model, source="org/fine-tune"))
    (changes,) = mixfleet.diff(best, other).models
    assert not changes.keep and len(changes.stop) == len(changes.start) == len(best.replicas)
