import json

import pytest
from typer.testing import CliRunner

from mixfleet import InputError, load_plan, plan, simulate
from mixfleet.api.cli.app import app

FLEET = """
name: "[bold]pair"
defaults: {model: Qwen/Qwen3-8B, input_tokens: 200, output_tokens: 8}
hosts: [{name: box, cards: 2x L40S, link: pcie4}]
pin: [{limits: {max_sequences: 16}, stages: [{cards: [box/0]}, {cards: [box/1]}]}]
"""


def mixfleet(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


@pytest.fixture(scope="module")
def plan_path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plan")
    (folder / "fleet.yaml").write_text(FLEET)
    mixfleet("plan", folder / "fleet.yaml", "-o", folder / "plan.json")
    return folder / "plan.json"


def test_with_no_flags_it_repeats_the_plans_figures(plan_path):
    predicted = json.loads(plan_path.read_text())["predicted"]
    document = json.loads(mixfleet("simulate", plan_path, "--json").stdout)
    assert {key: document[key] for key in predicted} == pytest.approx(predicted, rel=0.03)
    assert document["figures"] == "simulated"
    assert set(document["card_busy"]) == {"box/0", "box/1"}


def test_python_takes_the_files_that_the_commands_do(plan_path):
    made = plan(plan_path.with_name("fleet.yaml"))
    assert simulate(str(plan_path), requests=30) == simulate(made, requests=30)


def test_python_takes_both_names_for_clients(plan_path):
    assert simulate(plan_path, concurrency=2, requests=9) == simulate(
        plan_path, clients=2, requests=9
    )
    with pytest.raises(InputError, match="not both"):
        simulate(plan_path, concurrency=2, clients=3)


def test_an_overloaded_trace_gets_a_report_and_warnings(plan_path, tmp_path):
    trace = tmp_path / "trace.csv"
    trace.write_text("input_tokens,output_tokens\n" + "500,4\n" * 99 + "900000,4\n")
    result = mixfleet("simulate", plan_path, "--trace", trace, "--rate", 1000, "--ttft", "1s")
    assert "Simulated  Qwen/Qwen3-8B on [bold]pair" in result.stdout
    assert "Goodput" in result.stdout
    assert "missed: p99 TTFT" in result.stdout
    assert "queues kept growing" in result.stderr
    assert "1 of 100 requests are longer" in result.stderr


def test_a_tiny_run_claims_no_more_than_it_shows(plan_path):
    result = mixfleet("simulate", plan_path, "--requests", 1, "--output-tokens", 1)
    assert "Time to first token" in result.stdout
    assert "Gap between tokens" not in result.stdout
    assert "mostly chance" in result.stderr


@pytest.mark.parametrize("flag", ["--ttft", "--tpot"])
def test_a_target_without_a_unit_is_named(plan_path, flag):
    with pytest.raises(InputError, match=f"^{flag}: .*unit"):
        mixfleet("simulate", plan_path, flag, 5)


def test_help_shows_no_value_beside_a_switch():
    (line,) = (line for line in mixfleet("simulate", "-h").stdout.splitlines() if "--json" in line)
    assert line.split()[1:3] == ["--json", "Print"]


def test_python_takes_a_target_as_the_command_does_or_in_seconds(plan_path):
    run = simulate(load_plan(plan_path), requests=5, ttft="1500 ms", tpot=0.25)
    assert (run.targets.ttft_s, run.targets.tpot_s) == (1.5, 0.25)
