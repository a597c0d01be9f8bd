"""A script with several fits, under faults, against the same script undisturbed."""

import json
import textwrap

import numpy as np
import pytest

from tests.support.runs import MODELS, STOPPED, Launch

SCRIPT = MODELS / "stages.py"
LIBRARIES = ["keras", pytest.param("tf_keras", marks=pytest.mark.soak)]


def launch(folder, library, faults=()):
    options = {"checkpoint_every_steps": 7, "hang_timeout": 5}
    return Launch(folder, SCRIPT, library, faults=faults, **options)


def outcome(run):
    return json.loads((run.folder / "result.json").read_text()), (
        run.folder / "log.csv"
    ).read_text()


@pytest.fixture(scope="module", params=LIBRARIES)
def calm(request, tmp_path_factory):
    run = launch(tmp_path_factory.mktemp("calm"), request.param)
    run.train()
    run.library = request.param
    return run


def test_files_are_written_once(calm):
    result, log = outcome(calm)
    assert len(log.splitlines()) == 1 + 6
    assert result["best"] == pytest.approx(min(result["histories"][2]["val_loss"]), 1e-5)
    assert not (calm.folder / "backup").exists()
    assert calm.status()["step"] == 110


def test_kills_and_a_stop_end_with_the_same_bits(calm, tmp_path):
    faults = [
        {"at": "save", "step": 21, "do": "kill"},
        {"at": "epoch", "step": 3, "do": "SIGTERM supervisor"},
        {"at": "epoch", "step": 8, "rank": 1, "do": "kill"},
    ]
    run = launch(tmp_path, calm.library, faults)
    assert "step 41 is saved" in run.train(expect=STOPPED)
    run.train()
    assert outcome(run) == outcome(calm)
    status = run.status()
    first, second, third = (restart["resumed_step"] for restart in status["restart_log"])
    assert (first >= 21, second, 84 <= third <= 90) == (True, 41, True)
    assert status["restart_log"][2]["lost_steps"] == 90 - third
    assert 0 < status["goodput"] < 1
    assert "cannot be repeated" not in run.output


@pytest.mark.soak
@pytest.mark.parametrize("fault", ["freeze", "kill all"])
@pytest.mark.parametrize("epoch", [2, 4, 10])
def test_a_fault_at_the_end_of_each_fit(calm, tmp_path, epoch, fault):
    run = launch(tmp_path, calm.library, [{"at": "epoch", "step": epoch, "do": fault}])
    run.train()
    assert (outcome(run), run.status()["restarts"]) == (outcome(calm), 1)
    assert "Fit " not in run.output  # None is trained again.


START = f"""
import sys
sys.path.append({str(MODELS)!r})
import faults, keras, numpy as np, tensorflow as tf, tfx_convoy
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, use_bias=False)])
model.compile(keras.optimizers.SGD(0.1, momentum=0.5), "mse")
"""


def script(folder, text):
    (folder / "script.py").write_text(START + textwrap.dedent(text))
    return folder / "script.py"


def test_data_that_cannot_be_repeated_is_dealt_out_and_said_once(tmp_path):
    text = """
        def generate():
            while True:
                x = np.random.default_rng().normal(size=(8, 2))
                yield x, x[:, :1]
        norm = keras.layers.Normalization()
        norm.adapt(np.random.default_rng().normal(size=(50, 2)))
        model = keras.Sequential([keras.Input((2,)), norm, keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.2), "mse")
        model.fit(generate(), steps_per_epoch=30, epochs=2, verbose=0)
        np.save(f"{faults.RANK}.npy", [*model(np.eye(2))[:, 0], model.optimizer.iterations])
    """
    faults = [{"at": "save", "step": 40, "do": "kill"}]
    run = Launch(tmp_path, script(tmp_path, text), faults=faults, checkpoint_every_steps=20)
    assert run.train().count("data cannot be repeated") == 1
    assert run.status()["restart_log"][0]["resumed_step"] >= 40
    first, second = (np.load(tmp_path / f"{rank}.npy").tolist() for rank in (0, 1))
    assert first == second == pytest.approx([1, 0, 60], abs=1e-3)


@pytest.mark.soak
def test_a_generator_that_hangs_is_restarted_and_a_callbacks_compile_is_kept(tmp_path):
    text = """
        def generate():
            for step in range(99):
                faults.reach("batch", step)
                yield np.full((4, 2), np.cos(step)), np.full((4, 1), np.sin(step))
        def switch(epoch, logs):
            if epoch == 0:
                model.compile("adam", "mae")
                model.make_train_function()
        own = [keras.callbacks.LambdaCallback(on_epoch_end=switch)]
        model.fit(generate(), steps_per_epoch=15, epochs=3, verbose=0, callbacks=own)
        print("Weights:", model.get_weights()[0].tobytes().hex(), type(model.optimizer).__name__)
    """
    lines = []
    for name, faults in (("calm", []), ("hung", [{"at": "batch", "step": 40, "do": "stick"}])):
        options = {"checkpoint_every_steps": 10, "hang_timeout": 20, "workers": 1}
        run = Launch(tmp_path / name, script(tmp_path, text), faults=faults, **options)
        lines += [line for line in run.train().splitlines() if line.startswith("Weights:")]
    assert lines[0] == lines[1]
    assert lines[0].endswith("Adam")
    assert "hung: no progress" in run.status()["restart_log"][0]["cause"]


@pytest.mark.soak
def test_a_program_that_skips_its_finished_work_does_not_get_that_works_weights(tmp_path):
    text = """
        import os
        for fold in (1, 2):
            if not os.path.exists(f"{fold}.txt"):
                faults.reach("fold", fold)
                model = keras.Sequential([keras.layers.Dense(1, use_bias=False)])
                model.compile(keras.optimizers.SGD(0.5), "mse")
                history = model.fit(np.ones((4, 1)), np.full(4, fold), epochs=2, verbose=0)
                if tfx_convoy.is_chief():
                    np.savetxt(f"{fold}.txt", [model.get_weights()[0].item(), *history.epoch])
    """
    run = Launch(tmp_path, script(tmp_path, text), faults=[{"at": "fold", "step": 2, "do": "kill"}])
    assert "Fit 1 has other settings or data" in run.train()
    assert np.loadtxt(tmp_path / "2.txt") == pytest.approx([2, 0, 1])
