"""Which container image has vLLM for each kind of device in a plan."""

from collections.abc import Sequence

from mixfleet.common.errors import InputError
from mixfleet.executor.engines.vllm.commands import VERSION
from mixfleet.planner.plan.schema import Plan

NVIDIA_IMAGE = f"vllm/vllm-openai:v{VERSION}"


def images_for(plan: Plan, given: Sequence[str]) -> dict[str, str]:
    """By platform. Each one given is DEVICE=NAME, or a bare name if the plan has one platform."""
    types = (plan.fleet.cards[rank.id].type for each in plan.replicas for rank in each.ranks)
    used = {card.platform: card.name for card in types}
    images: dict[str, str] = {}
    for text in given:
        platform, _, name = (part.strip() for part in text.rpartition("="))
        if not platform and len(used) == 1:
            (platform,) = used
        if not name or platform not in used:
            forms = " or ".join(f"{each}=NAME" for each in used)
            raise InputError(
                f"--image takes {forms} for this plan, not '{text}'. "
                "A build of vLLM runs on one kind of device."
            )
        if images.setdefault(platform, name) != name:
            raise InputError(f"--image names two images for {platform}.")
    images.setdefault("cuda", NVIDIA_IMAGE)
    for platform, card in used.items():
        if platform not in images:
            raise InputError(
                f"Give --image {platform}=NAME with a build of vLLM for {card}: "
                "the default is NVIDIA's."
            )
    return images
