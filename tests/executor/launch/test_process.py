import asyncio
import signal

import pytest

from mixfleet.executor.launch.process import running


def test_a_child_is_gone_even_if_cancelled_while_it_is_being_ended():
    async def main():
        with pytest.raises(asyncio.CancelledError):
            async with running("tokenize", stdin=asyncio.subprocess.PIPE) as child:
                asyncio.current_task().cancel()
        return child.returncode

    assert asyncio.run(main()) == -signal.SIGKILL
