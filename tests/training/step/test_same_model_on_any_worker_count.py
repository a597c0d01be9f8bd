import json
import runpy
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support.data import TRAIN_ROWS, example, write_records
from tests.support.runs import MODELS, Run, assert_close_states
from tfx_convoy.config.spec import JobSpec
from tfx_convoy.data.feed import handovers
from tfx_convoy.data.order import DataOrder
from tfx_convoy.data.packed import PackedSplit
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.serving.session import SessionModel

BATCH, STEPS, SEED = 25, 30, 7  # three epochs; 4 does not divide the batch
TARGETS = ["label", "amount", "tags"]
LAYOUTS = [(1, 1), (1, 4), (2, 2), (4, 1)]  # workers, and devices for each
ONE = LAYOUTS[0]
INPUTS = ["id", "x", "city", "tokens"]


def varied_run(folder, data, workers, **options):
    settings = {
        "module": MODELS / "varied.py",
        "label_key": TARGETS,
        "sample_weight_key": "weight",
        "steps": STEPS,
        "global_batch_size": BATCH,
        "seed": SEED,
        "workers": workers,
    }
    return Run(folder, data, **settings | options)


@pytest.fixture(scope="module")
def runs(data, tmp_path_factory):
    runs = {}
    for workers, devices in LAYOUTS:
        run = runs[workers, devices] = varied_run(tmp_path_factory.mktemp("run"), data, workers)
        run.train(devices_per_worker=devices)
    return runs


@pytest.mark.parametrize("layout", LAYOUTS[1:], ids=str)
def test_every_layout_gives_one_devices_model(runs, layout):
    assert_close_states(runs[layout].last_state(), runs[ONE].last_state())


def test_one_worker_gives_what_keras_itself_makes_of_the_same_batches(runs):
    module = runpy.run_path(str(MODELS / "varied.py"))
    keras.utils.set_random_seed(SEED)
    model = module["model_fn"](SimpleNamespace(custom_config={}))
    # Keras takes an embedding gradient's norm before it adds up repeated rows, which is not the
    # gradient's norm and would differ with the split.
    apply = model.optimizer.apply
    model.optimizer.apply = lambda grads, weights: apply(
        [*map(tf.convert_to_tensor, grads)], weights
    )
    before = model.get_layer("hidden").kernel.numpy()
    run = RunDirectory(str(runs[ONE].dir))
    packed = PackedSplit(run, "train", run.read_document("job.json", JobSpec).train_files)
    order = DataOrder.for_data(packed.records, packed.record_bytes, BATCH, SEED)
    stream = handovers(lambda ids: [packed.read(ids)], order, 0, range(BATCH))
    batches = (batch for _, some in stream for batch in some)
    for _, batch in zip(range(STEPS), batches, strict=False):
        parsed = tf.io.parse_example(tf.constant(batch), module["feature_spec_fn"]())
        x, y = ({key: parsed[key] for key in keys} for keys in (INPUTS, TARGETS))
        model.train_step((x, y, parsed["weight"]))

    assert np.abs(model.get_layer("hidden").kernel.numpy() - before).max() > 0.1
    expected = [(v.path, v.numpy()) for v in model.weights + model.optimizer.variables]
    assert_close_states(runs[ONE].last_state()[: len(expected)], expected)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_training_sees_each_record_once_an_epoch(runs, layout):
    (seen,) = (value for path, value in runs[layout].last_state() if path.endswith("/seen"))
    assert seen.tolist() == [3] * TRAIN_ROWS


def test_the_strategy_and_the_uneven_split_are_printed(runs):
    assert "4 workers (multi-worker); global batch 25 = 7 + 6 + 6 + 6 per" in runs[4, 1].output
    assert "4 CPU devices (mirrored); global batch 25 = 7 + 6 + 6 + 6 per" in runs[1, 4].output


def test_every_rank_exits_0(runs):
    assert [worker["exit_code"] for worker in runs[4, 1].status()["workers"]] == [0] * 4


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_metrics_are_those_of_the_exported_model(runs, data, layout):
    column = {key: np.array([row[key] for row in data.eval]) for key in data.eval[0]}
    with SessionModel(runs[layout].dir / "model") as model:
        unlabelled = [example(**{key: row[key] for key in INPUTS}) for row in data.eval]
        outputs = model.predict(unlabelled)
    weight, label, chance = column["weight"], column["label"], outputs["label"][:, 0]
    error = outputs["amount"][:, 0] - column["amount"]
    picked = np.take_along_axis(outputs["tags"], column["tags"][..., None], -1)[..., 0]
    present = column["tokens"] > 0
    surprise = -np.log(np.where(label, chance, 1 - chance))
    by_tag = -np.log(picked) * present * weight[:, None]

    def of_batches(loss):
        """Keras takes the mean of its batches' losses, each counted by its rows."""
        batches = np.split(np.arange(len(label)), range(BATCH, len(label), BATCH))
        return np.average([*map(loss, batches)], weights=[*map(len, batches)])

    metrics = runs[layout].status()["metrics"]
    total = metrics.pop("loss")
    assert metrics == pytest.approx(
        {
            "label_accuracy": np.mean((chance > 0.5) == label),
            "label_loss": of_batches(lambda n: np.average(surprise[n], weights=weight[n])),
            "amount_mae": np.average(np.abs(error), weights=weight),
            "amount_loss": of_batches(lambda n: np.sum(weight[n] * error[n] ** 2)),
            "tags_loss": of_batches(lambda n: np.sum(by_tag[n]) / present[n].sum()),
        },
        rel=1e-4,
    )
    terms = metrics["label_loss"] + 0.02 * metrics["amount_loss"] + 0.5 * metrics["tags_loss"]
    assert total > terms  # by the regularizers
    assert total == pytest.approx(runs[ONE].status()["metrics"]["loss"], rel=1e-4)


def test_a_run_resumes_on_any_other_strategy(runs, data, tmp_path):
    run = varied_run(tmp_path, data, workers=3)
    run.train(steps=13)
    run.train(steps=19, workers=1, devices_per_worker=2)
    run.train(workers=2, devices_per_worker=2)
    assert [event["step"] for event in run.events("restored")] == [0, 13, 19]
    assert_close_states(run.last_state(), runs[ONE].last_state())


@pytest.mark.soak
def test_evaluation_of_fewer_rows_than_replicas(data, tmp_path):
    write_records(tmp_path / "one", [example(**data.eval[0])])
    config = json.dumps({"activity": 0})
    run = varied_run(tmp_path, data, 2, eval=tmp_path / "one", steps=1, custom_config=config)
    run.train(devices_per_worker=2)
    metrics = run.status()["metrics"]
    (kernel,) = (value for path, value in run.last_state() if path == "hidden/kernel")
    terms = metrics["label_loss"] + 0.02 * metrics["amount_loss"] + 0.5 * metrics["tags_loss"]
    assert metrics["loss"] == pytest.approx(terms + 0.01 * np.sum(kernel**2), rel=1e-5)
