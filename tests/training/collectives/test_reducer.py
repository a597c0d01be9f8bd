import contextlib
import socket

import ml_dtypes
import numpy as np
import pytest

from tests.training import hosts
from tests.training.hosts import on_threads
from tfx_convoy.agent.node import free_ports
from tfx_convoy.training.collectives import sockets
from tfx_convoy.training.collectives.reducer import broadcast_bytes

CARRIERS = [hosts.in_memory, hosts.over_sockets]
SHAPES = [(), (3,), (2, 5), (20_000,), (700_001,)]  # the last takes several chunks


@pytest.mark.parametrize("carrier", CARRIERS)
@pytest.mark.parametrize("shape", [(), (0,), (3, 1)])
@pytest.mark.parametrize("dtype", [bool, np.float16, np.float64, np.int8])
def test_gather_and_broadcast_are_exact(tmp_path, carrier, shape, dtype):
    given = [np.full(shape, value).astype(dtype) for value in (-0.0, 1 / 3, -7)]

    def work(member):
        own, text = given[member.rank], b"abc"[member.rank :]
        return member.all_gather(own), member.broadcast(own), broadcast_bytes(member, text)

    for gathered, sent, text in on_threads(work, carrier(tmp_path, 3)):
        for actual, expected in ((gathered, np.stack(given)), (sent, given[0])):
            np.testing.assert_array_equal(actual, expected, strict=True)
            assert actual.tobytes() == expected.tobytes()
        assert text == b"abc"


@pytest.mark.parametrize("carrier", CARRIERS)
@pytest.mark.parametrize(("workers", "dtype"), [(2, np.float32), (3, np.float64), (5, np.float32)])
def test_every_worker_gets_the_sum_in_the_order_of_the_ranks(tmp_path, carrier, workers, dtype):
    random = np.random.default_rng(0)
    parts = [random.normal(size=(workers, *shape)).astype(dtype) for shape in SHAPES] * 5

    def work(member):
        own = [np.asarray(part[member.rank]) for part in parts]
        joined = [
            member.all_gather_rows(member.reduce_scatter(x), len(x)) if x.ndim else None
            for x in own
        ]
        return zip(map(member.all_reduce, own), joined, strict=True)

    for totals in on_threads(lambda member: [*work(member)], carrier(tmp_path, workers)):
        for (total, joined), part in zip(totals, parts, strict=True):
            np.testing.assert_array_equal(total, sum(part[1:], part[0]), strict=True)
            assert joined is None or joined.tobytes() == total.tobytes()


@pytest.mark.parametrize("carrier", CARRIERS)
def test_halves_are_rounded_once(tmp_path, carrier):
    given = np.array([256, 1, 1], ml_dtypes.bfloat16)  # 257 would round to 256
    totals = on_threads(
        lambda member: member.all_reduce(given[[member.rank]]), carrier(tmp_path, 3)
    )
    assert [(float(total[0]), total.dtype) for total in totals] == [(258, given.dtype)] * 3


@pytest.mark.parametrize("length", [5, 300_001])
def test_a_node_sums_first_and_so_sends_each_number_once(tmp_path, length, monkeypatch):
    parts, sent = np.random.default_rng(0).normal(size=(6, length)).astype("f"), []
    members, send = hosts.in_nodes_of_two(tmp_path, 6), socket.socket.send
    monkeypatch.setattr(socket.socket, "send", lambda *a: sent.append(count := send(*a)) or count)
    for total in on_threads(lambda member: member.all_reduce(parts[member.rank]), members):
        np.testing.assert_array_equal(total, sum(parts[0::2] + parts[1::2]))
    assert length < 100 or sum(sent) == 2 * (3 - 1) * parts[0].nbytes  # a ring of the three nodes


def test_a_stranger_is_turned_away_and_the_port_closes():
    addresses = [f"127.0.0.1:{port}" for port in free_ports(2)]

    def join(rank):
        if rank:
            with sockets.reach(addresses[0]) as stranger:
                stranger.sendall(b"public" + (1).to_bytes(4))
                with contextlib.suppress(ConnectionResetError):
                    assert len(stranger.makefile("rb").read()) < 10  # at most an alert of TLS
        return sockets.Sockets(sockets.connect_all(addresses, rank, b"secret")).all_reduce(
            np.ones(1)
        )

    assert on_threads(join, range(2)) == [2, 2]
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", addresses[0].partition(":")[2]))


def test_a_peer_that_has_gone_is_no_hang():
    ours, theirs = hosts.connections(2)
    theirs[0].close()
    with pytest.raises(sockets.PeerLostError):
        sockets.Sockets(ours).all_reduce(np.ones(3))
