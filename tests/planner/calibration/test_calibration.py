import json
from dataclasses import replace
from itertools import product

import pytest
from typer.testing import CliRunner

from mixfleet.api.cli.app import app
from mixfleet.common.errors import InputError
from mixfleet.hardware_profiles.engines import load_engine
from mixfleet.planner.calibration.calibrate import calibrate, read_study, score
from mixfleet.planner.calibration.measurements import read_measurements
from mixfleet.planner.estimate.estimate import estimate
from mixfleet.planner.models.sources import load_model

MODEL = "Qwen/Qwen3-8B"
HEADER = "model,card,concurrency,input_tokens,output_tokens,ttft_ms,itl_ms\n"
ROW = f"{MODEL},A10,4,1024,128,700.5,41.5\n"
VLLM = load_engine("vllm")


def written(tmp_path, text):
    (tmp_path / "speeds.csv").write_text(text, encoding="utf-8")
    return tmp_path / "speeds.csv"


def rows(engine, cards, loads, *, model=MODEL, slowdown=1):
    """What `engine` predicts, as if it had been measured."""
    text = ""
    for card, (clients, prompt) in product(cards, loads):
        flags = {"concurrency": clients, "input_tokens": prompt, "output_tokens": 64}
        result = estimate(model=model, card=card, engine=engine, **flags)
        ttft_ms, itl_ms = slowdown * result.ttft_ms, slowdown * result.itl_ms
        text += f"{model},{card},{clients},{prompt},64,{ttft_ms},{itl_ms}\n"
    return text


def test_a_fit_finds_the_constants_despite_a_wild_row_and_predicts_another_card(tmp_path):
    truth = replace(VLLM, gpu=replace(VLLM.gpu, weight_efficiency=0.7, sequence_overhead_s=2e-4))
    loads = list(product([1, 16, 64], [64, 1024]))
    text = HEADER + rows(truth, ["L40S", "A100-SXM-40GB", "H200"], loads)
    path = written(tmp_path, text + rows(truth, ["L40S"], [(2, 100)], slowdown=10))
    result = calibrate(read_study(path, VLLM, all_cards=True), "a test", "vllm")
    fitted = result.profiles["vllm"]
    assert fitted.gpu.weight_efficiency == pytest.approx(0.7, rel=0.08)
    assert fitted.gpu.sequence_overhead_s == pytest.approx(2e-4, rel=0.2)
    assert (fitted.cpu, result.held_out_by) == (VLLM.cpu, "card")
    assert score(result.held_out).speed.median < 0.05 < score(result.before).speed.median
    assert not result.warnings
    flags = {"model": MODEL, "card": "RTX-4090", "concurrency": 8}
    expected_ms = estimate(engine=truth, **flags).itl_ms
    assert estimate(engine=fitted, **flags).itl_ms == pytest.approx(expected_ms, rel=0.06)


def test_rows_of_one_card_type_correct_that_type_alone(tmp_path):
    loads = [(1, 128), (4, 512), (8, 128), (16, 256)]
    text = rows(VLLM, ["RTX-4090"], loads, slowdown=1.5) + rows(VLLM, ["L4"], loads, slowdown=1.2)
    path, saved = written(tmp_path, HEADER + text), tmp_path / "ours.yaml"
    result = CliRunner().invoke(app, ["calibrate", str(path), "--engine", "vllm", "-o", str(saved)])
    assert result.exit_code == 0, result.output

    def estimates(card):
        return [estimate(model=MODEL, card=card, engine=e, concurrency=6) for e in (VLLM, saved)]

    for card, slowdown in (("RTX-4090", 1.5), ("L4", 1.2)):
        before, after = estimates(card)
        assert after.itl_ms / before.itl_ms == pytest.approx(slowdown, rel=0.08)
        assert f"Speeds on {card} are fitted to 4 measurements of vllm" in after.notes[0]
    before, after = estimates("H100")
    assert after == before


def test_a_card_left_out_is_really_unseen(tmp_path):
    loads = [(1, 128), (8, 128), (1, 2048)]
    text = HEADER + rows(VLLM, ["L40S"], loads) + rows(VLLM, ["H200"], loads, slowdown=2)
    result = calibrate(read_study(written(tmp_path, text), VLLM, all_cards=True), "a test")
    errors = [each.error for each in result.held_out if each.measurement.card == "H200"]
    assert errors == pytest.approx([0.5] * 6, abs=0.01)
    assert result.warnings


@pytest.mark.parametrize(
    ("slowdowns", "warning"),
    [([1, 4], "warning: the fit is poor, with a median"), ([0.6], "beyond a card's peak")],
)
def test_the_command_warns_of_a_fit_that_is_not_to_be_trusted(slowdowns, warning, tmp_path):
    text = "".join(rows(VLLM, ["L40S"], [(1, 128), (8, 128)], slowdown=s) for s in slowdowns)
    arguments = ["calibrate", str(written(tmp_path, HEADER + text)), "--engine", "vllm", "--json"]
    result = CliRunner().invoke(app, arguments)
    assert (result.exit_code, warning in result.stderr) == (0, True)
    assert f"warning: {json.loads(result.stdout)['warnings'][0]}" in result.stderr


@pytest.mark.parametrize("slowdown", [0.6, 3])
def test_three_rows_move_a_cpu_profile_that_the_command_then_saves(slowdown, tmp_path):
    model, native = "meta-llama/Llama-3.2-1B", load_engine("native")
    config = load_model(model).config | {"num_hidden_layers": 2, "vocab_size": 1000}
    (tmp_path / "tiny").mkdir()
    (tmp_path / "tiny/config.json").write_text(json.dumps(config))
    tiny, loads = str(tmp_path / "tiny"), [(1, 128), (4, 128), (16, 128)]
    path = written(tmp_path, HEADER + rows(native, ["cpu"], loads, model=tiny, slowdown=slowdown))
    saved = tmp_path / "mine.yaml"
    result = CliRunner().invoke(app, ["calibrate", str(path), "-o", str(saved), "--json"])
    assert result.exit_code == 0, result.output
    document = json.loads(result.stdout)
    assert document["held_out"]["speed"]["median"] < 0.1 < document["before"]["speed"]["median"]
    assert (load_engine(saved).name, load_engine(saved).gpu) == ("native", native.gpu)
    before, after = (
        estimate(model=tiny, card="cpu", engine=e, concurrency=8) for e in (native, saved)
    )
    assert after.itl_ms / before.itl_ms == pytest.approx(slowdown, rel=0.12)
    assert "Speeds on cpu are fitted to 3 measurements of native, from speeds.csv." in after.notes


def test_gpu_kernel_timings_are_no_start_for_a_cpu(tmp_path):
    with pytest.raises(InputError, match="measures CPUs"):
        read_study(written(tmp_path, HEADER + ROW.replace("A10", "cpu")), fresh=True)


def test_one_row_gets_a_report_with_nothing_held_out(tmp_path):
    result = CliRunner().invoke(app, ["calibrate", str(written(tmp_path, HEADER + ROW))])
    assert result.exit_code == 0, result.output
    assert "native, on 1 measured row\n" in result.stdout


def test_engines_in_one_table_keep_their_own_constants(tmp_path):
    loads = [(1, 128), (8, 128), (32, 512)]
    text = "engine," + HEADER
    for name, slowdown in (("vLLM", 1), ("trtllm", 1.5)):
        lines = rows(name, ["L40S"], loads, slowdown=slowdown).splitlines(keepends=True)
        text += "".join(f"{name},{line}" for line in lines)
    path = written(tmp_path, text)
    result = calibrate(read_study(path), "a test")
    assert set(result.profiles) == {"vllm", "trtllm"}
    assert score(result.in_sample).speed.p90 < 0.05
    with pytest.raises(InputError, match="no row is of sglang, only of vllm, trtllm"):
        read_study(path, load_engine("sglang"))


def test_a_spreadsheets_table_reads_like_a_plain_one(tmp_path):
    (plain,) = read_measurements(written(tmp_path, HEADER + ROW))
    text = (
        "\ufeffRuns of May\r\n\r\nModel;GPU;Concurrency;Input Tokens;Output Tokens;TTFT (ms);"
        f"ITL (ms);TP\r\n{MODEL};NVIDIA A10;4;1 024;128;700,5;41,5;N/A\r\n;;;;;;;\r\n"
    )
    (saved,) = read_measurements(written(tmp_path, text))
    assert (saved.options, saved.figures) == (plain.options, {"ttft_ms": 700.5, "itl_ms": 41.5})


def test_a_config_is_found_in_a_models_folder_one_level_up(tmp_path):
    for folder in ("models/ours", "measured"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "models/ours/config.json").write_text(json.dumps(load_model(MODEL).config))
    text = f"config,weight_dtype,kv_dtype,{HEADER}ours,fp8,unknown,{ROW}"
    (read,) = read_measurements(written(tmp_path / "measured", text))
    assert read.options.model.source.endswith("models/ours")
    assert (read.options.weights, read.options.kv) == ("fp8", "fp8")


def test_a_misspelt_column_is_pointed_out(tmp_path, caplog):
    read_measurements(written(tmp_path, HEADER.replace("concurrency", "concurency") + ROW))
    assert "ignored the column 'concurency'. Did you mean 'concurrency'?" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no row names the columns. It is empty"),
        (HEADER, "no measurements below"),
        (HEADER.replace("card", "x") + ROW, ":1: no column gives card"),
        ("gpu," + HEADER, ":1: two columns give the card"),
        (HEADER + ROW + ROW.replace("41.5", "fast"), ":3: itl_ms is 'fast', not a number"),
        (HEADER + ROW.replace("41.5", "0"), ":2: itl_ms is '0'"),
        (HEADER + ROW.replace(",4,", ",4.5,"), ":2: concurrency is '4.5', not a whole number"),
        (HEADER + ROW.replace("700.5,41.5", ","), ":2: this row has no ttft_ms or itl_ms"),
        (HEADER + ROW.replace("A10", "A11"), ":2: unknown card 'A11'"),
        (HEADER + ROW.replace("8B", "32B"), ":2: no row's model is predicted to fit"),
        (HEADER + ROW + ROW.replace("A10", "cpu"), "CPUs and accelerators are fitted apart"),
        (f"engine,{HEADER}tgi,{ROW}", ":2: unknown engine 'tgi'"),
        (f"mode,{HEADER}static_bach,{ROW}", ":2: unknown mode .* 'static_batch'"),
        (f"pp,{HEADER}99,{ROW}", ":2: pp 99 is more than"),
    ],
)
def test_a_mistake_is_named_with_its_line(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_study(written(tmp_path, text))
