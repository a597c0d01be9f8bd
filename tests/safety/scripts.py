"""Small scripts for `launch`, and what plain Keras makes of them."""

import os
import runpy
import sys
import textwrap
from unittest import mock

import numpy as np

from tests.support.runs import Launch

START = """
import os, signal, sys, time
import keras, numpy as np, tensorflow as tf, tfx_convoy
keras.utils.set_random_seed(0)

def is_first(marker):
    '''True once under launch, and never in the plain run.'''
    if "PLAIN" in os.environ or not tfx_convoy.is_chief() or os.path.exists(marker):
        return False
    open(marker, "x").close()
    return True

def die_once(marker="died"):
    if is_first(marker):
        os.kill(os.getpid(), signal.SIGKILL)

def watcher(fatal_epoch=None, marker="died"):
    '''Adds a line to the file `epochs` for each that is trained.'''
    def end(epoch, logs):
        if tfx_convoy.is_chief():
            with open("epochs", "a") as file:
                print(epoch, file=file)
        if epoch == fatal_epoch:
            die_once(marker)
    return keras.callbacks.LambdaCallback(on_epoch_end=end)

def dense(activation="tanh", loss="mse"):
    layers = [keras.Input((4,)), keras.layers.Dense(3, activation), keras.layers.Dense(1)]
    model = keras.Sequential(layers)
    model.compile(keras.optimizers.Adam(0.02), loss)
    return model

def save(*arrays, name="result"):
    if tfx_convoy.is_chief():
        np.save(name, np.concatenate([np.ravel(each) for each in arrays]))
"""


class Script(Launch):
    def __init__(self, folder, text, *arguments, **options):
        self.path = folder / "script.py"
        self.path.write_text(START + textwrap.dedent(text))
        super().__init__(folder, self.path, *arguments, **{"checkpoint_every_steps": 2} | options)

    def result(self, name="result"):
        return np.load(self.folder / f"{name}.npy")

    def epochs_trained(self):
        """Since the last call."""
        file = self.folder / "epochs"
        epochs = [*map(int, file.read_text().split())] if file.exists() else []
        file.unlink(missing_ok=True)
        return epochs

    def plain_result(self, name="result"):
        """From the script run in this process, on the files as they are now."""
        import tensorflow as tf

        before = os.getcwd()
        os.chdir(self.folder)
        try:
            with mock.patch.dict(os.environ, PLAIN="1"), mock.patch.object(sys, "argv", [""]):
                runpy.run_path(str(self.path))
        finally:
            os.chdir(before)
            tf.random.set_seed(None)
        self.epochs_trained()
        return self.result(name)

    def assert_as_in_plain_keras(self, name="result"):
        ours = self.result(name)
        np.testing.assert_allclose(ours, self.plain_result(name), rtol=1e-4, atol=2e-5)


def write_rows(folder, seed, count=32, name="rows"):
    np.save(folder / name, np.random.default_rng(seed).normal(size=(count, 4)).astype("float32"))
