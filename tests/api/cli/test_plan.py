"""`mixfleet plan` as a user runs it."""

import json
import os
import subprocess
from importlib.metadata import version
from pathlib import Path

import pytest
from brief import brief_command

EXAMPLES = Path(__file__).parents[3] / "examples"
SMALL = ["--model", "Qwen/Qwen3-8B", "--input-tokens", "200", "--output-tokens", "20"]

pytestmark = pytest.mark.slow


def mixfleet(*arguments, **environment):
    command = [*brief_command(), *map(str, arguments)]
    environment = os.environ | {"COLUMNS": "80"} | environment
    return subprocess.run(command, capture_output=True, text=True, env=environment)


@pytest.fixture
def fleet(tmp_path):
    path = tmp_path / "fleet.yaml"
    path.write_text("name: '[red]lab'\nhosts: [{name: h, cards: [A10, {type: T4, memory: 1 GiB}]}]")
    return path


def test_support_desk_fits_one_screen():
    done = mixfleet("plan", EXAMPLES / "support-desk.yaml")
    lines = done.stdout.splitlines()
    assert len(lines) <= 36
    assert max(map(len, lines)) <= 80
    for part in ("24 cards", "bottleneck:", "tokens/step", "█", "Predicted", "Baselines"):
        assert part in done.stdout


def test_json_is_what_is_saved_and_has_the_promised_keys(fleet, tmp_path):
    done = mixfleet("plan", fleet, *SMALL, "--json", "-o", tmp_path / "plan.json")
    assert done.stdout == (tmp_path / "plan.json").read_text()
    document = json.loads(done.stdout)
    assert (document["format"], document["engine"]) == (1, "native")
    assert document.keys() >= {"model", "fleet", "workload", "targets", "predicted", "baselines"}
    assert document["solver"].keys() >= {"objective", "bound", "seconds"}
    (replica,) = document["replicas"]
    assert replica.keys() >= {"name", "role", "share", "hands_off_to", "speculation", "limits"}
    (card,) = replica["stages"][0]["cards"]
    assert (card["id"], card["heads"], card["mlp"]) == ("h/0", [0, 32], [0, 12288])
    assert [card["id"] for card in document["idle"]] == ["h/1"]


def test_two_runs_differ_only_in_their_seconds(tmp_path):
    (tmp_path / "fleet.yaml").write_text("hosts: [{cards: [A10, L4, T4]}, {count: 2, cards: L4}]")
    arguments = ("plan", tmp_path / "fleet.yaml", *SMALL, "--json")
    documents = [json.loads(mixfleet(*arguments, PYTHONHASHSEED=seed).stdout) for seed in "12"]
    for document in documents:
        del document["solver"]["seconds"]
    assert documents[0] == documents[1]


def test_names_stay_plain_text_and_an_idle_card_has_its_reason(fleet):
    printed = mixfleet("plan", fleet, *SMALL).stdout
    assert "on [red]lab: 1 of 2 cards" in printed
    assert "Idle      h/1: " in printed


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ([], 2, "Which model?"),
        (["--model", "Qwen/Qwen3-32B"], 3, "GiB short"),
        ([*SMALL, "--tpot", "fast"], 2, "--tpot"),
        ([*SMALL, "-o", "FLEET"], 2, "overwrite the fleet file"),
        ([*SMALL, "-o", "no/such/plan.json"], 2, "a folder that exists"),
    ],
)
def test_a_refusal_has_its_exit_code_and_no_traceback(fleet, arguments, code, message):
    done = mixfleet("plan", fleet, "--json", *(fleet if a == "FLEET" else a for a in arguments))
    assert (done.returncode, done.stdout) == (code, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_a_host_name_with_spaces_is_one_host(fleet):
    fleet.write_text("defaults: {model: Qwen/Qwen3-8B}\nhosts: [{name: my big box, cards: L40S}]")
    assert " my big box/0 " in mixfleet("plan", fleet).stdout


def test_the_usual_flags_work():
    assert mixfleet("--version").stdout.strip() == f"mixfleet {version('mixfleet')}"
    assert "--ttft" in mixfleet("plan", "-h").stdout
    assert json.loads(mixfleet("schema", "--json").stdout)["properties"]["hosts"]
