"""Whatever a call does, the sandbox costs only that call."""

import asyncio
import os
from functools import partial
from operator import truediv

import psutil
import pytest
from serving import is_alive, wait_for

from mixfleet.api.http.errors import RequestError
from mixfleet.api.http.sandbox import OverrunError, Sandbox
from mixfleet.common.errors import MixfleetError

pytestmark = pytest.mark.slow


def program(source):
    """A call that a child can unpickle. It takes the state for its globals."""
    return partial(eval, source)


def test_calls_that_crash_spin_or_swell_leave_the_others_alone():
    async def main():
        async with Sandbox(dict) as sandbox:
            for source in ("__import__('os').abort()", "sum(range(10**12))", "bytearray(2**33)"):
                with pytest.raises(OverrunError):
                    await sandbox.run(program(source), cpu_s=0.2)
            spinning = asyncio.create_task(sandbox.run(program("sum(range(10**12))"), cpu_s=600))
            pid = program("__import__('os').getpid()")
            await asyncio.sleep(0)
            pids = [await sandbox.run(pid, cpu_s=9, reuse=reuse) for reuse in (True, False, True)]
            assert os.getpid() != pids[0] == pids[1] != pids[2]
            spinning.cancel()
            spinning = asyncio.create_task(sandbox.run(program("sum(range(10**12))"), cpu_s=600))
            await asyncio.sleep(0)
            child = psutil.Process(pids[2])  # the idle one, which it has taken
            spinning.cancel()
            await asyncio.to_thread(wait_for, lambda: not is_alive(child))

    asyncio.run(main())


def test_errors_come_back_whole():
    error = (
        "__import__('mixfleet.api.http.errors').api.http.errors.RequestError('a', 'b', status=404)"
    )

    async def main():
        async with Sandbox(dict) as sandbox:
            with pytest.raises(RequestError) as raised:
                await sandbox.run(program(f"(_ for _ in ()).throw({error})"), cpu_s=60)
            assert (str(raised.value), raised.value.param, raised.value.status) == ("a", "b", 404)
            with pytest.raises(RuntimeError, match="TypeError"):
                await sandbox.run(partial(truediv, 1), cpu_s=60)
        with pytest.raises(MixfleetError, match="could not start"):
            await Sandbox(partial(truediv, 1, 0)).__aenter__()

    asyncio.run(main())
