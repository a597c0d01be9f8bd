"""`image_script.py DATA FOLDER STEPS BATCH` is a plain Keras script that mostly decodes JPEGs."""

import sys
import time
from pathlib import Path

import keras

data, folder, steps, batch = sys.argv[1], Path(sys.argv[2]), *map(int, sys.argv[3:])
epochs = 10


def note(epoch, logs):
    with (folder / "steps").open("a") as log:
        print(time.time(), (epoch + 1) * steps // epochs, file=log)


images = keras.utils.image_dataset_from_directory(data, batch_size=batch, image_size=(64, 64))
model = keras.Sequential(
    [
        keras.Input((64, 64, 3)),
        keras.layers.Rescaling(1 / 255),
        keras.layers.Conv2D(16, 3, strides=2, activation="relu"),
        keras.layers.Conv2D(32, 3, strides=2, activation="relu"),
        keras.layers.GlobalAveragePooling2D(),
        keras.layers.Dense(2, activation="softmax"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy")
model.fit(
    images.repeat(),
    epochs=epochs,
    steps_per_epoch=steps // epochs,
    callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=note)],
    verbose=0,
)
