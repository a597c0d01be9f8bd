"""With shards, the bits do not depend on who computes them."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support.modules import write_module
from tests.support.runs import MODELS, STOPPED, Launch, Run, assert_close_states, cli
from tfx_convoy.config.options import Distribution
from tfx_convoy.config.placement import Placement
from tfx_convoy.errors import InputError
from tfx_convoy.training.collectives.reducer import Alone
from tfx_convoy.training.step.batch_norm import within_shards
from tfx_convoy.training.step.builder import Step
from tfx_convoy.training.step.devices import Devices
from tfx_convoy.training.step.tracing import Tracer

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
    if kind in ("gan", "retrieval"):  # each of their shards has a trace to set up
        usual |= {"label_key": None, "shards": 3 if kind == "gan" else 7}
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
        if kind != "gan" or layout[0] == "3" or "memory" in layout
    ],
)
def test_any_layout_gives_the_bits_of_one_worker(tmp_path, data, alone, kind, layout):
    run = sharded(tmp_path, data, kind, **LAYOUTS[layout])
    run.train()
    assert run.status()["restarts"] == 0
    assert outcome(run) == outcome(alone(kind))


def test_the_audit_shows_it_and_can_tell_runs_apart(tmp_path, data, alone):
    reference = alone("tables")
    run = sharded(tmp_path, data, "tables", [{"at": "keep", "step": 2, "do": "SIGTERM worker"}])
    run.train(expect=STOPPED)
    assert "shards: was 7, now 6" in run.train(expect=2, shards=6)
    run.train(workers=1, devices_per_worker=2)
    assert outcome(run) == outcome(reference)
    assert "the same at all 4 of these steps" in cli("audit", run.dir, "--against", reference.dir)
    assert cli("audit", run.dir) == cli("audit", reference.dir)
    assert "step 3, state " in cli("audit", run.dir)
    assert "differ at step 1" in cli("audit", run.dir, "--against", alone("gan").dir, expect=1)


def test_shards_train_the_model_of_one_device(tmp_path, data, alone):
    plain = sharded(tmp_path, data, "gan", workers=1, shards=None)
    plain.train()
    assert_close_states(alone("gan").last_state(), plain.last_state())


def test_each_shard_normalizes_its_own_rows():
    """Keras's own layer is called on each shard's rows in turn."""
    x, slots = (
        np.random.default_rng(0).normal(size=(8, 2, 3)).astype("f"),
        np.split(np.arange(8), [3, 6]),
    )
    model = keras.Sequential([keras.Input((2, 3)), keras.layers.BatchNormalization(momentum=0.5)])
    model.compile(keras.optimizers.SGD(1.0), "mse")
    reference, moved = keras.layers.BatchNormalization(momentum=0.0), []
    with tf.GradientTape() as tape:
        parts = []
        for rows in slots:
            parts.append(reference(x[rows], training=True))
            moved.append([reference.moving_mean.numpy(), reference.moving_variance.numpy()])
        loss = tf.reduce_mean((tf.concat(parts, 0) - x**3) ** 2)
    weights = reference.trainable_weights
    expected = [w - g for w, g in zip(weights, tape.gradient(loss, weights), strict=True)]
    expected += list((np.array([[0], [1]]) + np.average(moved, 0, [3, 3, 2])) / 2)

    devices, specs = Devices(Placement(shards=3), 0, Alone()), (tf.TensorSpec(x.shape),) * 2
    traced = Tracer(model, patches=[lambda: within_shards(8)]).trace(specs, 8)
    step = Step(traced, 8, devices, Distribution())
    lanes = step.for_each_lane(lambda lane, shard, *batch: step.emit(lane, shard, batch).loss)
    devices.trace_each(lanes, *specs)(tf.constant(x), tf.constant(x**3))
    assert step.lanes == [range(3)]
    np.testing.assert_allclose(model.get_weights(), expected, atol=1e-5)


@pytest.mark.soak
@pytest.mark.parametrize("library", ["keras", "tf_keras"])
def test_an_unchanged_script(tmp_path, library):
    results = []
    for workers in (1, 2, 3):
        run = Launch(tmp_path / str(workers), MODELS / "stages.py", library, shards=3)
        run.train(workers=workers)
        assert run.status()["restarts"] == 0
        results.append(
            [(run.folder / "result.json").read_text(), run.events("agreed")[-1]["digest"]]
        )
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shards": 1}, "1 shards are too few for 2 devices"),
        ({"shards": 16}, "15 is smaller than the 16 shards"),
        ({"shards": 2, "strategy": "keras-distribution"}, "XLA chooses the order"),
        ({"shards": 2, "strategy": "mpi", "compression": "float16"}, "compression rounds"),
        ({"min_workers": 1}, "on one machine a lost worker is replaced at once"),
        ({"min_workers": 3, "launcher": "manual"}, "min_workers is 3, of only 2"),
        ({"min_workers": 1, "launcher": "slurm"}, "Slurm ends the job's other tasks"),
        ({"min_workers": 1, "launcher": "manual", "rate_scaling": "sqrt"}, "give --shards"),
        ({"node_grace": 1}, "give --min-workers"),
    ],
)
def test_what_cannot_hold_is_refused(tmp_path, data, options, message):
    with pytest.raises(InputError, match=message):
        Run(tmp_path, data, **options).call()


@pytest.mark.soak
def test_a_shard_bounds_the_memory(tmp_path, data):
    """A row's activations take 2 MB, several times over."""
    changes = """
        import atexit, os
        peak = lambda: open("/proc/self/status").read().split("VmHWM:")[1].split()[0]
        atexit.register(lambda: open(os.environ["FAULT_PLAN"] + "/peak", "w").write(peak()))
        L = keras.layers
        wide = L.RepeatVector(1 << 13), L.Dense(64, "tanh"), L.GlobalAveragePooling1D()
        layers = keras.Input((4,)), *wide, L.Dense(1, "sigmoid")
        model_fn = lambda context: compiled(keras.Sequential(layers))
    """
    megabytes = []
    for shards in (1, 16):
        run = Run(tmp_path / str(shards), data, module=write_module(tmp_path, changes), eval=None)
        run.train(workers=1, steps=2, global_batch_size=256, shards=shards)
        megabytes.append(int((run.plan / "peak").read_text()) / 1024)
    assert megabytes[1] < megabytes[0] - 512
