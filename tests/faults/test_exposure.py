import os
import socket
import subprocess

import psutil
import pytest

from tests.support.runs import CLI, Run, cli


def listening_ports(pid):
    """Read from the process's own network namespace."""
    sockets = {os.readlink(entry) for entry in os.scandir(f"/proc/{pid}/fd")}
    ports = set()
    for table in ("tcp", "tcp6"):
        if os.path.exists(path := f"/proc/{pid}/net/{table}"):
            with open(path) as lines:
                rows = [line.split() for line in lines][1:]
            ours = [row for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]
            ports |= {int(row[1].rpartition(":")[2], 16) for row in ours}
    return ports


def is_reachable(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.parametrize("private", [True, False])
def test_the_workers_port_is_closed_unless_the_user_opts_out(data, tmp_path, private):
    if subprocess.run(["unshare", "-rn", "true"]).returncode:
        pytest.skip("the kernel allows no private network")
    gate = {"at": "build", "do": "gate"}
    run = Run(
        tmp_path, data, [gate], devices_per_worker=2, no_private_network=None if private else True
    )
    process = run.start()
    run.wait_at_gate()
    worker = psutil.Process(run.wait_for_status(lambda status: status.workers).workers[0].pid)
    (port,) = listening_ports(worker.pid)
    reachable = is_reachable(port)
    process.terminate()
    process.communicate()
    assert reachable != private


@pytest.mark.soak
def test_where_the_kernel_refuses_it_is_said_once(data, tmp_path):
    if subprocess.run(["unshare", "-rn", "true"]).returncode:
        pytest.skip("the kernel allows no namespace in which to set that limit")
    run = Run(
        tmp_path, data, [{"at": "step", "step": 1, "do": "kill"}], steps=3, devices_per_worker=2
    )
    script = 'echo 0 > /proc/sys/user/max_net_namespaces && exec "$@"'
    result = subprocess.run(
        ["unshare", "-r", "sh", "-c", script, "sh", *CLI, *run.arguments()],
        env=run.environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("ports are open to other hosts") == 1
    assert "restarts       1" in cli("status", run.dir)


def test_the_host_name_has_an_address_in_the_private_network():
    if subprocess.run(["unshare", "-run", "true"]).returncode:
        pytest.skip("the kernel allows no private network")
    script = (
        "import socket; from tfx_convoy.system import linux; socket.sethostname('elsewhere'); "
        "linux.enter_private_network(); socket.create_server((socket.gethostname(), 0))"
    )
    subprocess.run(["unshare", "-ru", CLI[0], "-c", script], check=True)
