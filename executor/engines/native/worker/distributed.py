"""How tensors move between a replica's ranks: inside a stage, and from leader to leader.

Each link is a process group of its own, so each has the best backend that its cards share.
"""

import socket
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import FileStore, PrefixStore, Store, TCPStore, Work  # type: ignore[attr-defined]

from mixfleet.common.errors import MixfleetError
from mixfleet.common.threads import in_background
from mixfleet.executor.engines.native.messages import ARCHITECTURE, Assignment, StepMessage
from mixfleet.executor.model.decoder import Boundary
from mixfleet.executor.model.devices import DTYPES, claim, collective_library, synchronize

PATIENCE = timedelta(seconds=240)  # ranks start at different times, from disks of unlike speeds


def meet(url: str, card: str, cards: Sequence[str]) -> Store:
    """Open the store in which a replica's ranks find each other.

    Only bytes pass through it, and none is unpickled. `url` is file://PATH, or tcp://ADDRESS:PORT
    on the first card's host.
    """
    if url.startswith("file://"):
        return FileStore(url.removeprefix("file://"))
    place = urlsplit(url)
    assert place.hostname and place.port
    try:
        # Left to itself, the store would listen on every interface.
        serves = card == cards[0]
        listener = socket.create_server((place.hostname, place.port)).detach() if serves else None
        return TCPStore(
            place.hostname,
            place.port,
            is_master=serves,
            timeout=PATIENCE,
            wait_for_workers=False,
            master_listen_fd=listener,
        )
    except (OSError, RuntimeError) as error:
        raise MixfleetError(f"{card} cannot meet {cards[0]} at {place.netloc}: {error}") from error


def wait_for_all(store: Store, card: str, cards: Sequence[str]) -> None:
    store.set(f"came {card}", "")
    deadline = time.monotonic() + PATIENCE.total_seconds()
    while late := [other for other in cards if not store.check([f"came {other}"])]:
        if time.monotonic() > deadline:
            raise MixfleetError(
                f"{card} has waited {PATIENCE.total_seconds():.0f} s for {', '.join(late)}."
            )
        time.sleep(0.01)


LEADER = 0
LINK_DEADLINE_S = 60.0  # from when all of its ranks are there; NCCL alone can take ten seconds
MOST_TESTED_VALUES = 2**18  # in float32: enough for NCCL's bulk path, and quick on a slow link
_PATTERN = 251  # a prime, so that a block in the wrong place shows


class CommGroup:
    """A process group, as one of its ranks sees it.

    Tensors go in and come out on that rank's device.
    """

    def __init__(self, store: Store, cards: Sequence[str], assignment: Assignment) -> None:
        self.rank, self._size = cards.index(assignment.card), len(cards)
        self._device = torch.device(assignment.devices[assignment.card])
        # No more steps than this are in flight, so waiting for an earlier send costs nothing.
        self._most_sends = assignment.replica.limits.microbatches
        self._sends: deque[tuple[Work, Tensor]] = deque()
        self._expected: deque[tuple[Work, Tensor]] = deque()
        direct = _shared_library(store, assignment.card, cards, self._device) != "gloo"
        self._wire = self._device if direct else torch.device("cpu")
        self._aside = torch.Stream(self._device) if direct else None
        if self._size > 1:
            backend: Any = dist.ProcessGroupNCCL if direct else dist.ProcessGroupGloo
            self._group = backend(store, self.rank, self._size)

    def all_reduce(self, part: Tensor) -> Tensor:
        if self._size == 1:
            return part
        total = part.to(self._wire)
        self._group.allreduce(total).wait()
        return total.to(self._device)

    def broadcast(self, tensor: Tensor) -> Tensor:
        """The leader's tensor."""
        if self._size == 1:
            return tensor
        tensor = tensor.to(self._wire)
        self._group.broadcast(tensor, LEADER).wait()
        return tensor.to(self._device)

    def gather(self, columns: Tensor, widths: Sequence[int]) -> Tensor | None:
        """Every rank's columns side by side, on the leader alone."""
        if self.rank != LEADER:
            self.send(columns, LEADER)
            return None
        others = [
            self.receive((len(columns), widths[rank]), columns.dtype, rank)
            for rank in range(1, self._size)
        ]
        return torch.cat([columns, *others], 1) if others else columns

    def send(self, tensor: Tensor, rank: int) -> None:
        """Start sending a tensor, which must not be changed afterwards."""
        sends = self._sends
        if len(sends) == self._most_sends:
            sends[0][0].wait()
            sends.popleft()
        tensor = tensor.to(self._wire)
        sends.append((self._group.send([tensor], rank, 0), tensor))

    def expect(self, shape: Sequence[int], dtype: torch.dtype, rank: int) -> None:
        """Ask now for a later `receive`'s bytes: neither backend moves any before that.

        Another thread may call it, if it then does so before every `receive`.
        """
        # NCCL starts after all that is queued on the current stream, such as the step before.
        with self._aside or nullcontext():
            self._expected.append(self._post(shape, dtype, rank))

    def receive(self, shape: Sequence[int], dtype: torch.dtype, rank: int) -> Tensor:
        if not self._expected:
            work, tensor = self._post(shape, dtype, rank)
        else:
            work, tensor = self._expected.popleft()
            if self._aside:  # or the next `expect` could get its memory while a step reads it
                tensor.record_stream(torch.accelerator.current_stream(self._device))
        work.wait()
        return tensor.to(self._device)

    def works(self, values: int) -> bool:
        """Use the link in every way that a step does, with one value and with so many.

        NCCL connects each way on its first use, and sends large messages by other means. A network
        can also pass small packets and drop full ones.
        """
        return all([self._carries(1), self._carries(values)])

    def _carries(self, values: int) -> bool:
        sent = (torch.arange(values, device=self._device) % _PATTERN + 1).float()[:, None]
        if self.rank == LEADER:
            for rank in range(1, self._size):
                self.send(sent, rank)
        echo = sent if self.rank == LEADER else self.receive(sent.shape, sent.dtype, LEADER)
        gathered = self.gather(echo, [1] * self._size)
        total = self.all_reduce(self.broadcast(sent.clone()))
        synchronize(self._device)
        intact = gathered is None or bool(gathered.eq(sent).all())
        return intact and bool(total.eq(sent * self._size).all())

    def _post(self, shape: Sequence[int], dtype: torch.dtype, rank: int) -> tuple[Work, Tensor]:
        tensor = torch.empty(shape, dtype=dtype, device=self._wire)
        return self._group.recv([tensor], rank, 0), tensor


class RankGroups:
    """One rank's process groups: its stage's, and those with the stages before and after."""

    def __init__(self, assignment: Assignment, stage: int, doing: Callable[[str], None]) -> None:
        replica, card = assignment.replica, assignment.card
        model = ARCHITECTURE.validate_json(assignment.model.architecture_json)
        self._dtype_before = DTYPES[replica.stages[stage - 1].dtype]
        self._width = Boundary.before(model, replica.stages[stage].layers[0]).width(
            self._dtype_before
        )
        tested_values = min(replica.limits.max_batch_tokens * model.hidden, MOST_TESTED_VALUES)
        doing("waiting for the other ranks")
        # The first rank's is also the server, which must last as long as any link.
        self._store = meet(assignment.rendezvous, card, [rank.id for rank in replica.ranks])

        def connect(members: Sequence[str]) -> CommGroup:
            names = ", ".join(members)
            doing(f"testing the link between {names}")
            store = PrefixStore(names, self._store)
            wait_for_all(store, card, members)  # some may be busy with an earlier link
            return _tested(store, members, assignment, tested_values)

        # Every rank connects in pipeline order, so none waits for one that waits for it.
        leaders = [each.cards[LEADER].id for each in replica.stages]
        leads = card == leaders[stage]
        self.previous = connect(leaders[stage - 1 : stage + 1]) if leads and stage else None
        self.stage = connect([rank.id for rank in replica.stages[stage].cards])
        self.next = connect(leaders[stage : stage + 2]) if card in leaders[:-1] else None

    def expect(self, step: StepMessage) -> None:
        """Post the receive for a step's input, so that it can cross while an earlier step runs.

        It cannot be posted before the step has come, as an idle receive expires.
        """
        if self.previous:
            rows = sum(len(chunk.tokens) for chunk in step.chunks)
            self.previous.expect((rows, self._width), self._dtype_before, rank=0)


def _shared_library(store: Store, card: str, cards: Sequence[str], device: torch.device) -> str:
    """The collective library that all these cards have, or else gloo, which goes by the host."""
    own = collective_library(device)
    store.set(f"library {card}", own)
    return own if all(store.get(f"library {each}").decode() == own for each in cards) else "gloo"


def _tested(store: Store, members: Sequence[str], assignment: Assignment, values: int) -> CommGroup:
    """Connect and test a group, on a thread that can be left behind if the link hangs."""

    def connect() -> CommGroup | None:
        claim(assignment.devices[assignment.card])
        link = CommGroup(store, members, assignment)
        return link if link.works(values) else None

    try:
        if link := in_background(connect).result(LINK_DEADLINE_S):
            return link
        trouble = "corrupts what it carries"
    except TimeoutError:
        trouble = f"has carried nothing in {LINK_DEADLINE_S:.0f} s"
    except RuntimeError as error:
        trouble = f"does not work: {' '.join(str(error).split()).rstrip('.')}"
    raise MixfleetError(f"The link between {', '.join(members)} {trouble}.")
