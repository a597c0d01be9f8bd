"""`every_input.py LIBRARY FOLDER` calls fit in many ways, and writes what came of each."""

import importlib
import json
import os
import sys

import numpy as np
import tensorflow as tf

keras, folder = importlib.import_module(sys.argv[1]), sys.argv[2]
layers = keras.layers
keras.utils.set_random_seed(3)
x = np.random.normal(size=(45, 4)).astype("float32")
y = (x[:, :1] + x[:, 1:2] > 0).astype("float32")
tokens = np.random.randint(0, 6, (45, 4))
results = {}


def network(*first, loss="binary_crossentropy", **options):
    model = keras.Sequential([*(first or [layers.Dense(3, "tanh")]), layers.Dense(1, "sigmoid")])
    model.compile(keras.optimizers.Adam(0.02, epsilon=1e-4), loss, metrics=["accuracy"], **options)
    return model


def note(name, model, history, inputs=x):
    results[name] = {
        "weights": [weight.tolist() for weight in model.get_weights()],
        "history": {key: [*map(float, values)] for key, values in history.history.items()},
        "evaluate": model.evaluate(inputs, y, verbose=0),
        "predict": model.predict(inputs, verbose=0).ravel().tolist(),
    }


class Batches(keras.utils.Sequence):
    def __init__(self):
        super().__init__()
        self.order = np.arange(45)

    def __len__(self):
        return 3

    def __getitem__(self, number):
        rows = self.order[15 * number : 15 * number + 15]
        return x[rows], y[rows]

    def on_epoch_end(self):
        self.order = np.roll(self.order, 7)


def generate():
    while True:
        for start in range(0, 45, 15):
            yield x[start : start + 15], y[start : start + 15], x[start : start + 15, 3] ** 2


def spread(labels, outputs):
    return tf.math.reduce_std(outputs - labels) + tf.reduce_max(tf.abs(outputs - labels))


# The last batch has one row, which is fewer than there are workers.
(lookup := layers.IntegerLookup(mask_token=0)).adapt(tokens)
model = network(lookup, layers.Embedding(7, 3, mask_zero=True), layers.GlobalAveragePooling1D())
options = {"batch_size": 7, "validation_split": 0.2, "class_weight": {0: 1, 1: 3}}
note("arrays", model, model.fit(tokens, y, epochs=3, **options), tokens)

with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
    norm = layers.BatchNormalization(momentum=0.5)
    model = network(
        layers.Reshape((2, 1, 2), input_shape=(4,)), norm, layers.Flatten(), loss=spread
    )
pairs = tf.data.Dataset.from_tensor_slices((x, y))
slower = keras.callbacks.LearningRateScheduler(lambda epoch, rate: float(rate) * 0.5)
options = {"validation_data": pairs.batch(20), "callbacks": [slower], "verbose": 0}
note("dataset", model, model.fit(pairs.shuffle(45).batch(10), epochs=3, **options))

model = network(layers.Dense(3, activity_regularizer="l2"), steps_per_execution=2)
note("generator", model, model.fit(generate(), epochs=2, steps_per_epoch=4, verbose=0))
note("sequence", model, model.fit(Batches(), epochs=2, shuffle=False, verbose=0))
unknown = pairs.filter(lambda row, _: row[2] > -1).batch(15, drop_remainder=True)
model = network()
note("unknown length", model, model.fit(unknown, epochs=2, verbose=2))

rank = json.loads(os.environ.get("TF_CONFIG", '{"task": {"index": 0}}'))["task"]["index"]
with open(f"{folder}/{rank}.json", "w") as file:
    json.dump(results, file)
print("All fits are done.")
