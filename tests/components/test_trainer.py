import pytest
from tfx import v1 as tfx

from tests.support.pipelines import artifacts
from tests.support.runs import CHECKOUT, cli
from tfx_convoy.components import Distribution, Trainer
from tfx_convoy.core.errors import InputError

EXAMPLE = CHECKOUT / "components/trainer"


def channel(name):
    return tfx.dsl.Channel(type=getattr(tfx.types.standard_artifacts, name))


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
        ({"train_args": tfx.proto.TrainArgs()}, "no num_steps"),
        ({"custom_config": {"layer": object()}}, "custom_config.layer"),
        ({"base_model": channel("Model")}, "cannot warm-start"),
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


def test_the_example_runs(tmp_path):
    assert "The pipeline has finished." in cli("run", EXAMPLE / "example.py", cwd=tmp_path)
    (model,) = artifacts(tmp_path / "runs/trainer-example", "Model")
    assert model.custom_properties["eval_mae"].double_value < 0.05
