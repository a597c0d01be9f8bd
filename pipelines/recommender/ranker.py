"""Scores a candidate twice: whether the user will like it, and for how long they will watch."""

from typing import Any

import keras
import tensorflow as tf
from keras import layers

from tfx_convoy import LazyAdam

USERS, FILMS = 400, 300
WIDTH = 8


def feature_spec_fn() -> dict[str, Any]:
    whole = dict.fromkeys(["user", "film", "liked"], tf.io.FixedLenFeature([], tf.int64))
    return whole | {
        "device": tf.io.VarLenFeature(tf.string),
        "hours": tf.io.FixedLenFeature([], tf.float32),
    }


def inputs_fn(features: dict[str, Any]) -> dict[str, tf.Tensor]:
    device = tf.RaggedTensor.from_sparse(features["device"]).to_tensor(shape=[None, 1])
    is_device = tf.cast(device == tf.constant(["tv", "phone"]), tf.float32)
    return {"user": features["user"], "film": features["film"], "device": is_device}


def model_fn(context: Any) -> keras.Model:
    inputs = {name: keras.Input((), dtype="int64", name=name) for name in ("user", "film")}
    inputs["device"] = keras.Input((2,), name="device")
    user = layers.Embedding(USERS + 1, WIDTH)(inputs["user"])
    film = layers.Embedding(FILMS + 1, WIDTH)(inputs["film"])
    hidden = layers.Concatenate()([user, film, user * film, inputs["device"]])
    hidden = layers.Dense(32, activation="relu")(hidden)
    heads = {
        "liked": layers.Dense(1, activation="sigmoid", name="liked")(hidden),
        "hours": layers.Dense(1, name="hours")(hidden),
    }
    model = keras.Model(inputs, heads)
    model.compile(
        LazyAdam(0.01),
        loss={"liked": "binary_crossentropy", "hours": "mse"},
        metrics={"liked": [keras.metrics.AUC(name="auc")]},
    )
    return model
