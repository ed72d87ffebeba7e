"""The checks and the benchmark for a GPU, and `mixfleet doctor`, as far as a CPU can take them."""

import asyncio
import json
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch
from checkpoints import TINY
from decoding import CPU

from mixfleet.common.errors import InputError
from mixfleet.common.outputs import OutputFile
from mixfleet.executor.model.backends import select
from mixfleet.executor.model.backends.base import Operations
from mixfleet.executor.model.backends.self_check import REFERENCE, CheckedOperations
from mixfleet.executor.model.backends.torch.matmul import DequantMatmul
from mixfleet.executor.model.loader import weights
from mixfleet.executor.tools.doctor import checks, doctor
from mixfleet.executor.tools.doctor.__main__ import main
from mixfleet.executor.tools.doctor.models import ModelShape
from mixfleet.executor.tools.doctor.report import TIMINGS, CardReport
from mixfleet.executor.tools.doctor.speed import CardSpeed, Ratio, SpeedLoad, work_of
from mixfleet.planner.calibration.measurements import read_measurements
from mixfleet.planner.cost.memory import ModelShard
from mixfleet.planner.models.sharding import split_stage
from mixfleet.planner.plan.placement import Formats

BF16 = Formats(dtype="bf16", weights="bf16", kv="bf16")
# All that mixfleet depends on, less what torch and transformers bring.
ABSENT = "fastapi llguidance msgspec ortools psutil pydantic pynvml ray scipy uvicorn"
WITHOUT = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({ABSENT.split()}))
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.slow
def test_the_gpu_command_needs_few_packages_and_feeds_calibration(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY | {"model_type": "llama"}))
    script, table = Path(__file__).parents[3] / "benchmarks/gpu.py", tmp_path / "native.csv"
    flags = ["--device=cpu", "--input-tokens=8", "--output-tokens=3", "--only=speed", "--json"]
    command = [sys.executable, "-c", WITHOUT, script, *flags, "--model", tmp_path, "--csv", table]
    done = subprocess.run(command, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    speed, rows = json.loads(done.stdout)["speed"], read_measurements(table)
    assert [ratio["target"] for ratio in speed["ratios"]] == [0.7, 0.7, 0.6, 3, 3]
    assert len(rows) == 6
    for run, row in zip(speed["runs"], rows, strict=True):
        assert (row.engine, row.options.static) == ("native", True)
        assert row.options.concurrency == run["load"]["requests"]
        assert row.figures["itl_ms"] == pytest.approx(1000 * run["itl_s"], abs=1e-3)
    assert OutputFile(table, TIMINGS).objection() is None  # so the next run may replace it


def test_timings_replace_only_those_of_one_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("mixfleet.executor.tools.doctor.__main__.time_card", None)
    header = "engine,model,card,weights,kv,mode,concurrency,input_tokens,output_tokens,"
    header += "max_batch_tokens,ttft_ms,itl_ms\n"
    rows = [f"native,m,{card},bf16,bf16,static_batch,1,8,3,32,1.000,2.000\n" for card in "AB"]
    table = tmp_path / "native.csv"
    for text in ("mine", header + "".join(rows)):
        table.write_text(text)
        assert main(["--device=cpu", "--model=Qwen3-8B", f"--csv={table}"]) == 2
        assert "--force" in capsys.readouterr().err and table.read_text() == text


@pytest.mark.slow
def test_doctor_passes_this_machine():
    command = [Path(sys.executable).with_name("mixfleet"), "doctor", "--device", "cpu", "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert not done.returncode, done.stdout + done.stderr
    health = json.loads(done.stdout)
    (card,), (link,) = health["cards"], health["links"]
    subjects = " ".join(check["subject"] for check in card["checks"])
    assert health["passed"] and link["problem"] is None
    assert subjects.count("against transformers") == len(checks.SMALL_MODELS)
    assert all(word in subjects for word in ("attention", "w8a8", "int4", "sample"))


@pytest.mark.parametrize(
    ("ending", "problem"),
    [
        ("os.abort()", "signal 6"),
        ("sys.exit('no driver')", "no driver"),
        ("time.sleep(60)", "had not finished"),
    ],
)
@pytest.mark.slow
def test_doctor_outlives_a_card_and_a_link_that_fail(tmp_path, monkeypatch, ending, problem):
    (tmp_path / "broken").mkdir()
    for name in ("__main__.py", "links.py"):
        (tmp_path / "broken" / name).write_text(f"import os, sys, time\n{ending}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(doctor, "DOCTOR_MODULE", "broken")
    if "sleep" in ending:
        monkeypatch.setattr(doctor, "CARD_PATIENCE_S", 0.2)
        monkeypatch.setattr(doctor, "LINK_PATIENCE_S", 0.2)
    health = asyncio.run(doctor.examine_machine(["cpu"], None, lambda activity: None))
    assert not health.passed
    assert problem in health.cards[0].checks[0].problem and problem in health.links[0].problem


class Faulty(Operations):
    def gate(self, gate_up, limit=None):
        return super().gate(gate_up.roll(1, 1), limit)

    def kernel(self, matrix, held_as, dtype):
        if held_as == "int4":
            raise RuntimeError("out of resources")
        if held_as == "fp8":
            return lambda rows: DequantMatmul(matrix)(rows) * torch.nan
        return super().kernel(matrix, held_as, dtype)


def test_a_wrong_kernel_is_replaced_aloud_and_once(caplog):
    operations, rows = CheckedOperations(Faulty(), CPU, torch.float32), torch.randn(3, 32)
    for _ in range(2):
        assert operations.gate(rows).equal(REFERENCE.gate(rows))
    operations.norm(rows, rows[0], 1e-5)
    (record,) = (each for each in caplog.records if each.name.startswith("mixfleet"))
    assert record.levelname == "WARNING" and "gate kernel on rows of 32 is off by" in record.message


@pytest.mark.slow
@pytest.mark.parametrize("guarded", [True, False])
def test_the_checks_find_wrong_kernels(monkeypatch, guarded):
    operations = CheckedOperations(Faulty(), CPU, torch.float32) if guarded else Faulty()
    monkeypatch.setattr(checks, "SMALL_MODELS", checks.SMALL_MODELS[:1] * 2)
    for module in (checks, weights):
        monkeypatch.setattr(module, "choose_operations", lambda device, dtype: operations)
    found = checks.check_card(CPU, None, lambda activity: None)
    failed = " ".join(f"{each.subject} {each.problem}" for each in found if each.problem)
    assert ("against transformers is off by" in failed) != guarded
    if guarded:
        assert all(each in failed for each in ("the gate", "out of resources", "not finite"))
        assert "a fast path" not in failed


def test_a_card_without_its_kernels_fails_the_checks(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setitem(sys.modules, "mixfleet.executor.model.backends.triton.operations", None)
    monkeypatch.setattr(checks, "choose_operations", cache(select.choose_operations.__wrapped__))
    monkeypatch.setattr(checks, "SMALL_MODELS", ())
    found = checks.check_card(torch.device("cuda:0"), None, lambda activity: None)
    assert found and all("Triton cannot be loaded" in each.problem for each in found)


def test_the_work_of_an_8b_model():
    """Its publisher counts 8.03 billion parameters. A decode reads all but the embedding."""
    model = ModelShape.named("llama-3.1-8b").architecture
    read_bytes, flops = work_of(
        ModelShard(model, split_stage(model, [1])[0], BF16), SpeedLoad(32, 512, 64)
    )
    table, kv_bytes = 128256 * 4096, 32 * 2 * 8 * 128 * 2
    assert read_bytes == pytest.approx(2 * (8.03e9 - table) + 32 * 544 * kv_bytes, rel=1e-3)
    attention = 32 * 4 * 4096 * 512 * 513 / 2
    each = 2 * (8.03e9 - 2 * table) * 512 + 2 * table + attention
    assert flops == pytest.approx(32 * each, rel=1e-3)


def test_a_missed_target_fails_a_gpu_alone():
    speed = CardSpeed(BF16, 2048, 1e12, 1e14, [], [Ratio("decode", 0.69, 0.7), Ratio("gain", 3, 3)])
    report = CardReport("cuda:0", "NVIDIA L4", "Triton", {}, "a model", speed=speed)
    assert not report.passed and replace(report, device="cpu").passed
    assert [line.split()[1] for line in report.lines() if "MISSED" in line] == ["decode:"]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--device cuda:99", "finds no cuda:99"),
        ("--device gpu", "not a torch device"),
        ("--device cpu", "choose a small --model"),
        ("--device cpu --model Qwen3-8C", "Did you mean"),
        ("--device cpu --model Qwen3-8B --output-tokens 1", "at least"),
        ("--device cpu --only checks --csv x.csv", "takes none"),
        ("--device cpu --model Qwen3-8B --csv nowhere/x.csv", "folder that exists"),
        ("--device cpu --model Qwen3-8B --input-tokens 1000000000000", "at most 32,768"),
    ],
)
def test_bad_input_is_refused_before_any_work(capsys, flags, complaint):
    assert main(flags.split()) == InputError.exit_code
    output, errors = capsys.readouterr()
    assert not output and complaint in errors
