"""Transform's output, read with TensorFlow alone, so that a node needs no TFX."""

import contextlib
import functools
import importlib
import importlib.util
import json
import re
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import tensorflow as tf

from tfx_convoy import storage
from tfx_convoy.data.sources.base import FeatureSpec
from tfx_convoy.errors import InputError, require_extra
from tfx_convoy.storage import Store
from tfx_convoy.training import graphs
from tfx_convoy.training.model.pruning import with_blanks
from tfx_convoy.training.model.schema import feature_spec, read_schema

_LIBRARY = "tensorflow_transform"
_ASSETS = "transform_fn/assets"


class _DeferredLibrary(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in ("__path__", "__version__"):
            raise AttributeError(name)
        return getattr(_library(f"{_LIBRARY}.{name} in the model module"), name)


def defer_library() -> None:
    """A module imports it for preprocessing_fn, which no worker calls. Load it on first use."""
    sys.modules.setdefault(_LIBRARY, _DeferredLibrary(_LIBRARY))


def _library(purpose: str) -> ModuleType:
    if isinstance(sys.modules.get(_LIBRARY), _DeferredLibrary):
        del sys.modules[_LIBRARY]
    if _LIBRARY not in sys.modules:
        require_extra("tfx", _LIBRARY, purpose=purpose)
    return importlib.import_module(_LIBRARY)


class TransformOutput:
    """Has the methods of `tft.TFTransformOutput`. Those that are not here need the library."""

    def __init__(self, url: str) -> None:
        self._copy = contextlib.ExitStack()  # lasts as long as this object
        self._folder = Store(self._copy.enter_context(storage.local_copy(url)))
        self.transform_savedmodel_dir = self._folder.url("transform_fn")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(
            _library(f"transform_output.{name}").TFTransformOutput(self._folder.root), name
        )

    @functools.cached_property
    def graph(self) -> "TransformGraph":
        return TransformGraph(self)

    def raw_feature_spec(self) -> FeatureSpec:
        return feature_spec(self._schema("metadata"))

    def transformed_feature_spec(self) -> FeatureSpec:
        return feature_spec(self._schema("transformed_metadata"))

    def vocabulary_files(self) -> dict[str, str]:
        return {name: self._folder.url(f"{_ASSETS}/{name}") for name in self._folder.files(_ASSETS)}

    def vocabulary_file_by_name(self, vocab_filename: str) -> str | None:
        renamed = "transformed_metadata/asset_map"
        files = json.loads(self._folder.read(renamed)) if self._folder.exists(renamed) else {}
        plain = re.sub(r"[-\s]+", "-", re.sub(r"[^\w\s-]", "_", vocab_filename).strip())
        present = self.vocabulary_files()
        names = [
            n for n in (files.get(vocab_filename), plain, f"{plain}.tfrecord.gz") if n in present
        ]
        return present[names[0]] if names else None

    def vocabulary_by_name(self, vocab_filename: str) -> list[bytes]:
        url = self.vocabulary_file_by_name(vocab_filename)
        if url is None:
            known = ", ".join(self.vocabulary_files()) or "none"
            raise ValueError(f"Transform made no vocabulary {vocab_filename}; it made: {known}")
        return read_vocabulary(url)

    def vocabulary_size_by_name(self, vocab_filename: str) -> int:
        return len(self.vocabulary_by_name(vocab_filename))

    def num_buckets_for_transformed_feature(self, name: str) -> int:
        for feature in self._schema("transformed_metadata").feature:
            if feature.name == name and feature.int_domain.HasField("max"):
                return int(feature.int_domain.max) + 1
        raise ValueError(f"Transform gave {name} no range of integers")

    def _schema(self, folder: str) -> Any:
        if not self._folder.exists(f"{folder}/schema.pbtxt"):
            raise InputError(
                f"{self._folder.root} is not Transform's graph; give that output's folder"
            )
        return read_schema(self._folder.url(f"{folder}/schema.pbtxt"))


def read_vocabulary(url: str) -> list[bytes]:
    if url.endswith(".tfrecord.gz"):
        return list(tf.data.TFRecordDataset(url, "GZIP").as_numpy_iterator())
    return Store(url).read("").split(b"\n")[:-1]


class TransformGraph:
    """The function from raw features to transformed ones."""

    def __init__(self, output: TransformOutput) -> None:
        if importlib.util.find_spec("tensorflow_text"):  # whose ops a graph may hold
            importlib.import_module("tensorflow_text")
        self.saved = tf.saved_model.load(output.transform_savedmodel_dir)
        if not hasattr(self.saved, "transform_fn"):
            raise InputError("Transform wrote a TensorFlow 1 graph; remove force_tf_compat_v1")
        self._function = getattr(
            self.saved.transform_fn, "concrete_functions", [self.saved.transform_fn]
        )[0]
        self._raw_spec = output.raw_feature_spec()
        self._inputs_behind = graphs.inputs_behind(self._function)
        self.outputs = list(self._inputs_behind)

    def raw_spec_for(self, outputs: Iterable[str]) -> FeatureSpec:
        needed = {key for output in outputs for key in self._inputs_behind.get(output, ())}
        return {key: self._raw_spec[key] for key in sorted(needed)}

    def __call__(self, raw: dict[str, Any]) -> dict[str, Any]:
        """Gives what can be computed from the features that are there."""
        (specs,), _ = self._function.structured_input_signature
        filled = with_blanks({key: raw[key] for key in specs if key in raw}, specs)
        outputs = self._function(*tf.nest.flatten(filled, expand_composites=True))
        return {key: outputs[key] for key in outputs if self._inputs_behind[key] <= raw.keys()}
