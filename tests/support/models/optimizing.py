"""Mixed precision, accumulation, EMA, a schedule and a large table, with nothing random."""

import keras
import tensorflow as tf
from fragile import Probe


def feature_spec_fn():
    return {
        "x": tf.io.FixedLenFeature([4], tf.float32),
        "tokens": tf.io.FixedLenFeature([5], tf.int64),
        "weight": tf.io.FixedLenFeature([], tf.float32),
        "label": tf.io.FixedLenFeature([], tf.int64),
    }


def model_fn(context):
    config = context.custom_config
    keras.config.set_dtype_policy(config["policy"])
    schedule = keras.optimizers.schedules.ExponentialDecay(config["rate"], 20, 0.5)
    optimizer = keras.optimizers.SGD(
        schedule, momentum=0.5, use_ema=True, ema_momentum=0.9, gradient_accumulation_steps=3
    )
    if config["policy"] == "mixed_float16":
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=256.0)
    steps = getattr(optimizer, "inner_optimizer", optimizer).variables[0].value

    x, tokens = keras.Input((4,), name="x"), keras.Input((5,), dtype="int64", name="tokens")
    hidden = Probe(steps.read_value, dtype="float32")(x)
    table = keras.layers.Embedding(5000, 4, name="table")(tokens * 900)
    hidden = keras.layers.Concatenate()([hidden, keras.layers.Flatten()(table)])
    hidden = keras.layers.Dense(8, activation="tanh")(hidden)
    model = keras.Model([x, tokens], keras.layers.Dense(1, "sigmoid", dtype="float32")(hidden))
    model.compile(optimizer, "binary_crossentropy")
    return model
