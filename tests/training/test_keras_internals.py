"""Fails if Keras changes a private API that keras_internals.py leans on."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tfx_convoy.serving.session import SessionModel
from tfx_convoy.training import graphs, keras_internals
from tfx_convoy.training.patching import wrapping


def test_seed_states_cover_layers_and_the_global_generator():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2), keras.layers.Dropout(0.5)])
    model.compile("adam", "mse", metrics=["mae"])
    layer_state, global_state = keras_internals.seed_states(model)
    assert layer_state is model.layers[-1].seed_generator.state
    draws = []
    for _ in range(2):
        global_state.assign([5, 5])
        draws.append(float(keras.random.normal(())))
    assert draws[0] == draws[1]


def test_equal_weights_export_to_equal_files(tmp_path):
    files = set()
    for number in range(4):
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Dense(2, name=f"dense{depth}") for depth in range(5)]
        model = keras.Sequential([keras.Input((2,)), *layers], name="model")
        archive = keras_internals.repeatable_archive()
        archive.track_and_add_endpoint("serve", model, [tf.TensorSpec([None, 2])])
        archive.write_out(str(tmp_path / str(number)), verbose=False)
        files.add((tmp_path / f"{number}/variables/variables.data-00000-of-00001").read_bytes())
    assert len(files) == 1


def test_the_learning_rate_is_scaled_only_inside_the_block():
    weight = keras.Variable(0.0)
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1.0), initial_scale=1.0)
    with keras_internals.learning_rate_times(3.0):
        optimizer.apply([tf.constant(1.0)], [weight])
    optimizer.apply([tf.constant(1.0)], [weight])
    assert float(weight) == -4


def test_a_settled_monitor_keeps_its_min_delta():
    callback = keras.callbacks.EarlyStopping(min_delta=0.5)
    callback.set_model(keras.Sequential())
    keras_internals.settle_monitor_direction(callback)
    settled = callback.min_delta
    callback.on_epoch_end(0, {"val_loss": 1.0})
    assert callback.min_delta == settled == -0.5


def test_saved_variables_are_found_by_their_keras_paths(tmp_path):
    x = keras.Input((2,))
    model = keras.Model(x, keras.layers.Dense(3, name="only")(x))
    model.export(tmp_path, verbose=False)
    reader = tf.train.load_checkpoint(f"{tmp_path}/variables/variables")
    keys = dict(keras_internals.saved_variable_keys(reader))
    assert reader.get_tensor(keys["only/kernel"]).shape == (2, 3)


def small_model(**compiled):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile(**{"optimizer": "sgd", "loss": "mae"} | compiled)
    return model


def test_the_loss_of_keras_own_step_is_seen():
    model, seen = small_model(), []
    with keras_internals.noting_loss(model, seen.append):
        model.train_step((tf.constant([[3.0]]), tf.constant([[1.0]])))
    assert [float(loss) for loss in seen] == [2]


def test_compiled_metrics_are_found():
    model = small_model(metrics=[keras.metrics.BinaryAccuracy(threshold=0.25)])
    assert not keras_internals.has_no_metrics_to_build(model)
    assert keras_internals.has_no_metrics_to_build(small_model())


def test_an_epochs_logs_are_the_metrics_if_the_step_returns_just_those():
    model = small_model()
    assert keras_internals.epoch_logs(model, {"loss": 5.0}) == {"loss": 0}
    assert keras_internals.epoch_logs(model, {"own": 5.0}) == {"own": 5}


@pytest.mark.parametrize(
    "change", [lambda m: m.compile(m.optimizer, "mse"), lambda m: m.make_train_function(force=True)]
)
def test_compiling_again_is_noticed(change):
    before = keras_internals.compilation_of(model := small_model())
    change(model)
    assert [*map(id, before)] != [*map(id, keras_internals.compilation_of(model))]


def test_an_optimizer_is_replaced_with_its_exclusions():
    model = small_model(optimizer=keras.optimizers.SGD(0.5, weight_decay=1.0))
    model.optimizer.exclude_from_weight_decay(var_names=["kernel"])
    new = keras.optimizers.SGD.from_config(model.optimizer.get_config())
    keras_internals.copy_weight_decay_exclusions(model.optimizer, new)
    keras_internals.replace_optimizer(model, new)
    model.train_step((tf.zeros([1, 1]), tf.zeros([1, 1])))
    assert [weight.numpy().item() for weight in model.weights] == [1, 0]
    assert [*map(id, keras_internals.variables_known_to(new))] == [*map(id, model.weights)]


def test_names_can_be_made_up_again():
    rewind = keras_internals.rewinding_names()
    first = keras.layers.Dense(1).name
    rewind()
    assert keras.layers.Dense(1).name == first


def test_a_drawn_seed_follows_from_the_global_generator():
    (state,) = keras_internals.seed_states(small_model())
    draws = []
    for _ in range(2):
        state.assign([5, 0])
        draws += [tuple(keras_internals.draw_seed().numpy()) for _ in range(2)]
    assert draws[0] == draws[2] != draws[1] == draws[3]


def test_an_inlined_function_keeps_its_control_flow_and_has_no_graph_of_its_own():
    graphs_seen = []

    @tf.function
    def positive(x):
        graphs_seen.append(x.graph)
        if x < 0:
            x = -x
        return x

    traced = graphs.trace(lambda x: keras_internals.inlined(positive)(x), tf.TensorSpec([]))
    assert float(traced(tf.constant(-2.0))) == 2
    assert graphs_seen == [traced.graph]


def test_a_model_is_saved_without_being_called_on_dense_inputs(tmp_path):
    class OnlyRagged(keras.Model):
        def call(self, x):
            return x.row_lengths()

    model, archive = OnlyRagged(), keras.export.ExportArchive()
    model(tf.ragged.constant([[1.0], []]))
    archive.track(model)
    archive.add_endpoint("serve", lambda x: x + 1, [tf.TensorSpec([1])])
    with keras_internals.without_default_signatures():
        archive.write_out(str(tmp_path), verbose=False)
    assert tf.saved_model.load(str(tmp_path)).serve(tf.ones(1)).numpy() == 2


def test_a_board_that_profiles_is_told_from_one_that_does_not(tmp_path):
    boards = [keras.callbacks.TensorBoard(tmp_path, profile_batch=batch) for batch in (0, 2)]
    assert [*map(keras_internals.profiles, boards)] == [False, True]


def test_a_keras_3_model_saved_by_tensorflow_loads_in_a_session(tmp_path):
    model = small_model()
    serve = tf.function(lambda x: {"y": model(x)}, input_signature=[tf.TensorSpec([None, 1])])
    with keras_internals.saving_for_sessions():
        tf.saved_model.save(model, str(tmp_path), serve)
    with SessionModel(tmp_path) as served:
        assert served.run({"x": np.float32([[3]])}, "serving_default")["y"] == 3


@pytest.mark.locked
def test_keras_2_keeps_autograph_under_a_wrapper():
    import tf_keras

    class Positive(tf_keras.layers.Layer):
        def call(self, x):
            return -x if x < 0 else x

    model = tf_keras.Sequential([Positive()])
    model.compile("sgd", "mse")
    with wrapping(
        tf_keras.layers.Layer, "__call__", lambda call, *args, **named: call(*args, **named)
    ):
        step = keras_internals.inlined(lambda x: model.layers[0](x))
        assert graphs.trace(step, tf.TensorSpec([]))(tf.constant(-2.0)) == 2


@pytest.mark.locked
def test_the_heartbeat_of_tensorflows_peers_can_be_set():
    from tensorflow.python.eager import context

    own = context.Context()
    with keras_internals.peers_timing_out_after(7):
        own.configure_coordination_service("standalone")
    assert own.coordination_service.heartbeat_timeout_in_ms == 7000


def test_an_optimizers_slots_are_in_the_order_of_its_update():
    weight, optimizer = keras.Variable([1.0]), keras.optimizers.Adam(beta_1=0.5, beta_2=0.75)
    optimizer.apply([tf.constant([4.0])], [weight])
    assert [float(slot[0]) for slot in keras_internals.slots_of(optimizer, weight)] == [2, 4]


def test_slices_are_clipped_by_their_values():
    table = keras.Variable(np.zeros((3, 1), "float32"))
    gradient = tf.IndexedSlices(tf.constant([[3.0], [4.0]]), tf.constant([0, 2]), [3, 1])
    with keras_internals.clipping_slices_by_their_values():
        keras.optimizers.SGD(1.0, global_clipnorm=1).apply([gradient], [table])
    np.testing.assert_allclose(table, [[-0.6], [0], [-0.8]], 1e-6)
