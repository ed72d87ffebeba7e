"""Simulated KV transfers, from prefill replicas to decode replicas."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from mixfleet.planner.engines.kv_layout import TransferSize
from mixfleet.planner.simulator.events import Clock, RequestRecord, Wire
from mixfleet.planner.simulator.replica import TOKEN, SimulatedReplica, SimulatedRequest
from mixfleet.planner.simulator.sampling import FleetSample
from mixfleet.planner.topology import NetworkChannel


class _Leg(NamedTuple):
    """The layers that one source stage and one target stage have in common."""

    wires: list[Wire]
    latency_s: float
    size: TransferSize


@dataclass(slots=True, eq=False)
class _Transfer:
    source: SimulatedReplica
    target: SimulatedReplica
    sent: SimulatedRequest
    received: SimulatedRequest | None  # None if the real target is not simulated
    next_token: int | None  # the first still to send, once the target has pages
    ready_tokens: int = 0
    arrival_s: float = 0.0


class SimulatedKvTransfers:
    """Moves KV caches from prefill replicas to decode replicas.

    KV leaves when its step has finished and the target has reserved pages.
    """

    def __init__(
        self,
        sample: FleetSample,
        clock: Clock,
        wires: Mapping[NetworkChannel, Wire],
        on_gone: Callable[[RequestRecord], None],
        *,
        sampled: bool,
    ) -> None:
        self._sample, self._clock, self._wires = sample, clock, wires
        self._on_gone, self._sampled = on_gone, sampled
        self._transfers: dict[RequestRecord, _Transfer] = {}
        self._legs: dict[tuple[SimulatedReplica, SimulatedReplica, bool], list[_Leg]] = {}

    def begin(
        self, source: SimulatedReplica, sent: SimulatedRequest, target: SimulatedReplica
    ) -> None:
        record, received = sent.record, None
        if record.decoder:
            prompt = sent.tokens[: sent.prompt_tokens]
            received = SimulatedRequest(record, prompt, record.output_tokens, sent.salt)
            received.page_hashes = sent.page_hashes.copy()
            target.scheduler.expect(received)
            target.wake()
        self._transfers[record] = _Transfer(source, target, sent, received, None if received else 0)

    def reserved(self, received: SimulatedRequest) -> None:
        transfer = self._transfers[received.record]
        transfer.next_token = received.cached_tokens
        self._stream(transfer)

    def computed(self, sent: SimulatedRequest, tokens: int) -> None:
        if transfer := self._transfers.get(sent.record):
            transfer.ready_tokens = tokens
            self._stream(transfer)

    def _stream(self, transfer: _Transfer) -> None:
        """Send what is ready, and after the prompt's last token schedule the arrival."""
        if transfer.next_token is None or transfer.ready_tokens <= transfer.next_token:
            return
        now_s, tokens = self._clock.now_s, transfer.ready_tokens - transfer.next_token
        transfer.next_token = transfer.ready_tokens
        last = transfer.ready_tokens == transfer.sent.prompt_tokens
        for leg in self._legs_of(transfer):
            wire_bytes = tokens * leg.size.token_bytes
            if last:
                wire_bytes += leg.size.final_bytes(transfer.sent.prompt_tokens)
            sent_s = max(wire.send_kv(now_s, wire_bytes) for wire in leg.wires)
            transfer.arrival_s = max(transfer.arrival_s, sent_s + leg.latency_s)
        if last:
            self._clock.at(transfer.arrival_s, self._arrive, transfer)

    def _arrive(self, transfer: _Transfer) -> None:
        del self._transfers[transfer.sent.record]
        transfer.source.scheduler.abort(transfer.sent.id)
        transfer.source.wake()
        if transfer.received:
            scheduler = transfer.target.scheduler
            scheduler.resume(transfer.received.id, () if scheduler.rule.pulls_kv else TOKEN)
            transfer.target.wake()
        else:
            self._on_gone(transfer.sent.record)

    def _legs_of(self, transfer: _Transfer) -> list[_Leg]:
        source, target, stays = key = transfer.source, transfer.target, bool(transfer.received)
        if key not in self._legs:
            self._legs[key] = [
                _Leg(
                    [self._wires[channel] for channel in route.channels[: None if stays else -1]]
                    or [Wire(route.bandwidth_bytes_s)],
                    route.latency_s,
                    size,
                )
                for route, size in self._sample.kv_paths(
                    source.replica, target.replica, apart=self._sampled
                )
            ]
        return self._legs[key]
