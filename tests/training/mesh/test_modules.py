"""Strategy keras-distribution, on 2 processes of 2 CPU devices unless a test says otherwise."""

import json
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

from tests.support.data import example
from tests.support.modules import make_job, write_module
from tests.support.runs import MODELS, Run, cli
from tfx_convoy.errors import InputError
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.serving.session import SessionModel


def mesh_run(folder, data, faults=(), **options):
    settings = {
        "module": MODELS / "sharded.py",
        "strategy": "keras-distribution",
        "mesh": "batch=2,model=2",
        "steps": 40,
        "global_batch_size": 16,
        "checkpoint_every_steps": 10,
        "eval_every_steps": 10,
        "warmup_steps": 5,
    }
    return Run(folder, data, faults, **settings | options)


def named(run, ending):
    (value,) = (value for path, value in run.last_state() if path.endswith(ending))
    return value


def assert_close(left, right):
    for (path, one), (_, other) in zip(left.last_state(), right.last_state(), strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-3, atol=1e-5, err_msg=path)


@pytest.fixture(scope="module")
def sharded(data, tmp_path_factory):
    run = mesh_run(tmp_path_factory.mktemp("sharded"), data, audit_steps="1-2")
    run.train()
    return run


def test_the_summary_and_the_audit_show_the_layout(sharded):
    assert "(keras-distribution, batch=2, model=2); global batch 16 = 8 + 8" in sharded.output
    assert "table/embeddings [400, 16] along ('model', None): 12,800 bytes" in sharded.output
    assert "replica 1" in cli("audit", sharded.dir)
    assert named(sharded, "learning_rate") == pytest.approx(0.1 / 4)


def test_the_export_is_plain_tensorflow_and_answers_as_the_mesh_did(sharded, data):
    assert b"XlaCallModule" not in (sharded.dir / "model/saved_model.pb").read_bytes()
    with SessionModel(sharded.dir / "model") as model:
        chances = model.predict([example(**row) for row in data.eval])["outputs"][:, 0]
    labels = np.array([row["label"] for row in data.eval])
    penalty = 0.01 * np.sum(named(sharded, "hidden_kernel_average") ** 2)
    loss = -np.mean(np.log(np.where(labels, chances, 1 - chances))) + penalty
    accuracy = np.mean((chances > 0.5) == labels)
    assert sharded.status()["metrics"] == pytest.approx(
        {"loss": loss, "accuracy": accuracy}, rel=1e-4
    )
    assert accuracy > 0.8


@pytest.mark.soak
def test_kills_end_bit_identical(sharded, data, tmp_path):
    faults = [{"at": "commit", "step": 20, "rank": 1, "do": "kill"}]  # as it writes its part
    run = mesh_run(tmp_path, data, faults)
    run.train()
    (restart,) = run.status()["restart_log"]
    assert restart["resumed_step"] >= 20  # The last checkpoint is that of step 10.
    assert run.model_bits() == sharded.model_bits()


@pytest.mark.soak
def test_it_resumes_on_another_mesh_past_a_damaged_part(sharded, data, tmp_path):
    run = mesh_run(tmp_path, data, mesh="model=4")
    shutil.copytree(sharded.dir, run.dir)
    (run.dir / "result.json").unlink()
    part = Path(run.status()["checkpoints"][-1]["path"], "state-1.safetensors")
    part.write_bytes(part.read_bytes()[:-1])
    assert "step 40 (" in run.train()
    assert "Going back to step 30" in run.output
    assert_close(run, sharded)


@pytest.mark.soak
def test_an_unsharded_run_gives_the_same_model(sharded, data, tmp_path, monkeypatch):
    monkeypatch.setenv("WHOLE", "1")
    run = mesh_run(tmp_path, data, mesh=None, workers=1)
    run.train()
    assert_close(run, sharded)


def test_it_is_the_model_of_one_plain_worker(sharded, data, tmp_path):
    run = mesh_run(tmp_path, data, strategy="single", mesh=None, workers=1)
    run.train()
    assert_close(run, sharded)


@pytest.mark.soak
def test_a_step_of_its_own_a_lazy_table_and_callbacks_that_take_the_weights(data, tmp_path):
    changes = """
        from tfx_convoy import LazyAdam
        feature_spec_fn = lambda: {
            name: tf.io.FixedLenFeature([], tf.int64) for name in ("id", "label")
        }
        layout_fn = lambda _: {"table/embeddings": ("model", None)}
        callbacks_fn = lambda _: [
            keras.callbacks.EarlyStopping(min_delta=9, patience=9, restore_best_weights=True)
        ]
        class Own(keras.Model):
            def train_step(self, data):
                return super().train_step(data)
        def model_fn(context):
            ids = keras.Input((), dtype="int64", name="id")
            rows = keras.layers.Embedding(400, 4, name="table")(ids)
            model = Own(ids, keras.layers.Dense(1)(rows))
            model.compile(LazyAdam(0.1), "mse")
            return model
    """
    runs = []
    for name, options in {"mesh": {}, "plain": {"strategy": "auto", "mesh": None}}.items():
        (folder := tmp_path / name).mkdir()
        runs.append(mesh_run(folder, data, module=write_module(folder, changes), **options))
        runs[-1].train()
    assert_close(*runs)
    assert runs[0].status()["metrics"] == pytest.approx(runs[1].status()["metrics"], rel=1e-4)


@pytest.mark.soak
def test_checkpoints_pass_between_a_mesh_and_other_strategies(data, tmp_path):
    run = mesh_run(tmp_path, data, workers=1)
    assert "layout_fn has no effect" in run.train(strategy="single", mesh=None, steps=10)
    run.train(steps=20)
    run.train(strategy="single", mesh=None, steps=30)
    assert [event["step"] for event in run.events("restored")] == [0, 10, 20]
    assert named(run, "iteration") == 30


@pytest.mark.soak
def test_a_warm_start_and_a_profile(sharded, data, tmp_path):
    run = mesh_run(tmp_path, data, base_model=sharded.dir / "model", profile_steps="1-2", steps=2)
    assert "Warm start: loaded 9 of 9 weights" in run.train()
    assert run.status()["metrics"]["accuracy"] > 0.8
    assert list(run.dir.glob("tensorboard/plugins/profile/*/*.xplane.pb"))


def test_on_one_device_a_large_weight_is_whole_and_a_stray_class_stops_the_run(data, tmp_path):
    changes = """
        def model_fn(context):
            layers = [keras.layers.Dense(2**16, name="wide"), keras.layers.Dense(1)]
            model = keras.Sequential([keras.Input((4,), name="x"), *layers], name="net")
            model.compile("sgd", "sparse_categorical_crossentropy")  # of classes 0 and 1
            return model
    """
    run = mesh_run(tmp_path, data, module=write_module(tmp_path, changes), mesh=None, workers=1)
    output = run.train(expect=2)
    assert "net/wide/kernel [4, 65536] whole: 1.0 MB" in output
    assert "A label is not one of the model's classes" in output


@pytest.mark.soak
def test_no_device_holds_and_no_worker_saves_the_whole_of_a_200_mb_table(data, tmp_path):
    options = {"custom_config": json.dumps({"rows": 3_125_000}), "steps": 1, "mesh": "model=4"}
    run = mesh_run(tmp_path, data, **options)
    with run.start() as process:
        status = run.wait_for_status(lambda status: status.saved)
        process.kill()
    assert (
        "Each device holds 50.0 MB of weights and 100.0 MB of optimizer state."
        in status.notices[-1]
    )
    sizes = RunDirectory(str(run.dir)).files(status.saved[0].folder)
    shutil.rmtree(run.dir)
    # So the chief's whole variables are small, and each worker has half of the table.
    assert sizes["state-0.safetensors"] - sizes["state-1.safetensors"] < 100_000
    assert [round(sizes[f"state-{rank}.safetensors"] / 1e6) for rank in (0, 1)] == [300, 300]


MISTAKES = {
    "layout_fn = lambda _: {'kernel': ('model', None)}": "pattern kernel matches no variable",
    "layout_fn = lambda _: {'.*/kernel': (None, 'model')}": "1 does not divide by the 2 devices",
    "layout_fn = lambda _: {'.*/kernel': ('model',)}": "an axis or None for each dimension",
    "layout_fn = lambda _: {'.*/kernel': ('rows', None)}": "which are batch, model",
    "layout_fn = lambda _: {}": "no variable is sharded along model",
    "before = keras.layers.Lambda(tf.abs, (4,))": "no error",
    "before = keras.layers.Lambda(lambda x: tf.strings.to_number(tf.as_string(x)))": "no error",
    "v = keras.Variable(1.0, name='v'); before = keras.layers.Lambda(lambda x: x * v)": "no error",
}
TRY_EACH = """
import sys
from types import SimpleNamespace
import jax
jax.config.update("jax_num_cpu_devices", 2)
from tfx_convoy.errors import InputError
from tfx_convoy.config.placement import Placement
from tfx_convoy.config.spec import JobSpec
from tfx_convoy.training.collectives.reducer import Alone
from tfx_convoy.training.step.devices import Devices
from tfx_convoy.training.step.xla.mesh import Mesh
from tfx_convoy.training.frontends.module.backend import Backend
from tfx_convoy.training.model.module import blaming_module

placement = Placement(devices_per_worker=2, mesh={"batch": 1, "model": 2})
for line in sys.stdin:
    job = JobSpec.model_validate_json(line)
    devices = Devices(placement, 0, Alone(), Mesh(placement, Alone()))
    try:
        with blaming_module(job.module, "cannot train"):
            backend = Backend(job, devices, SimpleNamespace(enter=len, notice=len))
            built = backend.build_model()
            backend.build_runner(built, backend.build_state(built), None)
        print("no error")
    except InputError as error:
        print(repr(str(error)))
"""


def test_each_mistake_gets_its_own_message(data, tmp_path):
    usual = """
        layout_fn = lambda _: {".*/kernel": ("model", None)}
        before, Net = keras.layers.Identity(), keras.Model
        def model_fn(context):
            x = keras.Input((4,), name="x")
            return compiled(Net(x, keras.layers.Dense(1)(before(x))))
    """
    jobs = [make_job(tmp_path, data, textwrap.dedent(usual) + change) for change in MISTAKES]
    lines = "\n".join(job.model_dump_json() for job in jobs)
    output = subprocess.check_output([sys.executable, "-c", TRY_EACH], input=lines, text=True)
    for line, message in zip(output.splitlines(), MISTAKES.values(), strict=True):
        assert message in line


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mesh": "batch=3"}, "the mesh has 3 devices, which does not fit 2 workers"),
        ({"devices_per_worker": 4}, "does not fit 2 x 4 devices"),
        ({"mesh": "batch=3,model=2"}, "cannot share a batch axis of 3"),
        ({"mesh": "2x2"}, "as in batch=2,model=2"),
        ({"strategy": "auto"}, "a mesh is for strategy keras-distribution"),
    ],
)
def test_a_mesh_that_does_not_fit(data, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        mesh_run(tmp_path, data, **options).call()
