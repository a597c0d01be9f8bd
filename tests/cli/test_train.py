import os
import pty
import re
import subprocess
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.data import example, write_records
from tests.support.modules import write_module
from tests.support.runs import CLI, STEPS, Run, cli


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train": "nowhere/*"}, "no train files match nowhere/*"),
        ({"eval": "nowhere/*"}, "no eval files match nowhere/*"),
        ({"module": "absent.py"}, "the model module absent.py does not exist"),
        ({"global_batch_size": 2, "workers": 4}, "batch size 2 is smaller than the 4 replicas"),
        ({"steps": 0}, "steps is 0"),
        ({"custom_config": "units=3"}, "--custom-config is not JSON"),
        ({"eval": None, "eval_steps": 3}, "there is no eval data"),
        ({"schema": "absent"}, "the schema absent does not exist"),
        ({"run_dir": __file__}, "is a file; name a folder"),
    ],
)
def test_a_wrong_command_gets_one_line_and_leaves_nothing(data, tmp_path, change, message):
    run = Run(tmp_path, data)
    assert message in run.train(expect=2, **change).splitlines()[-1]
    assert "Traceback" not in run.output
    assert not run.dir.exists()


def test_a_pattern_that_the_shell_expanded(data, tmp_path):
    assert "quote it" in cli(*Run(tmp_path, data).arguments(), "train-1", expect=2)


def test_a_syntax_error_shows_its_line(data, tmp_path):
    module = write_module(tmp_path, "def broken(:")
    assert "def broken(:" in Run(tmp_path, data, module=module).train(expect=2)


def test_errors_in_workers_are_shown_once_and_can_be_mended_in_place(data, tmp_path):
    module = write_module(tmp_path, "def model_fn(context):\n    return 1 / 0")
    run = Run(tmp_path, data, module=module, steps=2)
    output = run.train(expect=2)
    assert output.count("Traceback") == output.count("ZeroDivisionError") == 1
    assert "return 1 / 0" in output

    write_module(tmp_path)
    damaged = write_records(tmp_path / "damaged", [example(**row) for row in data.train], "")
    damaged.write_bytes(damaged.read_bytes()[:-3])
    output = run.train(expect=2, train=[data.folder / "train-0.gz", damaged])
    assert output.count(f"{damaged} is damaged at record 250") == 1

    output = run.train(expect=2, eval=data.folder / "train-2.gz")
    assert output.count("the eval split is empty") == 1
    run.train()
    assert run.status()["restarts"] == 0


def test_data_that_the_model_cannot_take_is_not_retried(data, tmp_path):
    changes = """
        SPEC["id"] = tf.io.FixedLenFeature([], tf.int64)
        layers = [keras.Input((), dtype="int64", name="id"), keras.layers.Embedding(249, 1)]
        model_fn = lambda context: compiled(keras.Sequential(layers))
    """
    run = Run(tmp_path, data, module=write_module(tmp_path, changes))
    assert "249 is not in [0, 249)" in run.train(expect=2).splitlines()[-1]
    assert run.status()["restarts"] == 0


def test_without_a_terminal_the_lines_are_plain_and_the_noise_is_in_logs(undisturbed):
    lines = undisturbed.output.splitlines()
    assert lines[0].startswith("Training to step 200 on 2 workers")
    ours = r"(starting|reading data|training|evaluating|exporting): step |Finished at step 200|  \w"
    assert [line for line in lines[1:] if not re.match(ours, line)] == []
    assert "evaluation     loss" in undisturbed.output
    assert "cuInit" in (undisturbed.dir / "logs/term-1-rank-1.log").read_text()


def test_a_terminal_gets_a_bar(data, tmp_path):
    run = Run(tmp_path, data, steps=3000, workers=1, checkpoint_every_steps=None)
    screen, terminal = pty.openpty()
    environment = run.environment | {"TERM": "xterm", "COLUMNS": "100"}
    process = subprocess.Popen([*CLI, *run.arguments()], stdout=terminal, env=environment)
    os.close(terminal)
    shown = b""
    with pytest.raises(OSError, match="Input/output"):  # noqa: PT012
        while True:
            shown += os.read(screen, 1 << 16)
    os.close(screen)
    assert process.wait() == 0
    bar = r"━.* step \d+/3000, loss [\d.]+, [\d,]+ examples/s, [\d.]+ s left"
    assert re.search(bar, shown.decode())
    assert "Finished at step 3000" in shown.decode()


def test_status(undisturbed):
    status = undisturbed.status()
    assert (status["state"], status["step"], status["restarts"]) == ("finished", STEPS, 0)
    assert status["metrics"]["accuracy"] > 0.9
    assert status["examples_per_second"] > 0
    assert status["goodput"] == 1
    assert [worker["rank"] for worker in status["workers"] if worker["pid"]] == [0, 1]
    assert [checkpoint["step"] for checkpoint in status["checkpoints"]] == [160, 180, 200]
    assert cli("status", undisturbed.dir).startswith("finished at step 200 of 200\n")
    assert "there is no run in" in cli("status", undisturbed.folder, expect=2)


def test_summaries_reach_tensorboard(undisturbed):
    for group, tag in (("train", "learning_rate"), ("train", "loss"), ("validation", "accuracy")):
        events = EventAccumulator(str(undisturbed.dir / "tensorboard" / group)).Reload()
        assert events.Tensors(tag)[-1].step == STEPS


def test_replicas_draw_different_dropout_masks(undisturbed):
    (kept,) = (value for path, value in undisturbed.last_state() if path == "probe/kept")
    assert (kept % 2 == 1).any()  # equal masks on two replicas would make every count even


def test_supervision_imports_nothing_heavy(undisturbed):
    script = """
import sys
import tfx_convoy.agent.__main__, tfx_convoy.supervisor.supervise
import tfx_convoy.serving.check, tfx_convoy.serving.launch, tfx_convoy.serving.promotion
from tfx_convoy.cli.main import app
for arguments in (["--help"], ["train", "--help"], ["status", sys.argv[1]], ["serve", "--help"]):
    app(arguments, standalone_mode=False)
print(sorted({"tensorflow", "keras", "tfx", "numpy"} & set(sys.modules)))
"""
    output = subprocess.check_output([sys.executable, "-c", script, undisturbed.dir], text=True)
    assert output.splitlines()[-1] == "[]"


@pytest.mark.parametrize("option", ["run_dir", "module", "train"])
def test_a_path_that_is_not_utf_8_is_named(data, tmp_path, option):
    odd = f"{tmp_path}/caf\udce9.py"
    open(odd, "w").close()
    output = Run(tmp_path, data, **{option: odd}).train(expect=2)
    assert f"{tmp_path}/caf\\xe9.py is not valid UTF-8" in output
    assert "Traceback" not in output


def test_a_huge_record_does_not_travel_with_the_model(data, tmp_path):
    reads_text = """
        SPEC["text"] = tf.io.FixedLenFeature([], tf.string)
        def inputs_fn(features):
            is_long = tf.strings.length(features["text"])[:, None] > 9
            return {"x": features["x"] + tf.cast(is_long, "float32")}
    """
    rows = [example(x=[1.0] * 4, label=1, text=text) for text in ("a" * 50_000_000, "b")]
    write_records(tmp_path / "rows.gz", rows)
    options = {"train": tmp_path / "rows.gz", "eval": None, "global_batch_size": 2, "steps": 1}
    run = Run(tmp_path, data, module=write_module(tmp_path, reads_text), workers=1, **options)
    run.train()
    assert sum(path.stat().st_size for path in (run.dir / "model").rglob("*")) < 1_000_000


def test_an_unsupported_keras_is_named_before_anything_starts(tmp_path, data):
    (record := tmp_path / "packages/keras-3.12.0.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: keras\nVersion: 3.12.0\n")
    run = Run(tmp_path, data)
    variables = run.environment | {"PYTHONPATH": str(record.parent)}
    output = cli(*run.arguments(), expect=2, env=variables, fresh=True)
    assert re.search(r"keras 3\.12\.0 is installed, .*\s+pip\s+install\s+'keras", output)
    assert "Traceback" not in output
    assert not run.dir.exists()
