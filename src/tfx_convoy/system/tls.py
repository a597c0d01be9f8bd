"""Connections on which both ends prove that they know a secret, and which are then encrypted.

Each end derives the same key pair and certificate from the secret, and trusts no other. So a plain
TLS 1.3 handshake is the proof, and the secret itself never travels.

Python 3.11 has no pre-shared keys, which would be the plainer way.
"""

import contextlib
import datetime
import functools
import hmac
import os
import queue
import select
import socket
import ssl
import struct
import threading
import time

from tfx_convoy.system import linux

_WELCOME = b"\1"
_HANDSHAKE_SECONDS = 10.0
_MOST_STRANGERS = 300
_MOST_BYTES = 4 << 10  # A stranger may send so many. A handshake takes half as many.
_BYTES_RECEIVED = struct.Struct("128xQ")  # It is a field of Linux's tcp_info.


@functools.cache
def _identity(secret: bytes) -> bytes:
    from cryptography import x509
    from cryptography.hazmat.primitives import serialization as formats
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    key = Ed25519PrivateKey.from_private_bytes(hmac.digest(secret, b"tfx-convoy", "sha256"))
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "tfx-convoy")])
    # It is valid whatever the clocks say.
    always = datetime.datetime(1970, 1, 2), datetime.datetime(9999, 1, 1)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *always).sign(key, None)
    pem = formats.Encoding.PEM
    private = key.private_bytes(pem, formats.PrivateFormat.PKCS8, formats.NoEncryption())
    return private + certificate.public_bytes(pem)


def _context(secret: bytes, *, is_server: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    if is_server:
        context.num_tickets = 0
    # OpenSSL takes a key only from a file, and this one is on no disk.
    with open(linux.memory_file("tfx-convoy-key"), "wb", buffering=0) as file:
        file.write(_identity(secret))
        context.load_cert_chain(path := f"/proc/self/fd/{file.fileno()}")
        context.load_verify_locations(path)
    return context


def secured(connection: socket.socket, secret: bytes) -> ssl.SSLSocket:
    """Take a new connection through a `Acceptor`. Raises OSError unless both know the secret."""
    secure = _context(secret, is_server=False).wrap_socket(connection)
    try:
        if secure.recv(1) != _WELCOME:
            raise ConnectionRefusedError(0, "it has not admitted us")
    except OSError:
        secure.close()
        raise
    return secure


class Acceptor:
    """Admits to a listening socket those who know the secret. No caller can hold up another."""

    def __init__(self, listener: socket.socket, secret: bytes) -> None:
        self.admitted: queue.SimpleQueue[ssl.SSLSocket] = queue.SimpleQueue()
        self._listener = listener
        self._context = _context(secret, is_server=True)
        self._strangers: dict[int, tuple[ssl.SSLSocket, float]] = {}
        """They are listed by descriptor, oldest first, each with its deadline."""
        self._poller = select.poll()
        self._bell = os.eventfd(0)
        listener.setblocking(False)
        for each in (listener.fileno(), self._bell):
            self._poller.register(each, select.POLLIN)
        self._thread = threading.Thread(target=self._serve, name="convoy gate", daemon=True)
        self._thread.start()

    def close(self) -> None:
        os.eventfd_write(self._bell, 1)
        self._thread.join()
        os.close(self._bell)
        self._listener.close()
        for descriptor in list(self._strangers):
            self._forget(descriptor).close()
        while not self.admitted.empty():
            self.admitted.get().close()

    def _serve(self) -> None:
        while self._bell not in (ready := dict(self._poller.poll(1000))):
            for descriptor in ready.keys() & self._strangers.keys():
                self._go_on_with(descriptor)
            if self._listener.fileno() in ready:
                self._accept()
            # The oldest make room, since a peer of ours is through in milliseconds.
            for descriptor, (_, deadline) in list(self._strangers.items()):
                if len(self._strangers) <= _MOST_STRANGERS and time.monotonic() < deadline:
                    break
                self._forget(descriptor).close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError), self._listener.accept()[0] as plain:
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            plain.setblocking(False)
            stranger = self._context.wrap_socket(plain, True, do_handshake_on_connect=False)
            self._strangers[stranger.fileno()] = stranger, time.monotonic() + _HANDSHAKE_SECONDS
            self._poller.register(stranger, select.POLLIN)

    def _go_on_with(self, descriptor: int) -> None:
        stranger, _ = self._strangers[descriptor]
        try:
            if _bytes_received(stranger) > _MOST_BYTES:
                raise ConnectionError
            stranger.do_handshake()
            stranger.send(_WELCOME)
        except ssl.SSLWantReadError:
            return
        except OSError:
            self._forget(descriptor).close()
        else:
            stranger.setblocking(True)
            self.admitted.put(self._forget(descriptor))

    def _forget(self, descriptor: int) -> ssl.SSLSocket:
        self._poller.unregister(descriptor)
        return self._strangers.pop(descriptor)[0]


def _bytes_received(connection: socket.socket) -> int:
    facts = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size)
    return int(_BYTES_RECEIVED.unpack(facts.ljust(_BYTES_RECEIVED.size, b"\0"))[0])
