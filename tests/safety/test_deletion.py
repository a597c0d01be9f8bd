"""No command deletes a file that someone else has put there, or anything behind a link."""

import shutil
from pathlib import Path

from tests.safety.scripts import Script
from tests.support.modules import write_module
from tests.support.runs import Run, cli
from tests.support.serving import dummy_model, push
from tfx_convoy.run import deletion, ledger
from tfx_convoy.run.rundir import RunDirectory

ALL_OLD = ("--older-than", 0, "--keep", 1, "--yes")


def plant(*folders):
    """A note in each of the folders, and in each one below them."""
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
    inner = {each for folder in folders for each in folder.rglob("*") if each.is_dir()}
    notes = [folder / "notes.txt" for folder in {*folders, *inner}]
    for note in notes:
        note.write_text("mine")
    return notes


def lost(files):
    return [file for file in files if not file.exists()]


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_more_training_and_clean_leave_notes_and_follow_no_link(data, tmp_path):
    options = {"module": write_module(tmp_path), "workers": 1, "steps": 2, "keep_checkpoints": 1}
    old, new = (Run(tmp_path / "runs" / name, data, **options) for name in ("old", "new"))
    old.train()
    notes = plant(old.dir / "work", old.dir / "fits", old.dir)
    old.train(steps=4)
    assert lost(notes) == []
    assert len(list(old.dir.glob("checkpoints/*/manifest.json"))) == 1

    elsewhere = Path(shutil.move(old.dir / "data", tmp_path / "elsewhere"))
    (old.dir / "data").symlink_to(elsewhere)
    (old.dir / "work/link").symlink_to(elsewhere)
    kept = [*files_in(elsewhere), *(note for note in notes if note.exists())]
    new.train()
    assert "Freed" in cli("clean", tmp_path / "runs", *ALL_OLD)
    assert lost([*kept, old.dir / "work/link"]) == []
    assert {path.name for path in files_in(old.dir / "checkpoints")} == {"notes.txt"}


def test_an_edited_script_keeps_what_it_has_written_into_the_run_directory(tmp_path):
    text = """
        if tfx_convoy.is_chief() and not os.path.exists("run/data"):
            for name in ("data", "checkpoints", "fits", "split-checks", "model"):
                os.makedirs(f"run/{name}", exist_ok=True)
                open(f"run/{name}/mine.json", "w").close()
        raise ValueError("a mistake")
    """
    run = Script(tmp_path, text, workers=1)
    run.train(expect=2)
    mine = list(run.dir.glob("*/mine.json"))
    mended = """
model, x = dense(), np.ones((8, 4))
if os.path.exists("run/checkpoints/own.weights.h5"):
    model.load_weights("run/checkpoints/own.weights.h5")
saver = keras.callbacks.ModelCheckpoint("run/checkpoints/own.weights.h5", save_weights_only=True)
model.fit(x, x[:, 0], batch_size=2, epochs=3, callbacks=[saver, watcher(1)], verbose=0)
open("run/result.json", "w").write("mine")
"""
    run.path.write_text(run.path.read_text().replace('raise ValueError("a mistake")', mended))
    assert "has loaded a state of its own" in run.train()
    assert (len(mine), lost([*mine, run.dir / "checkpoints/own.weights.h5"])) == (5, [])
    assert (run.dir / "result-of-term-2.json").read_text() == "mine"
    assert list(run.dir.glob("set-aside/checkpoints/*/manifest.json"))


def test_of_a_working_folder_only_what_came_during_a_command_counts_as_the_runs(tmp_path):
    run, work = RunDirectory(str(tmp_path)), tmp_path / "work"
    notes = plant(work)
    with ledger.recording(run, ["work"]):
        (work / "first").touch()
    notes += plant(work / "later")
    killed = ledger.recording(run, ["work"])
    killed.__enter__()
    (work / "second").touch()
    deletion.delete_run(run)
    assert sorted(files_in(tmp_path)) == sorted(notes)


def test_pruning_leaves_notes_and_a_version_that_has_become_a_link(tmp_path):
    base = tmp_path / "base"
    first, second, third = (push(dummy_model(tmp_path / f"m{n}"), base) for n in range(3))
    notes = plant(base / str(first))
    archived = Path(shutil.move(base / str(second), tmp_path / "archived"))
    (base / str(second)).symlink_to(archived)
    kept = files_in(archived)
    for number in range(3, 6):
        push(dummy_model(tmp_path / f"m{number}"), base, keep=1)
    assert sorted(files_in(base / str(first))) == sorted(notes)
    assert (lost([*kept, base / str(second)]), (base / str(third)).exists()) == ([], False)
