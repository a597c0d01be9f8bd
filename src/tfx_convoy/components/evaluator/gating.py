"""Puts Evaluator's inputs before the model gate."""

import contextlib
import functools
from collections.abc import Sequence

from tfx.types import artifact_utils
from tfx.utils import path_utils

from tfx_convoy.components import lineage
from tfx_convoy.components.baseline.executor import Served
from tfx_convoy.components.shared import Artifacts
from tfx_convoy.config.data_files import find_data_files
from tfx_convoy.documents import Document, Settings
from tfx_convoy.gate.manifest import MANIFEST, Exposure, Shard, SpanManifest, SpanReading
from tfx_convoy.gate.models.judging import Model, judge, judge_alone
from tfx_convoy.gate.models.skew import InputProfile
from tfx_convoy.gate.options import Gate, Target
from tfx_convoy.gate.verdict import Verdict
from tfx_convoy.run.training_record import TRAINING_RECORD, TrainingRecord
from tfx_convoy.serving.judging.scorer import read_rows, scorer_of
from tfx_convoy.storage import Store


class GateOptions(Settings, Document):
    gate: Gate
    target: Target


def exposure_of(inputs: Artifacts) -> Exposure | None:
    """Return what the new model has trained on, if its examples come from CsvSpans."""
    if not ((manifest := _manifest(inputs)) and "model" in inputs):
        return None
    if not lineage.is_warm_started(inputs["model"][0]):
        return manifest.exposure
    served = served_in(inputs)
    return manifest.exposure.on_top_of(served.exposure(manifest)) if served else None


def profile_of(inputs: Artifacts, splits: Sequence[str]) -> InputProfile | None:
    """Describe the features that the model reads, so that `judge` can tell skew in its requests."""
    if "model" not in inputs:
        return None
    folder = Store(path_utils.serving_model_path(inputs["model"][0].uri))
    if not (record := folder.read_document(TRAINING_RECORD, TrainingRecord, replaceable=True)):
        return None
    # The eval split is a sample of the rows that train.
    rows = read_rows(
        "", _manifest_of_splits(inputs, ["eval"] if _manifest(inputs) else splits).shards
    )
    features = {name: each for name, each in rows.features.items() if name in record.features}
    return InputProfile.of(features, len(rows.records))


def verdict_on(
    inputs: Artifacts, splits: Sequence[str], options: GateOptions, *, has_bounds: bool
) -> Verdict:
    own, served, tolerance = _manifest(inputs), served_in(inputs), options.gate.tolerance
    is_compared = served and tolerance is not None
    if has_bounds and not is_compared:
        return Verdict()
    manifest = own or _manifest_of_splits(inputs, splits)
    load = functools.partial(read_rows, inputs["examples"][0].uri if own else "")
    folder = path_utils.serving_model_path(artifact_utils.get_single_uri(inputs["model"]))
    with contextlib.ExitStack() as stack:

        def model(each: Served) -> Model:
            scorer = stack.enter_context(scorer_of(each.folder, options.target))
            return Model(scorer, each.exposure(manifest) if own else Exposure(), each.version)

        new = stack.enter_context(scorer_of(folder, options.target))
        if not served or tolerance is None:
            return judge_alone(manifest, load, new)
        anchor = served.anchor()
        return judge(
            manifest,
            load,
            new.reads,
            Model(new, exposure_of(inputs) or manifest.exposure),
            model(served),
            model(anchor) if anchor else None,
            tolerance,
        )


def _manifest(inputs: Artifacts) -> SpanManifest | None:
    examples = inputs["examples"]
    return (
        Store(examples[0].uri).read_document(MANIFEST, SpanManifest) if len(examples) == 1 else None
    )


def served_in(inputs: Artifacts) -> Served | None:
    return Served.at(inputs["baseline_model"][0].uri) if "baseline_model" in inputs else None


def _manifest_of_splits(inputs: Artifacts, splits: Sequence[str]) -> SpanManifest:
    """Another ExampleGen does not say what a model has seen, so its splits are taken on trust."""
    folders = [
        uri for each in splits for uri in artifact_utils.get_split_uris(inputs["examples"], each)
    ]
    return SpanManifest(
        readings={"": SpanReading(digest="", split="", trained=["train"])},
        shards=[
            Shard(span="", part="eval", split="eval", path=file.url, rows=0)
            for file in find_data_files("eval", folders)
        ],
        judged_split="eval",
    )
