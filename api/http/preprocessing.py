"""Turns request bodies into generations in the sandbox, so that no request holds up another.

Work is first tried in a lane that allows it little processor time. What needs more starts again in
a slow lane, and so costly requests wait behind each other, and not in front of ordinary ones.
"""

import asyncio
import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Protocol, TypeVar

from mixfleet.api.http.errors import RequestError
from mixfleet.api.http.openai.protocol import model_in
from mixfleet.api.http.openai.serving import Prepared, ServedModel, Submission
from mixfleet.api.http.sandbox import OverrunError, Sandbox

SMALL_BODY_BYTES = 128 * 2**10
BODY_CPU_S = 20.0
GRAMMAR_CPU_S = 0.5  # a worker compiles it again, and its replica waits meanwhile

Result = TypeVar("Result")
Outcome = TypeVar("Outcome", covariant=True)


def _model_in(body: bytes, _: ServedModel) -> str | None:
    return model_in(body)


class Work(Protocol[Outcome]):
    def __call__(self, model: ServedModel, /, submission: Submission) -> Outcome: ...


class _Lane:
    """Runs a few calls at a time. One tenant can fill only half of it."""

    def __init__(self, sandbox: Sandbox[ServedModel], cpu_s: float, *, reuse: bool = True) -> None:
        children = min(max((os.cpu_count() or 1) // 4, 2), 8)
        self._run = partial(sandbox.run, cpu_s=cpu_s, reuse=reuse)
        self._all = asyncio.Semaphore(2 * children)
        self._by_tenant = defaultdict[str, asyncio.Semaphore](partial(asyncio.Semaphore, children))

    async def run(self, call: Callable[[ServedModel], Result], tenant: str) -> Result:
        async with self._by_tenant[tenant], self._all:
            return await self._run(call)


class Preprocessor:
    """Sends each request through the sandbox, in the lanes that suit it."""

    def __init__(self, sandbox: Sandbox[ServedModel]) -> None:
        self._small_bodies = _Lane(sandbox, 0.25)
        self._large_bodies = _Lane(sandbox, 1.0, reuse=False)
        self._slow_bodies = _Lane(sandbox, BODY_CPU_S, reuse=False)
        self._names = _Lane(sandbox, BODY_CPU_S, reuse=False)
        self._grammars = _Lane(sandbox, 0.05)
        self._slow_grammars = _Lane(sandbox, GRAMMAR_CPU_S)

    async def model_named(self, body: bytes, tenant: str) -> str | None:
        """The model that a body asks for, which need not be this one."""
        if len(body) <= SMALL_BODY_BYTES:
            return model_in(body)
        try:
            return await self._names.run(partial(_model_in, body), tenant)
        except OverrunError:
            raise RequestError("Reading this request took too much time or memory.") from None

    async def prepare(self, submission: Submission) -> Prepared:
        """Turn a body into generations. Raises RequestError if it is invalid, or over a limit."""
        prepared = await self.run(ServedModel.prepare, submission)
        for param, lark in prepared.grammars.items():
            await self._check_grammar(param, lark, submission.tenant)
        return prepared

    async def run(self, work: Work[Result], submission: Submission) -> Result:
        """Do some work on a body. Raises RequestError if it takes too long."""
        first = (
            self._small_bodies if len(submission.body) <= SMALL_BODY_BYTES else self._large_bodies
        )
        call = partial(work, submission=submission)
        for lane in (first, self._slow_bodies):
            with suppress(OverrunError):
                return await lane.run(call, submission.tenant)
        raise RequestError(
            f"Reading, templating and tokenizing this request took more than {BODY_CPU_S:g} s "
            "of processor time, or too much memory. Send fewer messages, tools or prompts."
        )

    async def _check_grammar(self, param: str, lark: str, tenant: str) -> None:
        call = partial(ServedModel.check_grammar, param=param, lark=lark)
        for lane in (self._grammars, self._slow_grammars):
            with suppress(OverrunError):
                return await lane.run(call, tenant)
        raise RequestError(
            f"A schema in {param} is too complex: it takes more than {GRAMMAR_CPU_S:g} s to "
            "compile, or its references lead more than about 150 deep. Simplify it.",
            param,
        )
