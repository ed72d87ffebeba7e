"""What a plan has left after its worst loss of hosts."""

from collections.abc import Sequence

from mixfleet.planner.plan.losses import survivors
from mixfleet.planner.plan.placement import Replica
from mixfleet.planner.plan.schema import WorstLoss
from mixfleet.planner.search.evaluate import Evaluator, search_on
from mixfleet.planner.search.spare import worst_single_loss
from mixfleet.planner.search.throughput import Optimum


def worst_loss(optimum: Optimum, evaluator: Evaluator, replicas: Sequence[Replica]) -> WorstLoss:
    """The loss that `--survive` was judged by, or else that of the worst single host."""
    options, held = optimum.solver.options, evaluator.confirmed_rate(optimum.chosen)
    if options.survive:
        verdict = evaluator.verdict(optimum.chosen)
        hosts, intact, left, simulated = verdict.lost_hosts, verdict.intact, held, True
    else:
        host, share = worst_single_loss(replicas)
        hosts, intact, left, simulated = (host,), held, held * share, False
    others = survivors(replicas, hosts)
    roles = {replica.name: replica.role for replica in replicas}
    if any(replica.role != roles[replica.name] for replica in others):  # so shares say nothing
        left, simulated = search_on(options, others, held / 2).estimate, True
    names = {replica.name for replica in others}
    down = tuple(replica.name for replica in replicas if replica.name not in names)
    context = max((replica.limits.max_context for replica in others), default=0)
    return WorstLoss(hosts, down, left, max(intact, left), context, simulated)
