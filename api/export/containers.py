"""What Kubernetes and Compose share: images, mounts, a node's needs, and YAML that both read."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import ceil
from pathlib import PurePosixPath
from typing import Any

import yaml

from mixfleet.api.export import gateway
from mixfleet.common.errors import InputError
from mixfleet.executor.engines.vllm.commands import VERSION, VllmNode, location, nodes_of
from mixfleet.planner.plan.schema import Plan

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


def needs_of(node: VllmNode) -> Needs:
    """A core and 4 GiB for each worker, and 2 more of each for the head's server and scheduler."""
    cpus, memory_gib = len(node.cards), 4 * len(node.cards)
    if node.on_cpu:
        used_bytes = {rank.id: rank.memory.used_bytes for rank in node.replica.ranks}
        cpus = sum(len(card.cores) or card.threads or 1 for card in node.cards)
        memory_gib = sum(1 + ceil(used_bytes[card.id] / 2**30) for card in node.cards)
    if node.rank == 0:
        cpus, memory_gib = cpus + 2, memory_gib + 2
    return Needs(cpus, memory_gib, shared_memory_gib=2 * len(node.cards))


def images_for(plan: Plan, given: Sequence[str]) -> dict[str, str]:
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


def model_folders(plan: Plan) -> dict[str, str]:
    """The hosts' folders to mount, by "model" and "draft". A model on the Hub has none."""
    folders = {}
    for name, model in (("draft", plan.draft_model), ("model", plan.model)):
        if model and (folder := PurePosixPath(location(model))).is_absolute():
            in_hub_cache = folder.match("models--*/snapshots/*")  # whose files are links to blobs
            folders[str(folder.parents[1] if in_hub_cache else folder)] = name
    return {name: folder for folder, name in folders.items()}


def neighbours_apart(plan: Plan) -> list[str]:
    """A warning if some replica has several nodes on one host, and so in separate containers."""
    names = [
        replica.name
        for replica in plan.replicas
        if max(Counter(node.host.name for node in nodes_of(plan.fleet, replica)).values()) > 1
    ]
    if not names:
        return []
    return [
        f"several nodes of {', '.join(names)} share a host. In containers they talk through "
        "sockets, which is slower than the link that the plan counts on. --to systemd uses that."
    ]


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
