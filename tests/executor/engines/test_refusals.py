"""Plans that cannot run here are refused, by name, before anything is downloaded."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from deployments import CPU, ONE_CARD, plan_for, run, speculating

from mixfleet.common.errors import InputError
from mixfleet.executor import deployment
from mixfleet.executor.checkpoints import fetch_checkpoint
from mixfleet.executor.launch.devices import Device, match_cards
from mixfleet.executor.launch.list_devices import accelerators
from mixfleet.hardware_profiles.engines import load_engine
from mixfleet.hardware_profiles.fleet_file.load import fleet_from_document

GIB = 2**30


@pytest.fixture
def refusal(monkeypatch):
    monkeypatch.setattr(deployment.LocalLauncher, "fetch", lambda *_: 1 / 0)

    def of(plan):
        with pytest.raises(InputError) as refused:
            run(deployment.Deployment(plan).__aenter__())
        return str(refused.value)

    return of


def test_kv_in_four_bits(tiny, refusal):
    plan = plan_for(tiny()[0], [(4, [1], "fp32", {"kv": "int4"})])
    assert "r0, the native engine's smallest KV format" in refusal(plan)


def test_a_draft_model_that_cannot_be_used(tiny, refusal):
    model, _ = tiny()
    plan = plan_for(model, ONE_CARD)
    assert "does not describe" in refusal(replace(speculating(plan, model), draft_model=None))
    assert "another vocabulary" in refusal(speculating(plan, tiny(vocab_size=7)[0]))
    other = replace(model, architecture=replace(model.architecture, family="gemma2"))
    assert "for the draft model, the native engine" in refusal(speculating(plan, other))


def test_another_engine_or_family(tiny, refusal):
    model, _ = tiny()
    plan = plan_for(model, ONE_CARD)
    assert "predictions only" in refusal(replace(plan, engine=load_engine("sglang")))
    other = replace(model, architecture=replace(model.architecture, family="gemma2"))
    assert "gemma2" in refusal(plan_for(other, ONE_CARD))


@pytest.mark.slow
def test_absent_cards(tiny, refusal):
    card = {"type": "L40S", "memory": "900 GiB"}
    assert "box/0 (L40S), box/1 (L40S)" in refusal(plan_for(tiny()[0], [(4, [1, 1])], card=card))


def test_absent_cores(tiny, refusal):
    plan = plan_for(tiny()[0], ONE_CARD, card=CPU | {"cores": [999]})
    assert "box/0 on cores [999]" in refusal(plan)


def test_cores_where_no_process_can_be_held_to_them(tiny, monkeypatch):
    plan = plan_for(tiny()[0], ONE_CARD, card=CPU | {"cores": [0]})
    monkeypatch.setattr("sys.platform", "darwin")
    with pytest.raises(InputError, match="Only Linux can hold box/0"):
        match_cards([*plan.fleet.cards.values()], [])


def test_too_little_free_memory(tiny, refusal):
    message = refusal(plan_for(tiny()[0], [(2, [1]), (2, [1])], kv_tokens=2**36))
    assert "on box/0, box/1, but only" in message
    assert "short" in message


def test_a_config_without_weights(tiny, tmp_path):
    model, _ = tiny()
    beside_weights = replace(model, source=f"{model.source}/config.json")
    assert fetch_checkpoint(beside_weights) == Path(model.source)
    with pytest.raises(InputError, match=r"lacks model\.safetensors"):
        fetch_checkpoint(replace(model, source=str(tmp_path)))


def test_a_model_that_cannot_be_downloaded(tiny, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"Cannot download nobody/nothing: .*[Oo]ffline"):
        fetch_checkpoint(replace(tiny()[0], source="nobody/nothing"))


MACHINE = [
    Device("cuda", 0, "NVIDIA GeForce RTX 4090", 48 * GIB, 0, "aa-11"),
    Device("cuda", 1, "NVIDIA GeForce RTX 4090", int(23.5 * GIB), 0, "bb-22"),
    Device("cuda", 2, "NVIDIA A10G", 22 * GIB, 0, "cc-33"),
]


def indices_for(*cards):
    fleet = fleet_from_document({"hosts": [{"name": "box", "cards": list(cards)}]})
    return {
        id: device.index for id, device in match_cards([*fleet.cards.values()], MACHINE).items()
    }


@pytest.fixture
def show_torch(monkeypatch):
    """Makes torch find these cards, each a name and a bus."""

    def show(listed, hip=None):
        found = [SimpleNamespace(name=n, pci_bus_id=bus, uuid=f"u{bus}") for n, bus in listed]
        cuda = torch.device("cuda")
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: cuda)
        monkeypatch.setattr(torch.accelerator, "device_count", found.__len__)
        monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda _: (0, 24 * GIB))
        monkeypatch.setattr(torch.cuda, "get_device_properties", found.__getitem__)

    return show


@pytest.mark.parametrize(
    ("hip", "masks", "selectors"),
    [
        (None, {}, ["GPU-u1", "GPU-u2"]),
        (None, {"CUDA": "3,2"}, ["GPU-u1", "GPU-u2"]),
        ("7.0", {}, ["0", "1"]),
        ("7.0", {"HIP": "3, 2"}, ["3", "2"]),
        ("7.0", {"CUDA": "3,2"}, ["3", "2"]),
        ("7.0", {"HIP": "4,5", "CUDA": "3,2"}, ["4", "5"]),
    ],
)
def test_selectors_pick_the_cards_that_torch_was_shown(
    show_torch, monkeypatch, hip, masks, selectors
):
    show_torch([("card", 1), ("card", 2)], hip)
    for maker in ("CUDA", "HIP"):
        monkeypatch.setenv(f"{maker}_VISIBLE_DEVICES", masks.get(maker, ""))
    devices = accelerators(taken=())
    assert [device.selector for device in devices] == selectors
    assert [device.torch_name for device in devices] == ["cuda:0", "cuda:1"]


def test_an_amd_card_is_matched_only_where_the_fleet_says_rocm(show_torch):
    def matched(**keys):
        own = {"memory": "24 GiB", "bandwidth": "1 TB/s", "tflops": {"fp16": 100}, **keys}
        fleet = fleet_from_document({"card_types": {"own": own}, "hosts": [{"cards": "own"}]})
        return match_cards([*fleet.cards.values()], accelerators(taken=()))

    show_torch([("AMD Instinct MI210", 1)], "7.0")
    assert [device.torch_name for device in matched(device="rocm").values()] == ["cuda:0"]
    with pytest.raises(InputError, match="'device: rocm', and own has 'device: cuda'"):
        matched()


def test_cards_keep_nvidia_smis_order_where_torch_puts_a_faster_one_first(show_torch):
    """Otherwise cards 0 and 1, which share a bridge, would be two that do not."""
    show_torch([("RTX 4090", 0xC1), *(("RTX 3090", bus) for bus in (0x01, 0x21, 0x41, 0x61))])
    fleet = fleet_from_document({"hosts": [{"cards": ["4x RTX 3090", "RTX 4090"]}]})
    cards = [*fleet.cards.values()]
    matched = match_cards(cards, accelerators(taken=()))
    assert [matched[card.id].index for card in cards] == [1, 2, 3, 4, 0]
    assert match_cards(cards[2:3], accelerators(taken=(0, 1)))[cards[2].id].index == 3


def test_cards_find_their_devices():
    assert indices_for("RTX 4090", "RTX 4090") == {"box/0": 0, "box/1": 1}
    assert indices_for(CPU, "A10G") == {"box/1": 2}
    big, named = {"type": "RTX 4090", "memory": "48 GiB"}, {"type": "RTX 4090", "uuid": "GPU-AA-11"}
    assert indices_for("RTX 4090", big) == {"box/0": 1, "box/1": 0}
    assert indices_for("RTX 4090", named) == {"box/0": 1, "box/1": 0}


@pytest.mark.parametrize(
    ("cards", "absent"),
    [
        (["A10"], r"box/0 \(A10\)"),
        (["A10G", "A10G"], r"box/\d \(A10G\)"),
        ([{"type": "A10G", "memory": "40 GiB"}], r"box/0 \(A10G\)"),
        (["RTX 4090", {"type": "A10G", "uuid": "GPU-dd-44"}], r"box/1 \(GPU-dd-44\)"),
    ],
)
def test_cards_without_a_device_of_their_own(cards, absent):
    with pytest.raises(InputError, match=rf"not on this machine: {absent}\. torch finds NVIDIA"):
        indices_for(*cards)
