"""Fails if TensorFlow changes a private API that function_internals.py leans on."""

import numpy as np
import tensorflow as tf

from tfx_convoy.training import function_internals, graphs


def test_a_traced_function_runs_on_stand_ins_for_its_variables():
    original, copy = tf.Variable(1.0), tf.Variable(10.0)
    spec = tf.TensorSpec([])
    add = graphs.trace(lambda x: original.assign_add(x["b"] - x["a"]), {"b": spec, "a": spec})
    tensors = graphs.tensors_in({"b": tf.constant(5.0), "a": tf.constant(2.0)})
    function_internals.call_with_captures(add, tensors, [copy.handle])
    assert (original.numpy(), copy.numpy()) == (1, 13)


def test_variables_sort_by_age():
    variables = [tf.Variable(0.0) for _ in range(9)]
    ages = [function_internals.creation_order(variable.handle) for variable in variables]
    assert ages == sorted(set(ages))


def test_function_names_do_not_count_tensors():
    with function_internals.repeatable_function_names():
        names = [graphs.trace(lambda: tf.ones(2) + 1).name.decode() for _ in range(2)]
    assert [name[-2:] for name in names] == ["n0", "n1"]


def test_an_optimized_graph_runs_again_with_its_effects_and_another_python_function():
    count, weights = tf.Variable(0), np.arange(4, dtype="f").reshape(2, 2)
    squared = tf.function(lambda x: tf.function(tf.square)(x), jit_compile=True)

    def repeat(x, times):
        for_each = lambda n, y: (n + 1, tf.nn.relu(tf.nn.bias_add(y @ weights, [1.0, -9.0])))  # noqa: E731
        count.assign_add(times)
        _, x = tf.while_loop(lambda n, _: n < times, for_each, (0, x))
        return tf.numpy_function(np.negative, [squared(tf.unstack(x)[1])], tf.float32)

    traced = graphs.trace(repeat, tf.TensorSpec([2, 2]), tf.TensorSpec([], tf.int32))
    library = function_internals.optimized(traced, [tf.eye(2), tf.constant(0)])
    library = function_internals.parse_library(library.SerializeToString())
    nodes = {node.op: node for node in library.function[-1].node_def}
    assert "NextIteration" in nodes
    assert "BiasAdd" not in nodes  # fused
    token = nodes["PyFunc"].attr["token"]
    assert function_internals.python_functions()[token.s.decode()] is np.negative
    token.s = function_internals.token_for(lambda x: x + 1).encode()

    call = function_internals.as_it_stands(library)
    (result,) = call([tf.eye(2), tf.constant(3), count.handle])
    expected = np.eye(2)
    for _ in range(3):
        expected = np.maximum(expected @ weights + [1, -9], 0)
    assert (result.numpy().tolist(), count.numpy()) == ((expected[1] ** 2 + 1).tolist(), 3)


def test_a_graph_that_calls_an_uncompiled_function_is_not_given():
    inner = tf.function(lambda x: x + 1, experimental_attributes={"_noinline": True})
    traced = graphs.trace(lambda x: inner(x) * 2, tf.TensorSpec([]))
    assert function_internals.optimized(traced, [tf.constant(1.0)]) is None


def test_the_python_functions_of_a_graph_are_found_and_their_calls_noted():
    def double(x):
        return 2 * x

    traced = tf.function(lambda: tf.numpy_function(double, [1], tf.int32)).get_concrete_function()
    assert function_internals.python_functions_in(traced) == [double]
    calls = []
    with function_internals.noting_python_calls(lambda: calls.append(1)):
        assert (traced(), calls) == (2, [1])


def test_an_eager_draw_takes_the_seed_that_it_is_given():
    def draw(seed):
        tf.random.set_seed(None)  # which starts each op's sequence again
        with function_internals.eager_seeds_from(lambda _: seed):
            return float(tf.random_normal_initializer()([]))

    assert draw(1) == draw(1) != draw(2)
