import functools
import json
import shutil
from pathlib import Path

import pytest
from tfx import v1 as tfx
from tfx.orchestration.portable import launcher

from tests.support.modules import write_module
from tests.support.pipelines import channel, new_artifact
from tests.support.runs import CHECKOUT
from tfx_convoy.components import Distribution, Trainer
from tfx_convoy.components.trainer.executor import Executor
from tfx_convoy.errors import InputError

EXAMPLE = CHECKOUT / "components/trainer"


def trainer(**changes):
    arguments = {
        "examples": channel("Examples"),
        "module_file": EXAMPLE / "model.py",
        "train_args": tfx.proto.TrainArgs(num_steps=5),
        "label_key": "product",
        "global_batch_size": 4,
    }
    return Trainer(**arguments | changes)


def test_it_is_a_trainer_with_the_same_inputs_and_outputs():
    stock = tfx.components.Trainer
    assert isinstance(trainer(), stock)
    assert Trainer.SPEC_CLASS.INPUTS == stock.SPEC_CLASS.INPUTS
    assert Trainer.SPEC_CLASS.OUTPUTS == stock.SPEC_CLASS.OUTPUTS
    assert set(trainer().outputs) == {"model", "model_run"}


def test_the_executors_class_path_is_fixed():
    assert Trainer.EXECUTOR_SPEC.class_path == "tfx_convoy.components.trainer.executor.Executor"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"distribution": Distribution(workers=5)}, "4 is smaller than the 5 replicas"),
        ({"distribution": 2}, "distribution is 2"),
        ({"global_batch_size": "64"}, "global_batch_size is '64'"),
        ({"module_file": "absent.py"}, "absent.py does not exist"),
        ({"train_args": tfx.proto.TrainArgs()}, "either steps or epochs"),
        ({"custom_config": {"layer": object()}}, "custom_config.layer"),
        ({"epochs": 2}, "either steps or epochs"),
        ({"global_batch_size": None}, r"has no run_fn, so it needs global_batch_size"),
        ({"legacy_keras": True}, "legacy_keras is for run_fn modules"),
        ({"run_fn": "team.module.run_fn"}, "exactly one of module_file and run_fn"),
        ({"custom_executor_spec": Trainer.EXECUTOR_SPEC}, "cannot use custom_executor_spec"),
        ({"rate_scaling": "square"}, "rate_scaling is 'square'"),
        (
            {
                "examples": tfx.components.CsvExampleGen("data").outputs["examples"],
                "transform_graph": channel("TransformGraph"),
            },
            "needs transformed examples",
        ),
    ],
)
def test_mistakes_are_caught_when_the_pipeline_is_built(changes, message):
    with pytest.raises(InputError, match=message):
        trainer(**changes)


def test_the_executor_passes_on_its_inputs_and_arguments(data, tmp_path, capsys):
    artifact = functools.partial(new_artifact, tmp_path)
    examples, tuned, model, model_run = map(
        artifact, ["Examples", "HyperParameters", "Model", "ModelRun"]
    )
    examples.split_names = json.dumps(["fit", "eval"])
    for split, file in (("fit", "train-1"), ("eval", "eval.gz")):
        Path(examples.uri, f"Split-{split}").mkdir()
        shutil.copy(data.folder / file, f"{examples.uri}/Split-{split}")
    Path(tuned.uri, "best_hyperparameters.txt").write_text('{"values": {"rate": 0.5}}')
    changes = """
        def model_fn(context):
            assert context.hyperparameters == {"values": {"rate": 0.5}}
            counts = [keras.metrics.TruePositives, keras.metrics.FalsePositives]
            return compiled(network(), metrics=[count(0.0) for count in counts])
    """
    component = trainer(
        module_file=write_module(tmp_path, changes),
        label_key="label",
        train_args=tfx.proto.TrainArgs(num_steps=5, splits=["fit"]),
        eval_args=tfx.proto.EvalArgs(num_steps=3),
    )
    inputs = {"examples": [examples], "hyperparameters": [tuned]}
    Executor().Do(inputs, {"model": [model], "model_run": [model_run]}, component.exec_properties)
    rows = [model.get_float_custom_property(f"eval_{kind}_positives") for kind in ("true", "false")]
    assert sum(rows) == 3 * 4
    assert Path(model.uri, "Format-Keras/model.keras").exists()

    component = trainer(
        module_file=write_module(tmp_path),
        label_key="label",
        train_args=tfx.proto.TrainArgs(splits=["fit"]),
        epochs=2,
    )
    base, model = model, artifact("Model", 2)
    inputs = {"examples": [examples], "base_model": [base]}
    Executor().Do(inputs, {"model": [model], "model_run": [model_run]}, component.exec_properties)
    assert model.get_int_custom_property("steps") == 2 * 60 // 4
    assert "Warm start: loaded 2 of 2 weights" in capsys.readouterr().out


def test_a_run_is_kept_until_tfx_has_recorded_its_model(data, tmp_path, monkeypatch, capsys):
    for split in ("train", "eval"):
        (folder := tmp_path / f"examples/Split-{split}").mkdir(parents=True)
        shutil.copy(data.folder / "eval.gz", folder)
    kind, splits = tfx.types.standard_artifacts.Examples, {"split_names": '["train", "eval"]'}
    metadata = tfx.orchestration.metadata.sqlite_metadata_connection_config(f"{tmp_path}/db")

    def run_pipeline():
        source = tfx.dsl.Importer(str(tmp_path / "examples"), kind, properties=splits)
        examples = source.outputs["result"]
        node = trainer(examples=examples, module_file=write_module(tmp_path), label_key="label")
        pipeline = tfx.dsl.Pipeline("p", str(tmp_path / "root"), metadata, [source, node])
        tfx.orchestration.LocalDagRunner().run(pipeline)
        return capsys.readouterr().out

    with monkeypatch.context() as patch:
        patch.setattr(launcher.Launcher, "_publish_successful_execution", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run_pipeline()
    cache = tmp_path / "root/Trainer/runs/cache"
    (run,) = set(cache.parent.iterdir()) - {cache}
    assert list(run.glob("checkpoints/*"))
    assert not list(run.rglob("part-*"))
    assert "had already finished" in run_pipeline()
    assert not run.exists()
    assert len(list(cache.glob("packs/*/manifest.json"))) == 1, "both splits have one content"
