"""The planner's entry: from a fleet and flags to a plan, for one model or for several."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from mixfleet.hardware_profiles.fleet import Fleet
from mixfleet.hardware_profiles.fleet_file.load import load_fleet
from mixfleet.planner.joint.options import JointOptions, fleet_of, make_joint_options
from mixfleet.planner.joint.planning import joint_plan_for
from mixfleet.planner.options import PlanFlags, PlanOptions, make_options
from mixfleet.planner.plan.schema import AnyPlan
from mixfleet.planner.planning import plan_for
from mixfleet.planner.search.running import pin_of

AnyOptions = PlanOptions | JointOptions


def plan(fleet: Fleet | str | Path | Mapping[str, object], **flags: Unpack[PlanFlags]) -> AnyPlan:
    """The best placement on a fleet, a fleet file or a mapping, with its simulated figures.

    The keywords are the flags of `mixfleet plan`. A fleet with `models` gives a JointPlan. Raises
    InputError for a bad flag, and InfeasibleError if nothing fits or meets the targets.
    """
    return solve(options_for(fleet if isinstance(fleet, Fleet) else load_fleet(fleet), flags))


def options_for(fleet: Fleet, flags: Mapping[str, object]) -> AnyOptions:
    """Checks and completes the flags. With `models`, a `model` picks one to plan by itself."""
    if not fleet.models:
        return make_options(fleet, flags)
    if (model := flags.get("model")) is None:
        return make_joint_options(fleet, flags)
    if (name := str(model)) not in fleet.models:
        return make_options(fleet_of(fleet, None), flags)
    others = {flag: value for flag, value in flags.items() if flag != "model"}
    return replace(make_options(fleet_of(fleet, name), others), name=name)


def solve(options: AnyOptions, *, curves: bool = False) -> AnyPlan:
    if isinstance(options, JointOptions):
        return joint_plan_for(options)
    return plan_for(options, curves=curves)


def models_of(options: AnyOptions) -> list[PlanOptions]:
    return list(options.models.values()) if isinstance(options, JointOptions) else [options]


def for_serving(options: AnyOptions, running: AnyPlan | None = None) -> AnyOptions:
    """The options of a server that plans for itself, keeping what it can of `running`."""
    plans = {plan.name or "": plan for plan in running.models} if running else {}

    def served(own: PlanOptions) -> PlanOptions:
        if (plan := plans.get(own.name)) and plan.model.source == own.model.source:
            pins = tuple(pin_of(replica, plan.model.architecture) for replica in plan.replicas)
            own = replace(own, running=pins)
        return replace(own, to_serve=True, compare=own.compare and not own.fleet.pins)

    if isinstance(options, JointOptions):
        return replace(options.each(served), compare=options.compare and not options.fleet.pins)
    return served(options)
