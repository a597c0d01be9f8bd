"""What `adapt` has learned and a step takes for constant, although the data may not repeat."""

from typing import Any

import numpy as np

from tfx_convoy.training import keras_internals
from tfx_convoy.training.collectives.reducer import Reducer


def normalize_as_chief(model: Any, workers: Reducer) -> None:
    """Call before a trace, and after a restore: the layer computes from copies of its weights."""
    kind = keras_internals.library_of(model).layers.Normalization
    for layer in keras_internals.layers_of(model):
        if isinstance(layer, kind) and layer.built and layer.weights:
            for weight in layer.weights:
                weight.assign(workers.broadcast(np.asarray(weight.numpy())))
            layer.finalize_state()


def vocabularies(model: Any) -> list[Any]:
    layers = keras_internals.layers_of(model)
    lookups = (each for each in layers if hasattr(each, "get_vocabulary") and each.built)
    return [[*map(str, layer.get_vocabulary())] for layer in lookups]


def statistics(model: Any) -> list[Any]:
    """The weights of the Normalization layers."""
    kind = keras_internals.library_of(model).layers.Normalization
    layers = (each for each in keras_internals.layers_of(model) if isinstance(each, kind))
    return [keras_internals.tf_variable(weight) for layer in layers for weight in layer.weights]
