import hashlib
import json
import threading

import keras
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from tfx_convoy.config.options import Checkpoints, Recipe
from tfx_convoy.config.placement import Placement
from tfx_convoy.errors import DivergedError, InputError
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.training.checkpoint.checkpointer import Checkpointer, save_interval
from tfx_convoy.training.checkpoint.format import SavedState
from tfx_convoy.training.checkpoint.restore import restore_newest_good
from tfx_convoy.training.checkpoint.slices import DamagedCheckpointError
from tfx_convoy.training.collectives.reducer import Alone
from tfx_convoy.training.model import plain_data
from tfx_convoy.training.model.survey import Survey
from tfx_convoy.training.step.devices import Devices
from tfx_convoy.training.step.state import RunState


def make_model(units=3, dtype="float32"):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(units, dtype=dtype)])
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_weights)
    return model


def state_of(model):
    return RunState(
        model,
        Recipe(label_key="y", global_batch_size=1),
        Devices(Placement(), 0, Alone()),
        Survey(),
    )


def checkpointer(model, run):
    return Checkpointer(state_of(model), run, Checkpoints(), lambda _: None)


def save(model, folder, callbacks=()):
    run = RunDirectory(str(folder))
    saver = checkpointer(model, run)
    saver.save(7, plain_data.encode(callbacks))
    saver.wait()
    return run


def restore(model, run):
    restore_newest_good(state_of(model), Alone(), run, run.checkpoints(), print)
    return [variable.numpy().tobytes() for variable in model.weights + model.optimizer.variables]


def resign(file, **changes):
    fields = json.loads(file.read_text()) | changes
    del fields["sha256"]
    digest = hashlib.sha256(json.dumps(fields, separators=",:").encode()).hexdigest()
    file.write_text(json.dumps(fields | {"sha256": digest}))


def test_a_manifest_is_signed_as_the_docs_say_and_a_later_one_is_not_taken_for_damaged(tmp_path):
    run = save(make_model(), tmp_path)
    (checkpoint,) = run.checkpoints()
    resign(tmp_path / checkpoint.manifest)
    assert SavedState(run, checkpoint).manifest.step == 7
    resign(tmp_path / checkpoint.manifest, format_version=99)
    with pytest.raises(InputError, match=r"format version 99.*upgrade"):
        SavedState(run, checkpoint)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_safetensors_library_opens_a_checkpoint(tmp_path, dtype):
    model = make_model(dtype=dtype)
    save(model, tmp_path, [np.array(["text"]), np.array([True]), np.empty(0)])
    arrays = safetensors.numpy.load_file(*tmp_path.glob("checkpoints/*/state-0.safetensors"))
    for index, variable in enumerate(model.weights + model.optimizer.variables):
        array = arrays[f"{index}:{variable.path}"]
        np.testing.assert_array_equal(array, variable.numpy(), strict=True)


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


@given(st.sampled_from(["manifest.json", "state-0.safetensors"]), st.data())
def test_any_flipped_bit_is_caught(saved, name, draws):
    run, folder = saved
    (file,) = folder.glob(f"checkpoints/*/{name}")
    good = file.read_bytes()
    bad = bytearray(good)
    bad[draws.draw(st.integers(0, len(good) - 1))] ^= 1 << draws.draw(st.integers(0, 7))
    file.write_bytes(bad)
    try:
        with pytest.raises(DamagedCheckpointError):
            SavedState(run, run.checkpoints()[0])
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
    values.append([np.array(["text"]), np.empty((0, 2))])
    assert plain_data.is_plain(values)
    assert not plain_data.is_plain([{"file": print}])
    run = save(make_model(), tmp_path, values)
    _, saved = restore_newest_good(state_of(make_model()), Alone(), run, run.checkpoints(), print)
    assert repr(plain_data.decode(saved)) == repr(values)
