"""Drives the real CLI in real processes."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil

from tests.support import forks
from tfx_convoy.cli.main import app
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.run.status import newest_status

CHECKOUT = Path(__file__).parents[2]
MODELS = Path(__file__).with_name("models")
CLI = [sys.executable, "-m", "tfx_convoy.cli"]
STEPS = 200
STOPPED = 75


def flags(**options):
    words = []
    for name, value in options.items():
        for item in value if isinstance(value, list) else [value]:
            flag = f"--{name.replace('_', '-')}"
            words += [] if item is None else [flag] if item is True else [flag, str(item)]
    return words


def cli(*arguments, expect=0, **options):
    """Return everything that the command printed."""
    status, output = call([*CLI, *map(str, arguments)], **options)
    assert status == expect, output
    return output


def call(command, **options):
    with Background(command, **options) as process:
        output = process.communicate(timeout=400)[0]
    return process.returncode, output


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Background(forks.Popen):
    def __init__(self, command, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        super().__init__(command, **pipes, **options)

    def __exit__(self, error, *details):
        if error:  # or a failed test would wait for the run
            self.kill()
        return super().__exit__(error, *details)


class Run:
    """By default two workers train support/models/fragile.py, with the given faults."""

    def __init__(self, folder, data, faults=(), **options):
        self.folder = folder
        self.options = {
            "module": MODELS / "fragile.py",
            "train": data.folder / "train-*",
            "eval": data.folder / "eval.gz",
            "label_key": "label",
            "run_dir": folder / "run",
            "steps": STEPS,
            "global_batch_size": 15,
            "workers": 2,
            "checkpoint_every_steps": 20,
        } | options
        self.dir = self.options["run_dir"]
        self.plan = folder / "faults"
        self.plan.mkdir(parents=True)
        (self.plan / "plan.json").write_text(json.dumps(list(faults)))

    @property
    def environment(self):
        return os.environ | {"FAULT_PLAN": str(self.plan)}

    def arguments(self, **changes):
        return ["train", *flags(**self.options | changes)]

    def train(self, expect=0, fresh=False, **changes):
        arguments = self.arguments(**changes)
        self.output = cli(*arguments, expect=expect, env=self.environment, fresh=fresh)
        return self.output

    def call(self, **changes):
        """In this process, which saves importing a platform's client. Errors are raised."""
        app(self.arguments(**changes), standalone_mode=False)

    def start(self, environment=None, **changes):
        command, variables = [*CLI, *self.arguments(**changes)], environment or {}
        return Background(command, env=self.environment | variables, start_new_session=True)

    def status(self):
        return json.loads(cli("status", self.dir, "--json"))

    def wait_for_status(self, condition):
        run = RunDirectory(str(self.dir))
        return wait_for(lambda: (status := newest_status(run)) and condition(status) and status)

    def faults_fired(self):
        return len(list(self.plan.glob("fired-*")))

    def wait_at_gate(self):
        """Until a worker has reached a fault whose action is "gate"."""
        wait_for((self.plan / "at-gate").exists)

    def open_gate(self):
        (self.plan / "open").touch()

    def model_bits(self):
        return RunDirectory(str(self.dir)).read("model/variables/variables.data-00000-of-00001")

    def last_state(self):
        """The newest checkpoint's arrays, as (variable path, value)."""
        from tfx_convoy.training.checkpoint.format import SavedState

        directory = RunDirectory(str(self.dir))
        saved = SavedState(directory, directory.checkpoints()[-1])
        return [(v.path, saved.values(index)) for index, v in enumerate(saved.manifest.variables)]

    def events(self, kind):
        logs = sorted(self.dir.glob("logs/*-events.jsonl"))
        entries = [json.loads(line) for log in logs for line in log.read_text().splitlines()]
        return [entry for entry in entries if entry["kind"] == kind]


class Launch(Run):
    """A script on two workers, which runs in the folder."""

    def __init__(self, folder, script, *arguments, faults=(), **options):
        super().__init__(folder, SimpleNamespace(folder=folder), faults)
        self.options = {"run_dir": self.dir, "workers": 2} | options
        self.dir = self.options["run_dir"]
        self._script, self._arguments = script, arguments

    @property
    def environment(self):
        """Importing TFX has set a variable here, with which no standby could be forked."""
        return {k: v for k, v in super().environment.items() if k != "TF_USE_LEGACY_KERAS"}

    def arguments(self, **changes):
        return ["launch", self._script, *flags(**self.options | changes), "--", *self._arguments]

    def train(self, expect=0, fresh=False, **changes):
        arguments, where = self.arguments(**changes), {"env": self.environment, "cwd": self.folder}
        self.output = cli(*arguments, expect=expect, fresh=fresh, **where)
        return self.output


def assert_close_states(actual, expected):
    for (path, left), (_, right) in zip(actual, expected, strict=True):
        np.testing.assert_allclose(left, right, rtol=1e-4, atol=1e-5, err_msg=path)
