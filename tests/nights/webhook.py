import contextlib
import http.server
import json

from tests.support.servers import repeating


@contextlib.contextmanager
def webhook(failures=0):
    """Yields its address, and the bodies that it has taken. It refuses the first few."""
    received, refusals = [], [500] * failures

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            received.extend([] if refusals else [body])
            self.send_response_only(refusals.pop() if refusals else 200)
            self.end_headers()

    with (
        http.server.HTTPServer(("127.0.0.1", 0), Handler) as server,
        repeating(server.handle_request),
    ):
        server.timeout = 0.1
        yield f"http://127.0.0.1:{server.server_port}/hook", received
