"""The driver's side of speculation: how deep to draft, and whose drafts to propose."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import partial
from weakref import WeakKeyDictionary

from mixfleet.executor.engines.native.messages import Sampled
from mixfleet.executor.engines.native.speculation.ngrams import Corpus, NgramLookup
from mixfleet.planner.cost.pipeline import ReplicaCost
from mixfleet.planner.plan.placement import NGRAM, Speculation
from mixfleet.planner.scheduling.drafting import DraftPolicy
from mixfleet.planner.scheduling.request import Request, Step
from mixfleet.planner.scheduling.scheduler import Scheduler
from mixfleet.planner.workload.workload import Workload

Drafts = Iterable[tuple[Request, Sequence[int]]]


class Proposer(ABC):
    """Gives the scheduler draft tokens from one source, as many as are likely to pay."""

    def __init__(self, policy: DraftPolicy, scheduler: Scheduler) -> None:
        self._policy, self._scheduler = policy, scheduler

    def worker_depth(self) -> int:
        """How many tokens the workers are to draft at the end of the step being issued."""
        return 0

    def propose(self, step: Step, sampled: Sampled, going_on: Iterable[Request]) -> None:
        """Propose drafts for the requests of a step that the scheduler has just finished."""
        self._policy.record(step, sampled.tokens)
        for request, drafts in self._drafts(step, sampled, going_on):
            self._scheduler.propose(request, drafts)

    @abstractmethod
    def _drafts(self, step: Step, sampled: Sampled, going_on: Iterable[Request]) -> Drafts: ...

    def _depth(self) -> int:
        return self._policy.depth(self._scheduler.decodes_per_step)


class WorkerProposer(Proposer):
    """Passes on the drafts of a `Drafter` in the workers: a draft model, or the MTP head."""

    def worker_depth(self) -> int:
        return self._depth()

    def _drafts(self, step: Step, sampled: Sampled, going_on: Iterable[Request]) -> Drafts:
        return zip(step.sampled, sampled.drafts, strict=False)


class NgramProposer(Proposer):
    """Looks up what followed a request's last tokens, in its own text or in a corpus."""

    def __init__(self, policy: DraftPolicy, scheduler: Scheduler, corpus: Corpus | None) -> None:
        super().__init__(policy, scheduler)
        self._corpus = corpus
        self._lookups = WeakKeyDictionary[Request, NgramLookup]()

    def _drafts(self, step: Step, sampled: Sampled, going_on: Iterable[Request]) -> Drafts:
        depth = self._depth()
        for request in going_on if depth else ():
            if request not in self._lookups:
                self._lookups[request] = NgramLookup(self._corpus)
            yield request, self._lookups[request].draft(request.tokens, depth)


def proposer_for(
    speculation: Speculation,
    scheduler: Scheduler,
    cost: ReplicaCost,
    workload: Workload,
    corpus: Corpus | None,
) -> Proposer:
    context = workload.input_tokens + workload.output_tokens / 2
    policy = DraftPolicy(speculation, partial(cost.decode_s, context=context))
    if speculation.draft == NGRAM:
        return NgramProposer(policy, scheduler, corpus)
    return WorkerProposer(policy, scheduler)
