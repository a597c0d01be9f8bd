"""Reads the files twice: once to check them and learn their columns, and once to convert them."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, NamedTuple

from pydantic import Field

from tfx_convoy.components.csv_spans.conversion import Conversion, Converted, NewRows, convert
from tfx_convoy.config.options import Name
from tfx_convoy.data.tables.cells import Column, key_of
from tfx_convoy.data.tables.kinds import columns_of
from tfx_convoy.data.tables.options import (
    CsvFormat,
    Spans,
    without_default_drift,
    without_default_marks,
)
from tfx_convoy.data.tables.spans import Arrivals, Span, find_window
from tfx_convoy.data.tables.splits import EVAL_ONE_IN, PARTS, Part, Splitter
from tfx_convoy.data.tables.survey import FileSurvey, digest_of, survey_file
from tfx_convoy.documents import Document, Record, Settings, unchanged
from tfx_convoy.errors import InputError, listed
from tfx_convoy.gate.history import SpanHistory
from tfx_convoy.gate.manifest import SpanManifest, SpanReading, Suspect
from tfx_convoy.gate.spans.screening import Screening
from tfx_convoy.serving.registry import Registry

Mapper = Callable[[Callable[[str], str], list[str]], list[str]]
"""It applies a function to each text, perhaps on other machines, and keeps their order."""


class DataOptions(Settings, Document):
    # 2 has dates, 3 the size of the eval split, and 4 a key, a test split and a history.
    migrations = (unchanged, unchanged, without_default_drift, without_default_marks)

    spans: Spans | None
    csv_format: CsvFormat
    eval_one_in: Annotated[int, Field(ge=2, strict=True)] = EVAL_ONE_IN
    split_key: Name | None = None
    test_split: bool = False
    pipeline_root: Name | None = None
    serving_dir: Name | None = None

    @property
    def window_size(self) -> int:
        """A test on later rows needs a span to train on, and one after it."""
        return max(self.spans.newest if self.spans else 1, 2 if self.test_split else 1)

    def suspects(self) -> dict[str, Suspect]:
        return Registry(self.serving_dir).history.suspects() if self.serving_dir else {}


class _Finding(Record):
    """An error travels as data, since Beam would retry it and bury it in its own."""

    survey: FileSurvey | None = None
    problem: str | None = None


def _finding(url: str, layout: str) -> str:
    try:
        finding = _Finding(survey=survey_file(url, CsvFormat.model_validate_json(layout)))
    except InputError as error:
        finding = _Finding(problem=str(error))
    return finding.model_dump_json()


class _Window(NamedTuple):
    surveys: dict[str, list[FileSurvey]]
    """They are listed by span, oldest first."""
    columns: dict[str, Column]
    screening: Screening | None = None


class Reader:
    def __init__(self, data_dir: str, options: DataOptions, run: Mapper) -> None:
        self._data_dir, self._options, self._run = data_dir, options, run
        self._splitter = Splitter(options.eval_one_in, options.split_key)

    def read_into(self, output: str, say: Callable[[str], None]) -> SpanManifest:
        """Write the examples, or raise if the data is held."""
        options = self._options
        window = self._screened(options.spans, say) if options.spans else self._whole_folder()
        if options.split_key and key_of(options.split_key) not in window.columns:
            names = listed(column.name for column in window.columns.values())
            raise InputError(
                f"split_key is {options.split_key}; give a column that is read: {names}"
            )
        jobs = [*self._conversions(window, output)]
        results = self._run(convert, [job.model_dump_json() for job in jobs])
        records = window.screening.records if window.screening else {}
        manifest = SpanManifest(
            readings={span: self._reading(window, span) for span in window.surveys},
            shards=[s for text in results for s in Converted.model_validate_json(text).shards],
            judged_split="test" if options.test_split else "eval",
            split_key=options.split_key and window.columns[key_of(options.split_key)].name,
            root=options.pipeline_root,
            turn=next(
                (s for s in reversed(window.surveys) if records and records[s].is_turn), None
            ),
            arrived=window.screening.newest if window.screening else None,
        )
        self._check_splits(manifest)
        if options.spans:
            rows = sum(survey.rows for some in window.surveys.values() for survey in some)
            say(f"Spans {', '.join(window.surveys)}: {rows:,} rows")
        if options.test_split:
            rows, is_alone = sum(shard.rows for shard in manifest.judged), len(window.surveys) == 1
            which = "of the only span" if is_alone else f"of span {manifest.newest}, the newest,"
            say(f"{rows:,} rows {which} are kept back to test the model.")
        return manifest

    def _whole_folder(self) -> _Window:
        surveys = _readable(self._survey(find_window(self._data_dir, None)))
        return _Window(surveys, columns_of(surveys[""], self._options.csv_format))

    def _screened(self, spans: Spans, say: Callable[[str], None]) -> _Window:
        options, arrivals = self._options, Arrivals(self._data_dir, spans)
        history = SpanHistory(options.pipeline_root)
        history.restrict_like(arrivals.urls)
        screening = Screening(
            arrivals, spans, options.csv_format, history, options.suspects(), self._survey
        )
        window = screening.window(options.window_size)
        for name, reason in reversed(screening.left_out.items()):
            say(f"Span {name} is set aside, since {reason}")
        earlier = screening.unknown_before(window)
        found = self._survey([*earlier, *window])
        with _naming_the_remedy(window, history):
            surveys = _readable({span.name: found[span.name] for span in window})
            every = [survey for some in surveys.values() for survey in some]
            columns = columns_of(every, options.csv_format, lasting=True)
        known = ((span, found[span.name]) for span in earlier)
        screening.learn_from([(span, some) for span, some in known if isinstance(some, list)])
        screening.check([(span, surveys[span.name]) for span in window], columns)
        return _Window(surveys, columns, screening)

    def _survey(self, spans: Sequence[Span]) -> dict[str, list[FileSurvey] | InputError]:
        survey = functools.partial(_finding, layout=self._options.csv_format.model_dump_json())
        texts = iter(self._run(survey, [file.url for span in spans for file in span.files]))
        results: dict[str, list[FileSurvey] | InputError] = {}
        for span in spans:
            found = [_Finding.model_validate_json(next(texts)) for _ in span.files]
            problem = next(filter(None, (each.problem for each in found)), None)
            surveys = [each.survey for each in found if each.survey]
            results[span.name] = InputError(problem) if problem else surveys
        return results

    def _splits(self, window: _Window, span: str) -> dict[Part, str | None]:
        has_key = bool(self._options.split_key)
        if not self._options.test_split:
            return {"train": "train", "eval": "eval", "test": "train"}
        if len(window.surveys) == 1:
            return {part: part for part in PARTS}
        if span == [*window.surveys][-1]:
            return {"test": "test"} if has_key else dict.fromkeys(PARTS, "test")
        return {"train": "train", "eval": "eval", "test": None if has_key else "train"}

    def _conversions(self, window: _Window, output: str) -> Iterator[Conversion]:
        *older, newest = window.surveys.values()
        files = [(span, survey) for span, some in window.surveys.items() for survey in some]
        earlier = [survey for some in older for survey in some]
        may_have_copies = self._options.test_split and older and not self._options.split_key
        new_rows = NewRows.among(newest, earlier) if may_have_copies else None
        for number, (span, survey) in enumerate(files):
            yield Conversion(
                url=survey.url,
                span=span,
                number=number,
                output=output,
                layout=self._options.csv_format,
                marks=survey.marks,
                columns=window.columns,
                splitter=self._splitter,
                splits=self._splits(window, span),
                only=new_rows if window.surveys[span] is newest else None,
            )

    def _reading(self, window: _Window, span: str) -> SpanReading:
        digest, splitter = digest_of(window.surveys[span]), self._splitter
        # With a key, a row that has been corrected stays in its part.
        facts = splitter.eval_one_in, key_of(splitter.key) if splitter.key else digest
        return SpanReading(
            digest=digest,
            acceptance=window.screening.records[span].acceptance if window.screening else "",
            split=hashlib.sha256(repr(facts).encode()).hexdigest()[:16],
            trained=[
                part for part, split in self._splits(window, span).items() if split == "train"
            ],
        )

    def _check_splits(self, manifest: SpanManifest) -> None:
        filled = {shard.split for shard in manifest.shards}
        if not manifest.judged and len(manifest.readings) > 1 and self._options.test_split:
            remedy = SpanHistory(manifest.root).remedy("skip", manifest.newest)
            raise InputError(
                f"span {manifest.newest} has no new row on which a model could be tested; "
                f"mend its files, or skip it: {remedy}"
            )
        for split in ("train", "eval", manifest.judged_split):
            if split not in filled:
                different = "keys" if self._options.split_key else "rows"
                raise InputError(f"the split {split} is empty; add more different {different}")


def _readable(found: Mapping[str, list[FileSurvey] | InputError]) -> dict[str, list[FileSurvey]]:
    for problem in (each for each in found.values() if isinstance(each, InputError)):
        raise problem
    return {span: surveys for span, surveys in found.items() if isinstance(surveys, list)}


@contextlib.contextmanager
def _naming_the_remedy(window: Sequence[Span], history: SpanHistory) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        named = [span.name for span in window if any(f.url in str(error) for f in span.files)]
        if not named:
            raise
        raise InputError(
            f"{error}\nOr skip the span: {history.remedy('skip', named[-1])}"
        ) from None
