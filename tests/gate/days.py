"""Generated days of customers, a model that knows their truth, and a root that reads them."""

import functools
import itertools

import numpy as np
import pandas as pd

from tfx_convoy.components.csv_spans.reading import DataOptions, Reader
from tfx_convoy.data.tables.options import CsvFormat, Spans
from tfx_convoy.gate.models.scores import Scores
from tfx_convoy.serving.judging.scorer import read_rows

PATTERN = "{YYYY}-{MM}-{DD}.csv"


def name_of(number):
    return f"{pd.Timestamp('2026-02-28') + pd.Timedelta(days=number):%Y-%m-%d}"


def logit_of(rows):
    return 1.5 * np.log(rows["spend"] / 40) - 0.05 * rows["tenure"] + 0.03 * rows["refund"]


def day(number, count=1200):
    """About a fifth churn, and the date says nothing of that."""
    chance = np.random.default_rng(number)
    rows = pd.DataFrame(
        {
            "date": name_of(number),
            "segment": chance.choice(["home", "office", "public"], count, p=[0.6, 0.32, 0.08]),
            "tenure": chance.integers(1, 70, count),
            "refund": (chance.gamma(3, 12, count) * (chance.random(count) < 0.15)).round(2),
            "spend": chance.lognormal(3.7, 0.6, count).round(2),
        }
    )
    return rows.assign(churned=(chance.logistic(size=count) < logit_of(rows)) * 1)


def flipped_segment(rows):
    return rows.assign(churned=rows.churned.mask(rows.segment == "public", 1 - rows.churned))


def model(change=lambda logit, rows: logit):
    """A scorer that gives the true chances, or those that `change` makes of their logits."""

    def score(rows):
        logit = change(logit_of(rows.features), rows.features)
        return Scores.of("binary", rows.features["churned"], 1 / (1 + np.exp(-logit)))

    return score


class Root:
    """CsvSpans' reader on a folder of days, without Beam."""

    def __init__(self, folder, days=0, **options):
        self.folder, self.path, self.said = folder, str(folder / "root"), []
        self._options, self._outputs = options, itertools.count()
        (folder / "data").mkdir(parents=True, exist_ok=True)
        for number in range(1, days + 1):
            self.deliver(number)

    def deliver(self, number, rows=None):
        rows = day(number) if rows is None else rows
        rows.to_csv(self.folder / f"data/{name_of(number)}.csv", index=False)

    def read(self, newest=7, **spans):
        defaults = {"csv_format": CsvFormat(required=["churned"]), "eval_one_in": 10}
        defaults |= {"test_split": True, "pipeline_root": self.path}
        spans = Spans(pattern=PATTERN, newest=newest, **spans)
        options = DataOptions(spans=spans, **defaults | self._options)
        reader = Reader(str(self.folder / "data"), options, lambda work, some: [*map(work, some)])
        self.output = str(self.folder / f"examples-{next(self._outputs)}")
        self.load = functools.partial(read_rows, self.output)
        return reader.read_into(self.output, self.said.append)

    def frame(self, shards):
        return pd.DataFrame(self.load(shards).features)
