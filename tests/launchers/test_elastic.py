"""Nodes that come and go. Each launcher's own part in that is in its contract."""

import signal

import pytest

from tests.launchers.contract import SHRINKING, finish_as_one_worker_would, trains_on
from tests.support.nodes import Nodes
from tests.support.runs import Run, cli, wait_for
from tfx_convoy.errors import RelaunchError


def submitted(folder, data, **options):
    run = Run(folder, data, launcher="manual", node_grace=0.5, **SHRINKING | options)
    run.call(detach=True)
    return run


def test_the_chief_is_lost_and_returns_and_no_step_is(data, tmp_path):
    run = submitted(tmp_path, data)
    with Nodes(run) as nodes:
        nodes.start(0, 1)
        trains_on(run, 2)
        nodes.kill(0)
        status = trains_on(run, 1)
        assert (status.owner.pid, status.saved) == (nodes.processes[1].pid, [])
        assert "Going on without node 0, on 1 of the 2 workers." in status.notices
        nodes.start(0)
        lost, joined = trains_on(run, 2).restart_log
        assert lost.resumed_step > 0
        assert lost.lost_steps <= max(event["steps"] for event in run.events("progress"))
        assert (joined.cause.endswith("has joined"), joined.lost_steps) == (True, 0)
        finish_as_one_worker_would(run, data, tmp_path)
        assert nodes.exit_codes() == {0: 0, 1: 0}


@pytest.mark.soak
def test_too_few_nodes_wait_and_late_ones_are_taken_in(data, tmp_path):
    run = submitted(tmp_path, data, workers=3, min_workers=2, max_restarts=1)
    with Nodes(run) as nodes:
        nodes.start(1, 2)
        chief = trains_on(run, 2).owner.pid
        nodes.start(0)
        trains_on(run, 3)
        others = [number for number, node in nodes.processes.items() if node.pid != chief]
        for number in others:
            nodes.processes[number].terminate()
            assert nodes.processes[number].wait(60) == RelaunchError.exit_code
        status = run.wait_for_status(lambda now: "Waiting for node" in str(now.notices))
        assert status.state == "recovering"
        nodes.start(others[0])
        assert {each.lost_steps for each in trains_on(run, 2).restart_log} == {0}
        finish_as_one_worker_would(run, data, tmp_path)


@pytest.mark.soak
def test_a_frozen_chief_is_replaced_and_follows_when_it_wakes(data, tmp_path):
    run = submitted(tmp_path, data, node_timeout=2)
    with Nodes(run) as nodes:
        nodes.start(0, 1)
        trains_on(run, 2)
        nodes.processes[0].send_signal(signal.SIGSTOP)
        assert trains_on(run, 1).owner.pid == nodes.processes[1].pid
        nodes.processes[0].send_signal(signal.SIGCONT)
        assert trains_on(run, 2).owner.pid == nodes.processes[1].pid
        finish_as_one_worker_would(run, data, tmp_path)


@pytest.mark.soak
def test_a_job_can_end_without_node_0(data, tmp_path):
    run = submitted(tmp_path, data, steps=20, shards=None)
    cli("join", run.dir, "--node=1")
    wait_for(lambda: run.status()["state"] == "finished")
    assert "This job is over." in cli("join", run.dir, "--node=0")
