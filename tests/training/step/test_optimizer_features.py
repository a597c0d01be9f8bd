import json

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support.data import example, write_records
from tests.support.modules import Stepper, build, cpu_devices, make_job, write_module
from tests.support.runs import MODELS, Run
from tfx_convoy.errors import InputError
from tfx_convoy.serving.session import SessionModel
from tfx_convoy.training.step.partition.plan import ALL_REDUCE

TOLERANCE = {"float32": 1e-5, "mixed_float16": 2e-3, "mixed_bfloat16": 2e-2}


def optimizing_run(folder, data, policy, faults=(), rate=0.1, **options):
    # In float16 one heavy row overflows the gradients, on the one worker that gets it.
    heavy = 1e9 if policy == "mixed_float16" else 1.0
    rows = [row | {"weight": heavy} if row["id"] == 3 else row for row in data.train]
    folder.mkdir()
    settings = {
        "module": MODELS / "optimizing.py",
        "train": write_records(folder / "train", [example(**row) for row in rows]),
        "custom_config": json.dumps({"policy": policy, "rate": rate}),
        "sample_weight_key": "weight",
        "class_weight": '{"1": 2.5}',
        "rate_scaling": "linear",
        "warmup_steps": 30,
        "steps": 50,
        "checkpoint_every_steps": 10,
    }
    return Run(folder, data, faults, **settings | options)


def trained_state(run):
    skipped = ("kept", "rate_scale", "epoch_loss_sum_and_steps")
    return [item for item in run.last_state() if not item[0].endswith(skipped)]


@pytest.mark.soak
@pytest.mark.parametrize("policy", ["float32", "mixed_float16", "mixed_bfloat16"])
def test_two_workers_equal_one_and_are_exact_across_a_kill(data, tmp_path, policy):
    kill = {"at": "step", "step": 24, "rank": 1, "do": "kill"}
    one = optimizing_run(tmp_path / "one", data, policy, rate=0.2, workers=1)
    two = optimizing_run(tmp_path / "two", data, policy)
    killed = optimizing_run(tmp_path / "killed", data, policy, [kill])
    for run in (one, two, killed):
        run.train()

    assert killed.status()["restarts"] == 1
    assert killed.model_bits() == two.model_bits()
    for (path, left), (_, right) in zip(trained_state(two), trained_state(one), strict=True):
        # A metric's running total is large, so only its relative error can be small.
        relative = TOLERANCE[policy] / 100 if path.endswith("/total") else 1e-7
        np.testing.assert_allclose(left, right, relative, TOLERANCE[policy], err_msg=path)
    if policy == "mixed_float16":
        (scale,) = (value for path, value in two.last_state() if path.endswith("dynamic_scale"))
        assert scale == 256 / 2**3  # one overflow in each of three epochs
    with SessionModel(two.dir / "model") as model:
        chances = model.predict([example(**row) for row in data.eval])["outputs"][:, 0]
    assert np.mean((chances > 0.5) == [row["label"] for row in data.eval]) > 0.6


@pytest.mark.soak
def test_a_resume_on_another_worker_count_keeps_the_rate(data, tmp_path):
    run = optimizing_run(tmp_path / "run", data, "float32", rate_scaling="sqrt")
    run.train(steps=2)
    run.train(steps=4, workers=1)
    assert dict(run.last_state())["rate_scale"] == pytest.approx(2**0.5)


def test_warm_up_multiplies_the_modules_own_rate(tmp_path, data):
    changes = """
        def model_fn(context):
            model = network()
            model.layers[-1].activation = keras.activations.linear
            model.compile(keras.optimizers.SGD(0.5), lambda _, output: -output)
            return model
    """
    job = make_job(tmp_path, data, changes, warmup_steps=4)
    stepper = Stepper(job, [example(**data.train[0])], [])
    stepper.run(0, 6)
    bias = stepper.user_model.model.layers[-1].bias.numpy()
    assert bias == pytest.approx(0.5 * (1 / 4 + 2 / 4 + 3 / 4 + 1 + 1 + 1))
    assert stepper.user_model.model.optimizer.learning_rate == 0.5


def test_ema_weights_are_the_ones_exported(tmp_path, data):
    changes = "model_fn = lambda _: compiled(network(), keras.optimizers.SGD(0.5, use_ema=True))"
    run = Run(tmp_path, data, module=write_module(tmp_path, changes), steps=20, workers=1)
    run.train()
    state = dict(run.last_state())
    (average,) = (value for path, value in state.items() if path.endswith("kernel_average"))
    exported = keras.models.load_model(run.dir / "model.keras").layers[-1].kernel.numpy()
    assert (exported == average).all()
    assert (exported != state["dense/kernel"]).all()


@pytest.mark.parametrize("one_hot", [False, True])
def test_class_weights_count_in_training_only(tmp_path, data, one_hot):
    changes = """
        SPEC["weight"] = tf.io.FixedLenFeature([], tf.float32)
        SPEC["label"] = tf.io.FixedLenFeature([WIDTH], tf.int64)
        layers = [keras.Input((4,), name="x"), keras.layers.Dense(WIDTH)]
        model_fn = lambda _: compiled(keras.Sequential(layers))
    """.replace("WIDTH", "3" if one_hot else "1")
    labels = np.eye(3, dtype=int) if one_hot else range(3)
    records = [example(x=np.zeros(4), weight=2.0, label=label) for label in labels]
    train = write_records(tmp_path / "train", records)
    recipe = {"class_weight": {0: 0.0, 2: 5.0}, "sample_weight_key": "weight"}
    features = build(make_job(tmp_path, data, changes, train, **recipe)).features
    assert features.parse_for_training(tf.constant(records))[2].numpy().tolist() == [0, 2, 10]
    assert features.parse(tf.constant(records))[2].numpy().tolist() == [2, 2, 2]


def test_class_weights_are_refused_for_several_outputs(tmp_path, data):
    changes = """
        def model_fn(context):
            x = keras.Input((4,), name="x")
            return compiled(keras.Model(x, [keras.layers.Dense(1, name=n)(x) for n in "ab"]))
    """
    labels = {"a": "label", "b": "label"}
    with pytest.raises(InputError, match="class weights need one output"):
        build(make_job(tmp_path, data, changes, label_key=labels, class_weight={0: 2.0}))


@pytest.mark.parametrize(("table_rows", "numbers_sent"), [(3_000_000, 4 + 4), (10, 10)])
def test_a_large_table_sends_only_the_rows_that_were_used(tmp_path, data, table_rows, numbers_sent):
    changes = f"""
        SPEC["id"] = tf.io.FixedLenFeature([], tf.int64)
        def model_fn(context):
            table = keras.layers.Embedding({table_rows}, 1, embeddings_initializer="zeros")
            model = keras.Sequential([keras.Input((), dtype="int64", name="id"), table])
            model.compile(keras.optimizers.SGD(4.0), "mae")
            return model
    """
    ids = [0, table_rows - 1, 7, 7]
    records = [example(id=i, label=1) for i in ids]
    stepper = Stepper(make_job(tmp_path, data, changes), records, [], cpu_devices(2))
    stepper.run(0, 1)
    table = stepper.user_model.model.weights[0].numpy()[:, 0]
    sent = [each.inputs[0].shape for each in stepper.program.step.plan.of_kind(ALL_REDUCE)]
    assert sum(np.prod(shape) for shape in sent if shape not in [(), (2,)]) == numbers_sent
    assert {row: table[row] for row in np.flatnonzero(table)} == {0: 1, 7: 2, table_rows - 1: 1}
