"""Quick searches, which tell what is possible and about how well."""

from dataclasses import replace
from typing import Any

from mixfleet.common.errors import InfeasibleError, InputError
from mixfleet.planner.options import PlanOptions
from mixfleet.planner.servable import engine_refusal
from mixfleet.planner.solver.column_generation import INFEASIBLE, Effort
from mixfleet.planner.solver.solver import ROLES, Solver, SolverResult


def quick_rate(options: PlanOptions, **changes: Any) -> float:
    """The requests a second that a quick search finds, with these options changed."""
    return quick_placement(replace(options, **changes)).rate


def quick_placement(options: PlanOptions) -> SolverResult:
    """The placement that a quick search finds, which is false if there is none."""
    if engine_refusal(options):
        return SolverResult(INFEASIBLE)
    try:
        return Solver(options).solve(ROLES[options.disaggregate], Effort.QUICK)
    except (InfeasibleError, InputError):  # a pin
        return SolverResult(INFEASIBLE)
