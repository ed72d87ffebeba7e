from dataclasses import replace
from types import SimpleNamespace

import pytest
from checkpoints import greedy
from deployments import complete, plan_for, serving, speculating
from trials import WORDS, chat_model, made_up_prompts, trial_of

from mixfleet.common.errors import InputError, MixfleetError
from mixfleet.common.outputs import OutputFile
from mixfleet.executor.launch.devices import Device
from mixfleet.executor.tools.tune_draft import tune
from mixfleet.executor.tools.tune_draft.tune import Schedule, train
from mixfleet.planner.models.sources import load_model
from mixfleet.planner.workload.prompts import read_prompts

pytestmark = pytest.mark.slow

PROMPTS = made_up_prompts(*[8] * 40, words=WORDS[:2])  # narrow traffic, with a few repeats
BRIEF = Schedule(epochs=1, learning_rate=0.01, seed=0)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("target"), num_hidden_layers=2)


@pytest.fixture(scope="module")
def draft(tmp_path_factory):
    folder = tmp_path_factory.mktemp("draft")
    return chat_model(folder, "qwen3", num_hidden_layers=1, tie_word_embeddings=True)[0]


@pytest.fixture
def plan(target):
    return plan_for(target[0], [(2, [1])], max_sequences=32, max_batch_tokens=256)


def tuned(plan, draft, folder, prompts=PROMPTS[:8], schedule=BRIEF, **options):
    return tune.tune_draft(
        trial_of(plan),
        prompts,
        draft,
        folder,
        answer_tokens=6,
        held_out_share=0.25,
        schedule=schedule,
        **options,
    )


def test_tuning_raises_acceptance_on_prompts_that_it_never_saw(
    plan, target, draft, tmp_path, monkeypatch
):
    seen = set()

    def watched(source, examples, *rest):
        seen.update(example.prompt.turns for example in examples)
        return train(source, examples, *rest)

    monkeypatch.setattr(tune, "train", watched)
    saved = OutputFile(tmp_path / "held-out.jsonl", tune.HELD_OUT_PROMPTS)
    longer = replace(BRIEF, epochs=8)
    result = tuned(plan, draft, tmp_path / "new", PROMPTS, longer, held_out_file=saved)
    assert result.after.acceptance > result.before.acceptance + 0.15
    held_out = {prompt.turns for prompt in read_prompts(saved.path)}
    assert (len(seen), len(held_out)) == (result.training_prompts, result.held_out_prompts)
    assert seen | held_out == {prompt.turns for prompt in PROMPTS} and not seen & held_out

    asked = [3, 5, 6, 5, 5, 6, 6, 5, 6, 4]
    drafting = speculating(plan, load_model(result.folder))
    answers = serving(drafting, lambda backend: complete(backend, [asked], 6))
    assert answers == [greedy(target[1], asked, 6)]
    saved = [tmp_path / "new" / name for name in ("tokenizer.json", "model.safetensors")]
    assert len({file.stat().st_mode for file in saved}) == 1


def test_the_seed_alone_decides_the_weights(plan, draft, tmp_path, monkeypatch):
    def weights(name, seed):
        tuned(plan, draft, tmp_path / name, schedule=replace(BRIEF, seed=seed))
        return (tmp_path / name / "model.safetensors").read_bytes()

    first, other = weights("first", 0), weights("other", 1)
    monkeypatch.setattr(tune, "CHECKPOINTING_TOKENS", 0)  # which must change only the memory
    assert first == weights("again", 0) != other


def test_the_plans_roomiest_card_is_chosen_without_opening_any(draft, monkeypatch):
    async def list_devices():
        return [Device("cuda", i, "L4", 2**35, gib * 2**30) for i, gib in enumerate((20, 9, 12))]

    monkeypatch.setattr(tune, "list_devices", list_devices)
    trial = SimpleNamespace(devices={"a/0": "cpu", "a/1": "cuda:1", "a/2": "cuda:2"})
    assert tune._training_device(trial, draft) == "cuda:2"


def test_nothing_is_overwritten(plan, draft, tmp_path):
    (tmp_path / "mine").write_text("keep")
    for taken in (tmp_path, tmp_path / "mine"):
        with pytest.raises(InputError, match="already exists"):
            tuned(plan, draft, taken)
    with pytest.raises(InputError, match="Cannot write"):
        tuned(plan, draft, tmp_path / "mine/below")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["keep"]


def test_a_failed_run_leaves_nothing(plan, draft, tmp_path):
    with pytest.raises(MixfleetError, match="diverged"):
        tuned(plan, draft, tmp_path / "new", schedule=Schedule(3, 1e30, 0))
    assert not list(tmp_path.iterdir())


def test_refusals(plan, draft, tmp_path):
    def shaped(**changes):
        return replace(draft, architecture=replace(draft.architecture, **changes))

    with pytest.raises(InputError, match="two distinct prompts"):
        tuned(plan, draft, tmp_path, PROMPTS[:1] * 5)
    with pytest.raises(InputError, match="vocabulary of 9"):
        tuned(plan, shaped(vocab=9), tmp_path)
    with pytest.raises(InputError, match="is quantized"):
        tuned(plan, shaped(quantization="int4", packing="awq gemm"), tmp_path)
    with pytest.raises(InputError, match="Choose a smaller draft"):
        tuned(plan, shaped(hidden=10**12), tmp_path)
