"""What Kubernetes and Compose share: images, mounts, a node's needs, and YAML that both read."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import ceil
from pathlib import PurePosixPath
from typing import Any

import yaml

from mixfleet.api.export import gateway
from mixfleet.api.export.files import text_of
from mixfleet.common.errors import InputError
from mixfleet.executor.engines.vllm.commands import VERSION, VllmNode, location
from mixfleet.planner.plan.schema import AnyPlan

NVIDIA_IMAGE = f"vllm/vllm-openai:v{VERSION}"
GATEWAY = "gateway"  # its key among the images, beside the platforms

Document = dict[str, Any]


@dataclass(frozen=True)
class Needs:
    """The least that a container should be given. A fleet file does not say what a host has."""

    cpus: int
    memory_gib: int
    shared_memory_gib: int = 0  # the most that it may use


GATEWAY_NEEDS = Needs(cpus=1, memory_gib=1)


def needs_of(nodes: Sequence[VllmNode]) -> Needs:
    """A core and 4 GiB for each worker, and 2 more of each for the head's server and scheduler."""
    first, cards = nodes[0], [card for node in nodes for card in node.cards]
    cpus, memory_gib = len(cards), 4 * len(cards)
    if first.on_cpu:
        used_bytes = {rank.id: rank.memory.used_bytes for rank in first.replica.ranks}
        cpus = sum(len(card.cores) or card.threads or 1 for card in cards)
        memory_gib = sum(1 + ceil(used_bytes[card.id] / 2**30) for card in cards)
    if first.rank == 0:
        cpus, memory_gib = cpus + 2, memory_gib + 2
    offloaded = {rank.id: rank.memory.host_kv_bytes for rank in first.replica.ranks}
    offloaded_gib = ceil(sum(offloaded[card.id] for card in cards) / 2**30)  # vLLM's is in /dev/shm
    return Needs(cpus, memory_gib + offloaded_gib, 2 * len(cards) + offloaded_gib)


def images_for(plan: AnyPlan, given: Sequence[str]) -> dict[str, str]:
    """The image with vLLM for each platform in the plan, and the gateway's.

    Each one given is DEVICE=NAME or gateway=NAME, or a bare name if the plan has one platform.
    """
    types = (plan.fleet.cards[rank.id].type for each in plan.replicas for rank in each.ranks)
    used = {card.platform: card.name for card in types}
    images: dict[str, str] = {}
    for text in given:
        key, _, name = (part.strip() for part in text.rpartition("="))
        if not key and len(used) == 1:
            (key,) = used
        if not name or key not in (*used, GATEWAY):
            forms = " or ".join(f"{each}=NAME" for each in (*used, GATEWAY))
            raise InputError(
                f"--image takes {forms} for this plan, not '{text}'. "
                "A build of vLLM runs on one kind of device."
            )
        if images.setdefault(key, name) != name:
            raise InputError(f"--image names two images for {key}.")
    images = {"cuda": NVIDIA_IMAGE, GATEWAY: gateway.IMAGE} | images
    for platform, card in used.items():
        if platform not in images:
            raise InputError(
                f"Give --image {platform}=NAME with a build of vLLM for {card}: "
                "the default is NVIDIA's."
            )
    return images


def model_folders(plan: AnyPlan) -> dict[str, str]:
    """The hosts' folders to mount, by "model" and "draft". A model on the Hub has none."""
    folders = {}
    for index, each in enumerate(plan.models):
        for name, model in (("draft", each.draft_model), ("model", each.model)):
            if model and (folder := PurePosixPath(location(model))).is_absolute():
                if folder.match("models--*/snapshots/*"):  # whose files are links to blobs
                    folder = folder.parents[1]
                folders[str(folder)] = f"{name}-{index}" if index else name
    return {name: folder for folder, name in folders.items()}


def side_by_side(commands: Sequence[str]) -> str:
    """Lines of bash that run commands until one of them ends, and then end the others.

    A replica's nodes on one host share a container, or NCCL would join them through sockets.
    """
    if len(commands) == 1:
        return f"exec {commands[0]}\n"
    traps = ["trap 'exit 0' TERM", "trap 'kill $(jobs -p) 2>/dev/null; wait' EXIT"]
    return text_of([*traps, *(f"{command} &" for command in commands), "wait -n"])


def literal(text: str) -> str:
    """Escape text for Kubernetes or Compose, which both expand $ and halve $$."""
    return text.replace("$", "$$")


def yaml_text(documents: Iterable[Document]) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=2**16)


class _Dumper(yaml.SafeDumper):
    """Writes text of several lines as a block, and repeats a value where it is used twice."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else None)


_Dumper.add_representer(str, _Dumper.represent_text)
# Quotes what Go's parser would read as a number or a boolean, where PyYAML sees text.
_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+.0-9][-+.0-9a-fA-FoOxX_]*$|[yYnN]$"), None
)
