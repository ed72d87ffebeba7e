"""`validate` and `tune-draft` from the command line, with threads for workers."""

import json
import re
import shutil
from pathlib import Path

import pytest
from commands import command_line
from deployments import CPU, ThreadLauncher
from trials import chat_model, made_up_prompts

from mixfleet.executor.launch.local import LOOPBACK
from mixfleet.executor.tools.tune_draft.folder import DraftFolder

pytestmark = pytest.mark.slow

SHORT = "--prompts prompts.txt --answer-tokens 6"
TUNE = f"tune-draft plan.json {SHORT} --draft ./model"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Gives the exit code and both outputs, in a folder with a model, prompts and a plan."""
    run = command_line(monkeypatch, capsys)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    monkeypatch.setattr("mixfleet.executor.tools.validate.sample.LocalLauncher", ThreadLauncher)
    monkeypatch.setattr("mixfleet.api.reports.validation.FEWEST_JUDGED", 1)
    chat_model(tmp_path / "model")
    lines = [prompt.turns[0].content for prompt in made_up_prompts(*[8] * 5)]
    (tmp_path / "prompts.txt").write_text("\n".join(lines))
    defaults = {"model": "./model", "input_tokens": 16, "output_tokens": 8, "max_context": 64}
    for name, card in {"cpu": CPU | {"memory": "300 MiB"}, "absent": "MI300X"}.items():
        fleet = {"defaults": defaults, "hosts": [{"name": "box", "cards": [card]}]}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(fleet))
    assert run("plan cpu.yaml -o plan.json")[0] == 0
    return run


def test_it_passes_and_prints_flags_that_plan_takes(run, monkeypatch):
    speedup = "mixfleet.executor.tools.validate.metrics.best_speedup"
    monkeypatch.setattr(speedup, lambda plan, speculation, draft, most: 2.0 if draft else 1.0)
    code, out, progress = run(f"validate plan.json {SHORT} --draft ./model --max-prompts 3")
    assert (code, "Passed" in out, "3 prompts" in out) == (0, True, True)
    assert "Taking 3 of the 5" in progress and "Running the reference" in progress
    flags = re.search("Plan with: (.*)", out)[1]
    assert re.search(r"/model --acceptance (1\.00|0\.99)$", flags)  # it drafts for itself
    assert run(f"plan cpu.yaml {flags}")[0] == 0


def test_past_a_threshold_it_exits_1_and_shows_the_worst(run):
    assert run("plan cpu.yaml --weights int4 -o int4.json")[0] == 0
    code, out, _ = run(f"validate int4.json {SHORT}")
    assert code == 1
    assert re.search(r"Failed .* above --max-kl 0\.05", out)
    assert len(re.findall(r"prompts\.txt, line \d +mean KL.*\n.*\n +Reference +r0", out)) == 3

    lax = "--min-agreement 0 --max-kl 9 --max-perplexity-rise 9"
    code, out, _ = run(f"validate int4.json {SHORT} {lax} --json")
    document = json.loads(out)
    assert (code, document["passed"], document["kinds"][0]["weights"]) == (0, True, ["int4"])


def test_a_tuned_draft_scores_the_same_in_validate(run):
    code, out, _ = run(f"{TUNE} --learning-rate 0.003 --save-held-out held-out.jsonl --json")
    tuning = json.loads(out)
    assert (code, tuning["before"]["acceptance"], tuning["held_out_prompts"]) == (0, 1, 1)
    held_out = "--prompts held-out.jsonl --answer-tokens 6"
    _, out, _ = run(f"validate plan.json {held_out} --draft tuned-draft --json")
    assert json.loads(out)["drafts"][1] == tuning["after"]
    assert tuning["after"]["predicted_speedup"] < 1  # it is as large as the model
    assert "Do not speculate" in run(f"tune-draft plan.json {SHORT} --draft ./model -o other")[1]


def test_a_tuned_draft_replaces_an_earlier_one_and_holds_no_prompts(run):
    folder = Path(shutil.copytree("model", "tuned-draft"))
    (folder / "mixfleet-tuning.json").write_text("{}")
    (folder / "model-00001-of-00002.safetensors").write_text("stale")
    (folder / "README.md").write_text("mine")
    checkpoint = {path.name for path in Path("model").iterdir()}
    prompts = Path("prompts.txt").read_bytes().splitlines()
    for _ in range(2):
        assert run(f"{TUNE} --save-held-out held-out.jsonl")[0] == 0
        files = {path.name: path.read_bytes() for path in folder.iterdir()}
        assert files.keys() == checkpoint | {"README.md", "mixfleet-tuning.json"}
        assert not any(prompt in data for prompt in prompts for data in files.values())
    assert Path("held-out.jsonl").stat().st_mode & 0o077 == 0
    assert run(further := f"{TUNE} --draft tuned-draft")[0] == 2
    assert run(f"{further} --force")[0] == 0


def test_tuning_checks_its_outputs_before_it_starts(run, monkeypatch):
    shutil.copytree("model", "other")
    Path("other/held-out.jsonl").write_text("mine")
    Path("chats.jsonl").write_text('{"messages": [{"role": "user", "content": "Mine"}]}\n')
    with monkeypatch.context() as patch:
        patch.setattr("mixfleet.api.cli.sample_run.start", None)
        for flags, message in {
            "-o other": "is not a tuned draft",
            "-o model --force": "holds the plan's model",
            "-o . --force": "holds the plan",
            "-o prompts.txt/below": "Cannot write",
            "--save-held-out tuned-draft/mine.jsonl --force": "Name a file outside it",
            "--save-held-out prompts.txt --force": "would overwrite the prompts",
            "--save-held-out chats.jsonl": "--force",
        }.items():
            code, out, error = run(f"{TUNE} {flags}")
            assert (code, out) == (2, "") and message in error, flags
    assert run(f"{TUNE} -o other --force")[0] == 0
    assert Path("other/held-out.jsonl").read_text() == "mine"
    Path("killed/.mixfleet-abc").mkdir(parents=True)
    DraftFolder(Path("killed")).check()


def test_bad_input_exits_2(run):
    assert run("plan absent.yaml -o absent.json")[0] == 0
    for arguments, message in {
        f"validate absent.json {SHORT}": "cards that are not on this machine: box/0",
        f"validate cpu.yaml {SHORT}": "cpu.yaml",
        "validate plan.json --prompts nowhere.txt": "nowhere.txt: no such file",
        f"validate plan.json {SHORT} --max-kl inf": "not a finite number",
        f"validate plan.json {SHORT} --max-kl nan": "--max-kl",
        f"validate plan.json {SHORT} --min-agreement 90": "--min-agreement",
        f"validate plan.json {SHORT} --reference nowhere": "'nowhere' is not a file",
        f"tune-draft plan.json {SHORT}": "The plan has no draft model",
        f"tune-draft plan.json {SHORT} --draft ./model -o model": "already exists",
    }.items():
        code, out, error = run(arguments)
        assert (code, out) == (2, "") and message in error, arguments


def test_without_the_serve_extra_it_says_how_to_install_it(run, monkeypatch):
    monkeypatch.setattr("mixfleet.api.cli.extras.find_spec", lambda module: None)
    for command in ("validate", "tune-draft"):
        code, _, error = run(f"{command} plan.json {SHORT}")
        assert code == 1 and 'pip install ".[serve]"' in error


def test_each_of_several_models_is_validated_and_fetched(run):
    fleet = json.loads(Path("cpu.yaml").read_text())
    fleet["hosts"][0]["cards"] *= 2
    fleet["models"] = [{"name": "whole", "rate": 1}, {"name": "int4", "rate": 1, "weights": "int4"}]
    Path("two.yaml").write_text(json.dumps(fleet))
    assert run("plan two.yaml -o two.json")[0] == 0
    code, out, _ = run(f"validate two.json {SHORT} --json")
    passed = {each["name"]: each["passed"] for each in json.loads(out)["models"]}
    assert (code, passed) == (1, {"whole": True, "int4": False})
    assert run(f"validate two.json {SHORT} --model whole")[0] == 0
    (host,) = json.loads(run("fetch two.json --json")[1])["hosts"]
    assert [each["source"] for each in host["models"]] == [str(Path("model").resolve())]
