"""`mixfleet probe` on hardware: GPUs through a stand-in for NVML, and this CPU for real."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pynvml
import pytest
from nvidia_smi import paths, probe
from ray_cluster import isolated, two_nodes

from mixfleet import MixfleetError
from mixfleet.executor.launch.devices import Device, usable_cores
from mixfleet.executor.tools.probe import discovery, measure
from mixfleet.hardware_profiles.cards import card_type
from mixfleet.hardware_profiles.fleet_file.load import parse_fleet

MIB = 2**20
LEVELS = {"PIX": "SINGLE", "PXB": "MULTIPLE", "PHB": "HOSTBRIDGE", "NODE": "NODE", "SYS": "SYSTEM"}
BRIDGED = paths(4, "SYS", NV12=["02"], PIX=["13"], NODE=["013"])


def failing(code):
    def call(*_):
        raise pynvml.NVMLError(code)

    return call


@pytest.fixture
def install(monkeypatch):
    """Makes NVML and torch show a machine. A card's handle is its index."""

    def install(name, matrix, *, visible=None, switched=False, **overrides):
        def ends(card):
            links = [int(path[2:]) if "NV" in path else 0 for path in matrix[card]]
            direct = [other for other, count in enumerate(links) for _ in range(count)]
            return [0xFF] * max(links) if switched else direct

        def state(card, link):
            return 1 if link < len(ends(card)) else failing(pynvml.NVML_ERROR_NOT_SUPPORTED)()

        def pci(bus):
            return SimpleNamespace(domain=0, bus=bus, device=0)

        memory = SimpleNamespace(total=40960 * MIB, reserved=500 * MIB, used=2 * MIB)
        kind = getattr(pynvml, f"NVML_NVLINK_DEVICE_TYPE_{'SWITCH' if switched else 'GPU'}")
        answers = {
            "Count": lambda: len(matrix),
            "HandleByIndex": lambda index: index,
            "Name": lambda card: name,
            "UUID": lambda card: f"GPU-abc{card}",
            "MemoryInfo": lambda card, version=None: memory,
            "CudaComputeCapability": lambda card: (8, 0),
            "MigMode": failing(pynvml.NVML_ERROR_NOT_SUPPORTED),
            "MaxPcieLinkGeneration": lambda card: 3,
            "MaxPcieLinkWidth": lambda card: 16,
            "EnforcedPowerLimit": failing(pynvml.NVML_ERROR_NOT_SUPPORTED),
            "P2PStatus": failing(pynvml.NVML_ERROR_NOT_SUPPORTED),
            "PciInfo": pci,
            "NvLinkState": state,
            "NvLinkRemoteDeviceType": lambda card, link: kind,
            "NvLinkRemotePciInfo": lambda card, link: pci(ends(card)[link]),
            "TopologyCommonAncestor": lambda one, other: getattr(
                pynvml, f"NVML_TOPOLOGY_{LEVELS[matrix[one][other]]}"
            ),
        }
        for question, answer in (answers | overrides).items():
            monkeypatch.setattr(pynvml, f"nvmlDeviceGet{question}", answer)
        for function in ("nvmlInit", "nvmlShutdown"):
            monkeypatch.setattr(pynvml, function, lambda: None)

        async def list_devices():
            cards = enumerate(range(len(matrix)) if visible is None else visible)
            return [Device("cuda", i, name, 40400 * MIB, 0, f"abc{card}") for i, card in cards]

        monkeypatch.setattr(discovery, "list_devices", list_devices)

    return install


def found(*flags):
    document = probe("--name", "box", *flags)
    return document["hosts"][0], parse_fleet(document["fleet_file"]).hosts[0], document["warnings"]


def test_nvml_gives_the_cards_and_their_wiring(install):
    install("NVIDIA A100-PCIE-40GB", BRIDGED)
    raw, host, warnings = found("--no-measure")
    assert (raw["paths"], warnings) == (list(map(list, BRIDGED)), [])
    assert [card.uuid for card in host.cards] == [f"GPU-abc{index}" for index in range(4)]
    assert host.cards[0].type == replace(card_type("A100-PCIe-40GB"), memory_bytes=40400 * MIB)
    assert host.link_among([0, 2]).kind == "nvlink"
    assert host.link_among([1, 3]).bandwidth_bytes_s == 15.75e9  # the slot's, not the card's


def test_nvml_gives_p2p_and_a_lowered_power_limit_in_torchs_order(install):
    def status(one, other, _):
        works = {one, other} == {0, 2}
        return pynvml.NVML_P2P_STATUS_OK if works else pynvml.NVML_P2P_STATUS_NOT_SUPPORTED

    answers = {"P2PStatus": status, "EnforcedPowerLimit": lambda card: 200_000}
    install("NVIDIA A100-PCIE-40GB", paths(3, "PHB"), visible=[2, 0, 1], **answers)
    _, host, _ = found("--no-measure")
    assert [host.link_among(pair).p2p for pair in ([0, 1], [0, 2], [1, 2])] == [True, False, False]
    assert host.cards[0].type.power_limit_w == 200


def test_an_unknown_amd_card_is_written_as_rocm(monkeypatch):
    async def list_devices():
        return [Device("rocm", 0, "AMD Instinct MI100", 65520 * MIB, 0, "66323463")]

    monkeypatch.setattr(discovery, "find_gpus", lambda: ((), None, {}))
    monkeypatch.setattr(discovery, "list_devices", list_devices)
    document = probe("--no-measure")
    assert document["hosts"][0]["cards"][0]["device"] == "rocm"
    assert "device: rocm" in document["fleet_file"]


def test_links_to_an_nvswitch_join_every_card(install):
    install("NVIDIA A100-SXM4-40GB", paths(8, "NV12"), switched=True)
    _, host, _ = found("--no-measure")
    assert (host.link.kind, host.link.bandwidth_bytes_s, host.topology) == ("nvlink", 300e9, ())


def test_only_the_cards_that_torch_sees_are_written_and_in_its_order(install):
    install("NVIDIA A100-PCIE-40GB", BRIDGED, visible=[3, 2, 0])
    _, host, _ = found("--no-measure")
    assert [card.uuid for card in host.cards] == ["GPU-abc3", "GPU-abc2", "GPU-abc0"]
    assert [group.cards for group in host.topology if group.link.kind == "nvlink"] == [(1, 2)]


def test_cards_that_torch_cannot_use_are_written_unmeasured_with_a_warning(install):
    install("NVIDIA A100-PCIE-40GB", BRIDGED, visible=[])
    _, host, (warning,) = found()
    assert "torch cannot use these cards" in warning
    assert host.cards[3].type.memory_bytes == (40960 - 500) * MIB


def test_a_driver_that_tells_no_topology_still_gives_the_cards(install):
    silent = failing(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
    install("NVIDIA L4", paths(2, "PIX"), TopologyCommonAncestor=silent, NvLinkState=silent)
    raw, host, _ = found("--no-measure")
    assert (raw["paths"], len(host.cards), host.link.kind) == (None, 2, "pcie")


def test_a_lost_card_is_an_error_and_no_driver_means_the_cpu(install, monkeypatch):
    install("NVIDIA L4", paths(1, "X"), visible=[], Name=failing(pynvml.NVML_ERROR_GPU_IS_LOST))
    with pytest.raises(MixfleetError, match="driver cannot list the cards: GPU is lost"):
        found("--no-measure")
    monkeypatch.setattr(pynvml, "nvmlInit", failing(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
    (card,) = found("--no-measure")[1].cards
    assert card.type.device == "cpu"
    assert 1 <= card.threads <= len(usable_cores())


def test_a_card_that_fails_is_named_and_no_file_is_written(monkeypatch, tmp_path):
    monkeypatch.setattr(measure, "_TIMER", (sys.executable, "-Sc", "raise SystemExit('Too hot')"))
    with pytest.raises(MixfleetError, match=r"box/0 failed while starting: Too hot.*--no-measure"):
        found("--cpu", min(usable_cores()), "-o", tmp_path / "fleet.yaml")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="holding a card to its cores needs Linux")
def test_two_cpu_cards_and_their_link_are_measured():
    first, last = min(usable_cores()), max(usable_cores())
    raw, host, _ = found("--cpu", f"{first}:sse4", "--cpu", last, "--seconds", 0.1)
    assert [(c.cores, c.instructions) for c in host.cards] == [((first,), "sse4"), ((last,), None)]
    for card in host.cards:
        assert card.type.fp32_flops != card_type("cpu").fp32_flops
        assert dict(card.type.native_speed)["step_overhead_s"] > 0
    (link,) = raw["links"]
    assert host.link.bandwidth_bytes_s == pytest.approx(link["bandwidth_bytes_s"], rel=0.06)


@pytest.mark.slow
@isolated
def test_every_node_of_a_ray_cluster_is_found_and_the_network_measured(monkeypatch):
    from mixfleet.executor.tools.probe import cluster

    def untimed(name, node, cpus, seconds, probe_node=cluster._probe_node):
        """Timing a card is slow, and the test above does it."""
        return replace(probe_node(name, node, cpus, 0), source=f"Asked for {seconds:g} s.")

    monkeypatch.setattr(cluster, "_probe_node", untimed)
    with two_nodes("east", "west") as nodes:
        text = probe("--ray", nodes.address, "--cpu", min(usable_cores()))["fleet_file"]
    fleet = parse_fleet(text)
    assert list(fleet.cards) == ["east/0", "west/0"]  # and not the head
    assert text.count("Asked for 10 s.") == 2
    assert all(host.address for host in fleet.hosts)
    assert not fleet.assumptions  # such as a network's speed
