"""The model of the released run directories. An edit would make them another run's."""

import os
import signal
import time

import keras
import tensorflow as tf


def feature_spec_fn():
    return {
        "x": tf.io.FixedLenFeature([4], tf.float32),
        "label": tf.io.FixedLenFeature([], tf.int64),
    }


def layout_fn(context):
    return {"hidden/kernel": (None, "model")}


class Preempt(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs):
        if epoch == 1 and os.environ.get("PREEMPT"):
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.5)


def callbacks_fn(context):
    callbacks = [keras.callbacks.ReduceLROnPlateau(patience=2, min_delta=1), Preempt()]
    if keras.backend.backend() == "tensorflow":  # no later epoch counts as better than the first
        callbacks += [
            keras.callbacks.EarlyStopping(min_delta=9, patience=9, restore_best_weights=True)
        ]
    return callbacks


def model_fn(context):
    x = keras.Input((4,), name="x")
    hidden = keras.layers.BatchNormalization()(keras.layers.Dense(4, "tanh", name="hidden")(x))
    model = keras.Model(x, keras.layers.Dense(1, "sigmoid")(keras.layers.Dropout(0.2)(hidden)))
    model.compile(keras.optimizers.Adam(0.05), "binary_crossentropy", metrics=["accuracy"])
    return model
