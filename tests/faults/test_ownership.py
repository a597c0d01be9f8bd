import json
import shutil

import psutil
import pytest

from tests.support.data import example, write_records
from tests.support.runs import MODELS, Run


def snapshot(folder):
    """The logs aside, which each term keeps in files of its own."""
    files = (f for f in folder.rglob("*") if f.is_file() and f.parent.name not in ("logs", "train"))
    return {file: file.read_bytes() for file in files if not file.name.startswith(".partial")}


@pytest.fixture
def finished(undisturbed, data, tmp_path):
    run = Run(tmp_path, data)
    shutil.copytree(undisturbed.dir, run.dir)
    return run


def test_a_second_run_is_refused_and_a_stale_one_can_change_nothing(undisturbed, data, tmp_path):
    run = Run(tmp_path, data, [{"at": "step", "step": 70, "do": "gate"}])
    first = run.start()
    run.wait_at_gate()
    assert "is in use by another run (process" in run.train(expect=2)

    stale = psutil.Process(first.pid).children(recursive=True)
    for process in stale:
        process.suspend()
    term = run.dir / "terms/000001.json"
    # As if it had been silent for long enough, which saves the test from waiting.
    term.write_text(json.dumps(json.loads(term.read_text()) | {"state": "interrupted"}))
    run.train()
    before = snapshot(run.dir)

    run.open_gate()
    for process in reversed(stale):
        process.resume()
    output = first.communicate()[0]
    assert first.returncode == 1
    assert "another run took over" in output
    assert snapshot(run.dir) == before
    assert run.status()["state"] == "finished"
    assert run.model_bits() == undisturbed.model_bits()


def test_a_finished_run_exits_at_once_and_changes_nothing(finished):
    before = snapshot(finished.dir)
    assert "had already finished" in finished.train()
    assert snapshot(finished.dir) == before


@pytest.mark.soak
def test_more_steps_continue_a_finished_run(undisturbed, data, tmp_path):
    run = Run(tmp_path, data)
    run.train(steps=33)
    run.train()
    assert run.model_bits() == undisturbed.model_bits()
    assert run.status()["restarts"] == 0


def test_a_lost_model_is_exported_again(finished, undisturbed):
    shutil.rmtree(finished.dir / "model/variables")
    finished.train()
    assert finished.model_bits() == undisturbed.model_bits()


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"global_batch_size": 16}, "global batch size: was 15, now 16"),
        ({"seed": 3}, "seed: was 0, now 3"),
        ({"label_key": "amount"}, 'label key: was "label", now "amount"'),
        ({"custom_config": '{"a": 1}'}, 'custom config: was {}, now {"a": 1}'),
        ({"eval": None}, "bytes), now none"),
        ({"steps": 100}, "already at step 200, past the 100 asked for"),
    ],
)
def test_other_settings_are_refused_with_both_values(finished, change, shown):
    before = snapshot(finished.dir)
    assert shown in finished.train(expect=2, **change)
    assert snapshot(finished.dir) == before


def test_other_code_is_refused_but_moved_or_commented_code_is_not(finished, tmp_path):
    module = shutil.copytree(MODELS, tmp_path / "moved") / "fragile.py"
    module.write_text(f"# a comment\n{module.read_text()}")
    finished.train(module=module)
    module.write_text(module.read_text().replace("Dropout(0.3)", "Dropout(0.4)"))
    changes = finished.train(module=module, expect=2).splitlines()
    assert any(line.strip().startswith("-") and "Dropout(0.3)" in line for line in changes)
    assert any(line.strip().startswith("+") and "Dropout(0.4)" in line for line in changes)


def test_other_data_of_the_same_size_is_refused_but_a_copy_is_not(finished, data, tmp_path):
    copy = shutil.copytree(data.folder, tmp_path / "copy", copy_function=shutil.copy)
    finished.train(train=copy / "train-*")
    flipped = [example(**row | {"label": 1 - row["label"]}) for row in data.train[190:]]
    write_records(copy / "train-1", flipped, compression="")
    output = finished.train(train=copy / "train-*", expect=2)
    assert f"was {data.folder}/train-1 (sha256" in output
    assert f"now {copy}/train-1 (sha256" in output


def test_a_folder_of_the_users_is_not_taken_over(data, tmp_path):
    run = Run(tmp_path, data)
    (run.dir / "data").mkdir(parents=True)
    (run.dir / "data/precious").touch()
    assert "is not a run directory" in run.train(expect=2)
    assert [path.name for path in run.dir.rglob("*")] == ["data", "precious"]
