"""The flags that give a plan's options again, so that advice can spell out a command."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from mixfleet.common.errors import InputError
from mixfleet.common.units import format_duration
from mixfleet.hardware_profiles.engines import engine_names, load_engine
from mixfleet.hardware_profiles.fleet_file.defaults import DURATION_KEYS
from mixfleet.planner.options import DEFAULT_CONTEXT, PlanOptions
from mixfleet.planner.workload.sessions import DEFAULT_THINK_TIME_S
from mixfleet.planner.workload.workload import Slo, Workload

_BUILT_IN: dict[str, object] = {
    "input_tokens": Workload.input_tokens,
    "output_tokens": Workload.output_tokens,
    "think_time": DEFAULT_THINK_TIME_S,
    "prefix_hit_rate": Workload.prefix_hit_rate,
    "tpot": "auto",
    "percentile": Slo.percentile,
    **{
        name: getattr(PlanOptions, name)
        for name in ("objective", "survive", "weights", "kv", "disaggregate", "max_weight_share")
    },
}


def flags_of(options: PlanOptions) -> dict[str, str]:
    """The flags that the fleet file does not already imply, as they are typed.

    A plan keeps no path of a trace or of an engine's profile, so each is given by its name.
    """
    implied = _BUILT_IN | dict(options.fleet.defaults)
    if trace := implied.get("trace"):
        # Only lengths that are typed overrule it, even the usual ones.
        implied |= {"trace": Path(str(trace)).name, "input_tokens": None, "output_tokens": None}
    if options.name:  # `--model` then picks an entry of the fleet file's `models`
        implied.pop("model", None)
    with suppress(InputError):  # a flag may have overruled a profile that is missing
        if load_engine(str(implied.get("engine", "native"))) == options.engine:
            implied["engine"] = _engine(options)
    targets, workload = options.targets, options.workload
    if not workload.trace:  # or the context may have been what left its longest requests out
        most = options.model.architecture.max_context
        implied.setdefault("max_context", min(max(DEFAULT_CONTEXT, workload.longest), most))
    untimed = workload.has_one_token_answers
    chosen: dict[str, object] = {
        "model": options.name or options.model.source,
        **_workload_flags(workload),
        "max_context": options.max_context,
        "ttft": targets.ttft_s,
        "tpot": None if untimed else "auto" if options.auto_tpot else targets.tpot_s or "none",
        "percentile": targets.percentile,
        "objective": options.objective,
        "rate": options.rate,
        "survive": options.survive,
        "weights": options.weights,
        "kv": options.kv,
        "speculate": options.speculate,
        "acceptance": options.acceptance,
        "disaggregate": None if options.survive else options.disaggregate,
        "engine": _engine(options),
        "max_weight_share": options.max_weight_share,
    }
    return {
        name: _typed(name, value, options)
        for name, value in chosen.items()
        if value is not None and value != implied.get(name)
    }


def format_list(names: Iterable[str | None], options: PlanOptions) -> str:
    """A value of `--weights` or `--kv`. None stands for the checkpoint's own format."""
    return ",".join(dict.fromkeys(name or options.model.architecture.dtype for name in names))


def _workload_flags(workload: Workload) -> dict[str, object]:
    if sessions := workload.sessions:
        return {
            "input_tokens": sessions.input_tokens,
            "output_tokens": sessions.output_tokens,
            "turns": sessions.turns,
            "think_time": sessions.think_time_s,
        }
    flags: dict[str, object] = {"prefix_hit_rate": workload.prefix_hit_rate}
    if workload.trace:
        arrivals = None if workload.has_bursts else "poisson"
        return {"trace": workload.trace, "arrivals": arrivals} | flags
    return {"input_tokens": workload.input_tokens, "output_tokens": workload.output_tokens} | flags


def _engine(options: PlanOptions) -> str:
    name = options.engine.name
    built_in = name in engine_names() and load_engine(name) == options.engine
    return name if built_in else "PROFILE"


def _typed(name: str, value: object, options: PlanOptions) -> str:
    if isinstance(value, tuple):
        return format_list(value, options)
    if not isinstance(value, float):
        return str(value)
    if name in DURATION_KEYS:
        return format_duration(value, exact=True).replace(" ", "")
    return f"{value:.12g}"
