"""Plans for several models, from the fleet file to the saved plan and its simulation."""

import copy
import json
import re

import pytest
from commands import command_line
from small_fleets import write_model

import mixfleet
from mixfleet import InfeasibleError, InputError
from mixfleet.hardware_profiles.fleet_file.document import fleet_to_document
from mixfleet.planner.entry import for_serving, options_for, solve
from mixfleet.planner.plan.file import plan_from_document, plan_to_document

pytestmark = pytest.mark.simulation_effort(0.2)

LARGE, SMALL = "Qwen/Qwen3-8B", "Qwen/Qwen3-1.7B"
FLEET = {
    "name": "lab",
    "defaults": {"input_tokens": 400, "output_tokens": 30, "ttft": "2s"},
    "hosts": [
        {"name": "big", "cards": [{"type": "A10", "count": 3, "price": 1}]},
        {"name": "small", "cards": [{"type": "L4", "count": 2, "price": 0.5}]},
    ],
    "models": [
        {"name": "chat", "model": LARGE, "rate": 5},
        {"name": "classify", "model": SMALL, "rate": 3, "output_tokens": 1},
    ],
}


def changed(**keys):
    return copy.deepcopy(FLEET) | keys


def with_rates(chat, classify):
    fleet = changed()
    fleet["models"][0]["rate"], fleet["models"][1]["rate"] = chat, classify
    return fleet


@pytest.fixture(scope="module")
def plan():
    return mixfleet.plan(FLEET)


@pytest.fixture
def run(monkeypatch, capsys, tmp_path, plan):
    monkeypatch.chdir(tmp_path)
    mixfleet.save_plan(plan, "plan.json")
    (tmp_path / "fleet.yaml").write_text(json.dumps(FLEET))
    return command_line(monkeypatch, capsys)


def test_sharing_a_host_beats_dividing_the_hosts(plan):
    assert plan["chat"].cards_in_use.isdisjoint(plan["classify"].cards_in_use)
    assert plan.headroom > 1.1 * plan.baselines["by_host"].headroom > 0
    assert plan.solver.objective <= plan.solver.bound
    assert plan["classify"].targets.tpot_s is None and plan["chat"].targets.tpot_s == 0.1


@pytest.mark.simulation_effort(1)
def test_every_rate_holds_when_all_grow_by_the_headroom(plan):
    for each in plan.models:
        run = mixfleet.simulate(plan, model=each.name, rate=each.rate * plan.headroom, seed=3)
        assert run.stable and run.targets_met
    tightest = min(plan.models, key=lambda each: each.headroom)
    beyond = mixfleet.simulate(plan, model=tightest.name, rate=1.4 * tightest.rate * plan.headroom)
    assert not (beyond.stable and beyond.targets_met)


def test_the_file_has_the_shape_of_the_interface_and_opens_again(plan):
    document = plan_to_document(plan)
    assert (document["format"], document["headroom"]) == (2, plan.headroom)
    assert [each["name"] for each in document["models"]] == ["chat", "classify"]
    assert plan_to_document(plan_from_document(json.loads(json.dumps(document)))) == document
    assert mixfleet.load_fleet(fleet_to_document(plan.fleet)) == plan.fleet


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda d: d["models"].append(d["models"][0]), "two models are called chat"),
        (lambda d: d["models"][0].update(rate=None), "a rate above 0"),
        (lambda d: d["models"][1].pop("replicas"), r"models\.1: replicas"),
        (lambda d: d["idle"].append({"id": "big/0", "reason": ""}), "either used or idle"),
        (lambda d: d["fleet"]["network"].update(bandwidth="1 Gbit/s"), "of the NIC of"),
        (lambda d: d.update(models=7), "models: "),
    ],
)
def test_the_checker_refuses_a_file_whose_models_clash(plan, spoil, message):
    spoil(document := copy.deepcopy(plan_to_document(plan)))
    with pytest.raises(InputError, match=message):
        plan_from_document(document)


def test_the_least_cost_holds_the_rates_on_fewer_cards(plan):
    cheap = mixfleet.plan(with_rates(2, 5), objective="cost")
    assert cheap.headroom >= 1 and cheap.idle
    assert cheap.price_per_hour <= cheap.baselines["by_host"].price_per_hour < plan.price_per_hour


@pytest.mark.slow
def test_a_plan_that_falls_short_says_who_does_and_what_to_buy(run, plan, tmp_path):
    fleet = with_rates(5 * 1.3 * plan.headroom, 3)
    fleet["models"][0]["tpot"] = "100ms"
    (tmp_path / "fleet.yaml").write_text(json.dumps(fleet))
    code, out, _ = run("plan fleet.yaml -o short.json")
    assert code == 0 and "chat falls short" in out and re.search(r"To buy +\d more host", out)
    purchase = mixfleet.load_plan("short.json").purchases[0]
    like = next(h for h in fleet["hosts"] if h["cards"][0]["type"] in purchase.cards)
    fleet["hosts"].append(like | {"name": "new", "count": purchase.hosts})
    assert mixfleet.plan(fleet).headroom >= 1


def test_models_that_fit_only_by_themselves_get_the_hosts_that_would_do():
    with pytest.raises(InfeasibleError, match=r"not all at once\.\n.*\n  1 more host with 1x A10"):
        mixfleet.plan(with_rates(1, 1) | {"hosts": [{"cards": "A10"}]})


def test_a_target_that_nobody_set_gives_way_to_the_rates():
    """Only the one fast card reaches 100 ms for the large model, and the small one needs it."""
    models = [
        {"name": "large", "model": "Qwen/Qwen3-14B", "rate": 0.5, "ttft": "5s"},
        {"name": "small", "model": SMALL, "rate": 60, "ttft": "1s"},
    ]
    fleet = {"hosts": [{"cards": "H100"}, {"cards": "L4", "count": 3}], "models": models}
    made = mixfleet.plan(fleet, engine="vllm", input_tokens=500, output_tokens=40)
    assert made.headroom > 1 and made["large"].targets.tpot_s > made["small"].targets.tpot_s == 0.1


def test_a_model_that_fits_nowhere_is_named():
    fleet = changed()
    fleet["models"][0]["model"] = "Qwen/Qwen3-235B-A22B"
    with pytest.raises(InfeasibleError, match=r"Model 'chat': .* does not fit"):
        mixfleet.plan(fleet)


def test_pins_and_todays_replicas_belong_to_their_models():
    today = [
        {"model": "chat", "stages": [{"cards": "big/0"}]},
        {"model": "classify", "stages": [{"cards": "big/1"}]},
    ]
    pin = {"model": "classify", "stages": [{"cards": "small/1"}]}
    made = mixfleet.plan(changed(current=today, pin=[pin]))
    assert "small/1" in made["classify"].cards_in_use
    assert made.headroom > 2 * made.baselines["current"].headroom > 0
    assert made["classify"].transition.stop == (("big/1",),)


def test_a_server_that_plans_again_keeps_its_replicas(plan):
    """The solver's ties would put the small model on another of the like cards."""
    document = plan_to_document(plan)
    (card,) = plan["classify"].cards_in_use
    host, index = card.split("/")
    other = f"{host}/{(int(index) + 1) % len(plan.fleet.hosts_by_name[host].cards)}"
    swapped = re.sub(
        f"{card}|{other}", lambda m: card if m[0] == other else other, json.dumps(document)
    )
    running = plan_from_document(json.loads(swapped))
    assert any(model.stop for model in mixfleet.diff(running, plan).models)
    again = solve(for_serving(options_for(mixfleet.load_fleet(FLEET), {}), running))
    assert not any(model.stop or model.start for model in mixfleet.diff(running, again).models)
    assert not again.fleet.pins and not again["chat"].fleet.pins


def test_one_entry_can_be_planned_by_itself():
    alone = mixfleet.plan(FLEET, model="classify")
    assert isinstance(alone, mixfleet.Plan) and alone.model.source == SMALL
    assert alone.workload.output_tokens == 1 and len(alone.cards_in_use) == 5


def test_simulate_takes_all_the_models_or_the_one_that_is_named(run):
    code, out, _ = run("simulate plan.json --json")
    assert code == 0 and [each["name"] for each in json.loads(out)["models"]] == [
        "chat",
        "classify",
    ]
    assert json.loads(run("simulate plan.json --json --model chat --rate 1")[1])["targets_met"]
    down = run("simulate plan.json --model chat --without small --rate 1")[1]
    assert "on lab, without small" in down and "stand for" not in down
    assert "give --model, one of chat, classify" in run("simulate plan.json --rate 1")[2]
    assert "Did you mean 'chat'" in run("simulate plan.json --model chap")[2]


@pytest.mark.parametrize("command", ["plan fleet.yaml", "estimate --card L4", "simulate plan.json"])
def test_a_second_model_flag_is_refused(run, command):
    code, _, error = run(f"{command} --model chat --model=classify")
    assert code == 2 and "--model is given twice" in error


def test_a_plan_shows_itself_briefly_and_in_a_notebook(plan):
    assert re.fullmatch(
        r"<JointPlan: chat, classify on 5 of 5 cards of lab, headroom [\d.]+>", repr(plan)
    )
    assert re.fullmatch(
        r"<Plan: chat on 4 of 4 cards of lab, [\d.]+ requests/s>", repr(plan["chat"])
    )
    assert list(plan) == ["chat", "classify"] and "chat" in plan and "other" not in plan
    frame = plan["classify"]._repr_html_()
    assert frame.startswith("<iframe sandbox") and frame.count("<") == 2 and SMALL in frame


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"models": [{"name": "a", "rate": 1}]}, "needs a 'model'"),
        ({"models": [{"model": SMALL}]}, f"Model '{SMALL}': Give its 'rate'"),
        ({"models": [{"model": SMALL, "rate": 1}] * 2}, "two models are called"),
        ({"models": {"a": {"model": SMALL}}}, "'models' is a list"),
        ({"models": [{"model": SMALL, "rate": 1, "objective": "latency"}]}, "share one objective"),
        ({"pin": [{"stages": [{"cards": "big/0"}]}]}, "say which 'model'"),
        ({"current": [{"model": "chta", "stages": [{"cards": "big/0"}]}]}, "Did you mean 'chat'"),
        ({"models": [], "pin": [{"model": "a", "stages": [{"cards": "big/0"}]}]}, "there is none"),
    ],
)
def test_mistakes_in_the_models_are_named(keys, message):
    with pytest.raises(InputError, match=message):
        mixfleet.plan(changed(**keys))


def test_a_model_takes_its_paths_from_beside_the_fleet_file_and_its_rate_from_its_trace(tmp_path):
    write_model(tmp_path / "tiny")
    rows = "".join(f"{second / 2},100,10\n" for second in range(101))
    (tmp_path / "chat.csv").write_text(f"timestamp_s,input_tokens,output_tokens\n{rows}")
    (path := tmp_path / "fleet.yaml").write_text(
        json.dumps(changed(models=[{"name": "chat", "model": "tiny", "trace": "chat.csv"}]))
    )
    options = options_for(mixfleet.load_fleet(path), {}).models["chat"]
    assert options.rate == pytest.approx(2, rel=0.02) and options.workload.input_tokens == 100
