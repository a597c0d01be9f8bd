import hashlib
import json
import threading
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfx_convoy.config.options import Checkpoints, Recipe
from tfx_convoy.config.placement import Placement
from tfx_convoy.errors import DivergedError, InputError
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.training.checkpoint.checkpointer import Checkpointer, save_interval
from tfx_convoy.training.checkpoint.format import read_checkpoint
from tfx_convoy.training.checkpoint.slices import DamagedCheckpointError
from tfx_convoy.training.model import plain_data
from tfx_convoy.training.step import state
from tfx_convoy.training.step.devices import Strategy


def make_model(units=3, dtype="float32"):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(units, dtype=dtype)])
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_weights)
    return model


def state_of(model):
    return state.RunState(model, Recipe(label_key="y", global_batch_size=1), replicas=1)


def checkpointer(model, run):
    job = SimpleNamespace(checkpoints=Checkpoints())
    assignment = SimpleNamespace(job=job, term=1, attempt=1, seconds_between_faults=None)
    return Checkpointer(state_of(model), run, assignment, None, lambda _: None)


def save(model, folder, callbacks=()):
    run = RunDirectory(str(folder))
    saver = checkpointer(model, run)
    saver.save(7, plain_data.encode(callbacks))
    saver.wait()
    return run


def restore(model, run):
    state.restore_newest_good(state_of(model), Strategy(Placement()), run, run.checkpoints(), print)
    return [variable.numpy().tobytes() for variable in model.weights + model.optimizer.variables]


def test_a_manifest_without_pieces_is_the_one_that_earlier_code_signed(tmp_path):
    run = save(make_model(), tmp_path)
    fields = json.loads(run.read(run.checkpoints()[0].manifest))
    signature = fields.pop("sha256")
    assert " ".join(fields) == "format_version step variables callbacks state_bytes state_sha256"
    assert hashlib.sha256(json.dumps(fields, separators=",:").encode()).hexdigest() == signature


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
def test_every_variable_comes_back(tmp_path, dtype):
    model = make_model(dtype=dtype)
    for number, variable in enumerate(model.weights + model.optimizer.variables):
        variable.assign_add(np.full(variable.shape, number + 1))
    expected = [
        variable.numpy().tobytes() for variable in model.weights + model.optimizer.variables
    ]
    assert restore(make_model(dtype=dtype), save(model, tmp_path)) == expected


def test_training_goes_on_while_a_save_is_written(tmp_path):
    model, run, release = make_model(), RunDirectory(str(tmp_path)), threading.Event()
    writer = run.writer
    run.writer = lambda name: release.wait() and writer(name)
    kernel = model.weights[0].numpy().tobytes()
    saver = checkpointer(model, run)
    saver.save(7, plain_data.encode([]))
    model.weights[0].assign_add(np.ones((2, 3)))
    assert run.checkpoints() == []
    release.set()
    saver.wait()
    assert restore(model, run)[0] == kernel


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return save(make_model(), folder), folder


@given(st.sampled_from(["manifest.json", "state.npz"]), st.data())
def test_any_flipped_bit_is_caught(saved, name, draws):
    run, folder = saved
    (file,) = folder.glob(f"checkpoints/*/{name}")
    good = file.read_bytes()
    bad = bytearray(good)
    bad[draws.draw(st.integers(0, len(good) - 1))] ^= 1 << draws.draw(st.integers(0, 7))
    file.write_bytes(bad)
    try:
        with pytest.raises(DamagedCheckpointError):
            read_checkpoint(run, run.checkpoints()[0])
    finally:
        file.write_bytes(good)


def test_another_model_is_refused_with_both_shapes(saved):
    with pytest.raises(InputError, match=r"shape \[2, 3\].* now builds .*shape \[2, 4\]"):
        restore(make_model(units=4), saved[0])


def test_weights_that_are_not_finite_are_not_saved(tmp_path):
    model = make_model()
    model.weights[1].assign([0, np.inf, 0])
    with pytest.raises(DivergedError, match="bias is NaN or infinite at step 7"):
        save(model, tmp_path)
    assert RunDirectory(str(tmp_path)).checkpoints() == []


def test_the_interval_grows_with_the_cost_and_shrinks_with_faults():
    assert save_interval(0.0001, None) == 1
    assert save_interval(3, None) == pytest.approx(60)
    assert save_interval(0.3, 60) == pytest.approx(6)


def test_what_callbacks_remember_comes_back_exactly(tmp_path):
    values = [{"best": np.float32(0.1), "bounds": (-np.inf, 0.1), 3: None, "names": ["a", True]}]
    values.append({"weights": [np.arange(6.0).reshape(2, 3).T, np.ones(2, "bfloat16")]})
    assert plain_data.is_plain(values)
    assert not plain_data.is_plain([{"file": print}])
    run = save(make_model(), tmp_path, values)
    _, saved = state.restore_newest_good(
        state_of(make_model()), Strategy(Placement()), run, run.checkpoints(), print
    )
    assert repr(plain_data.decode(saved)) == repr(values)
