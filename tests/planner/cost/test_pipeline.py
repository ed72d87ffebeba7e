"""A pipeline's round trip, whichever of its parts sets the pace."""

import numpy as np
from pytest import approx
from simulated_fleets import ENGINE, MODEL, fleet_of, layout_of, limits, place, run_of

from mixfleet.planner.cost.pipeline import ReplicaCost, round_trip_s
from mixfleet.planner.simulator.arrivals import AllAtOnce
from mixfleet.planner.simulator.occupancy import running_at
from mixfleet.planner.workload.workload import Workload

SLOW_LINK = fleet_of(2, bandwidth="10 Mbit/s")
REPLICA = place(SLOW_LINK, ["h-0/0", "h-1/0"], limits(sequences=48, microbatches=3))
COST = ReplicaCost(SLOW_LINK, MODEL.architecture, ENGINE, REPLICA)


def test_the_sum_a_stage_or_a_link_sets_the_round_trip_of_floats_and_arrays_alike():
    cases = [(10.0, 2.0, 1.0, 3), (10.0, 4.0, 1.0, 3), (10.0, 2.0, 5.0, 3)]
    assert [round_trip_s(*case) for case in cases] == [10, 12, 15]
    assert round_trip_s(*np.array(cases).T).tolist() == [10, 12, 15]


def test_a_slow_link_paces_decoding_as_it_does_in_the_simulator():
    simulated = run_of(SLOW_LINK, [REPLICA], AllAtOnce(Workload(1, 200), 48))
    assert 1e3 * COST.decode_s(16, 0, context=100) == approx(simulated.tpot_ms_p50, rel=0.05)


def test_no_occupancy_serves_more_than_a_slow_link_carries():
    (kind,) = layout_of(SLOW_LINK, [REPLICA]).classes
    link_rate = 1 / COST.hops[0].wire_s(tokens=200)
    assert running_at(1.05 * link_rate, kind, Workload(1, 200)) == 48
