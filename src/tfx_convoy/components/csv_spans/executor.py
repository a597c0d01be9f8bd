"""Looks at the data folder for the cache's sake, and reads it with Beam."""

import hashlib
import json
from collections.abc import Callable

import apache_beam as beam
from tfx.components.util import examples_utils
from tfx.dsl.components.base import base_beam_executor
from tfx.proto import example_gen_pb2
from tfx.types import artifact_utils

from tfx_convoy.components import lineage
from tfx_convoy.components.csv_spans.reading import DataOptions, Reader
from tfx_convoy.components.shared import FOUND_KEY, Artifacts, LookingDriver, Properties, options_in
from tfx_convoy.data.tables.options import Spans
from tfx_convoy.data.tables.spans import Arrivals, find_window, fingerprint
from tfx_convoy.errors import InputError
from tfx_convoy.gate.history import SpanHistory
from tfx_convoy.gate.manifest import MANIFEST
from tfx_convoy.storage import Store
from tfx_convoy.supervisor import terminal

FINGERPRINT = "input_fingerprint"
_RESULTS = "results"


def news_in(data_dir: str, spans: Spans | None, root: str | None) -> str:
    """Return what changes with the newest files and with an acceptance, but not by a rollback."""
    decisions = SpanHistory(root).decisions()
    window = find_window(data_dir, spans, without=decisions.skipped)
    accepted = [each.at for each in decisions.by_span.values() if each.action == "accept"]
    return " ".join([fingerprint(window), *sorted(accepted)[-1:]])


def _found(data_dir: str, options: DataOptions) -> str:
    """Return all that decides which rows are read."""
    if not options.spans:
        return news_in(data_dir, None, None)
    history, suspects = SpanHistory(options.pipeline_root), options.suspects()
    decisions, arrivals = history.decisions(), Arrivals(data_dir, options.spans)
    # Any span that is set aside lets an older one in.
    doubtful = {*suspects, *(name for name, each in history.records().items() if each.held_with)}
    names, wanted = [], options.window_size
    for name in reversed(arrivals.kept(without=decisions.skipped)):
        if wanted:
            names.append(name)
            wanted -= name not in doubtful
    facts = fingerprint([*map(arrivals.span, names)]), decisions, sorted(suspects.items())
    return hashlib.sha256(repr(facts).encode()).hexdigest()


class Driver(LookingDriver):
    """This class's path is stored in compiled pipelines, so it must not move."""

    def find(self, exec_properties: Properties) -> str:
        return _found(exec_properties["input_base"], options_in(exec_properties, DataOptions))


class Executor(base_beam_executor.BaseBeamExecutor):  # type: ignore[misc]
    """This class's path is stored in compiled pipelines, so it must not move."""

    def Do(  # noqa: N802
        self, input_dict: Artifacts, output_dict: Artifacts, exec_properties: Properties
    ) -> None:
        options, data_dir = options_in(exec_properties, DataOptions), exec_properties["input_base"]
        news = news_in(data_dir, options.spans, options.pipeline_root)
        if FOUND_KEY in exec_properties and exec_properties[FOUND_KEY] != _found(data_dir, options):
            raise InputError("the data changed as the run began; run it again once that is over")
        examples = artifact_utils.get_single_instance(output_dict["examples"])
        output = Store(examples.uri)
        reader = Reader(data_dir, options, lambda work, texts: self._map(work, texts, output))
        manifest = reader.read_into(examples.uri, terminal.console().print)
        output.write(MANIFEST, manifest.to_bytes())

        splits = ["train", "eval", *(["test"] if options.test_split else [])]
        examples.split_names = artifact_utils.encode_split_names(splits)
        examples_utils.set_payload_format(examples, example_gen_pb2.FORMAT_TF_EXAMPLE)
        examples_utils.set_file_format(examples, "tfrecords_gzip")
        examples.set_string_custom_property(FINGERPRINT, news)
        if options.spans:
            examples.set_string_custom_property(lineage.SPANS, ", ".join(manifest.readings))

    def _map(self, work: Callable[[str], str], texts: list[str], output: Store) -> list[str]:
        with self._make_beam_pipeline() as pipeline:
            results = pipeline | beam.Create(enumerate(texts)) | beam.Map(_numbered, work)
            results | beam.io.WriteToText(output.url(f"{_RESULTS}/part"))
        parts = (output.read(f"{_RESULTS}/{name}") for name in output.files(_RESULTS))
        found = sorted(json.loads(line) for part in parts for line in part.splitlines())
        output.delete_folder(_RESULTS)
        return [text for _, text in found]


def _numbered(item: tuple[int, str], work: Callable[[str], str]) -> str:
    return json.dumps([item[0], work(item[1])])
