"""What `mixfleet plan` puts first, leaves out and ends with."""

import re

import pytest
from commands import command_line

from mixfleet.api.cli import output
from mixfleet.planner.plan.file import load_plan

pytestmark = [pytest.mark.slow, pytest.mark.simulation_effort(0.2)]

DEFAULTS = "defaults: {model: Qwen/Qwen3-8B, input_tokens: 600, output_tokens: 20}\n"
TWO_HOSTS = """
network: {bandwidth: 1 Gbit/s, latency: 0.2 ms}
hosts: [{name: a, cards: L40S}, {name: b, cards: L40S, nic: 500 Mbit/s}]
"""


@pytest.fixture
def planned(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run = command_line(monkeypatch, capsys)

    def plan(flags="", fleet="hosts: [{cards: [{type: A10, price: 0.9}]}]"):
        (tmp_path / "fleet.yaml").write_text(DEFAULTS + fleet)
        code, out, err = run(f"plan fleet.yaml {flags}")
        assert not code, err
        return out, err

    return plan


def test_it_has_one_rate_unless_it_is_verbose(planned):
    assert planned()[0].count("requests/s") == 1
    assert re.search(r"Solver .* of the upper bound", planned("--verbose")[0])


def test_it_ends_with_the_next_command(planned):
    assert planned()[0].endswith("Next: add -o plan.json, then mixfleet serve plan.json\n")
    assert planned("-o 'my $plan.json'")[0].endswith("Next: mixfleet serve 'my $plan.json'\n")
    assert planned("-o p", TWO_HOSTS)[0].endswith("Next: mixfleet serve p --ray auto\n")
    assert "Next: mixfleet export p " in planned("-o p --engine vllm", TWO_HOSTS)[0]


def test_what_stops_it_being_served_comes_first(planned):
    first, *_, last = planned("--engine sglang -o p")[0].splitlines()
    assert first.startswith("This plan cannot be served: ")
    assert last == "Next: mixfleet simulate p"


def test_a_split_plan_says_who_sends_kv_to_whom_and_over_which_link(planned):
    out, _ = planned("--disaggregate always --tpot none", TWO_HOSTS)
    assert re.search(r"r0 100% prefill.*\n.*\n +sends KV to r1\n", out)
    assert "100% of requests count twice above" in out
    assert "bottleneck: the 500 Mbit/s NIC of b, which KV transfers fill" in out


def test_one_token_answers_are_counted_and_priced_by_the_request(planned):
    out, _ = planned("--output-tokens 1")
    rate = float(re.search(r"Predicted (\S+) requests/s", out)[1])
    price = float(re.search(r"\$0.90 an hour, or \$(\S+) for a thousand requests", out)[1])
    assert price == pytest.approx(0.9 / 3.6 / rate, rel=0.01)
    assert "TPOT" not in out


def test_advice_says_what_8_bits_cost_and_its_command_gives_the_gain(planned, tmp_path):
    out, _ = planned("--advise --ttft 2.5s --input-tokens 300 --max-context 1000 -o plan.json")
    assert re.search(r"8-bit weights +\+\d+%, costs some quality", out)
    assert "at some cost in the quality" in out and "for nothing" not in out
    command = re.search(r"mixfleet plan fleet.yaml (.*? -o try.json)\n", out, re.DOTALL)[1]
    planned(command.replace("\\\n", ""))
    before, after = (load_plan(tmp_path / name) for name in ("plan.json", "try.json"))
    assert (after.targets, after.workload) == (before.targets, before.workload)
    gain = after.predicted.requests_per_s / before.predicted.requests_per_s - 1
    assert gain == pytest.approx(before.advice.what_ifs[0].gain, abs=0.01)


def test_a_long_solve_shows_its_progress_in_a_log(planned, monkeypatch):
    monkeypatch.setattr(output, "_QUIET_S", 1e9)
    assert planned()[1] == ""
    monkeypatch.setattr(output, "_QUIET_S", 0)
    assert re.search(r"^\[ +\d+ s\] Simulating the best placements$", planned()[1], re.MULTILINE)
