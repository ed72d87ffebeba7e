"""Finds an engine's capabilities by the `server` that its profile names."""

from mixfleet.hardware_profiles.engines import EngineProfile
from mixfleet.planner.engines.capabilities import EngineCapabilities
from mixfleet.planner.engines.native import NativeCapabilities
from mixfleet.planner.engines.vllm import VllmCapabilities

CAPABILITIES: dict[str, type[EngineCapabilities]] = {
    "native": NativeCapabilities,
    "vllm": VllmCapabilities,
    "none": EngineCapabilities,
}


def capabilities_of(profile: EngineProfile) -> EngineCapabilities:
    return CAPABILITIES[profile.server](profile)
