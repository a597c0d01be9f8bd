"""Writes the entry of a run that came to a verdict, and compares a new run with it."""

import itertools
import time
from datetime import UTC, datetime

from pydantic import Field
from tfx.dsl.components.base import base_executor
from tfx.types import artifact_utils

from tfx_convoy.components.csv_spans.executor import FINGERPRINT, news_in
from tfx_convoy.components.shared import Artifacts, Properties, options_in
from tfx_convoy.config.options import Name
from tfx_convoy.data.tables.options import Spans, without_default_drift
from tfx_convoy.data.tables.spans import Arrivals, is_dated, place_of
from tfx_convoy.documents import Document, Settings
from tfx_convoy.errors import InputError
from tfx_convoy.gate.history import SpanHistory
from tfx_convoy.storage import Store

_ENTRY = "last-run.json"
_HOUR, _DAY = 3600, 86_400
_RECENT = 8  # So many arrivals tell how long a wait is usual.
_UNKNOWN_WAIT = 31 * _DAY


class LogbookOptions(Settings, Document):
    migrations = (without_default_drift,)

    folder: Name
    spans: Spans
    recipe: str
    """It is a digest of the code, and of the settings that shape the model or the verdict."""


class LogbookEntry(Document):
    # In version 1 a run trained on every span, which leaves no rows to judge another recipe on.
    migrations = (lambda fields: fields | {"recipe": None},)

    data: str
    recipe: str | None
    steps: int | None
    pushed_version: str | None
    arrivals: list[float] = Field(default_factory=list)
    """The last few runs with new data ended at these times."""


def reason_to_rest(exec_properties: Properties) -> str | None:
    """Return None if the data, the code or the settings are not those of the last verdict.

    Raises if new data is overdue.
    """
    options, data_dir = options_in(exec_properties, LogbookOptions), exec_properties["input_base"]
    store = Store(options.folder)
    last = store.read_document(_ENTRY, LogbookEntry, replaceable=True)
    if last is None or last.data != news_in(data_dir, options.spans, options.folder):
        return None
    if last.recipe not in (None, options.recipe) or last.steps != exec_properties.get("steps"):
        return None
    if not last.arrivals:
        last.arrivals.append(time.time())
        store.write(_ENTRY, last.to_bytes())
    arrivals = Arrivals(data_dir, options.spans)
    newest = arrivals.kept(without=SpanHistory(options.folder).decisions().skipped)[-1]
    limit = _longest_wait(options.spans, arrivals.names, last.arrivals)
    if time.time() - last.arrivals[-1] > limit:
        since = datetime.fromtimestamp(last.arrivals[-1], UTC)
        raise InputError(
            f"no new data has arrived in {data_dir} since span {newest} was read on "
            f"{since:%Y-%m-%d at %H:%M} UTC, which is over {limit / _HOUR:.4g} hours ago. See to "
            "its delivery, or if that is usual, give Spans(max_wait_hours=…)."
        )
    outcome = f"pushed version {last.pushed_version}" if last.pushed_version else "was refused"
    reason = f"Nothing is new since the run on span {newest}, which {outcome}."
    if last.recipe is None:
        reason += (
            " That run trained on every span, so changed code waits for a new one to judge it."
        )
    return reason


def _longest_wait(spans: Spans, names: list[str], arrivals: list[float]) -> float:
    """Return it in seconds. For daily spans it is four days, which lets a long weekend pass."""
    if spans.max_wait_hours:
        return spans.max_wait_hours * _HOUR
    days = [place_of(name) * _DAY for name in names[-_RECENT:] if is_dated(name)]
    gaps = [b - a for a, b in itertools.pairwise(days if len(days) > 1 else arrivals)]
    return 1.5 * max(gaps, default=_UNKNOWN_WAIT) + 2.5 * _DAY


class Executor(base_executor.BaseExecutor):  # type: ignore[misc]
    """This class's path is stored in compiled pipelines, so it must not move."""

    def Do(  # noqa: N802
        self, input_dict: Artifacts, output_dict: Artifacts, exec_properties: Properties
    ) -> None:
        options = options_in(exec_properties, LogbookOptions)
        examples, pushed = (
            artifact_utils.get_single_instance(input_dict[key])
            for key in ("examples", "pushed_model")
        )
        store, data = Store(options.folder), examples.get_string_custom_property(FINGERPRINT)
        last = store.read_document(_ENTRY, LogbookEntry, replaceable=True)
        arrivals = last.arrivals if last else []
        entry = LogbookEntry(
            data=data,
            recipe=options.recipe,
            steps=exec_properties.get("steps"),
            pushed_version=pushed.get_string_custom_property("pushed_version") or None,
            arrivals=arrivals
            if last and last.data == data
            else [*arrivals, time.time()][-_RECENT:],
        )
        store.write(_ENTRY, entry.to_bytes())
