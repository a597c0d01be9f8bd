"""Large embedding tables, of which a step touches only the rows that it has used."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfx_convoy
from tests.support.data import example, write_records
from tests.support.modules import Stepper, cpu_devices, make_job
from tests.support.parity import Pair
from tfx_convoy.errors import InputError
from tfx_convoy.training import graphs
from tfx_convoy.training.step.partition.buffers import size_of
from tfx_convoy.training.step.partition.plan import ALL_REDUCE
from tfx_convoy.training.step.tables import LARGE_TABLE, updating_rows

ROWS = LARGE_TABLE // 2
MODULE = """
    import tfx_convoy
    from keras.optimizers import SGD, Adagrad, Adam
    SPEC["tokens"] = tf.io.FixedLenFeature([5], tf.int64)

    class Bag(keras.Layer):
        def __init__(self, rows, varies):
            super().__init__()
            self.table, self.varies = keras.layers.Embedding(rows, 2), varies
            self.table.build()
        def call(self, ids):
            if not self.varies:
                return tf.reduce_sum(self.table(ids), 1)
            used = tf.where(ids > 2)
            rows = self.table(tf.gather_nd(ids, used))
            return tf.math.unsorted_segment_sum(rows, used[:, 0], tf.shape(ids)[0])
        def compute_output_shape(self, shape):
            return shape[0], 2

    inputs_fn = lambda features: features["tokens"]

    def model_fn(context):
        ids = keras.Input((5,), dtype="int64")
        bag = Bag(ROWS, VARIES)(ids)
        model = keras.Model(ids, keras.layers.Dense(1, activation="sigmoid")(bag))
        model.compile(OPTIMIZER, LOSS, jit_compile=JIT)
        return model
"""


def module(optimizer, *, varies=False, loss="mse", rows=ROWS, jit=False):
    values = {
        "OPTIMIZER": optimizer,
        "VARIES": varies,
        "LOSS": repr(loss),
        "ROWS": rows,
        "JIT": jit,
    }
    text = MODULE
    for name, value in values.items():
        text = text.replace(name, str(value))
    return text


@pytest.mark.parametrize(
    ("optimizer", "varies", "by_rows"),
    [
        ("SGD(0.5, clipvalue=0.001)", False, True),
        ("Adagrad(0.5, global_clipnorm=0.01)", True, True),
        ("keras.optimizers.LossScaleOptimizer(Adagrad(0.5, clipnorm=0.01))", False, True),
        ("Adam(0.1)", True, False),
        ("SGD(0.5, momentum=0.9)", False, False),
        ("Adagrad(0.5, weight_decay=0.1)", False, False),
    ],
)
def test_the_result_is_that_of_the_dense_update(tmp_path, data, optimizer, varies, by_rows):
    pair = Pair(tmp_path, data, module(optimizer, varies=varies))
    pair.assert_equal_training()
    plan = pair.stepper.program.step.plan
    ops = graphs.op_types(pair.stepper.program.step.traced.function)
    scatters = {"ResourceScatterAdd", "ResourceScatterSub", "ResourceScatterUpdate"}
    assert bool(ops & scatters) == by_rows
    assert sum(size_of(each.inputs[0]) for each in plan.of_kind(ALL_REDUCE)) < 500


@pytest.mark.parametrize(("devices", "jit"), [(1, True), (1, False), (3, False)])
def test_so_it_is_for_a_loss_over_the_whole_batch(tmp_path, data, devices, jit):
    changes = module("Adagrad(0.5, global_clipnorm=0.01)", loss="dice", jit=jit)
    Pair(tmp_path, data, changes, devices).assert_equal_training()


@pytest.mark.parametrize(
    "kind", [keras.optimizers.Adagrad, keras.optimizers.SGD, tfx_convoy.LazyAdam]
)
def test_no_op_of_the_update_makes_a_whole_table(kind):
    table, optimizer = keras.Variable(np.zeros((ROWS, 2), "float32")), kind(global_clipnorm=1)
    optimizer.build([table])

    def update(values, numbers):
        with updating_rows(are_summed=True):
            optimizer.apply([tf.IndexedSlices(values, numbers, [ROWS, 2])], [table])

    traced = graphs.trace(update, tf.TensorSpec([3, 2]), tf.TensorSpec([3], tf.int64))
    ops = [op for op in traced.graph.get_operations() if op.type != "ReadVariableOp"]
    assert [op.type for op in ops for t in op.outputs if t.shape == [ROWS, 2]] == []


def test_repeated_rows_count_one_by_one_where_keras_has_them_so():
    gradient = tf.IndexedSlices(tf.constant([[1.0], [2.0], [3.0]]), tf.constant([0, 0, 2]), [3, 1])
    tables = [keras.Variable(np.ones((3, 1), "float32")) for _ in range(2)]
    keras.optimizers.Adagrad(0.5).apply([gradient], tables[:1])
    with updating_rows(are_summed=False):
        keras.optimizers.Adagrad(0.5).apply([gradient], tables[1:])
    np.testing.assert_allclose(*tables, 1e-6)


@pytest.mark.parametrize("amsgrad", [False, True])
def test_lazy_adam_is_adam_on_the_used_rows(amsgrad):
    chance = np.random.default_rng(0)
    expected = chance.normal(size=(4, 2))
    table = keras.Variable(expected.astype("float32"))
    optimizer = tfx_convoy.LazyAdam(0.1, amsgrad=amsgrad)
    mean, square, largest = np.zeros((3, 4, 2))
    for step, used in enumerate([[0, 1, 1], [2], [1, 0]], 1):
        values, gradient = chance.normal(size=(len(used), 2)) / step**4, np.zeros((4, 2))
        optimizer.apply(
            [tf.IndexedSlices(tf.constant(values, "float32"), tf.constant(used))], [table]
        )
        np.add.at(gradient, used, values)
        for row in set(used):
            mean[row] = 0.9 * mean[row] + 0.1 * gradient[row]
            square[row] = 0.999 * square[row] + 0.001 * gradient[row] ** 2
            largest[row] = np.maximum(largest[row] * amsgrad, square[row])
            rate = 0.1 * np.sqrt(1 - 0.999**step) / (1 - 0.9**step)
            expected[row] -= rate * mean[row] / (np.sqrt(largest[row]) + 1e-7)
    np.testing.assert_allclose(table, expected, 1e-4)
    with pytest.raises(InputError, match="use Adam there"):
        tfx_convoy.LazyAdam(gradient_accumulation_steps=2)


@pytest.mark.parametrize(("rows", "loss"), [(6, "mse"), (ROWS, "mse"), (6, "dice")])
def test_lazy_adam_is_as_lazy_on_several_devices_as_in_fit(tmp_path, data, rows, loss):
    batches = [[example(tokens=[n, n, 0, 0, 0], label=n % 2)] * 3 for n in (1, 2)]
    changes = module("tfx_convoy.LazyAdam(0.1)", rows=rows, loss=loss)
    job = make_job(tmp_path, data, changes, write_records(tmp_path / "a", batches[0]))
    stepper = Stepper(job, batches[0], [], cpu_devices(3))
    ours, theirs = stepper.user_model.model, stepper.user_model.module.model_fn(None)
    theirs.set_weights(ours.get_weights())
    for step, n in enumerate((1, 2)):
        stepper.feed(batches[step])
        stepper.run(step, step + 1)
        theirs.fit(np.array([[n, n, 0, 0, 0]] * 3), np.full(3, n % 2), verbose=0)
    for mine, expected in zip(ours.weights, theirs.weights, strict=True):
        np.testing.assert_allclose(mine, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("feature", "padded"),
    [
        ("VarLenFeature", "tf.RaggedTensor.from_sparse(tokens).to_tensor(shape=[None, 5])"),
        ("RaggedFeature", "tokens[:, -5:].to_tensor(shape=[None, 5])"),
    ],
)
def test_ids_that_inputs_fn_pads_are_shared_out(tmp_path, data, feature, padded):
    changes = f"""{module("SGD(0.5)", rows=6)}
    SPEC["tokens"] = tf.io.{feature}(tf.int64)
    inputs_fn = lambda features: (lambda tokens: {padded})(features["tokens"])
    """
    pair = Pair(tmp_path, data, changes)
    pair.assert_equal()
    assert pair.is_split, pair.notices
