"""A worker with no model, which answers each step at once, and a launcher of such workers.

It does all that a real one does on the host but run the model: it decodes the step, keeps the page
tables, lays out the batch, and encodes the answer.
"""

import socket
import sys
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from mixfleet.common.threads import collect_seldom, in_background
from mixfleet.executor.checkpoints import Checkpoints
from mixfleet.executor.engines.native.messages import Ready, Sampled, StepMessage
from mixfleet.executor.engines.native.worker.loop import DriverChannel, beat
from mixfleet.executor.engines.native.worker.requests import RunningRequests, gained_by
from mixfleet.executor.launch.base import ConnectedWorker
from mixfleet.executor.launch.local import LocalLauncher
from mixfleet.executor.launch.process import Child
from mixfleet.planner.plan.schema import Plan

WORDS = range(1000, 40_000)  # ordinary tokens of SmolLM2


class NullLauncher(LocalLauncher):
    def __init__(self) -> None:
        super().__init__()
        self._logs = TemporaryDirectory()

    async def find_cards(self, plan: Plan) -> Mapping[str, str]:
        return dict.fromkeys(plan.fleet.cards, "meta")

    async def fetch(self, plan: Plan) -> Mapping[str, Checkpoints]:
        return dict.fromkeys(plan.fleet.hosts_by_name, Checkpoints("", None))

    async def start(self, card: str) -> ConnectedWorker:
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, __file__, str(theirs.fileno())]
            child = Child(command, {}, Path(self._logs.name, "log"), [theirs.fileno()])
        return await ConnectedWorker.over(ours, child)

    async def close(self) -> None:
        self._logs.cleanup()
        await super().close()


def main() -> None:
    channel, requests = DriverChannel(socket.socket(fileno=int(sys.argv[1]))), RunningRequests()
    in_background(lambda: beat(channel))
    collect_seldom()
    channel.send(Ready())
    for order in channel.orders():
        if isinstance(order, StepMessage):
            pieces, batch = requests.advance(order)
            tokens = WORDS.start + batch.starts[batch.outputs > 0] * 7919 % len(WORDS)
            channel.send(Sampled(order.id, gained_by(pieces, tokens), []))


if __name__ == "__main__":
    main()
