"""A grammar of model modules: layers, masks, weights, and every loss, metric and optimizer."""

import inspect
from dataclasses import dataclass

import keras
from hypothesis import strategies as st


def _classes(module, base):
    found = vars(module).items()
    return sorted(n for n, c in found if inspect.isclass(c) and base in c.__mro__[1:])


LOSSES = _classes(keras.losses, keras.Loss)
OPTIMIZERS = _classes(keras.optimizers, keras.Optimizer)
# Mean and Sum take one tensor, and so cannot be given to compile.
METRICS = sorted({*_classes(keras.metrics, keras.Metric)} - {"Mean", "Sum"})
REDUCTIONS = ["sum_over_batch_size", "sum", "mean_with_sample_weight"]
LAYERS = [
    "layers.Dense(4, 'tanh')",
    "layers.Dense(4, 'gelu', kernel_regularizer='l2', activity_regularizer='l2')",
    "layers.Dense(4, kernel_constraint=keras.constraints.MaxNorm(0.8))",
    "layers.LayerNormalization()",
    "layers.BatchNormalization(synchronized=True, momentum=0.7)",
    "layers.SimpleRNN(4, return_sequences=True)",
    "layers.Conv1D(4, 2, padding='same')",
    "Attending()",
    "Centering()",
    "layers.BatchNormalization(momentum=0.7)",
    "layers.GRU(3, return_sequences=True)",
    "layers.Conv1D(3, 2, padding='causal', dilation_rate=2)",
    "layers.GroupNormalization(1)",
    "Positions()",
    "LateGate()",
    *(f"Mixing({name!r})" for name in ("capped", "clipped", "cumulative", "largest")),
    *(f"Mixing({name!r})" for name in ("pairs", "rolled", "scaled", "sorted")),
]
NOISY = [
    "layers.Dropout(0.3)",
    "layers.GaussianNoise(0.2)",
    "layers.SpatialDropout1D(0.3)",
    "layers.SimpleRNN(4, return_sequences=True, dropout=0.2, recurrent_dropout=0.2)",
    "Mixup(shuffles=True)",
    "Mixup(shuffles=False)",
]
"""A module draws other noise than `fit` does, so only a program can be compared."""
_ARGUMENTS = {
    "FBetaScore": "beta=2.0",
    "IoU": "3, [0, 2], sparse_y_pred=False",
    "MeanIoU": "3, sparse_y_pred=False",
    "MeanMetricWrapper": "lambda y, p: ops.max(ops.abs(y - p))",
    "OneHotIoU": "3, [0, 2]",
    "OneHotMeanIoU": "3",
    "PrecisionAtRecall": "0.5",
    "RecallAtPrecision": "0.3",
    "SensitivityAtSpecificity": "0.5",
    "SparseTopKCategoricalAccuracy": "k=2",
    "SpecificityAtSensitivity": "0.5",
    "TopKCategoricalAccuracy": "k=2",
}
_OPTIMIZERS = {
    "LossScaleOptimizer": "LossScaleOptimizer(optimizers.SGD(0.01))",
    "MultiOptimizer": "MultiOptimizer(optimizers.OptimizerMap("
    "optimizers.SGD(0.01), {'.*head/.*': optimizers.Adam(0.01, epsilon=1e-3)}))",
}
_MODULE = """
from keras import layers, losses, metrics, ops, optimizers
import tfx_convoy

SPEC = {{
    "tokens": tf.io.FixedLenFeature([5], tf.int64),
    "y": tf.io.FixedLenFeature({label_shape}, tf.{label_type}),
    "weight": tf.io.FixedLenFeature({weight_shape}, tf.float32),
}}
inputs_fn = lambda features: features["tokens"]

class Attending(layers.MultiHeadAttention):
    def __init__(self):
        super().__init__(2, 2, use_bias=False)
    def build(self, x_shape):
        super().build(x_shape, x_shape)
    def compute_output_spec(self, x):
        return keras.KerasTensor(x.shape)
    def call(self, x):
        return x + super().call(x, x)

class Centering(layers.Layer):
    def call(self, x):
        return x - 0.5 * ops.mean(tfx_convoy.all_gather(x), axis=0)

class Positions(layers.Layer):
    def build(self, shape):
        self.table = layers.Embedding(5, shape[-1])
        self.table.build()
    def call(self, x):
        return x + self.table(ops.arange(5))

class LateGate(layers.Layer):
    # It mixes no rows in the first step.
    def build(self, shape):
        self.gate = self.add_weight((), "zeros")
    def call(self, x):
        return x + 3 * self.gate * ops.flip(x, 0)

@tf.custom_gradient
def clipped(x):
    return tf.identity(x), lambda gradient: tf.clip_by_norm(gradient, 0.01)

def capped(x):
    # An expert takes the first three rows that ask for it.
    asks = ops.cast(x[:, :1, :1] > 0, x.dtype)
    return x + asks * ops.cast(ops.cumsum(asks, 0) <= 3, x.dtype) * ops.tanh(x)

class Mixing(layers.Layer):
    WAYS = dict(
        capped=capped,
        clipped=clipped,
        cumulative=lambda x: x + ops.cumsum(x, 0) / 9,
        largest=lambda x: x / (1 + ops.sum(x * x, 0)) + ops.max(ops.sum(x, 1), 0) / 9,
        pairs=lambda x: x + ops.einsum(
            "ab,btd->atd", ops.softmax(ops.einsum("atd,btd->ab", x, x) / 9), x
        ),
        rolled=lambda x: x + 0.3 * ops.roll(x, 1, 0),
        scaled=lambda x: x * 9 / ops.cast(ops.shape(x)[0] + 4, x.dtype),
        sorted=lambda x: x + 0.3 * ops.take(
            x, ops.argsort(ops.sin(ops.arange(ops.shape(x)[0], dtype="float32"))), 0
        ),
    )
    def __init__(self, way):
        super().__init__()
        self.way = way
    def compute_output_shape(self, shape):
        return shape
    def call(self, x):
        return self.WAYS[self.way](x)

class Mixup(layers.Layer):
    def __init__(self, shuffles):
        super().__init__()
        self.shuffles, self.seeds = shuffles, keras.random.SeedGenerator(1)
    def compute_output_shape(self, shape):
        return shape
    def call(self, x):
        if self.shuffles:
            partners = keras.random.shuffle(ops.arange(ops.shape(x)[0]), seed=self.seeds)
            return 0.7 * x + 0.3 * ops.take(x, partners, 0)
        return x + keras.random.uniform((), seed=self.seeds) * (ops.flip(x, 0) - x)

def model_fn(context):
    start = keras.initializers.RandomNormal(stddev=1.0)
    table = layers.Embedding(6, 4, embeddings_initializer=start, mask_zero={is_masked})
    parts = [table, {layers}, layers.Dense(3, "softmax", name="head")]
    model = keras.Sequential([keras.Input((5,), dtype="int64"), *parts])
    model.compile(optimizers.{optimizer}, losses.{loss}, weighted_metrics=[{metrics}])
    return model
"""


def takes_classes(name):
    return name.startswith("Sparse") or name in ("CTC", "Circle", "IoU", "MeanIoU") or "Gen" in name


def metrics_for(loss):
    if loss in ("CTC", "Circle"):
        return []
    return [name for name in METRICS if takes_classes(name) == takes_classes(loss)]


@dataclass(frozen=True)
class Program:
    loss: str = "MeanSquaredError"
    optimizer: str = "SGD"
    metrics: tuple[str, ...] = ()
    layers: tuple[str, ...] = (LAYERS[0],)
    reduction: str = REDUCTIONS[0]
    is_sequence: bool = False
    is_masked: bool = False
    is_weighted: bool = False
    devices: int = 3

    @property
    def positions(self):
        return [5] * (self.is_sequence or self.loss == "CTC")

    @property
    def label_shape(self):
        return [2] if self.loss == "CTC" else self.positions + [3] * (not takes_classes(self.loss))

    def source(self):
        pooling = ["layers.GlobalAveragePooling1D()"] * (not self.positions)
        metrics = (
            f"metrics.{name}({_ARGUMENTS.get(name, '')}, name={name!r})".replace("(, ", "(")
            for name in self.metrics
        )
        return _MODULE.format(
            label_shape=self.label_shape,
            label_type="int64" if takes_classes(self.loss) else "float32",
            weight_shape=self.positions,
            is_masked=self.is_masked,
            layers=", ".join([*self.layers, *pooling]),
            optimizer=_OPTIMIZERS.get(self.optimizer) or _calm(self.optimizer),
            loss=f"{self.loss}(reduction={self.reduction!r})",
            metrics=", ".join(metrics),
        ).replace(", weighted_metrics=[]", "")

    def rows(self, rows):
        """With a label and a weight of the shapes that this program takes."""

        def changed(row):
            classes = row["tags"] if self.positions else row["tags"][0]
            label = classes if takes_classes(self.loss) else keras.utils.to_categorical(classes, 3)
            label = label + 0.5 if "Percentage" in self.loss else label  # which divides by it
            label = classes[:2] % 2 + 1 if self.loss == "CTC" else label
            weight = row["weight"] + (row["tokens"] / 5 if self.positions else 0)
            return {"tokens": row["tokens"], "y": label, "weight": weight}

        return [changed(row) for row in rows]


def _calm(optimizer):
    """A tiny epsilon would blow up the rounding of a gradient that is truly 0."""
    has_epsilon = "epsilon" in inspect.signature(getattr(keras.optimizers, optimizer)).parameters
    return f"{optimizer}(0.01{', epsilon=1e-2' * has_epsilon})"


@st.composite
def programs(draw, layers=LAYERS):
    loss = draw(st.sampled_from(LOSSES))
    # Keras itself cannot give these a mask or a weight for each position.
    is_whole = loss in ("CTC", "Circle", "Dice", "Tversky")
    fitting = [name for name in metrics_for(loss) if name not in _ONLY_PLAIN]
    metrics = st.lists(st.sampled_from(fitting), max_size=3, unique=True)
    return Program(
        loss=loss,
        optimizer=draw(st.sampled_from([n for n in OPTIMIZERS if n not in SIGN_LIKE])),
        metrics=tuple(draw(metrics)) if fitting else (),
        layers=tuple(draw(st.lists(st.sampled_from(layers), min_size=1, max_size=3))),
        reduction=draw(st.sampled_from(REDUCTIONS)),
        is_sequence=not is_whole and draw(st.booleans()),
        is_masked=loss != "CTC" and draw(st.booleans()),
        is_weighted=not is_whole and draw(st.booleans()),
        devices=draw(st.integers(2, 4)),
    )


_ONLY_PLAIN = ("BinaryIoU", "F1Score", "FBetaScore", "MeanMetricWrapper", "R2Score")
SIGN_LIKE = ("Adafactor", "Lion", "Muon")
"""These make a full step of a gradient that is only rounding, so they get one plain model each."""
