import pytest
import tensorflow_model_analysis as tfma

from tests.support.runs import CHECKOUT
from tfx_convoy.components import Gate
from tfx_convoy.errors import InputError
from tfx_convoy.pipelines import Threshold, standard_pipeline
from tfx_convoy.pipelines.runner import load_pipeline


def pipeline(**changes):
    arguments = {
        "name": "test",
        "root": "unused",
        "data_dir": CHECKOUT / "pipelines/taxi",
        "module_file": CHECKOUT / "pipelines/taxi/model.py",
        "label_key": "label",
        "steps": 1,
        "global_batch_size": 8,
        "thresholds": [Threshold(metric="AUC", at_least=0.5)],
    }
    return standard_pipeline(**arguments | changes)


def test_beam_runs_in_process_unless_a_runner_is_named():
    assert "--runner=FnApiRunner" in pipeline(beam_pipeline_args=["--a=1"]).beam_pipeline_args
    for own in (
        ["--runner=DataflowRunner", "--sdk_container_image=x"],
        ["--runner", "FlinkRunner"],
    ):
        assert pipeline(beam_pipeline_args=own).beam_pipeline_args == own


@pytest.mark.parametrize("flags", ["--runner=DataflowRunner", "--runner=Flink --flink_master=a:1"])
def test_remote_beam_workers_need_an_image(flags):
    with pytest.raises(InputError, match="would lack tfx-convoy"):
        pipeline(beam_pipeline_args=flags.split())


def test_an_upper_bound_means_that_lower_is_better():
    config = Threshold(metric="MeanSquaredError", at_most=0, max_regression=0.5).metric_config()
    assert config.threshold.value_threshold.HasField("upper_bound")
    assert config.threshold.change_threshold.direction == tfma.MetricDirection.LOWER_IS_BETTER
    assert config.threshold.change_threshold.absolute.value == 0.5


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Threshold(metric="AUC"), "needs either at_least or at_most"),
        (lambda: Threshold(metric="auc", at_least=0.5), "has no metric auc"),
        (lambda: pipeline(thresholds=[]), "no model is ever blessed"),
        (lambda: pipeline(thresholds=[], gate=Gate()), "the gate needs to know the task"),
        (lambda: pipeline(allow_gaps=True, schema_file="s"), "leave allow_gaps out"),
        (lambda: pipeline(preprocessing_file="absent.py"), "absent.py does not exist"),
        (lambda: pipeline(root="gs://bucket/x"), "give a metadata_connection_config"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(InputError, match=message):
        build()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("pipeline = None", "must define create_pipeline"),
        ("def create_pipeline():\n    return missing", "return missing"),
        ("def create_pipeline(:", "SyntaxError"),
    ],
)
def test_a_wrong_pipeline_file(tmp_path, text, message):
    (tmp_path / "pipeline.py").write_text(text)
    with pytest.raises(InputError, match=message):
        load_pipeline(tmp_path / "pipeline.py")
