"""No command loses a file: each replaces only its own kind of output, and checks that first."""

import json
import os
import re
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from commands import command_line
from small_fleets import write_model
from vllm_plans import pin, vllm_plan

import mixfleet
from mixfleet.planner import entry
from mixfleet.planner.calibration import calibrate

pytestmark = pytest.mark.simulation_effort(0.2)

MIXFLEET = Path(sys.executable).with_name("mixfleet")
RELEASED = Path(__file__).parents[2] / "format_1"
FLEET = """\
# Ours.
defaults: {model: Qwen/Qwen3-8B, input_tokens: 200, output_tokens: 8, advise: false}
hosts: [{name: box, cards: L40S}]
pin: [{limits: {max_sequences: 8}, stages: [{cards: box/0}]}]
"""
FILES = {
    "fleet.yaml": FLEET,
    "own-engine.yaml": "format: 1\nbase: vllm\ngpu: {pcie_contention: 0.4}\n",
    "trace.csv": "input_tokens,output_tokens\n200,8\n",
    "speeds.csv": "model,card,input_tokens,output_tokens,concurrency,itl_ms\n"
    "Qwen/Qwen3-8B,A10,128,128,1,36\n",
    "gpus.txt": "GPU 0: NVIDIA L4 (UUID: GPU-8f6d2c1e-0b3a-4c5d-9e7f-123456789abc)\n",
    "notes.txt": "My only copy.\n",
    "data.json": '{"format": 1, "model": "mine", "replicas": 3}\n',
    "index.html": "<!doctype html>\n<p>About our mixfleet plan</p>\n",
    "weights.bin": "\0\1\2",
}
WRITERS = {
    "plan fleet.yaml -o": '"replicas"',
    "plan fleet.yaml --html": "<!doctype html>",
    "calibrate speeds.csv --engine vllm -o": "provenance",
    "probe --from gpus.txt --replace -o": "hosts:",
}


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).write_text(text)
    return command_line(monkeypatch, capfd)


@pytest.fixture
def refused(run, monkeypatch):
    """Gives the message of a command that must stop before its work, and change no file."""

    def contents():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    def refused(arguments):
        before = contents()
        with monkeypatch.context() as patch:
            patch.setattr(entry, "plan_for", None)
            patch.setattr(calibrate, "calibrate", None)
            code, out, error = run(arguments)
        assert (code, out, contents()) == (2, "", before), arguments
        return error

    return refused


@pytest.mark.parametrize("command", WRITERS)
def test_another_kind_of_file_is_replaced_only_by_force(run, refused, command):
    for name in ("notes.txt", "data.json", "index.html", "weights.bin", "own-engine.yaml"):
        assert re.search(f"{name} already exists.*--force", refused(f"{command} {name}"))
    assert run(f"{command} notes.txt --force")[0] == 0
    assert WRITERS[command] in (text := Path("notes.txt").read_text()) and "only copy" not in text


@pytest.mark.parametrize("command", WRITERS)
def test_an_empty_file_and_an_earlier_output_are_replaced_by_their_own_command_alone(
    run, refused, command
):
    Path("out").touch()
    assert [run(f"{command} out")[0] for _ in range(2)] == [0, 0]
    assert WRITERS[command] in Path("out").read_text()
    for other in WRITERS.keys() - {command}:
        assert "--force" in refused(f"{other} out")


@pytest.mark.parametrize("command", WRITERS)
def test_a_target_that_cannot_be_written_is_found_first(refused, command):
    Path("loop").symlink_to("loop")
    for target in (".", "no/such/out", "notes.txt/out", "loop", "x" * 300, "/dev/fd/987"):
        assert "Cannot write" in refused(f"{command} {target} --force")


def test_a_full_disk_is_found_first(run):
    def fill_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

    command = [MIXFLEET, "plan", "fleet.yaml", "-o", "plan.json"]
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=fill_disk)
    assert (done.returncode, done.stdout) == (2, "") and "Cannot write plan.json" in done.stderr


@pytest.mark.parametrize(
    ("command", "source"),
    [
        ("plan fleet.yaml -o", "fleet.yaml"),
        ("plan fleet.yaml --engine own-engine.yaml -o", "own-engine.yaml"),
        ("plan fleet.yaml --trace trace.csv --html", "trace.csv"),
        ("plan fleet.yaml --model model -o", "model/config.json"),
        ("calibrate speeds.csv -o", "speeds.csv"),
        ("calibrate speeds.csv --engine own-engine.yaml -o", "own-engine.yaml"),
        ("probe --from gpus.txt -o", "gpus.txt"),
    ],
)
def test_not_even_force_replaces_an_input_of_another_kind(refused, command, source):
    write_model(Path("model"))
    Path("soft").symlink_to(source)
    Path("hard").hardlink_to(source)
    for target in (source, "soft", "hard"):
        for force in ("", "--force"):
            assert "would overwrite" in refused(f"{command} {target} {force}")


def test_a_profile_is_fitted_again_in_place_only_by_force(run, refused):
    shutil.copyfile(RELEASED / "engine.yaml", "e.yaml")
    assert "would overwrite" in refused(command := "calibrate speeds.csv --engine e.yaml -o e.yaml")
    assert run(f"{command} --force")[0] == 0
    assert "speeds.csv" in Path("e.yaml").read_text()


def test_a_profile_that_was_edited_is_its_editors(run, refused):
    command = "calibrate speeds.csv --engine vllm -o e.yaml"
    assert run(command)[0] == 0
    fitted, released = Path("e.yaml").read_text(), (RELEASED / "engine.yaml").read_text()
    for edited in (fitted.replace("utilization: 0.9", "utilization: 0.8"), f"# Ours\n{released}"):
        Path("e.yaml").write_text(edited)
        assert "--force" in refused(command)


def test_two_outputs_are_never_one_file(refused):
    Path("empty").touch()
    Path("hard").hardlink_to("empty")
    Path("soft").symlink_to("new")
    for plan, page in (("new", "./new"), ("new", "soft"), ("empty", "hard")):
        assert "are one file" in refused(f"plan fleet.yaml -o {plan} --html {page} --force")


def test_the_last_releases_outputs_are_recognised(run):
    for name, command in {
        "plan.json": "plan fleet.yaml",
        "engine.yaml": "calibrate speeds.csv --engine vllm",
    }.items():
        shutil.copyfile(RELEASED / name, name)
        assert run(f"{command} -o {name}")[0] == 0
        assert Path(name).read_text() != (RELEASED / name).read_text()


def test_probe_adds_to_a_fleet_file_even_with_force(run):
    assert run("probe --from gpus.txt -o fleet.yaml --force")[0] == 0
    assert [host.name for host in mixfleet.load_fleet("fleet.yaml").hosts] == ["box", "gpus"]
    assert Path("fleet.yaml").read_text().startswith("# Ours.")


@pytest.mark.parametrize("mistake", ["default: {kv: fp8}", "network: {bandwidth: ["])
def test_not_even_force_replaces_a_fleet_file_with_a_mistake(refused, mistake):
    Path("typo.yaml").write_text(f"{mistake}\nhosts: [{{cards: L4}}]\n")
    assert "Correct it" in refused("probe --from gpus.txt -o typo.yaml --force")


def test_a_file_that_appears_during_the_work_is_kept(run, monkeypatch):
    def plan_for(brief, real=entry.plan_for, **options):
        Path("plan.json").write_text("mine")
        return real(brief, **options)

    monkeypatch.setattr(entry, "plan_for", plan_for)
    assert run("plan fleet.yaml -o plan.json")[0] == 2
    assert Path("plan.json").read_text() == "mine"


def test_pipes_and_devices_are_written_to(run):
    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        assert run("probe --from gpus.txt -o pipe")[0] == 0
        assert "hosts:" in reader.read() and Path("pipe").is_fifo()
    assert run("plan fleet.yaml -o /dev/null")[0] == 0


def test_standard_output_is_added_to_where_the_shell_sent_it(run):
    with Path("notes.txt").open("a") as log:
        command = [MIXFLEET, "probe", "--from", "gpus.txt", "-o", "/dev/stdout"]
        subprocess.run(command, stdout=log, check=True)
    assert Path("notes.txt").read_text().startswith("My only copy.\n# Written by")


def test_python_keeps_the_same_rule(run):
    plan = mixfleet.load_plan(RELEASED / "plan.json")
    with pytest.raises(mixfleet.InputError, match="is not a plan"):
        mixfleet.save_plan(plan, "fleet.yaml")
    assert Path("fleet.yaml").read_text() == FLEET
    mixfleet.save_plan(plan, "fleet.yaml", force=True)
    mixfleet.save_plan(plan, "fleet.yaml")
    assert "replicas" in json.loads(Path("fleet.yaml").read_text())


@pytest.mark.parametrize("to", ["vllm", "kubernetes", "compose", "systemd", "ray"])
def test_an_export_replaces_an_earlier_one_unless_it_was_edited(run, refused, tmp_path, to):
    model = write_model(tmp_path / "model")
    for number in (1, 2):
        hosts = {"a": {"cards": "L4", "address": f"127.0.0.{number}"}, "b": "L4"}
        pinned = pin(("a/0", number), ("b/0", 6 - number))
        mixfleet.save_plan(vllm_plan(model, hosts, pinned), f"{number}.json")
    first, second = (f"export {number}.json --to {to} -o out" for number in (1, 2))
    assert run(first)[0] == 0
    files = {path: path.read_text() for path in Path("out").iterdir()}
    Path("out/README").write_text("mine")

    for path, text in files.items():
        released = re.sub(".*mixfleet_checksum.*\n", "", text)
        for edited in (re.sub(r"\d", "7", text, count=40), f"{released}# mine\n"):
            path.write_text(edited)
            assert re.search(f"{path.name}.*--force", refused(second))
        in_first_release = re.fullmatch(r"mixfleet-ray-.*|routes.json|[ab]\.r0-.\.sh", path.name)
        path.write_text(released if in_first_release else text)  # which wrote no checksums
    assert run(second)[0] == 0
    assert any(path.read_text() != text for path, text in files.items())
    assert run(first)[0] == 0
    assert {path: path.read_text() for path in files} == files
    assert Path("out/README").read_text() == "mine"
