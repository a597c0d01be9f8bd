"""Models whose bits would depend on the worker count. custom_config's "kind" picks one."""

import keras
import own_steps
import tensorflow as tf
from keras import layers

feature_spec_fn = own_steps.feature_spec_fn


class Bag(layers.Layer):
    """Looks up a number of rows that varies."""

    def __init__(self, **options):
        super().__init__(**options)
        self.table = layers.Embedding(1 << 17, 2)
        self.table.build()

    def call(self, ids):
        used = tf.where(ids > 2)
        rows = self.table(tf.gather_nd(ids, used))
        return tf.math.unsorted_segment_sum(rows, used[:, 0], tf.shape(ids)[0])

    def compute_output_shape(self, shape):
        return shape[0], 2


def model_fn(context):
    kind = context.custom_config["kind"]
    if kind in own_steps.KINDS:
        return own_steps.model_fn(context)
    x, tokens = keras.Input((4,), name="x"), keras.Input((5,), dtype="int64", name="tokens")
    hidden = layers.Dense(300 if kind == "wide" else 8, "relu")(x)
    hidden = layers.BatchNormalization(synchronized=kind == "synchronized")(hidden)
    hidden = layers.Dense(300 if kind == "wide" else 8, "tanh")(layers.Dropout(0.3)(hidden))
    rows = layers.Flatten()(layers.Embedding(1000, 3)(tokens))
    hidden = layers.Concatenate()([hidden, rows, Bag()(tokens)])
    model = keras.Model({"x": x, "tokens": tokens}, layers.Dense(1, "sigmoid")(hidden))
    optimizer = keras.optimizers.Adam if kind == "wide" else keras.optimizers.Adagrad
    loss = "dice" if kind == "dice" else "binary_crossentropy"
    model.compile(optimizer(0.05, global_clipnorm=1), loss, metrics=["accuracy", "mae"])
    return model
