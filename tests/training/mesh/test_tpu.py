"""There is no TPU here. For slices of several hosts, see the tests of the launchers."""

import _ctypes
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.modules import make_job
from tests.support.runs import Run
from tests.support.servers import free_port
from tfx_convoy.agent.node import opened_node
from tfx_convoy.config.options import Distribution
from tfx_convoy.run.node_identity import own_node
from tfx_convoy.supervisor import supervise
from tfx_convoy.system import tpu


@pytest.fixture
def library(tmp_path, monkeypatch):
    """One that loads, and is no TPU runtime."""
    path = shutil.copy(_ctypes.__file__, tmp_path / "not-libtpu.so")
    monkeypatch.setenv("TPU_LIBRARY_PATH", str(path))
    return path


def test_without_a_tpu_the_run_fails_at_once_and_says_why(tmp_path, data, library):
    run = Run(tmp_path, data, workers=1, strategy="tpu")
    assert "strategy tpu found no TPU on this machine" in run.train(expect=2)
    assert "GetPjrtApi" in run.output
    assert "Traceback" not in run.output
    assert run.status()["restarts"] == 0


def test_the_standby_leaves_the_tpu_alone(tmp_path, data, library):
    """Only one process may have it, and a fork cannot use it."""
    job = make_job(tmp_path, data).model_copy(update={"distribution": Distribution(strategy="tpu")})
    with opened_node(job, 0) as node:
        node.standby_log = "log"
        (standby := node.warm_up()).wait_until_ready(300, lambda: None)
        loaded = Path(f"/proc/{standby._process.pid}/maps").read_text()
    assert "jaxlib" in loaded
    assert library.name not in loaded


@pytest.mark.parametrize(("device", "strategy"), [("0x0063", "tpu"), ("0x0042", "auto")])
def test_auto_takes_a_tpu_and_not_googles_network_card(
    tmp_path, data, monkeypatch, device, strategy
):
    (card := tmp_path / "devices/0000:00:04.0").mkdir(parents=True)
    (card / "vendor").write_text("0x1ae0\n")
    (card / "device").write_text(f"{device}\n")
    monkeypatch.setattr(tpu, "PCI_DEVICES", card.parent)
    job = make_job(tmp_path, data)
    assert supervise._on_tpu_if_there(job) == job
    (tmp_path / "libtpu.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert supervise._on_tpu_if_there(job).distribution.strategy == strategy


def test_a_host_learns_its_place_from_the_slices_variables():
    slice_ = {"TPU_WORKER_ID": "0", "TPU_WORKER_HOSTNAMES": "a,b", "TF_CONFIG": "{}"}
    node = own_node(2, None, None, slice_, is_on_tpu=True)
    assert (node.number, node.hosts[0]) == (0, "a")


HOST = """
import json, sys
from types import SimpleNamespace
import jax, numpy as np
port, process, rank = map(int, sys.argv[1:])
jax.config.update("jax_platforms", "cpu")
jax.distributed.initialize(f"127.0.0.1:{port}", 2, process, cluster_detection_method="deactivate")
from tfx_convoy.config.placement import Placement
from tfx_convoy.training.step.xla.mesh import Mesh
hosts = SimpleNamespace(rank=rank, size=2, all_gather=lambda _: np.array([1, 0]))
mesh = Mesh(Placement(workers=2, mesh={"batch": 2}), hosts)
batch = mesh.spread(np.array(mesh.slots(4)[rank]))
whole = jax.jit(lambda rows: rows, out_shardings=mesh.replicated)(batch)
print(json.dumps(np.asarray(whole).tolist()))
"""


@pytest.mark.soak
def test_hosts_that_the_runtime_numbers_in_another_order():
    command, environment = [sys.executable, "-c", HOST, str(free_port())], dict(os.environ)
    hosts = [
        subprocess.Popen([*command, *numbers], stdout=subprocess.PIPE, env=environment)
        for numbers in ("01", "10")
    ]
    for host in hosts:
        last_line = host.communicate(timeout=200)[0].splitlines()[-1]
        assert json.loads(last_line) == [0, 1, 2, 3]
