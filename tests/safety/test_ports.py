"""Strangers at our ports, listeners on the wire, and workers that need no port at all."""

import contextlib
import http.server
import select
import socket
import threading

import numpy as np
import pytest

from tests.safety.scripts import Script
from tests.training.hosts import on_threads
from tfx_convoy.agent.node import free_ports
from tfx_convoy.system import tls
from tfx_convoy.training.collectives import sockets

SECRET = b"the secret of this launch"


@pytest.fixture
def gate():
    listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
    with contextlib.closing(tls.Acceptor(listener, SECRET)) as made:
        made.call = lambda: socket.create_connection(listener.getsockname(), 5)
        yield made


def is_hung_up(connection):
    with contextlib.suppress(ConnectionError):
        while connection.recv(1000):
            pass
    return True


@pytest.mark.parametrize("start", [b"{", b"\x16\x03\x01\x40\x00\x01\x01\xff\x00"])
def test_a_stranger_is_heard_for_a_few_kilobytes(gate, start):
    """The second begins as a very long greeting of TLS."""
    with gate.call() as stranger:
        with contextlib.suppress(ConnectionError):
            stranger.sendall(start + bytes(5000))
        assert is_hung_up(stranger)
    assert gate.admitted.empty()


def test_idle_strangers_hold_up_no_peer(gate, monkeypatch):
    monkeypatch.setattr(tls, "_MOST_STRANGERS", 20)
    monkeypatch.setattr(tls, "_HANDSHAKE_SECONDS", 3600)
    with contextlib.ExitStack() as stack:
        for _ in range(50):
            stack.enter_context(gate.call()).sendall(b"\x16")
        with tls.secured(gate.call(), SECRET) as peer, gate.admitted.get(timeout=5) as ours:
            peer.sendall(b"hello")
            assert ours.recv(5) == b"hello"


def test_neither_end_goes_on_with_one_that_lacks_the_secret(gate):
    with pytest.raises(OSError, match="CERTIFICATE_VERIFY_FAILED"):
        tls.secured(gate.call(), b"that of an earlier launch")
    trusting = tls._context(b"another", is_server=False)
    trusting.verify_mode = tls.ssl.CERT_NONE
    with trusting.wrap_socket(gate.call()) as impostor, pytest.raises(OSError, match="ALERT"):
        impostor.recv(1)
    assert gate.admitted.empty()


def test_between_machines_neither_the_secret_nor_a_gradient_is_on_the_wire():
    (first, second, tapped), heard = free_ports(3), bytearray()
    gradient = np.random.default_rng(0).normal(size=300_000).astype("f")

    def tap():
        with listener.accept()[0] as near, sockets.reach(f"127.0.0.1:{first}") as far:
            while data := (source := select.select([near, far], [], [])[0][0]).recv(1 << 16):
                heard.extend(data)
                (far if source is near else near).sendall(data)

    def join(rank):
        addresses = [f"127.0.0.1:{tapped if rank else first}", f"127.0.0.2:{second}"]
        return sockets.Sockets(sockets.connect_all(addresses, rank, SECRET)).all_reduce(gradient)

    with socket.create_server(("127.0.0.1", tapped)) as listener:
        threading.Thread(target=tap, daemon=True).start()
        for total in on_threads(join, range(2)):
            np.testing.assert_array_equal(total, 2 * gradient)
    assert len(heard) > 2 * gradient.nbytes
    assert not any(
        part in heard for part in (SECRET, gradient[:4].tobytes(), gradient[-4:].tobytes())
    )


@pytest.mark.parametrize(
    "flags", [{}, pytest.param({"no_shared_memory": True}, marks=pytest.mark.soak)]
)
def test_a_script_on_local_workers_can_download(tmp_path, flags):
    (tmp_path / "rows.txt").write_text("1 2 3")

    def handler(*arguments):
        return http.server.SimpleHTTPRequestHandler(*arguments, directory=tmp_path)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        text = f"""
            url = "http://127.0.0.1:{server.server_port}/rows.txt"
            own = dict(cache_dir=".", cache_subdir=str(os.getpid()))
            save(np.loadtxt(keras.utils.get_file(origin=url, **own)))
        """
        run = Script(tmp_path, text, **flags)
        assert "ports are open" not in run.train()
        server.shutdown()
    assert run.result().tolist() == [1, 2, 3]
