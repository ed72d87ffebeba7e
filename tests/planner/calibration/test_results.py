import json
from dataclasses import fields, replace

import pytest
from typer.testing import CliRunner

import mixfleet
from mixfleet.api.bench.load import BenchFlags, make_load
from mixfleet.api.bench.run import Bench, BenchFigures, _simulate
from mixfleet.api.cli.app import app
from mixfleet.api.reports.bench import bench_document, bench_warnings
from mixfleet.common.errors import InputError
from mixfleet.hardware_profiles.engines import SpeedConstants, load_engine
from mixfleet.hardware_profiles.fleet_file.load import parse_fleet
from mixfleet.planner.calibration.calibrate import read_study
from mixfleet.planner.calibration.fit import pace_exponent
from mixfleet.planner.calibration.results import Served
from mixfleet.planner.plan.file import save_plan

MODEL = "Qwen/Qwen3-8B"
# The keys that `vllm bench serve --save-result` writes. The figures are made up.
VLLM_RESULT = {
    "date": "20260101-120000",
    "endpoint_type": "openai",
    "backend": "openai",
    "label": None,
    "model_id": MODEL,
    "tokenizer_id": MODEL,
    "num_prompts": 80,
    "request_rate": "inf",
    "burstiness": 1.0,
    "max_concurrency": 8,
    "duration": 40.0,
    "completed": 80,
    "failed": 0,
    "total_input_tokens": 80 * 200,
    "total_output_tokens": 80 * 100,
    "request_throughput": 2.0,
    "request_goodput": None,
    "output_throughput": 200.0,
    "total_token_throughput": 600.0,
    "max_output_tokens_per_s": 224.0,
    "max_concurrent_requests": 16,
    "mean_ttft_ms": 150.0,
    "median_ttft_ms": 139.0,
    "mean_tpot_ms": 38.9,
    "median_tpot_ms": 39.0,
    "mean_itl_ms": 38.9,
    "median_itl_ms": 37.0,
}


@pytest.fixture(scope="module")
def plan():
    fleet = parse_fleet("hosts: [{name: a, cards: L40S}, {name: b, cards: A10}]")
    return mixfleet.plan(fleet, model=MODEL, input_tokens=200, output_tokens=16, engine="vllm")


def written(tmp_path, *documents):
    (tmp_path / "run.json").write_text("\n".join(map(json.dumps, documents)))
    return tmp_path / "run.json"


def calibrated(*arguments):
    result = CliRunner().invoke(app, ["calibrate", *map(str, arguments), "--json"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def slowed(plan, **slowdowns):
    engine = plan.engine
    for card, slowdown in slowdowns.items():
        names = (each.name for each in fields(SpeedConstants))
        engine = engine.corrected(card, {name: slowdown ** pace_exponent(name) for name in names})
    return replace(plan, engine=engine)


def benched(plan, truth, **flags):
    """What `bench` would find if the server of `plan` were as fast as `truth`."""
    load = make_load(BenchFlags(**flags), plan)
    real = _simulate(truth, load)
    figures = {each.name: getattr(real, each.name, None) for each in fields(BenchFigures)}
    figures |= {"input_tokens_mean": 200, "output_tokens_mean": 16, "failed": 0, "errors": {}}
    measured = BenchFigures(**figures)
    return Bench(
        "http://127.0.0.1:8000", MODEL, load, measured, 0, _simulate(plan, load), None, plan
    )


@pytest.mark.parametrize("flags", [{"clients": 6}, {"rate": 4, "requests": 40}])
def test_a_run_far_from_its_plan_leads_to_a_profile_that_predicts_it(plan, flags, tmp_path):
    truth = slowed(plan, L40S=1.6, A10=1.6)
    run = benched(plan, truth, **flags)
    assert "`mixfleet calibrate run.json" in next(bench_warnings(run))
    document = calibrated(written(tmp_path, bench_document(run)), "-o", tmp_path / "ours.yaml")
    assert "no run is of L40S or A10 alone" in document["warnings"][-1]
    ours = replace(plan, engine=load_engine(tmp_path / "ours.yaml"))
    assert set(ours.engine.corrections) == {"A10", "L40S"}
    again = benched(ours, truth, **flags)
    assert again.predicted.tpot_ms_p50 == pytest.approx(again.measured.tpot_ms_p50, rel=0.08)
    assert not list(bench_warnings(again))


def test_a_run_of_one_replica_corrects_its_cards_alone(plan, tmp_path):
    save_plan(plan, tmp_path / "plan.json")
    (name,) = (replica.name for replica in plan.replicas if replica.ranks[0].type == "A10")
    path = written(
        tmp_path,
        VLLM_RESULT
        | {
            "num_prompts": 24,
            "completed": 24,
            "total_input_tokens": 24 * 200,
            "total_output_tokens": 24 * 16,
            "output_throughput": 105.0,
            "median_tpot_ms": 62.0,
            "median_ttft_ms": 300.0,
        },
    )
    document = calibrated(path, "--plan", tmp_path / "plan.json", "--replica", name)
    assert list(document["profiles"]["vllm"]["corrections"]) == ["A10"]
    assert document["in_sample"]["speed"]["p90"] < 0.1 < document["before"]["speed"]["median"]


@pytest.mark.parametrize(
    ("changes", "concurrency", "static", "figures"),
    [
        ({}, 8, False, {"itl_ms": 39, "output_tokens_per_s": 200}),
        ({"request_rate": 50}, 8, False, {"itl_ms": 39, "output_tokens_per_s": 200}),
        ({"request_rate": 2.1, "max_concurrency": None}, 8, False, {"itl_ms": 39}),
        ({"max_concurrency": None}, 8, False, {"itl_ms": 39}),
        (
            {"max_concurrency": None, "max_concurrent_requests": 80},
            80,
            True,
            {"output_tokens_per_s": 200},
        ),
        (
            {"max_concurrency": 1},
            1,
            False,
            {"ttft_ms": 139, "itl_ms": 39, "output_tokens_per_s": 200},
        ),
    ],
)
def test_a_vllm_result_is_a_row(changes, concurrency, static, figures, tmp_path):
    path = written(tmp_path, VLLM_RESULT | changes)
    (sample,) = read_study(path, served=Served(layout={"card": "L4", "tp": 2})).samples
    options = sample.measurement.options
    assert (sample.engine, options.card.name, options.tp) == ("vllm", "L4", 2)
    assert (options.input_tokens, options.output_tokens) == (200, 100)
    assert (options.concurrency, options.static) == (concurrency, static)
    assert sample.measurement.figures == figures


def test_a_layout_may_give_p2p_and_a_power_limit(tmp_path):
    layout = {"card": "RTX 3090", "tp": "2", "p2p": "true", "power_limit": "220"}
    (sample,) = read_study(written(tmp_path, VLLM_RESULT | layout)).samples
    replica = sample.resolved.replica
    assert (replica.link.p2p, replica.card.power_limit_w) == (True, 220)


def test_appended_results_name_their_cards_in_metadata_and_mix_with_tables(tmp_path):
    path = written(tmp_path, VLLM_RESULT | {"card": "L4", "tp": "2"}, VLLM_RESULT)
    table = tmp_path / "speeds.csv"
    table.write_text(f"model,card,input_tokens,output_tokens,itl_ms\n{MODEL},L40S,100,10,90\n")
    document = calibrated(path, table, "--card", "A10", "--engine", "vllm")
    assert list(document["profiles"]["vllm"]["corrections"]) == ["L4", "A10", "L40S"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"card": None},
            "run.json:2: this result does not say which cards .* --plan, or .* --card",
        ),
        ({"failed": 20}, "20 of 100 requests failed"),
        ({"completed": 0}, "'completed' is 0"),
        ({"output_throughput": float("nan")}, "'output_throughput' is nan"),
        ({"total_output_tokens": None}, "'total_output_tokens' is missing"),
        ({"tp": "two"}, "'tp' is 'two'"),
        ({"ramp_up_strategy": "linear"}, "ramped up"),
        ({"spec_decode_acceptance_rate": 60.0}, "Measure a run without it"),
    ],
)
def test_a_result_that_cannot_be_used_says_why(changes, message, tmp_path):
    good = VLLM_RESULT | {"card": "A10"}
    with pytest.raises(InputError, match=message):
        read_study(written(tmp_path, good, good | changes))


def test_what_served_a_run_is_never_guessed_or_given_twice(plan, tmp_path):
    document = bench_document(benched(plan, plan, clients=2))
    on_an_a10 = Served(layout={"card": "A10"})
    with pytest.raises(InputError, match=r"a plan already says .* Drop --card"):
        read_study(written(tmp_path, document), served=on_an_a10)
    with pytest.raises(InputError, match="vllm served this run, and not native"):
        read_study(written(tmp_path, document), load_engine("native"))
    with pytest.raises(InputError, match="Give --engine"):
        read_study(written(tmp_path, document | {"plan": None}), served=on_an_a10)
    with pytest.raises(InputError, match="this is a plan"):
        read_study(written(tmp_path, document["plan"]))
    with pytest.raises(InputError, match="not a result of"):
        read_study(written(tmp_path, [1, 2]))
