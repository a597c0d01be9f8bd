"""The model of the released searches. An edit would make them another search's."""

import os
import signal
import time

import keras
import psutil
import tensorflow as tf


def feature_spec_fn():
    return {
        "x": tf.io.FixedLenFeature([4], tf.float32),
        "label": tf.io.FixedLenFeature([], tf.int64),
    }


def hyperparameters_fn(hp):
    hp.Choice("rate", [0.001, 0.01, 0.1])


def model_fn(context):
    if os.environ.get("PREEMPT") and os.path.exists("/srv/example/search/trials/002"):
        psutil.Process().parent().parent().send_signal(signal.SIGTERM)  # the search's command
        time.sleep(2)
    x = keras.Input((4,), name="x")
    model = keras.Model(x, keras.layers.Dense(1, "sigmoid")(x))
    rate = context.hyperparameters["values"]["rate"]
    model.compile(keras.optimizers.Adam(rate), "binary_crossentropy")
    return model
