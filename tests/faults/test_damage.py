import contextlib
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.safety.scripts import Script
from tests.support.data import example, write_records
from tests.support.models.faults import damage
from tests.support.modules import write_module
from tests.support.runs import Run, cli
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.training.checkpoint.format import SavedState


def checkpoint_folders(run):
    return [Path(checkpoint["path"]) for checkpoint in run.status()["checkpoints"]]


def test_damaged_checkpoints_are_passed_over_and_the_user_is_told(undisturbed, data, tmp_path):
    run = Run(tmp_path, data, keep_checkpoints=5)
    run.train(steps=100)
    kinds = ["cut", "flip", "lose-state", "lose-manifest"]
    for folder, how in zip(checkpoint_folders(run)[1:], kinds, strict=True):
        damage(folder, how)
    output = run.train()
    for told in (
        "step 40 (state-0.safetensors has",
        "step 60 (state-0.safetensors has a wrong checksum)",
        "step 80 (state-0.safetensors is missing)",
        "step 100 (its manifest is missing)",
        "Going back to step 20",
    ):
        assert told in output
    assert run.model_bits() == undisturbed.model_bits()


def test_with_no_good_checkpoint_the_run_stops_and_deletes_nothing(undisturbed, data, tmp_path):
    run = Run(tmp_path, data)
    shutil.copytree(undisturbed.dir, run.dir)
    for folder in checkpoint_folders(run):
        damage(folder, "lose-manifest")
    assert "every checkpoint in" in run.train(steps=300, expect=1)
    assert len(list(run.dir.glob("checkpoints/*/state-0.safetensors"))) == 3
    assert run.status()["restarts"] == 0
    assert run.model_bits() == undisturbed.model_bits()


def test_a_nan_loss_names_its_step_and_is_neither_saved_nor_exported(data, tmp_path):
    rows = [row | {"x": row["x"] * float("nan")} if row["id"] == 7 else row for row in data.train]
    write_records(tmp_path / "nan", [example(**row) for row in rows])
    run = Run(tmp_path, data, train=tmp_path / "nan", global_batch_size=2, checkpoint_every_steps=1)
    output = run.train(expect=1)
    status = run.status()
    last_good = status["checkpoints"][-1]["step"]
    assert f"NaN or infinite at step {last_good + 1}," in output
    assert all((value == value).all() for _, value in run.last_state())
    assert (status["state"], status["restarts"]) == ("failed", 0)
    assert not (run.dir / "model").exists()


@pytest.fixture
def small_disk(tmp_path):
    """A real 2 MB file system, mounted in a namespace that a sleeping process holds open."""
    script = 'mount -t tmpfs -o size=2m none "$0" && echo mounted && exec sleep 900'
    (tmp_path / "disk").mkdir()
    command = ["unshare", "-rm", "sh", "-c", script, tmp_path / "disk"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("the kernel allows no private mount")
        yield Path(f"/proc/{holder.pid}/root{tmp_path}/disk")
        holder.kill()


@pytest.mark.soak
def test_a_full_disk_is_named_and_earlier_checkpoints_stay_whole(
    undisturbed, data, tmp_path, small_disk
):
    gate = {"at": "step", "step": 70, "do": "gate"}
    run = Run(tmp_path, data, [gate], run_dir=small_disk / "run", no_private_network=True)
    process = run.start()
    run.wait_at_gate()
    run.wait_for_status(lambda status: status.saved and status.saved[-1].step == 60)
    with contextlib.suppress(OSError), open(small_disk / "ballast", "wb", 0) as ballast:
        while True:
            ballast.write(bytes(4096))
    run.open_gate()
    output = process.communicate()[0]

    assert process.returncode == 1
    assert "No space left on device; free some space" in output
    assert "Traceback" not in output
    assert "Restart" not in output
    directory = RunDirectory(str(run.dir))
    assert [SavedState(directory, c).manifest.step for c in directory.checkpoints()] == [20, 40, 60]
    assert "No space left on device" in run.train(expect=1)
    (small_disk / "ballast").unlink()
    run.train()
    assert run.model_bits() == undisturbed.model_bits()


@pytest.mark.parametrize("kind", ["module", "script"])
def test_a_full_temporary_folder_is_named_and_costs_no_restart(data, tmp_path, small_disk, kind):
    wide = """
        def model_fn(context):
            x = keras.Input((4,), name="x")
            model = keras.Model(x, keras.layers.Dense(1)(keras.layers.Dense(200_000)(x)))
            model.compile("sgd", "mse")
            return model
    """
    saves = """
        import tempfile
        tf.saved_model.save(tf.train.Checkpoint(v=tf.Variable(tf.ones(10**6))), tempfile.mkdtemp())
    """
    if kind == "module":
        run = Run(tmp_path, data, module=write_module(tmp_path, wide), workers=1, steps=2)
    else:
        run = Script(tmp_path, saves, workers=1)
    output = cli(*run.arguments(), expect=1, env=run.environment | {"TMPDIR": str(small_disk)})
    assert f"temporary folder {small_disk}: No space left on device; free some space" in output
    assert ("Restart" in output, "Traceback" in output) == (False, False)


def test_a_failing_store_is_retried_and_then_named(data, tmp_path):
    fault = {"at": "save", "step": 40, "do": "fail EIO", "always": True}
    run = Run(tmp_path, data, [fault], max_restarts=1)
    last_line = run.train(expect=1).splitlines()[-1]
    assert "state-0.safetensors: Input/output error" in last_line
    status = run.status()
    assert status["restarts"] == 1
    assert [checkpoint["step"] for checkpoint in status["checkpoints"]] == [20]
