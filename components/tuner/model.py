"""Learns to multiply two numbers, with a width and a learning rate that a search chooses."""

import keras


def hyperparameters_fn(hp):
    hp.Choice("units", [2, 32])
    hp.Choice("rate", [0.0001, 0.01])


def model_fn(context):
    chosen = context.hyperparameters["values"]
    inputs = {name: keras.Input((1,), name=name) for name in ("a", "b")}
    hidden = keras.layers.Concatenate()(list(inputs.values()))
    hidden = keras.layers.Dense(chosen["units"], activation="relu")(hidden)
    model = keras.Model(inputs, keras.layers.Dense(1)(hidden))
    model.compile(keras.optimizers.Adam(chosen["rate"]), "mse", metrics=["mae"])
    return model
