"""The fragile model in a program: as a script that is given a folder, or as a stock `run_fn`."""

import os
import sys

import fragile
import keras
import numpy as np
import tensorflow as tf

import tfx_convoy


def train(folder):
    """It takes 400 steps, with noise, and with a short batch, a validation and hooks each epoch."""
    x = np.random.default_rng(0).normal(size=(740, 4)).astype("float32")
    rows = tf.data.Dataset.from_tensor_slices((x, x[:, 0] > x[:, 1]))
    noisy = rows.map(lambda row, label: (row + tf.random.normal([4], stddev=0.1), label))
    model, data, totals = fragile.model_fn(None, 0.02), noisy.shuffle(740).batch(15), [0.0]

    def add_up(epoch, logs):
        totals.append(totals[-1] + model.get_weights()[0].sum())

    slower = keras.callbacks.ReduceLROnPlateau(patience=1, factor=0.5)
    hooks = [slower, keras.callbacks.LambdaCallback(on_epoch_end=add_up)]
    options = {"validation_data": rows.take(40).batch(15), "callbacks": hooks, "verbose": 0}
    history = model.fit(data, epochs=8, **options).history
    if tfx_convoy.is_chief():
        os.makedirs(folder, exist_ok=True)
        arrays = [*model.get_weights(), *model.optimizer.variables, *history.values(), totals]
        np.save(f"{folder}/result.npy", np.concatenate([np.ravel(each) for each in arrays]))


def run_fn(fn_args):
    train(fn_args.serving_model_dir)


if __name__ == "__main__":
    train(sys.argv[1])
