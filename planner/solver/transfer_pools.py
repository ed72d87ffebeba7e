"""Which prefill replicas may feed which decode replicas.

An engine may refuse to move KV between two replicas, as vLLM does when their attention back ends
differ. So split replicas are put in pools, within which every pair is accepted, and the master
problem balances prefill and decode in each pool by itself. The native engine has a single pool.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from mixfleet.hardware_profiles.fleet import CardType, Role
from mixfleet.planner.engines.capabilities import EngineCapabilities, TransferEnd
from mixfleet.planner.models.architecture import Architecture
from mixfleet.planner.models.formats import FormatChoice, stage_formats


@dataclass(frozen=True)
class _Pool:
    """One of each kind of sender and receiver in a pool. A newcomer must suit all the others."""

    senders: Sequence[TransferEnd]
    receivers: Sequence[TransferEnd]
    size: int  # the kinds of stage that may join it


class TransferPools:
    """The pools that a fleet's cards can form, numbered from 0."""

    def __init__(
        self,
        engine: EngineCapabilities,
        model: Architecture,
        cards: Collection[CardType],
        most_tp: int,
        choices: Collection[FormatChoice],
    ) -> None:
        self._engine, self._model = engine, model
        self._open: dict[tuple[Role, TransferEnd], tuple[int, ...]] = {}
        ends = list(dict.fromkeys(self._ends(cards, most_tp, choices)))
        senders_of = {r: frozenset(s for s in ends if not self.refusal(s, r)) for r in ends}
        receivers_of = {s: frozenset(r for r in ends if s in senders_of[r]) for s in ends}
        self._pools = []
        for accepted in filter(None, dict.fromkeys(senders_of.values())):
            senders = {receivers_of[end]: end for end in ends if end in accepted}
            receivers = [end for end in ends if accepted <= senders_of[end]]
            unlike = {senders_of[end]: end for end in receivers}
            size = len(accepted) + len(receivers)
            self._pools.append(_Pool(list(senders.values()), list(unlike.values()), size))
        self.first_refusal = next(
            filter(None, (self.refusal(*p) for p in product(ends, ends))), None
        )

    def _ends(
        self, cards: Collection[CardType], most_tp: int, choices: Collection[FormatChoice]
    ) -> Iterator[TransferEnd]:
        """The replicas of one stage and one kind of card. Measured speeds make no difference."""
        engine, model = self._engine, self._model
        kinds = {(card.name, card.platform, card.compute_capability or 0): card for card in cards}
        degrees = [tp for tp in range(1, most_tp + 1) if not engine.tp_refusal(model, tp)]
        for (_, card), choice in product(sorted(kinds.items()), choices):
            formats = stage_formats(choice, model.dtype, [card])
            if formats and not engine.formats_refusal(model, formats, card):
                yield from (TransferEnd(formats, tp, 1, frozenset([card])) for tp in degrees)

    def __len__(self) -> int:
        return len(self._pools)

    def refusal(self, sender: TransferEnd, receiver: TransferEnd) -> str | None:
        return self._engine.kv_transfer_refusal(self._model, sender, receiver)

    def open_to(self, role: Role, end: TransferEnd) -> tuple[int, ...]:
        """The pools that a prefill or a decode replica may join."""
        if (role, end) not in self._open:
            suited = (i for i, pool in enumerate(self._pools) if self._suits(pool, role, end))
            self._open[role, end] = tuple(suited)
        return self._open[role, end]

    def _suits(self, pool: _Pool, role: Role, end: TransferEnd) -> bool:
        if role == "prefill":
            return not any(self.refusal(end, receiver) for receiver in pool.receivers)
        return not any(self.refusal(sender, end) for sender in pool.senders)

    def for_pins(self, pins: Iterable[tuple[Role, TransferEnd]]) -> list[int | None]:
        """A pool for each pinned replica: the one that suits most pins, and then most cards."""
        options = [self.open_to(*pin) for pin in pins]

        def merit(pool: int) -> tuple[int, int]:
            return sum(pool in each for each in options), self._pools[pool].size

        return [max(each, key=merit, default=None) for each in options]
