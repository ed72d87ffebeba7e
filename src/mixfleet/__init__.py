"""Plan and serve large language models on a fleet of unlike cards.

The names in `__all__` are the public Python interface. They load on first use, which keeps the
command line quick to start.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mixfleet.common.errors import InfeasibleError, InputError, MixfleetError
    from mixfleet.hardware_profiles.fleet import Fleet
    from mixfleet.hardware_profiles.fleet_file.load import load_fleet
    from mixfleet.planner.entry import plan
    from mixfleet.planner.estimate.estimate import Estimate, estimate
    from mixfleet.planner.plan.diff import diff
    from mixfleet.planner.plan.file import load_plan, save_plan
    from mixfleet.planner.plan.schema import JointPlan, Plan
    from mixfleet.planner.simulator.metrics import Simulation
    from mixfleet.planner.simulator.simulate import simulate

__all__ = [
    "Estimate",
    "Fleet",
    "InfeasibleError",
    "InputError",
    "JointPlan",
    "MixfleetError",
    "Plan",
    "Simulation",
    "diff",
    "estimate",
    "load_fleet",
    "load_plan",
    "plan",
    "save_plan",
    "simulate",
]

_HOMES = {
    "common.errors": ("InfeasibleError", "InputError", "MixfleetError"),
    "hardware_profiles.fleet": ("Fleet",),
    "hardware_profiles.fleet_file.load": ("load_fleet",),
    "planner.estimate.estimate": ("Estimate", "estimate"),
    "planner.plan.diff": ("diff",),
    "planner.plan.schema": ("JointPlan", "Plan"),
    "planner.plan.file": ("load_plan", "save_plan"),
    "planner.entry": ("plan",),
    "planner.simulator.metrics": ("Simulation",),
    "planner.simulator.simulate": ("simulate",),
}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")

    def __dir__() -> list[str]:
        return __all__
