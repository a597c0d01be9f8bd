"""Starts the process that talks to MLflow, so that nothing there can hold up training.

It reads the run directory, as `status` does, so no worker needs MLflow or a network.
"""

import importlib.util
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable

from pydantic import Field

from tfx_convoy.documents import Document
from tfx_convoy.run import rundir
from tfx_convoy.storage import Store

_URI = "MLFLOW_TRACKING_URI"
TIMEOUT, UPLOAD_SECONDS = "MLFLOW_HTTP_REQUEST_TIMEOUT", 600
_DEFAULTS = {
    TIMEOUT: "10",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # The next round sends what this one could not.
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


class Link(Document):
    """It leads from a run directory to its MLflow run, and knows how much has been sent."""

    token: str
    run_id: str | None = None
    sent_bytes: dict[str, int] = Field(default_factory=dict)
    """They are counted for each event log."""
    sent_result: str | None = None


def run_id_of(run_dir: str) -> str | None:
    link = Store(run_dir).read_document(rundir.TRACKING, Link, replaceable=True)
    return link.run_id if link else None


class Tracker:
    """Does nothing unless the environment names a server."""

    def __init__(self, run_dir: str, say: Callable[[str], None]) -> None:
        self._run_dir = run_dir
        self._say = say
        self._is_due = bool(os.environ.get(_URI))
        self._running: tuple[subprocess.Popen[str], threading.Thread] | None = None

    def start(self, *arguments: str) -> None:
        if not self._is_due:
            return
        self._is_due = False
        if not importlib.util.find_spec("mlflow"):
            self._say(f"{_URI} is set, but nothing is logged; install tfx-convoy[mlflow].")
            return
        command = [sys.executable, "-P", "-m", "tfx_convoy.tracking.mlflow_run", str(os.getpid())]
        process = subprocess.Popen(
            [*command, self._run_dir, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env=_DEFAULTS | dict(os.environ),
            start_new_session=True,  # It has the last word after a Ctrl-C.
        )
        relay = threading.Thread(target=self._relay, args=[process], daemon=True)
        relay.start()
        self._running = process, relay

    def _relay(self, process: subprocess.Popen[str]) -> None:
        assert process.stdout
        with process.stdout as lines:
            for line in lines:
                self._say(line.rstrip())

    def close(self) -> None:
        """Return once the rest has been sent, or could not be."""
        if not self._running:
            return
        process, relay = self._running
        assert process.stdin
        process.stdin.close()
        relay.join(UPLOAD_SECONDS)
        if relay.is_alive():
            self._say(f"MLflow has not taken the whole run in {UPLOAD_SECONDS} s.")
        process.kill()
        process.wait()


def tag_run(run_id: str, tags: dict[str, str], say: Callable[[str], None]) -> None:
    """Note what is decided about a model after its run directory is gone."""
    tracker = Tracker("", say)
    tracker.start(run_id, json.dumps(tags))
    tracker.close()
