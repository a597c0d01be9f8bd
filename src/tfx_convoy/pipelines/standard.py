"""Builds the standard pipeline, from a folder of CSV or Parquet files to a pushed model."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ml_metadata.proto import metadata_store_pb2
from tfx import v1 as tfx
from tfx.dsl.components.base.base_node import BaseNode
from tfx.utils import io_utils

from tfx_convoy import storage
from tfx_convoy.components import (
    Baseline,
    CsvFormat,
    CsvSpans,
    DataGate,
    Demands,
    Distribution,
    Evaluator,
    Gate,
    Promotion,
    Pusher,
    SchemaCheck,
    ServingCheck,
    Spans,
    Trainer,
    Tuner,
    Tuning,
)
from tfx_convoy.components.logbook.component import Logbook
from tfx_convoy.components.logbook.executor import LogbookOptions
from tfx_convoy.components.module_wheels import package_only_imports
from tfx_convoy.components.trainer.options import listing_keywords
from tfx_convoy.config.deployment import beam_runner, being_compiled, check_beam_workers
from tfx_convoy.config.module_sources import read_module_file
from tfx_convoy.config.options import Problem
from tfx_convoy.data.tables.splits import EVAL_ONE_IN
from tfx_convoy.errors import InputError
from tfx_convoy.pipelines.parameters import RuntimeParameter
from tfx_convoy.pipelines.thresholds import Threshold, eval_config, implied_task

# Beam's own default downloads a runner, and its image look-up costs seconds in every component.
_IN_PROCESS = ["--runner=FnApiRunner", "--sdk_container_image=unused"]
_WITHOUT_TEST = tfx.proto.SplitsConfig(analyze=["train"], transform=["train", "eval"])


@listing_keywords(but=("legacy_keras",))
def standard_pipeline(
    *,
    name: str,
    root: str | Path,
    data_dir: str | Path,
    module_file: str | Path,
    label_key: str,
    steps: int | None = None,
    global_batch_size: int,
    thresholds: Sequence[Threshold] = (),
    gate: Gate | None = None,
    task: Problem | None = None,
    slices: Sequence[str] = (),
    spans: Spans | None = None,
    csv_format: CsvFormat | None = None,
    eval_one_in: int = EVAL_ONE_IN,
    split_key: str | None = None,
    allow_gaps: bool = False,
    schema_file: str | Path | None = None,
    preprocessing_file: str | Path | None = None,
    serving_dir: str | Path | None = None,
    sample_weight_key: str | None = None,
    custom_config: dict[str, Any] | None = None,
    hyperparameters: dict[str, Any] | None = None,
    tuning: Tuning | None = None,
    distribution: Distribution | None = None,
    demands: Demands | None = None,
    promotion: Promotion | None = None,
    beam_pipeline_args: Sequence[str] = (),
    metadata_connection_config: metadata_store_pb2.ConnectionConfig | None = None,
    **trainer_options: Any,
) -> tfx.dsl.Pipeline:
    """Build the pipeline; docs/pipelines.md describes each argument."""
    remote = being_compiled.get()
    root = remote.own_root if remote else storage.absolute(root)
    if metadata_connection_config is None and not remote and not storage.is_local(root):
        raise InputError(f"SQLite cannot live in {root}; give a metadata_connection_config")
    if not isinstance(label_key, str):
        raise InputError("the standard pipeline evaluates one output; give one label_key")
    if steps is not None and (not isinstance(steps, int) or steps < 1):
        raise InputError(f"steps is {steps!r}; give a whole number above 0")
    if tuning and hyperparameters:
        raise InputError("tuning would replace the given hyperparameters; leave one of them out")
    if allow_gaps and schema_file:
        raise InputError("the schema_file says which columns may have gaps; leave allow_gaps out")
    judged_as = task or implied_task(thresholds)
    if gate and not judged_as:
        raise InputError("the gate needs to know the task; give binary, multiclass or regression")
    if judged_as and not gate:
        is_off = thresholds and all(each.max_regression is None for each in thresholds)
        gate = Gate(tolerance=None) if is_off else Gate()
    module_file = storage.absolute(module_file)
    preprocessing_file = storage.absolute(preprocessing_file or module_file)
    if storage.is_local(preprocessing_file):
        read_module_file(preprocessing_file)

    serving_dir = storage.absolute(serving_dir or f"{root}/serving")
    distribution = distribution or Distribution()
    input_base = RuntimeParameter(
        "data_dir", str, storage.absolute(data_dir), "Holds the CSV or Parquet files."
    )
    length = steps and RuntimeParameter("steps", int, steps, "The step to train to.")

    example_gen = CsvSpans(
        input_base,
        spans=spans,
        csv_format=csv_format,
        eval_one_in=eval_one_in,
        split_key=split_key,
        test_split=bool(spans),
        root=root if spans else None,
        serving_dir=serving_dir if spans else None,
    )
    examples, baseline = example_gen.outputs["examples"], Baseline(serving_dir)
    schema, data_steps = _schema_steps(
        examples, schema_file, may_have_gaps=allow_gaps or bool(spans)
    )
    base_model = None
    if spans:
        data_gate = DataGate(
            examples,
            baseline.outputs["model"],
            task=judged_as,
            label_key=label_key,
            sample_weight_key=sample_weight_key,
        )
        data_steps.append(data_gate)
        base_model = data_gate.outputs["base_model"] if spans.warm_start else None
    transform = tfx.components.Transform(
        examples=examples,
        schema=schema,
        module_file=preprocessing_file,
        disable_statistics=True,
        splits_config=_WITHOUT_TEST if spans else None,
    )
    package_only_imports(transform)
    transform.add_upstream_nodes(data_steps)
    training: dict[str, Any] = {
        "examples": transform.outputs["transformed_examples"],
        "transform_graph": transform.outputs["transform_graph"],
        "module_file": module_file,
        "base_model": base_model,
        "steps": length,
        "workers": RuntimeParameter("workers", int, distribution.workers, "Worker processes."),
        "label_key": label_key,
        "sample_weight_key": sample_weight_key,
        "global_batch_size": global_batch_size,
        "custom_config": custom_config,
        "distribution": distribution,
        **trainer_options,
    }
    # From scratch, since the base model would fit the trials that have its shape, and no others.
    tuners = [Tuner(**training | {"base_model": None}, **dict(tuning))] if tuning else []
    chosen = tuners[0].outputs["best_hyperparameters"] if tuners else hyperparameters
    trainer = Trainer(**training, hyperparameters=chosen)
    check_beam_workers(beam_pipeline_args)
    has_runner = beam_runner(beam_pipeline_args) is not None
    # A cluster's nodes need not have Beam.
    if has_runner and not {"launcher", "packing"} & {k for k, v in trainer_options.items() if v}:
        trainer.with_beam_pipeline_args(beam_pipeline_args)
    check = ServingCheck(
        model=trainer.outputs["model"], examples=examples, serving_dir=serving_dir, demands=demands
    )
    evaluator = Evaluator(
        examples=examples,
        model=trainer.outputs["model"],
        baseline_model=baseline.outputs["model"],
        eval_config=eval_config(label_key, sample_weight_key, thresholds, task=task, slices=slices),
        example_splits=["test"] if spans else None,
        gate=gate,
        task=judged_as,
    )
    evaluator.add_upstream_node(check)  # The check's reason is clearer than a crash of Evaluator's.
    promotion = promotion or Promotion()
    if promotion.model_name is None:
        promotion = Promotion(**dict(promotion) | {"model_name": re.sub("[/:]", "-", name)})
    destination = tfx.proto.PushDestination.Filesystem(base_directory=serving_dir)
    pusher = Pusher(
        model=trainer.outputs["model"],
        model_blessing=evaluator.outputs["blessing"],
        infra_blessing=check.outputs["blessing"],
        push_destination=tfx.proto.PushDestination(filesystem=destination),
        promotion=promotion,
    )

    components = [example_gen, *data_steps, transform, baseline, *tuners, trainer]
    components += [check, evaluator, pusher]
    if spans:
        options = LogbookOptions(folder=root, spans=spans, recipe=_digest(components))
        inputs = {"examples": examples, "pushed_model": pusher.outputs["pushed_model"]}
        components.append(Logbook(options, input_base=input_base, steps=length, **inputs))

    if metadata_connection_config is None and not remote:
        sqlite = tfx.orchestration.metadata.sqlite_metadata_connection_config
        metadata_connection_config = sqlite(f"{root}/metadata.db")
    return tfx.dsl.Pipeline(
        pipeline_name=name,
        pipeline_root=f"{root}/artifacts",
        components=components,
        # A rerun then hands the Trainer the same inputs, and so finds the same run directory.
        enable_cache=True,
        metadata_connection_config=metadata_connection_config,
        beam_pipeline_args=[*([] if has_runner else _IN_PROCESS), *beam_pipeline_args],
    )


def _schema_steps(
    examples: tfx.types.BaseChannel, schema_file: str | Path | None, *, may_have_gaps: bool
) -> tuple[tfx.types.BaseChannel, list[BaseNode]]:
    """Return the schema's channel, and the components that make it and hold the data to it."""
    statistics_gen = tfx.components.StatisticsGen(examples=examples)
    statistics = statistics_gen.outputs["statistics"]
    if schema_file is None:
        # Today's model is tomorrow's baseline, and must then take a gap in any column.
        schema_gen = tfx.components.SchemaGen(statistics, infer_feature_shape=not may_have_gaps)
        return schema_gen.outputs["schema"], [statistics_gen, schema_gen]
    imported = tfx.components.ImportSchemaGen(schema_file=storage.absolute(schema_file))
    schema = imported.outputs["schema"]
    return schema, [statistics_gen, imported, SchemaCheck(statistics=statistics, schema=schema)]


def _digest(components: list[BaseNode]) -> str:
    """Return what changes with the code and with any setting, but not with a comment."""
    facts = []
    for component in components:
        for key, value in sorted(component.exec_properties.items()):
            if key == "module_file" and value:
                facts.append(read_module_file(io_utils.ensure_local(value)).code())
            elif key == "schema_file":
                facts.append({key: storage.file_digest(value)})
            elif not isinstance(value, RuntimeParameter):
                facts.append({key: str(value)})
    return hashlib.sha256(repr(facts).encode()).hexdigest()
