"""The fragile model with Keras's deciding callbacks, and some that write."""

import faults
import keras
from fragile import feature_spec_fn  # noqa: F401
from fragile import model_fn as fragile_model


def model_fn(context):
    return fragile_model(context, rate=0.02)


class Tally(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.losses = []

    def on_epoch_end(self, epoch, logs):
        faults.reach("callback", epoch)
        self.losses.append(logs["loss"])

    def on_train_end(self, logs):
        with (faults.FOLDER / "tally").open("a") as file:
            print(faults.RANK, self.losses, file=file)


def callbacks_fn(context):
    callbacks = keras.callbacks
    return [
        callbacks.ReduceLROnPlateau(patience=2, factor=0.5, min_delta=0.1),
        callbacks.EarlyStopping(patience=5, min_delta=0.1, restore_best_weights=True),
        callbacks.ModelCheckpoint(faults.FOLDER / "best.keras", save_best_only=True),
        callbacks.CSVLogger(faults.FOLDER / "log.csv"),
        Tally(),
    ]
