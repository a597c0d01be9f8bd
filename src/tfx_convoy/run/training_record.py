"""What the trained model answered before it was exported. It travels inside the SavedModel."""

import math
from typing import Any

import pydantic

from tfx_convoy import storage
from tfx_convoy.documents import Document, unchanged
from tfx_convoy.storage import Store

DEFAULT_SIGNATURE = "serving_default"
NAMED_SIGNATURE = "serving_features"
TRANSFORM_SIGNATURE = "transform_features"
TRANSFORMED_SIGNATURE = "serving_transformed"

NO_VALUE: dict[str, Any] = {"string": b"", "float32": math.nan, "int64": -(1 << 63)}
"""It is what stands for none in a named input that has any number of values for each row."""

TRAINING_RECORD = "assets.extra/tfx_convoy_training.json"


class TrainingRecord(Document):
    # 2: the examples are made up. Before, they were rows of the training data.
    migrations = (unchanged,)
    model_config = pydantic.ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    signature: str
    examples: list[bytes]
    outputs: dict[str, Any] | None
    """They are those that are floats, as nested lists.

    None if the model answers at random, or to no made-up example.
    """
    features: list[str]
    """A request to the default signature may need these. A label is not among them."""
    layout_features: list[str] = pydantic.Field(default_factory=list)
    """They are those of them that are indices or lengths, and so cannot be made up."""
    assets: dict[str, str]
    lookups: dict[str, str] = pydantic.Field(default_factory=dict)
    """It has a digest of each Keras lookup layer's vocabulary, for a later warm start."""


def asset_digests(model: Store) -> dict[str, str]:
    return {
        name: storage.file_digest(model.url(f"assets/{name}")) for name in model.files("assets")
    }
