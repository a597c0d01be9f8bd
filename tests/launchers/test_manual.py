"""`tfx-convoy join` under no launcher, and with that the agents' own protocol."""

import contextlib
import json
import os
import socket
import subprocess

import pytest

from tests.support.clusters.slurm import debian_program
from tests.support.runs import CLI, MODELS, Run, cli, wait_for
from tests.support.servers import daemon, unavailable
from tfx_convoy.agent.network.messages import Hello
from tfx_convoy.errors import InputError, RelaunchError
from tfx_convoy.run.launch import END, MEETING_POINT, MeetingPoint, read_launch
from tfx_convoy.run.node_identity import own_node
from tfx_convoy.run.rundir import RunDirectory, claim_file, status_file
from tfx_convoy.run.status import Status

ADDRESSES = ["10.9.0.1", "10.9.0.2"]


def tf_config(cluster, kind, index):
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}})}


@pytest.fixture
def hosts(tmp_path):
    """For each of two network namespaces with a cable between them, a prefix that enters it."""
    ip = debian_program("ip")
    if subprocess.run(["unshare", "-n", "true"]).returncode:
        unavailable("joining two network namespaces takes root")
    with contextlib.ExitStack() as stack:
        pids = [
            stack.enter_context(daemon(["unshare", "-n", "sleep", "600"], tmp_path / "log")).pid
            for _ in ADDRESSES
        ]
        own = os.readlink("/proc/self/ns/net")
        wait_for(lambda: own not in [os.readlink(f"/proc/{pid}/ns/net") for pid in pids])
        inside = [["nsenter", f"--target={pid}", "--net"] for pid in pids]
        cable = f"link add cable type veth peer name cable netns {pids[1]}"
        subprocess.run([*inside[0], *ip, *cable.split()], check=True)
        for prefix, address in zip(inside, ADDRESSES, strict=True):
            for words in (
                f"addr add {address}/24 dev cable",
                "link set cable up",
                "link set lo up",
            ):
                subprocess.run([*prefix, *ip, *words.split()], check=True)
        yield inside


@pytest.mark.soak
def test_two_hosts_whose_link_is_cut_and_restored(hosts, data, tmp_path, undisturbed):
    def set_link(state):
        subprocess.run(
            [*hosts[1], *debian_program("ip"), "link", "set", "cable", state], check=True
        )

    run = Run(tmp_path, data, [{"at": "step", "step": 90, "do": "gate"}], launcher="manual")
    assert "on each of 2 nodes" in run.train(detach=True)
    cluster = {"worker": [f"{address}:2222" for address in ADDRESSES]}
    with contextlib.ExitStack() as stack:
        nodes = [
            stack.enter_context(
                daemon(
                    [*prefix, *CLI, "join", run.dir],
                    tmp_path / f"node-{index}.log",
                    env=run.environment | tf_config(cluster, "worker", index),
                )
            )
            for index, prefix in enumerate(hosts)
        ]
        run.wait_at_gate()
        set_link("down")
        run.open_gate()
        run.wait_for_status(lambda status: status.restarts)
        set_link("up")
        output = run.train()
        assert [node.wait(30) for node in nodes] == [0, 0]
    assert "node 1 (" in output
    assert "has ended, or is out of reach" in output
    assert "ports are open" not in output  # Our own sockets admit only the workers.
    assert run.model_bits() == undisturbed.model_bits()


@pytest.mark.parametrize("bucket", ["s3"], indirect=True)
@pytest.mark.soak
def test_nodes_of_two_workers_on_an_object_store(bucket, data, tmp_path, undisturbed):
    faults = [{"at": "step", "step": 5, "rank": 3, "do": "SIGTERM worker"}]
    options = {"launcher": "manual", "set": "workers_per_node=2", "run_dir": f"{bucket}/nodes"}
    run = Run(tmp_path, data, faults, workers=4, steps=20, **options)
    run.call(detach=True)

    def node(number):
        command = [*CLI, "join", run.dir, f"--node={number}", "--host=127.0.0.1"]
        return daemon(command, tmp_path / f"node-{number}.log", env=run.environment)

    launch = read_launch(run.dir)
    with node(0) as chief:
        point = wait_for(lambda: launch.folder.read_document(MEETING_POINT, MeetingPoint))
        with (
            socket.create_connection(("127.0.0.1", point.port), 60) as scanner,
            socket.create_connection(("127.0.0.1", point.port), 60) as stale,
            node(1) as other,
        ):
            scanner.sendall(b"GET / HTTP/1.0\n\n")
            stale.sendall(Hello(node=1, host="x").model_dump_json().encode() + b"\n")
            for stranger in (scanner, stale):
                with contextlib.suppress(ConnectionResetError):
                    assert len(stranger.makefile("rb").read()) < 10  # at most an alert of TLS
            assert (chief.wait(120), other.poll()) == (0, 0)
    (restart,) = run.status()["restart_log"]
    assert (restart["cause"], restart["lost_steps"]) == ("rank 3 got SIGTERM", 0)
    assert {f"term-1-rank-{rank}.log" for rank in range(4)} <= set(
        RunDirectory(run.dir).files("logs")
    )


def test_a_chief_and_its_replacement_that_overlap_do_not_end_the_job(data, tmp_path):
    run = Run(tmp_path, data, launcher="manual")
    run.call(detach=True)
    command, directory = [*CLI, "join", run.dir, "--node=0"], RunDirectory(str(run.dir))
    with daemon(command, tmp_path / "old.log") as old:
        run.wait_for_status(lambda status: status.owner.pid == old.pid)
        with daemon(command, tmp_path / "new.log") as new:
            with pytest.raises(subprocess.TimeoutExpired):
                new.wait(2)
            # As if the old one had been silent, and a third had taken over and gone.
            directory.create(claim_file(2))
            directory.write(status_file(2), Status(total_steps=1, state="stopped").to_bytes())
            assert old.wait(30) == RelaunchError.exit_code
            run.wait_for_status(lambda status: status.owner.pid == new.pid)
            assert END not in read_launch(str(run.dir)).files()
            assert "has stopped" in cli("cancel", run.dir)
            assert new.wait(30) == 0


@pytest.mark.soak
def test_a_worker_that_keeps_getting_sigterm_uses_up_the_restarts(data, tmp_path):
    faults = [{"at": "import", "do": "SIGTERM worker", "always": True}]
    run = Run(tmp_path, data, faults, launcher="manual", workers=1, max_restarts=2)
    run.call(detach=True)
    output = cli("join", run.dir, expect=1, env=run.environment)
    assert "gave up after 2 restarts in a row" in output
    assert "rank 0 got SIGTERM" in output


@pytest.mark.soak
def test_a_mesh_over_two_nodes(data, tmp_path):
    options = {"strategy": "keras-distribution", "mesh": "model=2", "module": MODELS / "sharded.py"}
    run = Run(tmp_path, data, launcher="manual", steps=5, **options)
    run.call(detach=True)
    with daemon([*CLI, "join", run.dir, "--node=1"], tmp_path / "node.log"):
        cli("join", run.dir, "--node=0")
    assert run.status()["state"] == "finished"


def test_nodes_that_come_after_a_cancel_leave(data, tmp_path):
    run = Run(tmp_path, data, launcher="manual")
    run.call(detach=True)
    assert "give --node, from 0 to 1" in cli("join", run.dir, expect=2)
    assert "has stopped" in cli("cancel", run.dir)
    assert "This job is over." in cli("join", run.dir, "--node=0")
    assert "No job of this run is on a cluster." in cli("cancel", run.dir)


@pytest.mark.parametrize(
    ("environment", "number", "host"),
    [
        (tf_config({"chief": ["a:1"], "worker": ["b:1", "c:1"]}, "worker", 0), 1, "b"),
        (tf_config({"worker": ["b:1", "c:1"], "master": ["[::1]:1"]}, "master", 0), 0, "::1"),
        (tf_config({"worker": ["a:1", "b:1", "c:1"]}, "worker", 2), 2, "c"),
        ({"SLURM_PROCID": "2", "SLURM_STEP_NUM_TASKS": "3", "SLURMD_NODENAME": "n07"}, 2, "n07"),
        ({"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "3"}, 1, socket.gethostname()),
        ({"JOB_COMPLETION_INDEX": "2"}, 2, socket.gethostname()),
    ],
)
def test_each_schedulers_environment(environment, number, host):
    node = own_node(3, None, None, environment)
    assert (node.number, node.hosts[0]) == (number, host)


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        (tf_config({"worker": ["a:1", "b:1"]}, "worker", 0), "has 3 nodes.* 2 were started"),
        (tf_config({"worker": ["a:1"], "ps": ["b:1"]}, "ps", 0), "does not make this a chief"),
        ({"TF_CONFIG": "[]"}, "does not make this a chief"),
        ({"JOB_COMPLETION_INDEX": "3"}, "this is number 3"),
    ],
)
def test_an_environment_that_does_not_fit(environment, message):
    with pytest.raises(InputError, match=message):
        own_node(3, None, None, environment)
