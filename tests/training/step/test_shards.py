"""With shards, the bits do not depend on who computes them."""

import json

import pytest

from tests.support.runs import MODELS, Run

LAYOUTS = {
    "2 in shared memory": {"workers": 2},
    "3 in shared memory": {"workers": 3},
    "3 over sockets": {"workers": 3, "no_shared_memory": True},
    "2 of 2 devices over sockets": {"devices_per_worker": 2, "no_shared_memory": True},
    "3 devices": {"workers": 1, "devices_per_worker": 3},
    "5 over MPI": {"workers": 5, "strategy": "mpi"},
}
KINDS = ["tables", "gan", "wide", "synchronized", "dice", "retrieval"]
ALWAYS = [("tables", "3 over sockets"), ("gan", "2 in shared memory")]


def sharded(folder, data, kind, faults=(), **options):
    usual = {"module": MODELS / "shards.py", "steps": 12, "shards": 7, "global_batch_size": 24}
    usual |= {"custom_config": json.dumps({"kind": kind}), "audit_steps": "1-3"}
    usual |= {"label_key": None} if kind in ("gan", "retrieval") else {}
    return Run(folder, data, faults, **usual | options)


def outcome(run):
    status = run.status()
    state = [(path, values.tobytes()) for path, values in run.last_state()]
    return run.model_bits(), state, status["metrics"], status["training_metrics"]


@pytest.fixture(scope="module")
def alone(data, tmp_path_factory):
    runs = {}

    def run_of(kind):
        if kind not in runs:
            runs[kind] = sharded(tmp_path_factory.mktemp(kind), data, kind, workers=1)
            runs[kind].train()
        return runs[kind]

    return run_of


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        pytest.param(kind, layout, marks=[] if (kind, layout) in ALWAYS else [pytest.mark.soak])
        for kind in KINDS
        for layout in LAYOUTS
    ],
)
def test_any_layout_gives_the_bits_of_one_worker(tmp_path, data, alone, kind, layout):
    run = sharded(tmp_path, data, kind, **LAYOUTS[layout])
    run.train()
    assert run.status()["restarts"] == 0
    assert outcome(run) == outcome(alone(kind))
