"""Everything that stock recovery loses: dropout, BatchNorm, a schedule, optimizer state."""

import faults
import keras
import numpy as np
import tensorflow as tf


def feature_spec_fn():
    return {
        "x": tf.io.FixedLenFeature([4], tf.float32),
        "label": tf.io.FixedLenFeature([], tf.int64),
    }


def reach(training, step):
    faults.reach("step" if training else "evaluate", step)
    return np.float32(0)


class Probe(keras.Layer):
    """Calls the fault injector from inside the graph, and counts dropout's masks."""

    def __init__(self, current_step, **options):
        super().__init__(**options)
        self.current_step = current_step
        self.dropout = keras.layers.Dropout(0.5)
        self.kept = self.add_weight((64,), "zeros", trainable=False, aggregation="sum", name="kept")

    def call(self, inputs, training=False):
        if tf.executing_eagerly():
            return inputs
        if training:
            print("The probe is traced for training.")
            self.kept.assign_add(self.dropout(tf.ones(64), training=True) / 2)
        # The exported function, named serve, must hold no Python call.
        if "serve" in tf.compat.v1.get_default_graph().name:
            return inputs
        zero = tf.numpy_function(reach, [bool(training), self.current_step()], tf.float32)
        return inputs + tf.reshape(zero, [])

    def compute_output_shape(self, shape):
        return shape

    def get_config(self):
        return {}


def model_fn(context, rate=None):
    faults.reach("build")
    schedule = keras.optimizers.schedules.ExponentialDecay(0.02, 50, 0.5)
    optimizer = keras.optimizers.Adam(rate or schedule)
    x = keras.Input((4,), name="x")
    hidden = Probe(lambda: optimizer.iterations.value.read_value(), name="probe")(x)
    hidden = keras.layers.Dense(16, activation="relu")(hidden)
    hidden = keras.layers.Dropout(0.3)(keras.layers.BatchNormalization()(hidden))
    model = keras.Model(x, keras.layers.Dense(1, activation="sigmoid")(hidden))
    model.compile(optimizer, "binary_crossentropy", metrics=["accuracy"])
    faults.WEIGHTS[:] = model.trainable_weights
    return model
