"""What a job costs the store, and how it bears a slow or absent one, or a node that pauses."""

import contextlib

import psutil
import pytest

from tests.launchers.contract import agents_of
from tests.support import fleet
from tests.support.runs import CLI, Run, cli, wait_for
from tests.support.servers import daemon
from tests.support.store_proxy import s3_error
from tfx_convoy.cli.main import app
from tfx_convoy.errors import OutageError
from tfx_convoy.storage import failures

on_s3 = pytest.mark.parametrize("bucket", ["s3"], indirect=True)


@contextlib.contextmanager
def nodes_of(run, count):
    with contextlib.ExitStack() as stack:
        commands = [
            [*CLI, "join", run.dir, f"--node={n}", "--host=127.0.0.1"] for n in range(count)
        ]
        log = run.folder / "nodes.log"
        yield [stack.enter_context(daemon(each, log, env=run.environment)) for each in commands]


@on_s3
@pytest.mark.soak
def test_requests_grow_no_faster_than_the_node_count(bucket, tmp_path):
    few, many = (fleet.measure(count, bucket, tmp_path / str(count), 1) for count in (2, 64))
    assert many.requests <= 32 * few.requests
    assert many.requests_in_a_restart <= 32 * few.requests_in_a_restart


@on_s3
def test_only_the_chief_reads_a_checkpoint_and_the_manifests(
    bucket, proxy, data, tmp_path, undisturbed
):
    faults = [{"at": "step", "step": 150, "rank": 1, "do": "kill"}]
    run = Run(tmp_path, data, faults, run_dir=f"{bucket}/passed-on", checkpoint_every_steps=60)
    run.train(no_state_in_memory=True)
    reads = [request.path for request in proxy.requests if request.method == "GET"]
    assert run.status()["restart_log"][0]["resumed_step"]
    assert sum(path.endswith("/state-0.safetensors") for path in reads) == 2  # header and values
    # In each attempt, by the worker that would pack it and by the chief.
    assert sum(path.endswith("data/train/00000/manifest.json") for path in reads) == 4
    assert run.model_bits() == undisturbed.model_bits()


@on_s3
@pytest.mark.parametrize("fails", ["launch.json", "/terms/"])
def test_a_node_that_starts_in_an_outage_asks_to_be_started_again(
    bucket, proxy, data, tmp_path, monkeypatch, fails
):
    run = Run(tmp_path, data, run_dir=f"{bucket}/outage{len(fails)}", launcher="manual", workers=1)
    run.call(detach=True)
    monkeypatch.setattr(failures, "OUTAGE_PAUSES", (0, 0))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("tfx_convoy.system.linux.adopt_orphans", lambda: None)
    refused = []

    def outage(request, forward):
        if fails not in request.path:
            return forward()
        refused.append(request)
        return s3_error(409, "OperationAborted")

    proxy.intercept = outage
    with pytest.raises(OutageError) as raised:
        app(["join", run.dir], standalone_mode=False)
    assert len(refused) >= 3
    assert raised.value.exit_code > 127  # which every launcher starts again
    proxy.reset()
    assert "has stopped" in cli("cancel", run.dir, "--now")


@pytest.mark.soak
@pytest.mark.parametrize(("timeout", "restarts"), [(30, 0), (2, 1)])
def test_a_node_may_pause_for_as_long_as_its_timeout(
    data, tmp_path, undisturbed, timeout, restarts
):
    """Longer than the watchdog allows a worker, and than TensorFlow would allow a peer."""
    run = Run(tmp_path, data, [{"at": "step", "step": 90, "do": "gate"}], launcher="manual")
    run.call(detach=True, node_timeout=timeout)
    with nodes_of(run, 2) as nodes:
        run.wait_at_gate()
        agent = agents_of(run)[1]
        paused = [agent, *agent.children(recursive=True)]
        for process in paused:
            process.suspend()
        run.open_gate()
        psutil.wait_procs([agent], 15)
        for process in paused:
            process.resume()
        wait_for(lambda: [node.poll() for node in nodes] == [0, 0])
    assert run.status()["restarts"] == restarts
    assert run.model_bits() == undisturbed.model_bits()
