"""Child processes for work on a client's input, which may crash or run for too long.

JSON parsing, chat templates and llguidance hold the interpreter's lock, cannot be cancelled, and
can overflow the stack. So they run where the worst outcome is the death of one child.

A fork server loads the tokenizer once, and forks a child for each socket that it is sent. A child
answers calls on its socket until that closes, and the kernel ends it if a call takes too long.
"""

import asyncio
import gc
import os
import pickle
import resource
import signal
import socket
import struct
import sys
import threading
import traceback
from asyncio.subprocess import PIPE
from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack, suppress
from typing import Any, Generic, NamedTuple, NoReturn, Self, TypeVar

from mixfleet.common.errors import MixfleetError
from mixfleet.executor.launch.process import running

# Less than the 2 MiB that a thread gets under `ulimit -s unlimited`. A grammar that compiles here
# therefore compiles in any worker, ours or vLLM's.
STACK_BYTES = 3 * 2**19
MEMORY_BYTES = 4 * 2**30
# A process that has threads cannot safely fork.
_ENVIRONMENT = {
    "TOKENIZERS_PARALLELISM": "false",
    "OPENBLAS_NUM_THREADS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
}
_LENGTH = struct.Struct("!Q")

State = TypeVar("State")
Result = TypeVar("Result")


class _Child(NamedTuple):
    pid: int
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter


class OverrunError(Exception):
    """A call needed more processor time, memory or stack than it was allowed."""


class Sandbox(Generic[State]):
    """Runs functions on the state that `load` makes. Functions and results are pickled.

    Each call in progress has a child of its own, so callers limit how many they make at once.
    """

    def __init__(self, load: Callable[[], State]) -> None:
        self._load = load
        self._idle: list[_Child] = []
        self._fork_server = AsyncExitStack()
        self._control: socket.socket
        self._forking = asyncio.Lock()

    async def __aenter__(self) -> Self:
        await self._start()
        return self

    async def __aexit__(self, *_: object) -> None:
        while self._idle:
            self._idle.pop().writer.close()
        await self._fork_server.aclose()

    async def run(
        self, call: Callable[[State], Result], *, cpu_s: float, reuse: bool = True
    ) -> Result:
        """Run `call` in a child, and raise what it raises, or OverrunError.

        Without `reuse`, the child then ends, which gives its memory back.
        """
        pid, reader, writer = child = await self._child()
        try:
            message = pickle.dumps((call, cpu_s))
            writer.writelines([_LENGTH.pack(len(message)), message])
            (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
            outcome: Result | Exception = pickle.loads(await reader.readexactly(length))
        except (asyncio.IncompleteReadError, ConnectionError):
            reuse = False
            raise OverrunError from None
        except BaseException:  # it was cancelled, and must not go on computing for nobody
            reuse = False
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            raise
        finally:
            if reuse:
                self._idle.append(child)
            else:
                writer.transport.abort()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def _child(self) -> _Child:
        while self._idle:
            if not (child := self._idle.pop()).reader.at_eof():
                return child
            child.writer.close()
        ours, theirs = socket.socketpair()
        with ExitStack() as on_failure:
            with theirs:
                reader, writer = await asyncio.open_connection(sock=ours, limit=2**20)
                on_failure.callback(writer.close)
                await self._fork(theirs)
            (pid,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
            on_failure.pop_all()
        return _Child(pid, reader, writer)

    async def _fork(self, connection: socket.socket) -> None:
        async with self._forking:
            try:
                socket.send_fds(self._control, [b"."], [connection.fileno()])
            except OSError:  # something has killed the fork server
                await self._start()
                socket.send_fds(self._control, [b"."], [connection.fileno()])

    async def _start(self) -> None:
        """Start the fork server. If that fails or is cancelled, its socket is left closed."""
        await self._fork_server.aclose()
        self._control, theirs = socket.socketpair()
        async with AsyncExitStack() as stack:
            stack.enter_context(self._control)
            with theirs:
                options = {"pass_fds": [theirs.fileno()], "env": os.environ | _ENVIRONMENT}
                starting = running(__name__, str(theirs.fileno()), stdin=PIPE, **options)
                server = await stack.enter_async_context(starting)
            assert server.stdin and server.stdout
            server.stdin.write(pickle.dumps(self._load))
            if not await server.stdout.readline():
                raise MixfleetError("The process that reads requests could not start.")
            self._fork_server = stack.pop_all()


def _serve_forks(control: socket.socket) -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # or transformers would import it
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # these are for the front
        signal.signal(number, signal.SIG_IGN)
    state = pickle.load(sys.stdin.buffer)()
    gc.freeze()  # a collection would otherwise copy every page into the child
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that the kernel reaps them
    print("ready", flush=True)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                control.close()
                _live_as_child(connection, state)


def _live_as_child(connection: socket.socket, state: object) -> NoReturn:
    try:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a dump would hold the client's text
        with suppress(ValueError):  # a lower limit is in force already
            resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
        threading.stack_size(STACK_BYTES)
        answering = threading.Thread(target=_answer_calls, args=(connection, state))
        answering.start()
        answering.join()
    finally:
        os._exit(0)


def _answer_calls(connection: socket.socket, state: object) -> None:
    with suppress(ConnectionError), connection.makefile("rb") as stream:
        connection.sendall(_LENGTH.pack(os.getpid()))
        while header := stream.read(_LENGTH.size):
            call, cpu_s = pickle.loads(stream.read(*_LENGTH.unpack(header)))
            signal.setitimer(signal.ITIMER_PROF, cpu_s)  # SIGPROF ends a process
            message = pickle.dumps(_outcome(call, state))
            signal.setitimer(signal.ITIMER_PROF, 0)
            connection.sendall(_LENGTH.pack(len(message)) + message)


def _outcome(call: Callable[[Any], object], state: object) -> object:
    try:
        return call(state)
    except MixfleetError as error:
        return error
    except (MemoryError, RecursionError):
        return OverrunError()
    except Exception:
        return RuntimeError(traceback.format_exc())


if __name__ == "__main__":
    from mixfleet.api.http import sandbox

    sandbox._serve_forks(socket.socket(fileno=int(sys.argv[1])))
