"""The script of the released runs. An edit would make them another run's."""

import json
import os
import signal
import sys
import time

import keras
import numpy as np
import tensorflow as tf

import tfx_convoy

x = np.random.normal(size=(48, 4)).astype("float32")
y = x[:, :1] - x[:, 1:2]
body = keras.layers.Dense(4, "tanh")
model = keras.Sequential(
    [keras.Input((4,)), body, keras.layers.Dropout(0.2), keras.layers.Dense(1)]
)


def preempt(epoch, logs):
    if epoch == 1 and os.environ.get("PREEMPT"):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.5)


body.trainable = False
model.compile("adam", "mse")
model.fit(x, y, batch_size=8, epochs=2, verbose=0)

body.trainable = True
model.compile(keras.optimizers.Adam(float(sys.argv[2])), "mse")
rows = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(48).batch(8)
model.fit(
    rows, epochs=4, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=preempt)]
)

if tfx_convoy.is_chief():
    with open(sys.argv[3], "w") as file:
        json.dump(np.concatenate([each.ravel() for each in model.get_weights()]).tolist(), file)
