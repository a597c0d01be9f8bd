"""Many real agents on loopback. Their workers only report, so that each needs little memory.

As a program, this starts one node after another by a fork, or is a node's standby.
"""

import os
import signal
import statistics
import subprocess
import sys
import time
import types
from typing import NamedTuple

from tfx_convoy.run import events, rundir
from tfx_convoy.run.rundir import CheckpointId, RunDirectory

LATENCY_SECONDS = 0.05


class Measured(NamedTuple):
    requests: int
    """From the submission to the end."""
    requests_in_a_restart: float
    seconds: list[float]
    """From a worker's kill until every worker trains again, and the chief has made a step."""

    @property
    def median(self):
        return statistics.median(self.seconds)


def measure(nodes, bucket, folder, restarts=5):
    from tests.support.runs import CHECKOUT, Launch, cli, wait_for
    from tests.support.servers import daemon, proxy_of

    proxy, run_dir = proxy_of(bucket), f"{bucket}/fleet-{nodes}"
    folder.mkdir()
    (folder / "script.py").write_text("import keras")
    options = {"run_dir": run_dir, "workers": nodes, "launcher": "manual", "max_restarts": 99}
    run = Launch(folder, "script.py", **options)
    proxy.reset()
    proxy.latency = LATENCY_SECONDS
    cli(*run.arguments(detach=True), cwd=folder)

    def await_training(attempt):
        files = [folder / f"{attempt}-{rank}" for rank in range(nodes)]
        wait_for(lambda: all(f.exists() and f.stat().st_size for f in files), 600)
        return [file.read_text().split() for file in files]

    command = [sys.executable, "-m", __name__, run_dir, nodes]
    environment = os.environ | {"PYTHONPATH": str(CHECKOUT), "FLEET_FOLDER": str(folder)}
    seconds, counts = [], []
    with daemon(command, folder / "nodes.log", env=environment) as fleet:
        workers = await_training(1)
        for attempt in range(2, restarts + 2):
            time.sleep(1)
            before, killed = len(proxy.requests), time.monotonic()
            os.kill(int(workers[-1][0]), signal.SIGKILL)
            workers = await_training(attempt)
            seconds.append(max(float(began) for _, began in workers) - killed)
            counts.append(len(proxy.requests) - before)
        (folder / "finish").touch()
        assert fleet.wait(120) == 0, (folder / "nodes.log").read_text()
    requests = len(proxy.requests)
    proxy.reset()
    status = run.status()
    assert (status["state"], status["restarts"]) == ("finished", restarts)
    return Measured(requests, statistics.median(counts), seconds)


def work(assignment, agent):
    """The chief makes the requests of a restore: a manifest, a listing, a header and the values."""
    folder, step = os.environ["FLEET_FOLDER"], 0
    if assignment.rank == 0:
        agent.enter("restoring")
        run = RunDirectory(assignment.job.run_dir, assignment.term)
        saved = CheckpointId(step=1, term=1, attempt=1)
        if not assignment.checkpoints:
            run.write(saved.manifest, b"{}")
        run.read(saved.manifest)
        run.files(saved.folder)
        for start in (0, 1):
            run.read_ranges([(saved.manifest, start, start + 1)])
        agent.send(events.Restored(step=0, last_step=None, kept=[saved]))
    agent.count_exchanges = lambda: step
    agent.enter("training")
    with open(f"{folder}/{assignment.attempt}-{assignment.rank}", "w") as file:
        file.write(f"{os.getpid()} {time.monotonic()}")
    while not os.path.exists(f"{folder}/finish"):
        step += 1
        if assignment.rank == 0:
            agent.send(events.Progress(step=step, loss=1, steps=1, seconds=0.5, batch_size=1))
        time.sleep(0.5)
    if assignment.rank == 0:
        asked_for = rundir.asked_for(assignment.job)
        result = rundir.Result(step=step, metrics={}, asked_for=asked_for, files={})
        run.write(rundir.RESULT, result.to_bytes())


def _be_standby():
    import s3fs  # noqa: F401

    from tfx_convoy.training.process import standby

    sys.modules["tfx_convoy.training.process.failures"] = types.ModuleType("needs TensorFlow")
    standby.preload = lambda **_: __import__("tfx_convoy.training.process.main")
    sys.argv[3] = "tests.support.fleet"
    standby.main()


def _start_nodes(run_dir, count):
    import s3fs  # noqa: F401

    from tfx_convoy.cli.main import app

    class Popen(subprocess.Popen):
        def __init__(self, command, **options):
            super().__init__([*command[:3], "tests.support.fleet", *command[4:]], **options)

    subprocess.Popen = Popen
    for number in range(count):
        if not os.fork():
            app(["join", run_dir, f"--node={number}", "--host=127.0.0.1"])
        time.sleep(0.5)  # or on few cores, their imports would look like silence
    sys.exit(any(os.wait()[1] for _ in range(count)))


if __name__ == "__main__":
    _be_standby() if sys.argv[1].isdecimal() else _start_nodes(sys.argv[1], int(sys.argv[2]))
