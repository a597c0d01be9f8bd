"""`stages.py LIBRARY` adapts, trains a head, unfreezes and trains on. It seeds nothing."""

import importlib
import json
import sys

import faults
import numpy as np
import tensorflow as tf

import tfx_convoy

keras = importlib.import_module(sys.argv[1])
layers, callbacks = keras.layers, keras.callbacks
x = np.random.normal(2, 3, (60, 4)).astype("float32")
y = (x[:, :1] > x[:, 1:2]).astype("float32")
rows = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(60).batch(6)

norm, body = layers.Normalization(), layers.Dense(5, "tanh")
norm.adapt(rows.map(lambda features, _: features))
model = keras.Sequential([keras.Input((4,)), norm, body, layers.Dropout(0.3), layers.Dense(1)])
loss = keras.losses.BinaryCrossentropy(from_logits=True)


def reaching(first):
    return callbacks.LambdaCallback(on_epoch_end=lambda n, _: faults.reach("epoch", first + n))


body.trainable = False
model.compile("adam", loss)
head = model.fit(rows, epochs=3, callbacks=[reaching(0)], verbose=0)
warm = model.fit(x, y, batch_size=6, epochs=2, callbacks=[reaching(3)], verbose=0)

body.trainable = True
model.compile(keras.optimizers.Adam(0.3), loss)
watchers = [
    callbacks.ModelCheckpoint("best.weights.h5", save_best_only=True, save_weights_only=True),
    callbacks.ReduceLROnPlateau(patience=1, factor=0.5),
    callbacks.CSVLogger("log.csv"),
    callbacks.BackupAndRestore("backup"),
    reaching(5),
]
whole = model.fit(rows, epochs=6, validation_data=rows, callbacks=watchers, verbose=0)
last = [weight.tolist() for weight in model.get_weights()]
model.load_weights("best.weights.h5")
model.save("model.keras")
if tfx_convoy.is_chief():
    result = {"weights": last, "best": model.evaluate(x, y, verbose=0)}
    result |= {"histories": [each.history for each in (head, warm, whole)]}
    with open("result.json", "a") as file:
        json.dump(result, file, default=float)
