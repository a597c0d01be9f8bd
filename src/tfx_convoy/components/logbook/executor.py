"""Writes the entry of a run that came to a verdict, and compares a new run with it."""

from typing import Any

from tfx.dsl.components.base import base_executor
from tfx.types import artifact_utils

from tfx_convoy.components.csv_spans.executor import FINGERPRINT, fingerprint
from tfx_convoy.components.shared import Artifacts, options_in
from tfx_convoy.config.options import Name
from tfx_convoy.data.tables.options import Spans
from tfx_convoy.data.tables.spans import find_window
from tfx_convoy.documents import Document, Settings
from tfx_convoy.storage import Store

_ENTRY = "last-run.json"


class LogbookOptions(Settings, Document):
    folder: Name
    spans: Spans
    recipe: str
    """A digest of the code, and of the settings that shape the model or the verdict."""


class Entry(Document):
    data: str
    recipe: str
    steps: int | None
    pushed_version: str | None


def reason_to_rest(exec_properties: dict[str, Any]) -> str | None:
    """None if the data, the code or the settings are not those of the last verdict."""
    options = options_in(exec_properties, LogbookOptions)
    last = Store(options.folder).read_document(_ENTRY, Entry, replaceable=True)
    window = find_window(exec_properties["input_base"], options.spans)
    now = fingerprint(window), options.recipe, exec_properties.get("steps")
    if last is None or (last.data, last.recipe, last.steps) != now:
        return None
    outcome = f"pushed version {last.pushed_version}" if last.pushed_version else "was refused"
    return f"Nothing is new since the run on span {window.spans[-1].name}, which {outcome}."


class Executor(base_executor.BaseExecutor):  # type: ignore[misc]
    """This class's path is stored in compiled pipelines, so it must not move."""

    def Do(  # noqa: N802
        self, input_dict: Artifacts, output_dict: Artifacts, exec_properties: dict[str, Any]
    ) -> None:
        options = options_in(exec_properties, LogbookOptions)
        examples, pushed = (
            artifact_utils.get_single_instance(input_dict[key])
            for key in ("examples", "pushed_model")
        )
        entry = Entry(
            data=examples.get_string_custom_property(FINGERPRINT),
            recipe=options.recipe,
            steps=exec_properties.get("steps"),
            pushed_version=pushed.get_string_custom_property("pushed_version") or None,
        )
        Store(options.folder).write(_ENTRY, entry.to_bytes())
