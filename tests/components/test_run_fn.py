import json
import shutil
import textwrap
from pathlib import Path

import pytest
from tensorflow_metadata.proto.v0 import statistics_pb2
from tfx import v1 as tfx
from tfx.components.trainer.executor import GenericExecutor
from tfx.dsl.components.base.executor_spec import ExecutorClassSpec

from tests.support.pipelines import channel, new_artifact
from tests.support.runs import MODELS, Run
from tfx_convoy.components import Trainer
from tfx_convoy.components.trainer.executor import Executor
from tfx_convoy.config.module_sources import read_module_file
from tfx_convoy.config.run_fn import recipe_for
from tfx_convoy.errors import InputError

STOCK = {"label_key": None, "global_batch_size": None, "checkpoint_every_steps": None}


def module(folder, text):
    (folder / "stock_module.py").write_text(textwrap.dedent(text))
    return folder / "stock_module.py"


@pytest.mark.parametrize("shares", [True, pytest.param(False, marks=pytest.mark.soak)])
def test_a_stock_module_is_restarted_from_its_own_checkpoints(data, tmp_path, shares):
    faults = [
        {"at": "epoch", "step": 1, "rank": 1, "do": "kill"},
        # Rank 0 may still save epoch 1, and each attempt must have one more to save.
        {"at": "epoch", "step": 3, "do": "raise"},
        {"at": "epoch", "step": 4, "do": "stick"},
    ]
    options = {"module": MODELS / "stock.py", "train": data.folder / "train-0.gz", "steps": 5}
    run = Run(
        tmp_path, data, faults, **STOCK | options, hang_timeout=3, max_restarts=1, warmup_steps=5
    )
    run.options["no_share_fit"] = None if shares else True
    run.train()

    causes = [restart["cause"] for restart in run.status()["restart_log"]]
    assert len(causes) == 3
    assert "rank 1 was killed by SIGKILL" in causes[0]
    assert "the flaky service is down" in causes[1]
    assert "hung: idle on one line of the program" in causes[2]
    facts = json.loads((run.dir / "model/facts.json").read_text())
    assert facts["first_epoch"] == 4
    assert facts["tf_config"]["task"] == {"type": "worker", "index": 0}
    assert len(facts["tf_config"]["cluster"]["worker"]) == 2
    assert facts["keras"].startswith("tf_keras.")
    assert "Running run_fn on 2 workers (multi-worker)" in run.output
    assert "these have no effect: warmup_steps." in run.output
    assert ("has loaded a state of its own" in run.output) == shares
    assert (run.status()["goodput"] is not None) == shares
    assert "had already finished" in run.train()
    assert "custom config: was" in run.train(expect=2, custom_config='{"a": 1}')


def test_a_mistake_in_run_fn_is_tried_twice_and_shown_with_its_line(data, tmp_path):
    text = """
        import keras
        import tensorflow as tf
        def run_fn(fn_args):
            raise KeyError(f"Keras 3: {tf.keras.Model is keras.Model}")
    """
    run = Run(tmp_path, data, module=module(tmp_path, text), **STOCK, no_legacy_keras=True)
    assert "KeyError: 'Keras 3: True'" in run.train(expect=2)
    assert 'stock_module.py", line 5, in run_fn' in run.output
    assert "site-packages" not in run.output
    assert run.status()["restarts"] == 1


@pytest.mark.parametrize(("ending", "restarts"), [("raise OSError(name)", 1), ("os._exit(1)", 3)])
def test_writing_files_excuses_only_so_many_failures(data, tmp_path, ending, restarts):
    text = f"""
        import os, tempfile
        def run_fn(fn_args):
            name = tempfile.mkstemp(dir=fn_args.working_dir)[1]
            {ending}
    """
    run = Run(tmp_path, data, module=module(tmp_path, text), **STOCK, workers=1, max_restarts=1)
    assert "whatever it writes in between" in run.train(expect=1)
    assert run.status()["restarts"] == restarts


def test_run_fn_gets_the_fn_args_that_the_stock_trainer_gives(data, tmp_path, monkeypatch):
    kinds = ["Examples", "ExampleStatistics", "Schema", "TransformGraph", "HyperParameters"]
    examples, statistics, schema, graph, tuned = (new_artifact(tmp_path, kind) for kind in kinds)
    base, model = (new_artifact(tmp_path, "Model", execution) for execution in (1, 2))
    examples.split_names = statistics.split_names = json.dumps(["train", "eval"])
    counted = statistics_pb2.DatasetFeatureStatisticsList(datasets=[{"num_examples": 101}])
    for split in ("Split-train", "Split-eval"):
        for artifact in (examples, statistics):
            Path(artifact.uri, split).mkdir()
        shutil.copy(data.folder / "eval.gz", f"{examples.uri}/{split}")
        Path(statistics.uri, split, "FeatureStats.pb").write_bytes(counted.SerializeToString())
    Path(schema.uri, "schema.pbtxt").touch()
    Path(tuned.uri, "best_hyperparameters.txt").write_text('{"values": {"rate": 0.5}}')
    Path(base.uri, "Format-Serving").mkdir()
    Path(base.uri, "Format-Serving/saved_model.pb").touch()
    Path(graph.uri, "graph").touch()
    (tmp_path / "team").mkdir()
    (tmp_path / "team/__init__.py").touch()
    module(
        tmp_path / "team",
        """
        import json, os
        def train(fn_args):
            for folder in ("serving_model_dir", "eval_model_dir", "model_run_dir"):
                os.makedirs(getattr(fn_args, folder), exist_ok=True)
                with open(f"{getattr(fn_args, folder)}/args.json", "w") as file:
                    json.dump(vars(fn_args), file, default=str)
        """,
    )
    monkeypatch.syspath_prepend(tmp_path)
    arguments = {
        "transformed_examples": channel("Examples"),
        "transform_graph": channel("TransformGraph"),
        "run_fn": "team.stock_module.train",
        "train_args": tfx.proto.TrainArgs(num_steps=5),
        "eval_args": tfx.proto.EvalArgs(num_steps=2),
        "custom_config": {"proto": tfx.proto.TrainArgs(num_steps=1)},
        "custom_executor_spec": ExecutorClassSpec(GenericExecutor),
    }
    inputs = {"examples": [examples], "statistics": [statistics], "schema": [schema]}
    inputs |= {"transform_graph": [graph], "hyperparameters": [tuned], "base_model": [base]}
    outputs = {"model": [model], "model_run": [new_artifact(tmp_path, "ModelRun")]}
    Executor().Do(inputs, outputs, Trainer(**arguments).exec_properties)

    stock_properties = tfx.components.Trainer(**arguments).exec_properties
    expected = vars(GenericExecutor()._GetFnArgs(inputs, outputs, stock_properties))
    for folder in ("serving_model_dir", "eval_model_dir", "model_run_dir"):
        given = json.loads(Path(expected.pop(folder), "args.json").read_text())
    for own in ("working_dir", "data_accessor"):
        assert given[own]
        del expected[own]
    assert json.loads(json.dumps(expected, default=str)).items() <= given.items()


@pytest.mark.parametrize(
    "text",
    [
        "def trainer_fn(hparams, schema): pass",
        "def run_fn(args): tf.estimator.train_and_evaluate()",
        "from tensorflow import estimator as tf_estimator\ndef run_fn(args): pass",
        "import tensorflow_estimator.python\ndef model_fn(features, labels, mode): pass",
    ],
)
def test_an_estimator_module_is_pointed_to_the_migration_page(tmp_path, text):
    with pytest.raises(InputError, match=r"tf\.estimator.*docs/migration\.md"):
        Trainer(examples=channel("Examples"), module_file=module(tmp_path, text))


@pytest.mark.parametrize(
    ("text", "with_settings", "through_model_fn"),
    [
        ("from shared import run_fn", True, False),
        ("from shared import *", False, False),
        ("from shared import *", True, True),
        ("run_fn = model_fn = None", False, False),
        ("run_fn = model_fn = None", True, True),
    ],
)
def test_which_function_trains(tmp_path, text, with_settings, through_model_fn):
    settings = {"label_key": "y", "global_batch_size": 2} if with_settings else {}
    recipe = recipe_for(read_module_file(module(tmp_path, text)), settings, None)
    assert (recipe is not None) == through_model_fn
