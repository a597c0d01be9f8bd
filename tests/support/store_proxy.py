"""Stands in front of an object store: notes each request, and can delay it or answer it itself."""

import http.client
import http.server
import threading
import time
from typing import NamedTuple
from urllib.parse import unquote


class Request(NamedTuple):
    method: str
    path: str
    size: int


class Answer(NamedTuple):
    status: int
    body: bytes = b""
    headers: tuple = ()


def s3_error(status, code):
    return Answer(status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode())


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(length := int(self.headers.get("Content-Length", 0)))
        if len(body) < length:  # The client was killed, and the store would wait for the rest.
            return
        request = Request(self.command, unquote(self.path), len(body))
        self.server.requests.append(request)
        time.sleep(self.server.latency)
        answer = self.server.intercept(request, lambda: self._forward(body))
        headers = {name.title(): value for name, value in answer.headers}
        headers.pop("Transfer-Encoding", None)
        headers.pop("Connection", None)
        headers.setdefault("Content-Length", len(answer.body))
        self.send_response_only(answer.status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(answer.body if self.command != "HEAD" else b"")

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = do_PATCH = relay  # noqa: N815

    def _forward(self, body):
        store = http.client.HTTPConnection("127.0.0.1", self.server.store_port)
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        with self.server.room:
            store.request(self.command, self.path, body, headers)
            with store.getresponse() as response:
                return Answer(response.status, response.read(), tuple(response.getheaders()))


class StoreProxy(http.server.ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, store_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.store_port = store_port
        # The GCS emulator drops a sixth connection, which is then made seconds later.
        self.room = threading.Semaphore(4)
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self):
        self.requests, self.latency = [], 0
        self.intercept = lambda request, forward: forward()

    def handle_error(self, request, client_address):
        """Tests kill clients."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
