"""Turns request bodies into generations in the sandbox, so that no request holds up another.

There are three lanes, each with its own children and limit of processor time: small requests, large
ones, and grammars. A request waits only behind others of its lane.
"""

import asyncio
import os
from contextlib import suppress
from functools import partial

from mixfleet.api.http.errors import RequestError
from mixfleet.api.http.openai.serving import Prepared, ServedModel, Submission
from mixfleet.api.http.sandbox import OverrunError, Sandbox

SMALL_BODY_BYTES = 128 * 2**10
SMALL_CPU_S = 0.25  # a small body that needs more starts again among the large ones
LARGE_CPU_S = 20.0
GRAMMAR_CPU_S = 0.5  # a worker compiles it again, and its replica waits meanwhile


class Preprocessor:
    """Sends each request through the sandbox, in the lane that suits it."""

    def __init__(self, sandbox: Sandbox[ServedModel]) -> None:
        self._sandbox = sandbox
        children = min(max((os.cpu_count() or 1) // 4, 2), 8)
        self._small = asyncio.Semaphore(2 * children)
        self._large = asyncio.Semaphore(children)
        self._grammars = asyncio.Semaphore(2 * children)

    async def prepare(self, submission: Submission) -> Prepared:
        """Turn a body into generations. Raises RequestError if it is invalid, or over a limit."""
        prepared = await self._tokenize(submission)
        for param, lark in prepared.grammars.items():
            await self._check_grammar(param, lark)
        return prepared

    async def _tokenize(self, submission: Submission) -> Prepared:
        call = partial(ServedModel.prepare, submission=submission)
        if len(submission.body) <= SMALL_BODY_BYTES:
            with suppress(OverrunError):
                async with self._small:
                    return await self._sandbox.run(call, cpu_s=SMALL_CPU_S)
        try:
            async with self._large:
                return await self._sandbox.run(call, cpu_s=LARGE_CPU_S, reuse=False)
        except OverrunError:
            raise RequestError(
                f"Reading, templating and tokenizing this request took more than {LARGE_CPU_S:g} s "
                "of processor time, or too much memory. Send fewer messages, tools or prompts."
            ) from None

    async def _check_grammar(self, param: str, lark: str) -> None:
        call = partial(ServedModel.check_grammar, param=param, lark=lark)
        try:
            async with self._grammars:
                await self._sandbox.run(call, cpu_s=GRAMMAR_CPU_S)
        except OverrunError:
            raise RequestError(
                f"A schema in {param} is too complex: it takes more than {GRAMMAR_CPU_S:g} s to "
                "compile, or its references lead more than about 150 deep. Simplify it.",
                param,
            ) from None
