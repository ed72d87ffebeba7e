"""The master problem's statuses, and the names that tie its model to the manual."""

import re

import pytest
from manual import ROOT
from small_fleets import LENGTHS, write_model

from mixfleet.hardware_profiles.fleet_file.load import parse_fleet
from mixfleet.planner.options import make_options
from mixfleet.planner.solver.column_generation import Effort
from mixfleet.planner.solver.columns import DemandClass, column_of
from mixfleet.planner.solver.packing import master
from mixfleet.planner.solver.packing.losses import host_losses
from mixfleet.planner.solver.packing.master import Demand, HostPacking, MasterProblem, Status
from mixfleet.planner.solver.solver import ROLES, Solver

# Presolving alone would settle problems this small.
NO_NODES = "limits/totalnodes = 0\npresolving/maxrounds = 0"


@pytest.fixture
def solver_of(tmp_path):
    flags = LENGTHS | {"model": write_model(tmp_path)}
    return lambda hosts: Solver(make_options(parse_fleet(f"hosts: [{hosts}]"), flags))


def pair(solver, role="both"):
    """A column that serves one request a second, on two cards of a host."""
    (table,) = solver.tables(role)
    zone = None if role == "both" else solver.inventory.zones[0]
    return column_of(table, DemandClass(role, table.config.workload, zone), ((0, 0),), 1.0)


def master_of(solver, columns, **demand):
    shares = solver.demand().shares
    return MasterProblem(solver.inventory, Demand(shares, **demand), columns, integer=True)


def test_a_packing_tells_infeasible_from_stopped(solver_of, monkeypatch):
    """Six cards would make three pairs, but two hosts of three hold only two."""
    solver = solver_of("{count: 2, cards: 3x L4}")

    def pack(rate):
        return master_of(solver, [pair(solver)], rate=rate).pack(exactly=True)

    assert (pack(2).status, sum(pack(2).counts.values())) == (Status.OPTIMAL, 2)
    assert (pack(3).status, pack(3).counts) == (Status.INFEASIBLE, {})
    monkeypatch.setattr(master, "_SCIP_SETTINGS", NO_NODES)
    assert (pack(2).status, pack(2).counts) == (Status.NODE_LIMIT, {})


def test_a_result_tells_infeasible_from_stopped(solver_of, monkeypatch):
    solver = solver_of("{cards: L4}")

    def solve(disaggregate="never", rate=None):
        result = solver.solve(ROLES[disaggregate], Effort.QUICK, rate=rate)
        return result.status, bool(result), len(result.replicas)

    assert solve() == (Status.OPTIMAL, True, 1)
    assert solve("always") == solve(rate=1e6) == (Status.INFEASIBLE, False, 0)
    monkeypatch.setattr(master, "_SCIP_SETTINGS", NO_NODES)
    assert solve() == solve(rate=0.1) == (Status.NODE_LIMIT, False, 0)


def test_every_variable_and_constraint_is_named_as_the_manual_names_it(solver_of):
    solver = solver_of("{count: 2, cards: 2x L4}")
    columns = [pair(solver), pair(solver, "decode")]
    losses = {"": host_losses(solver.inventory.classes, [], 1)}
    asked = {"budget": 10, "losses": losses, "whole_hosts": True}
    model = master_of(solver, columns, pinned=[pair(solver, "prefill")], **asked)._solver
    variables = [variable.name() for variable in model.variables()]
    assert len(set(variables)) == len(variables)

    page = (ROOT / "docs/solver.md").read_text()
    assert all(f"`{name.partition('[')[0]}`" in page for name in variables if "zero" not in name)
    methods = {"_" + row.name().partition("[")[0] for row in model.constraints()}
    assert methods == set(re.findall(r"^\*\*`(_\w+)`", page, re.MULTILINE))
    assert methods <= {*vars(MasterProblem), *vars(HostPacking)}
