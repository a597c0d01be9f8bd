"""Workers read Transform's output themselves. tf.Transform is the reference."""

import subprocess

import apache_beam
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_transform as tft
import tensorflow_transform.beam as tft_beam
from google.protobuf import text_format
from tensorflow_metadata.proto.v0 import schema_pb2
from tensorflow_transform.tf_metadata import schema_utils

from tests.support.modules import write_module
from tests.support.runs import Run
from tfx_convoy.training.model.schema import feature_spec
from tfx_convoy.training.model.transform import TransformGraph, TransformOutput

SCHEMA = """
feature { name: "dense" type: FLOAT shape { dim { size: 2 } } presence { min_fraction: 1 } }
feature { name: "scalar" type: INT shape {} presence { min_fraction: 1 } }
feature { name: "list" type: BYTES }
feature { name: "old" type: INT deprecated: true }
feature { name: "planned" type: INT lifecycle_stage: PLANNED }
feature { name: "at" type: INT int_domain { min: 0 max: 9 } }
feature { name: "value" type: FLOAT }
"""
RAW = {
    "x": tf.io.FixedLenFeature([4], tf.float32),
    "label": tf.io.FixedLenFeature([], tf.int64),
    "words": tf.io.VarLenFeature(tf.string),
    "steps": tf.io.RaggedFeature(tf.int64, "steps", [], tf.int64),
}


def represented(form):
    entry = f'tensor_representation {{ key: "made" value {{ {form} }} }}'
    return f'tensor_representation_group {{ key: "" value {{ {entry} }} }}'


@pytest.mark.parametrize(
    "more",
    [
        "",
        "represent_variable_length_as_ragged: true",
        'sparse_feature { name: "s" index_feature { name: "at" } value_feature { name: "value" } }',
        represented(
            'dense_tensor { column_name: "at" shape { dim { size: 2 } } '
            "default_value { int_value: 7 } }"
        ),
        represented('varlen_sparse_tensor { column_name: "dense" }'),
        represented(
            'ragged_tensor { feature_path { step: "value" } partition { row_length: "at" } }'
        ),
        represented(
            'sparse_tensor { index_column_names: "at" value_column_name: "value" '
            "dense_shape { dim { size: 10 } } }"
        ),
    ],
)
def test_a_schema_parses_as_it_does_in_transform(more):
    schema = text_format.Parse(SCHEMA + more, schema_pb2.Schema())
    expected = schema_utils.schema_as_feature_spec(schema).feature_spec
    assert feature_spec(schema) == expected


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    def preprocess(raw):
        tft.vocabulary(raw["words"], vocab_filename="packed", file_format="tfrecord_gzip")
        return {
            "x": tft.scale_to_z_score(raw["x"]),
            "label": raw["label"],
            "bucket": tft.bucketize(raw["x"][:, 0], 3),
            "words": tft.compute_and_apply_vocabulary(raw["words"], vocab_filename="my words"),
            "steps": raw["steps"] + 1,
        }

    folder = tmp_path_factory.mktemp("graph")
    rows = [
        {"x": [n, 1, 2, 3], "label": n % 2, "words": ["a", f"w {n % 3}"], "steps": [n]}
        for n in range(9)
    ]
    metadata = tft.DatasetMetadata.from_feature_spec(RAW)
    options = apache_beam.options.pipeline_options.PipelineOptions(["--sdk_container_image=unused"])
    with (
        apache_beam.Pipeline("FnApiRunner", options) as pipeline,
        tft_beam.Context(str(folder / "tmp")),
    ):
        analyzed = (pipeline | apache_beam.Create(rows), metadata) | tft_beam.AnalyzeDataset(
            preprocess
        )
        analyzed | tft_beam.WriteTransformFn(str(folder))
    tft.tf_metadata.metadata_io.write_metadata(metadata, str(folder / "metadata"))
    return str(folder)


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("raw_feature_spec", []),
        ("transformed_feature_spec", []),
        ("vocabulary_file_by_name", ["nothing"]),
        ("vocabulary_by_name", ["my words"]),
        ("vocabulary_by_name", ["packed"]),
        ("vocabulary_size_by_name", ["my words"]),
        ("num_buckets_for_transformed_feature", ["bucket"]),
        ("transformed_domains", []),  # which is passed on
    ],
)
def test_the_output_answers_as_transforms_own(graph, method, arguments):
    ours, theirs = (
        getattr(kind(graph), method) for kind in (TransformOutput, tft.TFTransformOutput)
    )
    assert ours(*arguments) == theirs(*arguments)


@pytest.mark.parametrize("given", [["x"], ["words"], ["steps", "label"], list(RAW)])
def test_the_graph_gives_what_follows_from_the_features_at_hand(graph, given):
    example = tf.train.Example()
    example.features.feature["x"].float_list.value[:] = [5, 1, 2, 3]
    example.features.feature["label"].int64_list.value[:] = [1]
    example.features.feature["words"].bytes_list.value[:] = [b"w 1", b"new"]
    example.features.feature["steps"].int64_list.value[:] = [4, 5]
    raw = tf.io.parse_example([example.SerializeToString()] * 3, {key: RAW[key] for key in given})
    ours = TransformGraph(TransformOutput(graph))(raw)
    theirs = dict(tft.TFTransformOutput(graph).transform_features_layer()(raw))
    assert ours.keys() == theirs.keys()
    for pair in zip(*(tf.nest.flatten(each, True) for each in (ours, theirs)), strict=True):
        np.testing.assert_array_equal(*pair)


def test_the_base_install_trains_on_it(graph, base_python, data, tmp_path):
    changes = """
        import importlib.util
        import tensorflow_transform as tft
        assert tf.keras.Model is keras.Model and not importlib.util.find_spec("apache_beam")

        def preprocessing_fn(raw):
            return {"x": tft.scale_to_z_score(raw["x"])}

        def model_fn(context):
            assert context.transform_output.vocabulary_size_by_name("my words") == 4
            return compiled(network())
    """
    module = write_module(tmp_path, changes)
    run = Run(tmp_path, data, module=module, steps=3, workers=1, transform_graph=graph)
    environment = run.environment | {"TF_USE_LEGACY_KERAS": "1"}  # as TFX's image has it
    subprocess.run(
        [base_python.with_name("tfx-convoy"), *run.arguments()], env=environment, check=True
    )
    serve = tf.saved_model.load(str(run.dir / "model")).signatures["serving_features"]
    assert serve(x=tf.ones([2, 4]))["outputs"].shape == (2, 1)
