"""A real Ray: a head and one more node, with a CPU each."""

import contextlib
import itertools
import json
import sys
import tempfile
import urllib.request
from pathlib import Path

import pytest

from tests.support.runs import wait_for
from tests.support.servers import FlakyProxy, daemon, free_port, kill_tree, require_isolation

TOKEN = "for-the-tests"
# Find a dead node in two seconds, and keep no idle workers or metrics.
TUNING = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 3,
    "enable_metrics_collection": False,
    "enable_worker_prestart": False,
}


class RayCluster:
    launcher = "ray"
    refused = (["runtime_env.py_modules=nowhere"], "Ray refused the request: .*py_modules")
    unschedulable = (["resources.gpus=1"], "needs 2 x .*'GPU': 0")

    def __init__(self, folder, stack):
        self._folder, self._stack = folder, stack
        self._port, self._store_port = free_port(), free_port()
        self._proxy = FlakyProxy(self._port)
        self._addresses = (f"127.0.0.{number}" for number in itertools.count(2))
        self.settings = [f"python={sys.executable}", f"address=http://127.0.0.1:{self._proxy.port}"]

    def start(self):
        # Under pytest's folder the paths of Ray's sockets would be too long.
        sockets = self._stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        self._noted_address = Path(sockets, "session_latest/node_ip_address.json")
        self._start_node(
            "--head",
            f"--port={self._store_port}",
            f"--dashboard-port={self._port}",
            f"--temp-dir={sockets}",
            f"--system-config={json.dumps(TUNING)}",
        )
        wait_for(lambda: self._get("api/jobs/") == [])
        self._add_node()

    def _add_node(self):
        """An older Ray notes the newest node's address for the machine. Jobs would depend on it."""
        note = self._noted_address
        heads = note.exists() and note.read_text()
        self._second = self._start_node(f"--address=127.0.0.2:{self._store_port}")
        if heads:
            wait_for(lambda: note.read_text() not in (heads, ""))
            note.write_text(heads)

    def _start_node(self, *flags):
        address = next(self._addresses)
        command = [
            Path(sys.executable).with_name("ray"),
            "start",
            "--block",
            "--disable-usage-stats",
        ]
        command += [
            f"--node-ip-address={address}",
            "--num-cpus=1",
            "--object-store-memory=80000000",
        ]
        command += [f"--dashboard-agent-listen-port={free_port()}", *flags]
        command += ["--min-worker-port=0", "--max-worker-port=0"]
        return self._stack.enter_context(daemon(command, self._folder / f"{address}.log"))

    def _get(self, path):
        headers = {"Authorization": f"Bearer {TOKEN}"}
        request = urllib.request.Request(f"http://127.0.0.1:{self._port}/{path}", headers=headers)
        with contextlib.suppress(OSError), urllib.request.urlopen(request) as answer:
            return json.load(answer)

    def jobs(self, *, live=False):
        jobs = [job for job in self._get("api/jobs/") if job["submission_id"]]
        return [
            j["submission_id"] for j in jobs if not live or j["status"] in ("PENDING", "RUNNING")
        ]

    def replace_node(self, agents):
        kill_tree(self._second.pid)
        self._add_node()

    @contextlib.contextmanager
    def without_a_node(self):
        kill_tree(self._second.pid)
        yield
        self._add_node()

    def fail_next_requests(self):
        self._proxy.failures = 2


@contextlib.contextmanager
def ray_cluster(folder, python):
    """Its nodes have Ray, and so not the base install's `python`."""
    require_isolation()
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", TOKEN)
        cluster = RayCluster(folder, stack)
        cluster.start()
        yield cluster
