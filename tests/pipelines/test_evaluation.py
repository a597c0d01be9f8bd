"""The helper's EvalConfig, in the real Evaluator."""

import itertools
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tests.support.data import example, write_records
from tests.support.pipelines import channel, new_artifact
from tests.support.serving import X, save_model
from tfx_convoy.components import Evaluator, Gate
from tfx_convoy.components.evaluator.executor import Executor
from tfx_convoy.components.evaluator.results import overall_metrics
from tfx_convoy.errors import InputError
from tfx_convoy.pipelines import Threshold, eval_config, refusal

AUC = Threshold(metric="AUC", at_least=0.6)


def logit(features):
    return tf.reduce_sum(features["x"][:, :2], 1, keepdims=True)


def three_classes(features):
    return tf.concat([-logit(features), logit(features), logit(features) * 0 - 9], 1)


@pytest.fixture
def evaluate(tmp_path, data):
    executions = itertools.count(1)

    def new(kind):
        return new_artifact(tmp_path, kind, next(executions), root="root")

    def model(compute, spec=X):
        artifact = new("Model")
        folder = Path(artifact.uri, "Format-Serving")
        save_model(folder, lambda _, features: compute(features), spec=spec)
        return [artifact]

    def run(
        compute,
        *thresholds,
        label="label",
        baseline=None,
        baseline_spec=X,
        file=None,
        gate=None,
        **options,
    ):
        """Whether the model is blessed, its metrics, and the table of failures."""
        examples = new("Examples")
        examples.split_names = json.dumps(["eval"])
        Path(examples.uri, "Split-eval").mkdir()
        shutil.copy(file or data.folder / "eval.gz", f"{examples.uri}/Split-eval")
        inputs = {"examples": [examples], "model": model(compute)}
        inputs |= {"baseline_model": model(baseline, baseline_spec)} if baseline else {}
        evaluation, blessing = new("ModelEvaluation"), new("ModelBlessing")
        config = eval_config(label, thresholds=thresholds, transform=False, **options)
        gating = {"gate": gate, "task": options["task"]} if gate else {}
        component = Evaluator(channel("Examples"), channel("Model"), eval_config=config, **gating)
        beam = ["--runner=FnApiRunner", "--sdk_container_image=unused"]
        executor = Executor(
            Executor.Context(beam_pipeline_args=beam, tmp_dir=str(tmp_path), unique_id="1")
        )
        outputs = {"evaluation": [evaluation], "blessing": [blessing]}
        executor.Do(inputs, outputs, component.exec_properties)
        blessed = bool(blessing.get_int_custom_property("blessed"))
        assert Path(blessing.uri, "BLESSED" if blessed else "NOT_BLESSED").exists()
        assert len(list(Path(blessing.uri).glob("*BLESSED"))) == 1
        table = refusal.gate_lines(blessing.uri) or refusal.explain(evaluation.uri)
        return blessed, overall_metrics(evaluation.uri), table

    return run


def test_a_first_binary_model_is_blessed_although_a_small_slice_is_poor(evaluate):
    # Each value of `label` is a slice of one class, whose AUC is 0.
    blessed, metrics, _ = evaluate(
        lambda f: tf.sigmoid(logit(f)), AUC, task="binary", slices=["label"]
    )
    assert blessed
    assert metrics["auc"] > 0.99
    assert metrics["example_count"] == 101


def test_logits_are_refused_although_their_metrics_look_fine(evaluate):
    blessed, metrics, table = evaluate(logit, AUC)
    assert metrics["auc"] > 0.9
    assert not blessed
    assert re.search(r"not_probabilities +0\.\d+ +<= 0 +none +all rows", table)
    assert "If they are logits" in table


@pytest.mark.parametrize("activation", [tf.nn.softmax, tf.sigmoid], ids=["softmax", "sigmoid"])
def test_a_multiclass_model_must_give_a_distribution(evaluate, activation):
    threshold = Threshold(metric="SparseCategoricalAccuracy", at_least=0.9)
    blessed, metrics, _ = evaluate(
        lambda f: activation(three_classes(f) + 1), threshold, task="multiclass"
    )
    assert metrics["sparse_categorical_accuracy"] == 1
    assert blessed == (activation is tf.nn.softmax)


def test_a_model_of_nans_is_not_blessed_on_accuracy(evaluate):
    threshold = Threshold(metric="BinaryAccuracy", at_least=0.3)
    blessed, metrics, _ = evaluate(lambda f: logit(f) * float("nan"), threshold)
    assert metrics["binary_accuracy"] > 0.3
    assert not blessed


def test_the_table_has_metric_threshold_baseline_and_slice(evaluate):
    def off_by(error):
        return lambda features: features["x"][:, 2:3] * 2 + error

    blessed, _, table = evaluate(
        off_by(0.5),
        Threshold(metric="MeanAbsoluteError", at_most=1, max_regression=0.1),
        Threshold(metric="MeanAbsoluteError", at_most=0.4, max_regression=None, slice="city"),
        label="amount",
        baseline=off_by(0.25),
        sample_weight_key="weight",
        task="regression",
        slices=["town"],
    )
    rows = [re.split(r"  +", line.strip()) for line in table.splitlines()]
    assert not blessed
    assert rows[0] == ["metric", "value", "threshold", "baseline", "slice"]
    assert ["mean_absolute_error", "0.5", "<= baseline +0.1", "0.25", "all rows"] in rows
    assert ["mean_absolute_error", "0.5", "<= 0.4", "0.25", "city=oslo"] in rows
    assert rows[-1] == ["The data has no feature town to slice by."]


def test_a_baseline_that_cannot_read_the_data_is_named_with_a_way_past_it(evaluate):
    def chance(features):
        return tf.sigmoid(logit(features))

    old = {"baseline": chance, "baseline_spec": X | {"gone": tf.io.FixedLenFeature([], tf.int64)}}
    with pytest.raises(InputError, match=r"(?s)cannot read this data.* gone .*max_regression=None"):
        evaluate(chance, AUC, **old)
    assert evaluate(chance, Threshold(metric="AUC", at_least=0.6, max_regression=None), **old)[0]


@pytest.mark.parametrize(("error", "is_blessed"), [(0.1, True), (0.5, False)])
def test_a_first_empty_cell_leaves_the_other_rows_to_compare_on(
    evaluate, tmp_path, error, is_blessed
):
    rows = [example(x=[1.0] * 4, amount=1.0, **({"age": 3} if n else {})) for n in range(9)]
    blessed, metrics, _ = evaluate(
        lambda features: features["x"][:, :1] + error,
        Threshold(metric="MeanAbsoluteError", at_most=1),
        label="amount",
        file=write_records(tmp_path / "eval.gz", rows),
        baseline=lambda features: features["x"][:, :1] + 0.25,
        baseline_spec=X | {"age": tf.io.FixedLenFeature([], tf.int64)},
    )
    assert (blessed, metrics["example_count"]) == (is_blessed, 9 if is_blessed else 8)


def test_with_a_gate_neither_chance_refuses_a_model_nor_a_loose_threshold_passes_one(
    evaluate, tmp_path
):
    chance = np.random.default_rng(0)
    x = chance.normal(size=(400, 4))
    better, worse = sorted([1, 2], key=lambda column: np.abs(x[:, column]).mean())
    rows = [example(x=each, amount=each[0]) for each in x]
    given = {
        "label": "amount",
        "file": write_records(tmp_path / "eval.gz", rows),
        "task": "regression",
    }

    def off_by(column, factor=1):
        return lambda features: (
            features["x"][:, :1] + factor * features["x"][:, column : column + 1]
        )

    def outcome(model, max_regression, **gate):
        threshold = Threshold(metric="MeanAbsoluteError", at_most=9, max_regression=max_regression)
        return evaluate(model, threshold, baseline=off_by(better), **given, **gate)

    assert not outcome(off_by(worse), 0)[0]
    blessed, metrics, _ = outcome(off_by(worse), 0, gate=Gate())
    assert (blessed, metrics["example_count"]) == (True, 400)
    blessed, _, table = outcome(off_by(better, 1.1), 0, gate=Gate(tolerance=9))
    assert (blessed, "<= baseline +0" in table) == (False, True)
    blessed, _, table = outcome(off_by(better, 1.1), 5, gate=Gate())
    assert not blessed
    assert re.search(r"served +all rows +400 .* \+21\.0% \(\+1.* to \+2.*\) +worse", table)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Threshold(metric="AUC", max_regression=0.1), "could never bless a first model"),
        (lambda: Threshold(metric="AUC", at_least=92), "is at most 1"),
        (lambda: Threshold(metric="MeanSquaredError", at_most=-1), "never negative"),
        (
            lambda: eval_config("y", None, [AUC, Threshold(metric="AUC", at_most=0.5)]),
            "no model can",
        ),
        (lambda: eval_config("y", None, [AUC], task="regression"), "AUC is for binary models"),
        (lambda: eval_config("y", None, [AUC], task="ranking"), "give binary, multiclass or"),
        (lambda: eval_config("y", None, [AUC], slices="city"), "give a list"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(InputError, match=message):
        build()
