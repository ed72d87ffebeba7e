"""What a placement holds when hosts are lost."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from mixfleet.planner.plan.losses import Loss, survivors, worst_losses
from mixfleet.planner.plan.placement import Replica
from mixfleet.planner.scheduling.scheduler import longest_request
from mixfleet.planner.search.capacity import CapacitySearch
from mixfleet.planner.simulator.sampling import FleetSample

_MOST_SIMULATED = 6  # losses. Any others leave more of the shares, and so a lighter load on each.


def held_without_hosts(
    layout: FleetSample,
    count: int,
    longest: int,
    search_on: Callable[[Sequence[Replica]], CapacitySearch],
) -> tuple[float, tuple[str, ...]]:
    """The rate that holds in simulation with any `count` hosts lost, and the hosts that set it.

    It is zero if some loss leaves no replica with room for a request of `longest` tokens.
    """
    replicas = [replace(each, share=layout.shares[each.name]) for each in layout.replicas]
    losses = worst_losses([r.hosts for r in replicas], [r.share for r in replicas], count)
    rooms = [longest_request(replica.limits) for replica in replicas]
    roomy = {index for index, room in enumerate(rooms) if room >= min(longest, max(rooms))}
    if fatal := next((loss for loss in losses if roomy <= loss.replicas), None):
        return 0.0, fatal.hosts
    held, worst = 0.0, losses[0]
    for loss in _distinct(losses, layout):
        search = search_on(survivors(replicas, loss.hosts))
        rate = (
            held
            if held and search.may_hold(held)
            else min(held or search.estimate, search.estimate)
        )
        if not (confirmed := search.confirmed(rate)):
            return 0.0, loss.hosts
        if not held or confirmed.predicted.requests_per_s < held:
            held, worst = confirmed.predicted.requests_per_s, loss
    return held, worst.hosts


def _distinct(losses: Sequence[Loss], layout: FleetSample) -> Iterator[Loss]:
    """The first losses that take other kinds of replica, and no mere part of an earlier one."""
    seen: dict[object, Loss] = {}
    for loss in losses:
        names = (layout.replicas[index].name for index in loss.replicas)
        kinds = tuple(sorted(layout.classes.index(layout.class_of[name]) for name in names))
        if kinds not in seen and not any(loss.replicas < each.replicas for each in seen.values()):
            seen[kinds] = loss
            yield loss
        if len(seen) == _MOST_SIMULATED:
            return


def worst_single_loss(replicas: Sequence[Replica]) -> tuple[str, float]:
    """The host whose loss leaves the least of the planned shares, and the part that it leaves.

    A split request needs both of its phases.
    """

    def taken(loss: Loss) -> float:
        lost = dict.fromkeys(("both", "prefill", "decode"), 0.0)
        for index in loss.replicas:
            lost[replicas[index].role] += replicas[index].share
        return round(lost["both"] + max(lost["prefill"], lost["decode"]), 9)

    worst = max(
        worst_losses([r.hosts for r in replicas], [r.share for r in replicas], 1), key=taken
    )
    return worst.hosts[0], max(1 - taken(worst), 0.0)
