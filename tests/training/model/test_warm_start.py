import keras
import numpy as np
import pytest

from tests.support.data import example
from tests.support.modules import Stepper, build, make_job, write_module
from tests.support.runs import Run
from tfx_convoy.config.spec import PinnedInput
from tfx_convoy.errors import InputError
from tfx_convoy.storage import Store
from tfx_convoy.training.model.transform import TransformOutput
from tfx_convoy.training.model.warm_start import warm_start

BASE = """
    def model_fn(context):
        x = keras.Input((4,), name="x")
        hidden = keras.layers.Dropout(0.1)(keras.layers.Dense(3, name="body")(x))
        hidden = keras.layers.Dense(2, name="old", use_bias=False)(hidden)
        return compiled(keras.Model(x, keras.layers.Dense(1, name="head")(hidden)))
"""


@pytest.fixture
def base(tmp_path, data):
    return exported(tmp_path, data, BASE)


def exported(tmp_path, data, changes):
    job = make_job(tmp_path, data, changes)
    stepper = Stepper(job, [example(**data.train[0])], [])
    stepper.run(0, 3)
    stepper.export()
    pinned = PinnedInput.of("base model", f"{job.run_dir}/model")
    return stepper.user_model.model, job.model_copy(update={"base_model": pinned})


def new_model(*names):
    x = hidden = keras.Input((4,))
    for name, units in zip(names, (3, 5, 1), strict=True):
        hidden = keras.layers.Dense(units, name=name, use_bias=units != 5)(hidden)
    return keras.Model(x, hidden)


def test_the_report_says_what_was_loaded_and_what_was_not(base, tmp_path):
    trained, job = base
    model = new_model("body", "new", "head")
    assert warm_start(model, job) == (
        f"Warm start: loaded 3 of 5 weights from {job.base_model.url}. Not loaded: "
        "head/kernel (shape [2, 1], now [5, 1]), new/kernel (not in the base). "
        "Left over in the base: old/kernel."
    )
    np.testing.assert_array_equal(*(m.get_layer("body").kernel for m in (model, trained)))


def test_a_base_with_nothing_in_common_is_refused(base, tmp_path):
    with pytest.raises(InputError, match="loaded 0 of 5 weights"):
        warm_start(new_model("a", "b", "c"), base[1])


def embedding_model(rows):
    ids = keras.Input((), dtype="int64", name="id")
    return keras.Model(ids, keras.layers.Embedding(rows, 1, name="cities")(ids))


def test_a_changed_vocabulary_is_remapped_or_refused(tmp_path, data):
    changes = """
        SPEC["id"] = tf.io.FixedLenFeature([], tf.int64)
        def model_fn(context):
            ids = keras.Input((), dtype="int64", name="id")
            rows = keras.initializers.Constant([[1.0], [2], [3], [4]])
            table = keras.layers.Embedding(4, 1, rows, name="cities")
            return compiled(keras.Model(ids, table(ids % 4)), keras.optimizers.SGD(0.0))
    """
    job = exported(tmp_path, data, changes)[1]
    Store(str(tmp_path)).write("run/model/assets/city", b"oslo\nrome\nbern\n")
    Store(str(tmp_path)).write("graph/transform_fn/assets/city", b"bern\nlima\noslo\nriga\n")
    output, model = TransformOutput(str(tmp_path / "graph")), embedding_model(5)
    with pytest.raises(InputError, match=r"vocabulary city differs.* vocabulary_rows_fn"):
        warm_start(model, job, output)
    with pytest.raises(InputError, match="pairs the layer towns"):
        warm_start(model, job, output, {"towns": "city"})
    _, lima, _, riga, _ = model.weights[0].numpy()[:, 0]
    assert "Rows moved for: city (2 of 4 values)" in warm_start(
        model, job, output, {"cities": "city"}
    )
    assert model.weights[0].numpy()[:, 0].tolist() == [3, lima, 1, riga, 4]


def test_a_lookup_layer_with_another_vocabulary_is_refused(tmp_path, data):
    changes = """
        SPEC["id"] = tf.io.FixedLenFeature([], tf.int64)
        def model_fn(context):
            ids = keras.Input((), dtype="int64", name="id")
            rows = keras.layers.IntegerLookup(vocabulary=[1, 2], name="known")(ids)
            return compiled(keras.Model(ids, keras.layers.Embedding(3, 1, name="cities")(rows)))
    """
    same, job = exported(tmp_path, data, changes)
    assert "loaded 1 of 1" in warm_start(same, job)
    other = build(make_job(tmp_path, data, changes.replace("[1, 2]", "[2, 1]"))).model
    with pytest.raises(InputError, match="layer known has another vocabulary"):
        warm_start(other, job)


def test_every_worker_starts_from_the_base(base, data, tmp_path):
    trained, job = base
    frozen_rate = BASE.replace("(hidden)))", "(hidden)), keras.optimizers.SGD(0.0))")
    module = write_module(tmp_path, frozen_rate)
    options = {"module": module, "base_model": job.base_model.url, "steps": 2, "seed": 9}
    run = Run(tmp_path / "next", data, **options)
    assert run.train().count("Warm start: loaded 5 of 5 weights") == 1

    x, y = (np.array([row[key] for row in data.eval]) for key in ("x", "label"))
    expected = keras.losses.BinaryCrossentropy()(y[:, None], trained(x))
    assert run.status()["metrics"]["loss"] == pytest.approx(float(expected), rel=1e-4)


def test_an_optimizer_that_copies_the_weights_starts_from_the_bases(base):
    trained, job = base
    model = new_model("body", "new", "head")
    model.compile(keras.optimizers.ScheduleFreeAdamW(0.0), "mse")
    model.optimizer.build(model.trainable_weights)
    warm_start(model, job)
    model.optimizer.apply([weight * 0 for weight in model.weights], model.weights)
    np.testing.assert_allclose(*(m.get_layer("body").kernel for m in (model, trained)), 1e-5)
