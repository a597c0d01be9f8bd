"""Scores the new spans with the served model, and passes that model on if it may be built on."""

import functools
import posixpath

from tfx.dsl.components.base import base_executor
from tfx.types import artifact_utils
from tfx.utils import path_utils

from tfx_convoy.components.baseline.executor import Served
from tfx_convoy.components.shared import ABSENT, Artifacts, Properties, options_in, without_absent
from tfx_convoy.documents import Document, Settings
from tfx_convoy.errors import InputError
from tfx_convoy.gate.history import SpanHistory
from tfx_convoy.gate.manifest import MANIFEST, SpanManifest
from tfx_convoy.gate.models.fit import check_fit, unjudged
from tfx_convoy.gate.models.scores import UnscoredError
from tfx_convoy.gate.options import Target
from tfx_convoy.run import rundir
from tfx_convoy.serving.judging.scorer import read_rows, scorer_of
from tfx_convoy.storage import Store
from tfx_convoy.supervisor import terminal


class FitOptions(Settings, Document):
    target: Target | None


class Executor(base_executor.BaseExecutor):  # type: ignore[misc]
    """This class's path is stored in compiled pipelines, so it must not move."""

    def Do(  # noqa: N802
        self, input_dict: Artifacts, output_dict: Artifacts, exec_properties: Properties
    ) -> None:
        target, inputs = options_in(exec_properties, FitOptions).target, without_absent(input_dict)
        examples, say = artifact_utils.get_single_uri(inputs["examples"]), terminal.console().print
        manifest = Store(examples).read_document(MANIFEST, SpanManifest)
        if not (manifest and manifest.root and manifest.arrived):
            raise InputError("DataGate needs the examples of a CsvSpans that has spans and a root")
        output = artifact_utils.get_single_instance(output_dict["base_model"])
        Store(output.uri).write("version", b"")  # An object store has no empty folders.
        if "baseline_model" not in inputs:
            output.set_int_custom_property(ABSENT, 1)
            return
        served = Served.at(artifact_utils.get_single_uri(inputs["baseline_model"]))
        exposure, history = served.exposure(manifest), SpanHistory(manifest.root)
        if target and unjudged(manifest, history.records(), exposure):
            try:
                with scorer_of(served.folder, target) as scorer:
                    load = functools.partial(read_rows, examples)
                    check_fit(manifest, history, exposure, load, scorer, scorer.reads)
            except UnscoredError as error:
                say(
                    f"The served model cannot score the new spans, so it cannot check them: {error}"
                )
        if all(manifest.is_unseen(shard, exposure) for shard in manifest.judged):
            folder = posixpath.basename(path_utils.serving_model_dir(output.uri))
            rundir.publish_model(Store(served.folder), "", Store(output.uri), folder)
        else:
            say("The served model may have trained on the test rows, so it is not started from.")
            output.set_int_custom_property(ABSENT, 1)
