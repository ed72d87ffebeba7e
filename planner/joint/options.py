"""What is asked for several models: each entry of `models`, completed as one model's flags are."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal

from mixfleet.common.errors import InfeasibleError, InputError
from mixfleet.hardware_profiles.fleet import Fleet, Pin
from mixfleet.planner.options import PlanOptions, make_options, overlaid


@dataclass(frozen=True)
class JointOptions:
    """The options of each model, by name. Each has a rate, and the whole fleet to choose from."""

    fleet: Fleet
    models: Mapping[str, PlanOptions]
    objective: Literal["throughput", "cost"] = "throughput"
    compare: bool = True  # with the baselines, and with hosts to buy if the rates are not held

    @property
    def rates(self) -> dict[str, float]:
        return {name: options.rate or 0.0 for name, options in self.models.items()}

    def each(self, change: Callable[[PlanOptions], PlanOptions]) -> "JointOptions":
        return replace(self, models={name: change(own) for name, own in self.models.items()})

    def on(self, fleet: Fleet) -> "JointOptions":
        """The same request, on other hosts or with other pins."""

        def moved(own: PlanOptions) -> PlanOptions:
            return replace(
                own, fleet=replace(fleet_of(fleet, own.name), defaults=own.fleet.defaults)
            )

        return replace(self.each(moved), fleet=fleet)


def fleet_of(fleet: Fleet, name: str | None) -> Fleet:
    """The fleet as one model has it: with its own flags and pins, and without the others' pins."""

    def own(pins: tuple[Pin, ...]) -> tuple[Pin, ...]:
        return tuple(replace(pin, model=None) for pin in pins if pin.model == name)

    return replace(
        fleet,
        defaults=overlaid(fleet.defaults, fleet.models.get(name or "", {})),
        models={},
        pins=own(fleet.pins),
        current=own(fleet.current),
        taken=frozenset(card for pin in fleet.pins if pin.model != name for card in pin.cards),
    )


def make_joint_options(fleet: Fleet, flags: Mapping[str, object]) -> JointOptions:
    """Checks the flags, which hold for every model, and completes them from each one's entry."""
    if flags.get("rate") is not None:
        raise InputError(
            "Each entry of 'models' has a rate of its own. For one alone, give --model NAME too."
        )
    models = {}
    for name in fleet.models:
        with naming(name):
            models[name] = _model_options(fleet, name, flags)
    objectives = {options.objective for options in models.values()}
    if objectives not in ({"throughput"}, {"cost"}):
        raise InputError(
            "Several models share one objective, which is throughput or cost. Give a model's "
            "latency as its ttft and tpot."
        )
    joint = JointOptions(fleet, models, "cost" if objectives == {"cost"} else "throughput")
    return joint.each(lambda options: replace(options, objective="throughput", compare=False))


def _model_options(fleet: Fleet, name: str, flags: Mapping[str, object]) -> PlanOptions:
    options = replace(make_options(fleet_of(fleet, name), flags), name=name)
    if options.rate:
        return options
    if not (options.workload.has_bursts and options.workload.traffic):
        if "trace" in options.fleet.defaults:
            raise InputError(
                "Give its 'rate' in requests a second: its trace gives none, as it "
                "has no time stamps or a flag has replaced it or its arrivals."
            )
        raise InputError("Give its 'rate' in requests a second, or a trace with time stamps.")
    return replace(options, rate=options.workload.traffic.recorded_requests_per_s)


@contextmanager
def naming(model: str) -> Iterator[None]:
    """Puts a model's name in front of any error that is raised about it."""
    try:
        yield
    except (InputError, InfeasibleError) as error:
        kind = InputError if isinstance(error, InputError) else InfeasibleError
        raise kind(f"Model '{model}': {error}") from None
