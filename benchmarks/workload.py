"""The model and data that both sides train: 32 → 64 → 10, Adam, 256 examples a worker."""

import numpy as np
import tensorflow as tf

GLOBAL_BATCH = 512
SPEC = {"x": tf.io.FixedLenFeature([32], tf.float32), "y": tf.io.FixedLenFeature([], tf.int64)}


def build(keras):
    x = keras.Input((32,), name="x")
    hidden = keras.layers.Dense(64, activation="relu")(x)
    model = keras.Model(x, keras.layers.Dense(10, activation="softmax")(hidden))
    return model, {"optimizer": "adam", "loss": "sparse_categorical_crossentropy"}


def feature_spec_fn():
    return SPEC


def model_fn(context):
    import keras

    model, options = build(keras)
    model.compile(**options)
    return model


def write_data(folder, records, files=4):
    folder.mkdir()
    random = np.random.default_rng(0)
    for number in range(files):
        with tf.io.TFRecordWriter(str(folder / f"part-{number}.gz"), "GZIP") as writer:
            for x in random.normal(size=(records // files, 32)):
                example = tf.train.Example()
                example.features.feature["x"].float_list.value.extend(x.tolist())
                example.features.feature["y"].int64_list.value.append(int(x[:10].argmax()))
                writer.write(example.SerializeToString())
    return folder
