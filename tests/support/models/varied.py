"""Everything that goes wrong without an error when a batch is split, and nothing random."""

import keras
import tensorflow as tf
from keras import layers, losses


def feature_spec_fn():
    def numbers(dtype, *shape):
        return tf.io.FixedLenFeature(shape, dtype)

    return {
        "id": numbers(tf.int64),
        "x": numbers(tf.float32, 4),
        "city": numbers(tf.string),
        "tokens": numbers(tf.int64, 5),
        "weight": numbers(tf.float32, 1),
        "label": numbers(tf.int64),
        "amount": numbers(tf.float32),
        "tags": numbers(tf.int64, 5),
    }


class Census(keras.Layer):
    """Counts how often training sees each record."""

    def __init__(self):
        super().__init__()
        self.seen = self.add_weight(
            (250,), "zeros", trainable=False, aggregation="sum", name="seen"
        )

    def call(self, x, ids, training=False):
        if training:
            self.seen.assign_add(tf.reduce_sum(tf.one_hot(ids, 250), 0))
        return x


def model_fn(context):
    inputs = {
        "id": keras.Input((), dtype="int64"),
        "x": keras.Input((4,)),
        "city": keras.Input((), dtype="string"),
        "tokens": keras.Input((5,), dtype="int64"),
    }
    city = layers.StringLookup(vocabulary=["oslo", "lima", "pune"])(inputs["city"])
    city = layers.Embedding(4, 3)(city)
    hidden = layers.Concatenate()([Census()(inputs["x"], inputs["id"]), city])
    hidden = layers.Dense(
        8,
        activation="tanh",
        kernel_regularizer=keras.regularizers.L2(0.01),
        activity_regularizer=keras.regularizers.L2(context.custom_config.get("activity", 0.01)),
        name="hidden",
    )(hidden)
    hidden = layers.BatchNormalization(synchronized=True, momentum=0.8)(hidden)
    tokens = layers.Embedding(6, 3, mask_zero=True)(inputs["tokens"])
    model = keras.Model(
        inputs,
        {
            "label": layers.Dense(1, activation="sigmoid")(hidden),
            "amount": layers.Dense(1)(hidden),
            "tags": layers.Dense(3, activation="softmax")(tokens),
        },
    )
    model.compile(
        keras.optimizers.SGD(0.1, momentum=0.9, global_clipnorm=0.5, weight_decay=0.01),
        loss={
            "label": losses.BinaryCrossentropy(reduction="mean_with_sample_weight"),
            "amount": losses.MeanSquaredError(reduction="sum"),
            "tags": losses.SparseCategoricalCrossentropy(),
        },
        loss_weights={"label": 1.0, "amount": 0.02, "tags": 0.5},
        metrics={"label": ["accuracy"]},
        weighted_metrics={"amount": ["mae"]},
    )
    return model
