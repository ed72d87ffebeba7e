"""The driver's side of speculation: how deep to draft, and whose drafts to propose."""

from collections.abc import Iterable
from functools import partial

from mixfleet.executor.engines.native.messages import Sampled
from mixfleet.executor.engines.native.speculation.ngrams import Corpus, NgramLookup
from mixfleet.planner.cost.pipeline import ReplicaCost
from mixfleet.planner.plan.placement import NGRAM, Speculation
from mixfleet.planner.scheduling.drafting import DraftPolicy
from mixfleet.planner.scheduling.request import Request, Step
from mixfleet.planner.scheduling.scheduler import Scheduler
from mixfleet.planner.workload.workload import Workload


class DraftProposer:
    """Gives the scheduler draft tokens, as many as are likely to pay."""

    def __init__(
        self,
        speculation: Speculation,
        scheduler: Scheduler,
        cost: ReplicaCost,
        workload: Workload,
        corpus: Corpus | None,
    ) -> None:
        context = workload.input_tokens + workload.output_tokens / 2
        self._policy = DraftPolicy(speculation, partial(cost.decode_s, context=context))
        self._scheduler, self._corpus = scheduler, corpus
        self._lookups: dict[Request, NgramLookup] = {}
        self._uses_model = speculation.draft != NGRAM

    def model_depth(self) -> int:
        """How many tokens the draft model is to propose at the end of the step being issued."""
        return self._depth() if self._uses_model else 0

    def propose(self, step: Step, sampled: Sampled, going_on: Iterable[Request]) -> None:
        """Propose drafts for the requests of a step that the scheduler has just finished."""
        self._policy.record(step, sampled.tokens)
        if self._uses_model:
            for request, drafts in zip(step.sampled, sampled.drafts, strict=False):
                self._scheduler.propose(request, drafts)
        elif depth := self._depth():
            for request in going_on:
                if request not in self._lookups:
                    self._lookups[request] = NgramLookup(self._corpus)
                self._scheduler.propose(
                    request, self._lookups[request].draft(request.tokens, depth)
                )

    def forget(self, request: Request) -> None:
        self._lookups.pop(request, None)

    def _depth(self) -> int:
        return self._policy.depth(self._scheduler.decodes_per_step)
