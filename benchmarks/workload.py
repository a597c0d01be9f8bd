"""The models and data that every side trains. This is also tfx-convoy's model module."""

import csv
import importlib.util
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tensorflow as tf

import tfx_convoy

TAXI_NUMERIC = ["fare", "trip_miles", "trip_seconds", "pickup_latitude", "pickup_longitude"]
TAXI_CATEGORICAL = ["payment_type", "company", "trip_start_hour", "trip_start_day"]
TAXI_CATEGORICAL += ["pickup_community_area", "dropoff_community_area"]
TAXI_TABLES = dict.fromkeys(TAXI_NUMERIC, 16) | dict.fromkeys(TAXI_CATEGORICAL, 80)
RANKER_TABLES = {"user": 500_000, "item": 250_000, "shop": 50_000, "place": 10_000}


def mlp(keras):
    x = keras.Input((32,), name="x")
    return {"x": x}, keras.layers.Dense(64, activation="relu")(x)


def deep(keras):
    hidden = x = keras.Input((32,), name="x")
    for _ in range(8):
        hidden = keras.layers.Dense(128, activation="relu")(hidden)
        hidden = keras.layers.LayerNormalization()(hidden)
    return {"x": x}, hidden


def cnn(keras):
    x = keras.Input((28, 28, 1), name="x")
    hidden = keras.layers.Flatten()(keras.layers.Conv2D(32, 3, activation="relu")(x))
    return {"x": x}, keras.layers.Dense(128, activation="relu")(hidden)


def taxi(keras):
    """The network of pipelines/taxi."""
    inputs = {name: keras.Input((), dtype="int64", name=name) for name in TAXI_TABLES}
    penalty = {"embeddings_regularizer": keras.regularizers.L2(1e-3)}
    rows = [keras.layers.Embedding(n, 4, **penalty)(inputs[key]) for key, n in TAXI_TABLES.items()]
    hidden = keras.layers.Dense(32, activation="relu")(keras.layers.Concatenate()(rows))
    return inputs, keras.layers.Dropout(0.2)(hidden)


def table(keras):
    """$TABLE_ROWS gives its size."""
    ids = keras.Input((8,), dtype="int64", name="x")
    rows = keras.layers.Embedding(int(os.environ["TABLE_ROWS"]), 16)(ids)
    return {"x": ids}, keras.layers.Dense(64, activation="relu")(keras.layers.Flatten()(rows))


def transformer(keras, add_positions=lambda rows: rows):
    """Two blocks, 128 wide, over 32 tokens."""
    tokens = keras.Input((32,), dtype="int64", name="x")
    hidden = add_positions(keras.layers.Embedding(1000, 128)(tokens))
    for _ in range(2):
        attended = keras.layers.MultiHeadAttention(4, 32)(hidden, hidden)
        hidden = keras.layers.LayerNormalization()(hidden + attended)
        widened = keras.layers.Dense(512, activation="relu")(hidden)
        hidden = keras.layers.LayerNormalization()(hidden + keras.layers.Dense(128)(widened))
    return {"x": tokens}, keras.layers.GlobalAveragePooling1D()(hidden)


def resnet(keras):
    """Three stages of one block each, with BatchNorm after each of its nine convolutions."""

    def normalized(hidden, width, size, stride=1):
        convolution = keras.layers.Conv2D(width, size, stride, "same", use_bias=False)
        return keras.layers.BatchNormalization(momentum=0.8)(convolution(hidden))

    x = keras.Input((32, 32, 3), name="x")
    hidden = keras.layers.ReLU()(normalized(x, 16, 3))
    for width, stride in ((16, 1), (32, 2), (64, 2)):
        inner = keras.layers.ReLU()(normalized(hidden, width, 3, stride))
        shortcut = normalized(hidden, width, 1, stride) if stride > 1 else hidden
        hidden = keras.layers.ReLU()(normalized(inner, width, 3) + shortcut)
    return {"x": x}, keras.layers.GlobalAveragePooling2D()(hidden)


def positions_layer(keras):
    class Positions(keras.layers.Embedding):
        def call(self, rows):
            return rows + super().call(keras.ops.arange(32))

        def compute_output_spec(self, rows):
            return keras.KerasTensor(rows.shape)

    return Positions


def positioned(keras):
    """The transformer, with an embedding of each token's position."""
    return transformer(keras, positions_layer(keras)(32, 128))


def ranker(keras):
    inputs = {name: keras.Input((), dtype="int64", name=name) for name in RANKER_TABLES}
    rows = [keras.layers.Embedding(n, 32)(inputs[key]) for key, n in RANKER_TABLES.items()]
    hidden = keras.layers.Dense(256, activation="relu")(keras.layers.Concatenate()(rows))
    return inputs, keras.layers.Dense(128, activation="relu")(hidden)


def wide(keras):
    """With 100 MB of weights."""
    hidden = x = keras.Input((32,), name="x")
    for _ in range(5):
        hidden = keras.layers.Dense(2500, activation="relu")(hidden)
    return {"x": x}, hidden


def lookups(records):
    ids = np.random.default_rng(0).integers(int(os.environ["TABLE_ROWS"]), size=(records, 8))
    return {"x": ids, "y": ids[:, 0] % 10}


def sentences(records):
    """A quarter of the tokens end in the digit that is the class."""
    random = np.random.default_rng(0)
    classes, tokens = random.integers(10, size=records), random.integers(1000, size=(records, 32))
    tokens[:, :8] += classes[:, None] - tokens[:, :8] % 10
    return {"x": tokens, "y": np.where(random.random(records) < 0.5, classes[::-1], classes)}


def clicks(records):
    random = np.random.default_rng(0)
    ids = {key: random.integers(n, size=records) for key, n in RANKER_TABLES.items()}
    return ids | {"y": ids["place"] % 10}


def blobs(shape):
    """Ten classes that overlap, so that the loss has a floor above zero."""

    def make(records):
        random = np.random.default_rng(0)
        centres, classes = random.normal(size=(10, *shape)), random.integers(10, size=records)
        x = (centres[classes] + random.normal(size=(records, *shape))) / 5
        return {"x": x, "y": np.where(random.random(records) < 0.3, classes[::-1], classes)}

    return make


def trips(_):
    """Cut into buckets and numbered, as the pipeline's Transform leaves them."""
    (package,) = importlib.util.find_spec("tfx").submodule_search_locations
    with Path(package, "examples/chicago_taxi_pipeline/data/simple/data.csv").open() as file:
        rows = list(csv.DictReader(file))
    numbers = {key: np.array([float(r[key] or 0) for r in rows]) for key in [*TAXI_NUMERIC, "tips"]}
    columns = {"y": (numbers["tips"] > 0.2 * numbers["fare"]).astype(int)}
    for key in TAXI_NUMERIC:
        columns[key] = np.digitize(numbers[key], np.quantile(numbers[key], np.arange(1, 16) / 16))
    for key in TAXI_CATEGORICAL:
        columns[key] = np.unique([row[key] for row in rows], return_inverse=True)[1]
    return columns


@dataclass(frozen=True)
class Workload:
    body: Callable
    columns: Callable
    records: int
    batch: int
    """For each worker."""
    steps: int
    steps_per_call: int
    """For the peers: enough that their calls cost nothing."""
    optimizer: str = "Adam"

    @property
    def spec(self):
        label = {"y": tf.io.FixedLenFeature([], tf.int64)}
        if self.body is taxi:
            return label | dict.fromkeys(TAXI_TABLES, label["y"])
        if self.body is ranker:
            return label | dict.fromkeys(RANKER_TABLES, label["y"])
        if self.body in (table, transformer, positioned):
            return label | {"x": tf.io.FixedLenFeature([8 if self.body is table else 32], tf.int64)}
        shape = {cnn: [28, 28, 1], resnet: [32, 32, 3]}.get(self.body, [32])
        return label | {"x": tf.io.FixedLenFeature(shape, tf.float32)}

    @property
    def loss(self):
        return "binary_crossentropy" if self.body is taxi else "sparse_categorical_crossentropy"

    def build(self, keras):
        inputs, hidden = self.body(keras)
        width, activation, rate = (
            (1, "sigmoid", 3e-3) if self.body is taxi else (10, "softmax", 1e-3)
        )
        model = keras.Model(inputs, keras.layers.Dense(width, activation=activation)(hidden))
        kind = getattr(keras.optimizers, self.optimizer, None) or tfx_convoy.LazyAdam
        return model, {"optimizer": kind(rate), "loss": self.loss}

    def write_data(self, folder, records=None, files=4):
        folder.mkdir()
        columns = self.columns(records or self.records)
        np.savez(folder.with_name(f"{folder.name}.npz"), **columns)  # for PyTorch
        for number, rows in enumerate(np.array_split(np.arange(len(columns["y"])), files)):
            with tf.io.TFRecordWriter(str(folder / f"part-{number}.gz"), "GZIP") as writer:
                for row in rows:
                    example = tf.train.Example()
                    for name, column in columns.items():
                        feature = example.features.feature[name]
                        kind = (
                            feature.float_list if column.dtype.kind == "f" else feature.int64_list
                        )
                        kind.value.extend(column[row].ravel().tolist())
                    writer.write(example.SerializeToString())
        return folder


WORKLOADS = {
    "mlp": Workload(mlp, blobs([32]), 100_000, batch=256, steps=3000, steps_per_call=100),
    "deep": Workload(deep, blobs([32]), 100_000, batch=256, steps=200, steps_per_call=25),
    "cnn": Workload(cnn, blobs([28, 28, 1]), 10_000, batch=128, steps=30, steps_per_call=5),
    "taxi": Workload(taxi, trips, 15_000, batch=128, steps=1200, steps_per_call=100),
    "transformer": Workload(transformer, sentences, 10_000, batch=32, steps=80, steps_per_call=10),
    "resnet": Workload(resnet, blobs([32, 32, 3]), 2560, batch=32, steps=80, steps_per_call=5),
    "positioned": Workload(positioned, sentences, 10_000, batch=32, steps=120, steps_per_call=10),
    "ranker": Workload(ranker, clicks, 50_000, 256, 600, steps_per_call=50, optimizer="Adagrad"),
    "wide": Workload(wide, blobs([32]), 10_000, batch=64, steps=60, steps_per_call=5),
    **{
        name: Workload(table, lookups, 50_000, 256, steps=2000, steps_per_call=20, optimizer=name)
        for name in ("Adagrad", "LazyAdam")
    },
}


def chosen():
    return WORKLOADS[os.environ.get("WORKLOAD", "mlp")]


def feature_spec_fn():
    return chosen().spec


def layout_fn(context):
    return {"dense.*/kernel": (None, "model")}


def model_fn(context):
    import keras

    model, options = chosen().build(keras)
    if context.custom_config.get("own_loss"):
        known = keras.losses.get(options["loss"])
        options["loss"] = lambda labels, outputs: known(labels, outputs)
    model.compile(**options)
    return model


def callbacks_fn(context):
    import keras

    idle = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None)
    return [idle] if context.custom_config.get("batch_hook") else []
