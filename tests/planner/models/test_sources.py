"""Finding a model by path or in the catalogue, keeping it in a plan, and showing it."""

import json
import socket

import pytest
from typer.testing import CliRunner

from mixfleet.api.cli.app import app
from mixfleet.common.errors import InputError
from mixfleet.planner.models import catalogue, sizes
from mixfleet.planner.models.sources import load_model
from mixfleet.planner.plan.file import model_from_document, model_to_document

CONFIG = catalogue.look_up("Qwen/Qwen3-0.6B")[1]


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    monkeypatch.setattr(socket, "socket", lambda *_: pytest.fail("opened a socket"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_folder_and_its_config_are_the_same_model(tmp_path, monkeypatch, encoding):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG), encoding=encoding)
    monkeypatch.chdir(tmp_path)
    folder, file = load_model("."), load_model("config.json")
    assert (folder.source, file.source) == (str(tmp_path), str(tmp_path / "config.json"))
    assert folder.architecture == file.architecture == load_model("Qwen3-0.6B").architecture


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "has no config.json"),
        ("{", "not valid JSON"),
        ("[]", "one JSON object"),
        (json.dumps(CONFIG | {"head_dim": float("nan")}), "'head_dim' must be a whole number"),
    ],
)
def test_an_unusable_folder(tmp_path, content, message):
    if content:
        (tmp_path / "config.json").write_text(content)
    with pytest.raises(InputError, match=message):
        load_model(str(tmp_path))


@pytest.mark.parametrize(
    ("files", "source"),
    [
        (["model-Q4_K_M.gguf"], "model-Q4_K_M.gguf"),
        (["sha256-0a1b"], "sha256-0a1b"),
        (["model-Q4_K_M.gguf"], "."),
        (["config.json", "Q8_0/model-00001-of-00002.gguf"], "."),
        ([], "elsewhere/model.gguf"),
        ([], "acme/Model-GGUF:Q4_K_M"),
    ],
)
def test_gguf_is_named_with_what_to_use_instead(tmp_path, monkeypatch, files, source):
    for file in (tmp_path / name for name in files):
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(b"GGUF\x03\x00\x00\x00")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"GGUF is llama\.cpp's format.*safetensors.*AWQ"):
        load_model(source)


def test_a_gguf_file_beside_safetensors_does_no_harm(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    for name in "model.gguf", "model.safetensors":
        (tmp_path / name).touch()
    assert load_model(str(tmp_path)).architecture.family == "qwen3"


@pytest.mark.parametrize("source", ["", "./gone", "a/config.json", "~nobody-here/x", "x" * 5000])
def test_a_missing_path_is_not_sought_on_the_hub(source):
    with pytest.raises(InputError, match="not a file, a folder or a Hub id"):
        load_model(source)


@pytest.mark.parametrize(
    ("name", "model_id", "parameters"),
    [
        ("Qwen/Qwen3-32B", "Qwen/Qwen3-32B", 32_762_123_264),
        ("qwen3-4b", "Qwen/Qwen3-4B", 4_022_468_096),
        ("meta-llama/Llama-2-70b", "meta-llama/Llama-2-70b-hf", 68_976_648_192),
        ("meta-llama/Meta-Llama-3.1-70B", "meta-llama/Llama-3.1-70B", 70_553_706_496),
        ("Llama-3.1-8B-Instruct", "meta-llama/Llama-3.1-8B-Instruct", 8_030_261_248),
        ("zai-org/GLM-4.5-Air", "zai-org/GLM-4.5-Air", 106_852_245_504),
    ],
)
def test_catalogue_names(name, model_id, parameters):
    model = load_model(name)
    assert (model.source, sizes.parameters(model.architecture)) == (model_id, parameters)


def test_another_owners_model_is_not_taken_for_a_catalogue_one():
    assert catalogue.look_up("someone/Qwen3-32B") is None


def test_a_mistyped_name_gets_the_nearest():
    with pytest.raises(InputError, match="Did you mean 'Qwen/Qwen3-32B'"):
        load_model("Qwn3-32B")


@pytest.mark.parametrize("model_id", catalogue.configs_by_id())
def test_every_catalogue_model_survives_a_plan_file(model_id):
    model = load_model(model_id)
    assert model.source == model_id
    assert model_from_document(json.loads(json.dumps(model_to_document(model)))) == model


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"source": 3}, "'source' must be text"),
        ({"config": None}, "'config' is missing"),
        ({"config": []}, "'config' must be an object"),
        ({"stored": {"dtype": "int3"}}, "unknown dtype"),
        ({"stored": {"dtype": "bf16", "layers": [{"indices": [1]}]}}, "skips a layer"),
        ({"stored": {"dtype": "bf16", "head": {"lm_head": -1}}}, "at least 0"),
    ],
)
def test_a_malformed_document(change, message):
    with pytest.raises(InputError, match=message):
        model_from_document({"source": "x", "revision": None, "config": CONFIG} | change)


def test_the_commands_json():
    summary = json.loads(CliRunner().invoke(app, ["model", "Qwen/Qwen3-32B", "--json"]).stdout)
    contract = [summary[key] for key in ("parameters", "layers", "weight_bytes")]
    assert contract == [32_762_123_264, 64, 2 * 32_762_123_264]
    assert summary["kv_bytes_per_token"] == 262_144
    assert summary["native"] == {"runs": True, "reason": None}


@pytest.mark.parametrize(
    ("name", "phrases"),
    [
        ("Qwen3-32B-FP8", ["29.1 GiB in fp8", "256 KiB a token", "the native engine runs it"]),
        ("Mistral-7B-v0.1", ["for the last 4,096 tokens", "the native engine runs it"]),
        ("GLM-5.2", ["41.3 B active", "AAABBBCBBBC", "8 of 256 experts", "indexer keys"]),
    ],
)
def test_the_commands_report(name, phrases):
    report = " ".join(CliRunner().invoke(app, ["model", name]).stdout.split())
    assert [phrase for phrase in phrases if phrase not in report] == []


def test_a_name_without_its_ending_is_not_taken_for_another_version():
    assert "'meta-llama/Llama-3.3-70B-Instruct'" in catalogue.hint("llama-3.3-70b")
