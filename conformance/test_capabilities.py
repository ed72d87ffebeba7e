"""Our capability table against vLLM's verdicts and its choice of kernels, in both directions."""

from itertools import product
from pathlib import Path

import pytest
from reference.checkpoints import commands_of
from reference.engine import start
from specimens import FAMILIES, FORMATS, given_in, specimen
from transformers import CONFIG_MAPPING
from verdicts import UNSEEN, drafting_with, judged, laid_out
from vllm.model_executor.models import ModelRegistry
from vllm.model_inspection import collect_layer_backends

from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.engines.vllm import MISSING_FAMILIES
from mixfleet.planner.plan.placement import MTP, NGRAM

# One family for each rule. The others are slow only because each has code of its own to import.
QUICK = ("qwen3", "phi3", "gemma3_text", "gpt_oss", "glm4_moe_lite", "glm_moe_dsa", "qwen3_next")
EVERY_FAMILY = [
    pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in FAMILIES
]
# Back ends of a recurrent state, an indexer's keys and the like, beside the main one.
AUXILIARY = ("GDN", "KDA", "MAMBA", "SHORT_CONV", "INDEXER", "SWA", "Compressor", "TAIL")


def pytest_generate_tests(metafunc):
    if "folder" in metafunc.fixturenames:
        folders = given_in(metafunc.config.option.models)
        metafunc.parametrize("folder", folders, ids=[Path(each).name for each in folders])


@pytest.fixture
def judge(card, record_property):
    """Judges one replica of a model, and gives the kernels that vLLM took if it started."""

    def judge(model, *, draft_model=None, unseen=UNSEEN, **settings):
        plan, kernels = laid_out(model, card, settings), []
        if draft_model:
            plan = drafting_with(plan, draft_model)
        (replica,) = plan.replicas
        formats = replica.stages[0]
        with judged(plan, record_property, unseen):
            started = start(commands_of(plan, replica)[0])
            held = started.workers[0].cache_config.cache_dtype
            assert held.startswith("fp8") == (formats.kv == "fp8"), (
                f"KV was planned in {formats.kv}, and vLLM holds {held}"
            )
            assert bool(started.config.quant_config) == (formats.weights != formats.dtype)
            for worker in started.workers:
                with worker.current():
                    kernels += collect_layer_backends(worker.model)
        if kernels:
            text = (each for each in kernels if not all("vision" in m for m in each.modules))
            names = {each.backend for each in text if each.kind == "attention"}
            main = {name for name in names if not any(part in name for part in AUXILIARY)}
            card_type = plan.fleet.cards[replica.ranks[0].id].type
            ours = capabilities_of(plan.engine).attention_backend(
                model.architecture, formats, card_type, len(formats.cards)
            )
            assert main == {ours}, f"vLLM takes {main}; we: {ours}"
        return plan, kernels

    return judge


@pytest.mark.every_capability
@pytest.mark.parametrize("kv", [None, "fp8", "int8"])
@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_each_family_with_each_kv_format(judge, family, kv):
    judge(specimen(family), kv=kv)


@pytest.mark.every_capability
@pytest.mark.parametrize("family", ["qwen3", "phi3", "glm4_moe_lite"])
def test_a_kv_cache_in_4_bits(judge, family):
    judge(specimen(family), kv="int4")


@pytest.mark.slow
@pytest.mark.every_capability
@pytest.mark.parametrize("weights", ["fp16", "fp8"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_with_weights_that_vllm_converts(judge, family, weights):
    if specimen(family).architecture.quantization:
        pytest.skip("a quantized checkpoint is served as it is stored")
    judge(specimen(family), weights=weights)


@pytest.mark.parametrize(
    "family", ["glm_moe_dsa", pytest.param("glm5_next", marks=pytest.mark.slow)]
)
def test_sparse_attention_in_fp16_with_fp8_kv(judge, family):
    judge(specimen(family), weights="fp16", kv="fp8")


@pytest.mark.every_capability
@pytest.mark.parametrize("checkpoint_format", FORMATS)
@pytest.mark.parametrize("family", [pytest.param("qwen3", marks=pytest.mark.slow), "qwen3_moe"])
def test_each_checkpoint_format(judge, family, checkpoint_format):
    model = specimen(family, checkpoint_format)
    plan, kernels = judge(model)
    (scheme,) = model.architecture.schemes
    if kernels and scheme.activations:
        (card,) = (each.type for each in plan.fleet.cards.values())
        (name,) = {each.backend for each in kernels if "o_proj" in "".join(each.modules)}
        arithmetic = "mxfp8" if scheme.encoding == "mxfp8" else scheme.activations
        ours = capabilities_of(plan.engine).has_narrow_kernel(
            card, arithmetic, block_scaled=scheme.format == "fp8" and bool(scheme.group)
        )
        assert ours == ("Marlin" not in name), f"vLLM takes {name}"


@pytest.mark.parametrize("tp", [3, 4, 16])
@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_each_family_at_each_tp_degree(judge, family, tp):
    judge(specimen(family), tp=tp)


@pytest.mark.parametrize(
    ("family", "checkpoint_format", "tp"),
    list(
        product(
            ["qwen2", "qwen3_moe"], ["awq", "gptq-int4", "compressed-w4a16", "fp8-block"], [2, 4]
        )
    ),
)
def test_shards_hold_whole_quantization_groups(judge, family, checkpoint_format, tp):
    """Qwen2.5-72B has 231 groups, and with GPTQ vLLM builds shards whose scales do not fit them.

    It regroups the scales of some experts, which we cannot size.
    """
    builds = checkpoint_format == "gptq-int4" or family == "qwen3_moe"
    unseen = "groups do not divide" if builds else UNSEEN
    judge(specimen(family, checkpoint_format), tp=tp, unseen=unseen)


@pytest.mark.parametrize("where", ["first", "last"])
@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_each_family_in_a_pipeline_with_a_stage_of_one_layer(judge, family, where):
    model = specimen(family)
    judge(model, cut=1 if where == "first" else len(model.architecture.layers) - 1)


@pytest.mark.parametrize("pipelined", [False, True])
@pytest.mark.parametrize("draft", [NGRAM, MTP])
@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_each_family_with_drafts_of_its_own(judge, family, draft, pipelined):
    model = specimen(family)
    if draft == MTP and not model.architecture.mtp_layers:
        pytest.skip("it has no MTP head")
    judge(model, draft=draft, cut=len(model.architecture.layers) - 1 if pipelined else None)


@pytest.mark.every_capability
@pytest.mark.parametrize(
    "layout", [{}, {"tp": 4}, {"cut": 1}, {"kv": "fp8"}, {"weights": "fp8"}], ids=str
)
def test_a_draft_model(judge, layout):
    draft = specimen("Qwen3-0.6B")
    judge(specimen("qwen3"), draft=draft.source, draft_model=draft, **layout)


@pytest.mark.every_capability
def test_each_given_model(judge, folder):
    judge(specimen(folder))


def test_each_given_model_on_two_cards_with_fp8_kv(judge, folder):
    judge(specimen(folder), kv="fp8", tp=2)


@pytest.mark.parametrize("family", MISSING_FAMILIES)
def test_a_family_that_we_call_missing_is_neither_in_vllm_nor_in_its_transformers(family):
    model_type = family.removesuffix("_text")
    classes = {name.lower() for name in ModelRegistry.get_supported_archs()}
    assert not any(name.startswith(f"{model_type.replace('_', '')}for") for name in classes)
    assert model_type not in CONFIG_MAPPING
