"""`fit_script.py DATA FOLDER STEPS` is a plain Keras script, which knows nothing of tfx-convoy."""

import sys
import time
from pathlib import Path

import keras
import tensorflow as tf
import workload

data, folder, steps = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
chosen, epochs = workload.chosen(), 10


def parse(records):
    features = tf.io.parse_example(records, chosen.spec)
    return {key: value for key, value in features.items() if key != "y"}, features["y"]


def note(epoch, logs):
    with (folder / "steps").open("a") as log:
        print(time.time(), (epoch + 1) * steps // epochs, file=log)


records = tf.data.TFRecordDataset([str(file) for file in sorted(data.iterdir())], "GZIP")
batches = records.batch(2 * chosen.batch, drop_remainder=True).map(parse).cache()
model, options = chosen.build(keras)
model.compile(**options)
model.fit(
    batches.repeat().prefetch(4),
    epochs=epochs,
    steps_per_epoch=steps // epochs,
    callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=note)],
    verbose=0,
)
model.save(folder / "model.keras")
