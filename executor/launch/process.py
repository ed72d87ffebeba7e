"""Child processes that cannot outlive this one: long ones with logs, and short ones with pipes."""

import asyncio
import os
import pickle
import signal
import subprocess
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil

from mixfleet.common.errors import MixfleetError
from mixfleet.common.threads import in_background, unblocked

# Its input closes when this process ends, however that comes about.
TETHER = ("/bin/sh", "-c", 'read _; kill -s KILL -- "-$0"')
LAST_WORDS_BYTES = 64 * 2**10


class Child:
    """A process with a log file, which leads a process group of its own."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        log: Path,
        descriptors: Sequence[int] = (),
        *,
        tethered: bool = True,
    ) -> None:
        """One that is not `tethered` must itself notice that this process has gone."""
        try:
            with log.open("ab") as output:
                self._earlier_bytes = output.tell()
                self._process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env={**os.environ, **environment},
                    pass_fds=descriptors,
                    # That keeps the terminal's Ctrl-C from it. Should this process die while the
                    # child is stopped, the kernel also hangs up on the orphaned group.
                    process_group=0,
                )
        except OSError as error:
            raise MixfleetError(f"Cannot start {command[0]}: {error}") from error
        self.pid, self.log = self._process.pid, str(log)
        self._tether = tether(self.pid) if tethered else None
        self._status = in_background(self._reap)

    @property
    def ended(self) -> bool:
        return self._status.done()

    @property
    def last_words(self) -> str:
        with suppress(OSError), Path(self.log).open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - LAST_WORDS_BYTES, self._earlier_bytes))
            return file.read().decode(errors="replace")
        return ""

    def kill(self) -> None:
        # It holds nothing worth saving, and a frozen one obeys no other signal.
        if not self.ended:
            _kill_group(self.pid)

    async def wait(self) -> str:
        code = await asyncio.wrap_future(self._status)
        if code < 0:
            return f"was ended by signal {-code} ({signal.strsignal(-code)})"
        return f"exited with status {code}"

    async def frozen(self) -> int | None:
        return None if self.ended else await unblocked(lambda: _stopped_under(self.pid))

    def _reap(self) -> int:
        code = self._process.wait()
        _kill_group(self.pid)  # whatever it left behind
        if self._tether:
            self._tether.kill()
            self._tether.communicate()
        return code


def tether(leader: int) -> "subprocess.Popen[bytes]":
    """Start a process that kills the leader's group once its input closes, as at our death."""
    return subprocess.Popen(
        [*TETHER, str(leader)], stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, process_group=0
    )


def last_line(text: str) -> str:
    """The last line of a traceback or a log, where the cause usually is."""
    return text.strip().rpartition("\n")[2]


def _kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS says the latter of zombies
        os.killpg(leader, signal.SIGKILL)


def _stopped_under(pid: int) -> int | None:
    with suppress(psutil.Error):
        for process in (leader := psutil.Process(pid), *leader.children(recursive=True)):
            with suppress(psutil.Error):
                if process.status() == psutil.STATUS_STOPPED:
                    return process.pid
    return None


T = TypeVar("T")


@asynccontextmanager
async def running(module: str, *arguments: str, **options: Any) -> AsyncIterator[Process]:
    """Run `python -m module`, with its output piped.

    It and its own children end when the block is left, or when this process is killed.
    """
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-m", module, *arguments, stdout=PIPE, process_group=0, **options
    )
    try:
        with tether(child.pid):
            yield child
    finally:
        try:
            await child.wait()
        except asyncio.CancelledError:  # it is dying, and the loop must not close before it has
            await child.wait()
            raise


async def in_process(work: Callable[[], T]) -> T:
    """Call `work` in a child process, where it holds up no stream.

    It and its result are pickled. Cancelling this ends the child.
    """
    async with running(__name__, stdin=PIPE) as child:
        answer, _ = await child.communicate(pickle.dumps(work))
    if child.returncode:
        raise MixfleetError(f"A child process exited with status {child.returncode}.")
    outcome: T | MixfleetError = pickle.loads(answer)
    if isinstance(outcome, MixfleetError):
        raise outcome
    return outcome


def _main() -> None:
    try:
        with redirect_stdout(sys.stderr):
            outcome = pickle.load(sys.stdin.buffer)()
    except MixfleetError as error:
        outcome = MixfleetError(str(error))  # a subclass may not unpickle
    pickle.dump(outcome, sys.stdout.buffer)


if __name__ == "__main__":
    _main()
