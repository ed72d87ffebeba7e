"""Who sends what in a hand-off, and how the bytes travel."""

import random
import socket
from collections import Counter
from contextlib import closing
from itertools import pairwise, product
from queue import SimpleQueue

import pytest
from deployments import PATIENCE_S, plan_for

from mixfleet.executor.engines.native.kv_transfer.routes import transfers
from mixfleet.executor.engines.native.kv_transfer.transport import TcpTransport
from mixfleet.executor.launch.auth_socket import NONCE_BYTES

HOST = "127.0.0.1"


def cells(layers, kv_heads):
    return list(product(range(*layers), range(*kv_heads)))


def test_every_target_rank_gets_its_rectangle_once_from_ranks_that_hold_it(tiny):
    generator, (model, _) = random.Random(0), tiny()

    def layout():
        cuts = [0, *sorted(generator.sample([1, 2, 3], generator.randint(0, 3))), 4]
        return [(end - start, [1] * generator.randint(1, 6)) for start, end in pairwise(cuts)]

    for _ in range(40):
        source, target = plan_for(model, layout(), layout()).replicas
        held = {
            rank.id: cells(stage.layers, rank.kv_heads)
            for stage in source.stages + target.stages
            for rank in stage.cards
        }
        sent = Counter()
        for transfer in transfers(model.architecture, source, target):
            part = cells(transfer.layers, transfer.kv_heads)
            assert part and set(part) <= set(held[transfer.source])
            sent.update((transfer.target, cell) for cell in part)
        assert sent == Counter((rank.id, cell) for rank in target.ranks for cell in held[rank.id])


def test_ranks_that_replicate_a_head_share_the_sending_in_the_narrower_format(tiny):
    plan = plan_for(tiny()[0], [(4, [1] * 4, "bf16")], [(4, [1], "fp32", {"kv": "int8"})])
    routes = transfers(plan.model.architecture, *plan.replicas)
    assert [(t.source, t.layers, t.kv_heads, t.format) for t in routes] == [
        ("box/0", (0, 2), (0, 1), "int8"),
        ("box/1", (2, 4), (0, 1), "int8"),
        ("box/2", (0, 2), (1, 2), "int8"),
        ("box/3", (2, 4), (1, 2), "int8"),
    ]


@pytest.fixture
def endpoint():
    """Gives a transport, and the queue of what it receives."""
    transports = []

    def open_one(secret=b"ours"):
        parcels = SimpleQueue()
        transports.append(TcpTransport(HOST, secret, lambda *parcel: parcels.put(parcel)))
        return transports[-1], parcels

    yield open_one
    for transport in transports:
        transport.close()


def test_parcels_arrive_whole_and_in_order(endpoint):
    (sender, _), (receiver, parcels) = endpoint(), endpoint()
    sent = [(b"%d" % size, random.Random(0).randbytes(size)) for size in (1, 5_000_000, 0, 70)]
    for label, payload in sent:
        sender.send(receiver.address, label, memoryview(payload))
    assert [parcels.get(timeout=PATIENCE_S) for _ in sent] == sent


def test_a_peer_from_another_run_is_refused(endpoint):
    (stranger, _), (friend, _), (receiver, parcels) = endpoint(b"theirs"), endpoint(), endpoint()
    with pytest.raises(PermissionError, match="secret"):
        stranger.send(receiver.address, b"", memoryview(b"stranger"))
    with closing(socket.create_connection(receiver.address, PATIENCE_S)) as client:
        client.sendall(bytes(2 * NONCE_BYTES))  # a nonce and a wrong answer
        while client.recv(1024):  # until the receiver hangs up
            pass
    with closing(socket.create_connection(receiver.address)):  # a silent one holds up nobody
        friend.send(receiver.address, b"", memoryview(b"friend"))
        assert parcels.get(timeout=PATIENCE_S) == (b"", b"friend")


def test_a_broken_connection_is_reported_and_made_again(endpoint):
    (sender, _), (receiver, parcels) = endpoint(), endpoint()
    sender.send(receiver.address, b"", memoryview(b"first"))
    parcels.get(timeout=PATIENCE_S)
    sender._outgoing[receiver.address].shutdown(socket.SHUT_RDWR)
    with pytest.raises(BrokenPipeError):
        sender.send(receiver.address, b"", memoryview(b"second"))
    sender.send(receiver.address, b"", memoryview(b"third"))
    assert parcels.get(timeout=PATIENCE_S) == (b"", b"third")
