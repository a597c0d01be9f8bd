"""Nights of retraining through the real reader and the real gates, with a quick stand-in model.

A fault in the data lasts for two nights, and counts as held if either is. The stock rule is
computed with scikit-learn: on a hashed tenth of the window, no more than 0.01 of the AUC or the
accuracy may be lost, or a fiftieth of the label's spread in the RMSE.
"""

import functools
import itertools
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special
from sklearn import ensemble, metrics

from benchmarks.nights import faults
from tfx_convoy.components.csv_spans.conversion import convert
from tfx_convoy.components.csv_spans.reading import DataOptions, Reader
from tfx_convoy.data.tables.options import CsvFormat, Spans
from tfx_convoy.errors import InputError
from tfx_convoy.gate.history import SpanHistory
from tfx_convoy.gate.models.fit import check_fit
from tfx_convoy.gate.models.judging import Model, judge
from tfx_convoy.gate.models.scores import Scores
from tfx_convoy.gate.options import Gate
from tfx_convoy.serving.judging.scorer import read_rows

FIRST_SPANS, WINDOW, EVAL_ONE_IN = 3, 7, 10
HARM, HARM_IN_THE_SEGMENT = 0.05, 0.25  # more loss on later rows that have no fault


class Trees:
    """Boosted trees on a frame, with one of the faults of `IN_TRAINING` if it is named."""

    def __init__(self, rows, stream, classes, seed, fault=None, strength=0):
        self.stream, self.classes = stream, classes
        self.shift = strength if fault == "outputs shifted" else 0
        if fault == "wrong labels in the code":
            rows = faults.flipped_labels(rows, stream, strength, np.random.default_rng(seed))
        unused = [stream.label, "date", *[stream.number] * (fault == "a feature dropped")]
        self.columns = [name for name in rows if name not in unused and rows[name].notna().any()]
        texts = [name for name in self.columns if rows[name].dtype == object]
        self.known = {name: rows[name].value_counts().index[:100] for name in texts}
        kind = "Regressor" if stream.task == "regression" else "Classifier"
        self.trees = getattr(ensemble, f"HistGradientBoosting{kind}")(
            max_iter=round(40 * (1 - strength if fault == "too few steps" else 1)),
            learning_rate=0.12,
            max_leaf_nodes=12,
            l2_regularization=5,
            max_features=0.6,
            early_stopping=False,
            categorical_features=[name in texts for name in self.columns],
            random_state=seed,
        )
        self.trees.fit(self.inputs(rows), truth := self.truth(rows))
        self.spread = truth.std()

    def inputs(self, rows):
        rows = rows.reindex(columns=self.columns)
        codes = {
            name: pd.Categorical(rows[name], known).codes for name, known in self.known.items()
        }
        return rows.assign(**codes).to_numpy(float)

    def truth(self, rows):
        labels = rows[self.stream.label]
        return (
            pd.Categorical(labels, self.classes).codes if self.classes else labels.to_numpy(float)
        )

    def scores(self, rows):
        if not self.classes:
            outputs = self.trees.predict(self.inputs(rows)) + self.shift * self.spread / 2
            return Scores.of("regression", self.truth(rows), outputs)
        chances = np.full((len(rows), len(self.classes)), 1e-6)
        seen = self.trees.classes_
        chances[:, seen] = self.trees.predict_proba(self.inputs(rows))[:, : len(seen)]
        logits = np.log(chances.clip(1e-9)) + self.shift * 1.5 * (np.arange(len(self.classes)) == 1)
        return Scores.of("multiclass", self.truth(rows), special.softmax(logits, 1))

    def __call__(self, rows):
        return self.scores(frame_of(rows))

    def reads(self, name):
        return name in self.columns


def frame_of(rows):
    return pd.DataFrame(rows.features).replace("", None)


class Outcome(NamedTuple):
    fault: str | None
    strength: float
    is_harmful: bool
    ours: str | None
    """Why the night was held, if it was."""
    stock: bool
    """Whether the stock gate refused."""


class Pipeline:
    """What the standard pipeline does in a night, short of TFX and of training a network."""

    def __init__(self, folder, stream, first, served=None, anchor=None):
        self.folder, self.stream, self.first = folder, stream, first
        self.served, self.anchor = served, anchor
        kinds = {n: "text" if first[n].dtype.kind == "O" else "number" for n in first}
        layout = CsvFormat(
            required=[stream.label], columns=kinds | ({"date": "date"} if "date" in first else {})
        )
        self.options = DataOptions(
            spans=Spans(pattern="{YYYY}-{MM}-{DD}.csv", newest=WINDOW),
            csv_format=layout,
            eval_one_in=EVAL_ONE_IN,
            test_split=True,
            pipeline_root=str(folder / "root"),
        )
        (folder / "data").mkdir(parents=True, exist_ok=True)
        self.surveys = {}

    def branch(self):
        other = self.folder.with_name("branch")
        shutil.rmtree(other, ignore_errors=True)
        shutil.copytree(self.folder / "root", other / "root")
        shutil.copytree(self.folder / "data", other / "data")
        copy = Pipeline(other, self.stream, self.first, self.served, self.anchor)
        copy.surveys = self.surveys
        return copy

    def deliver(self, name, rows):
        rows.to_csv(self.folder / f"data/{name}.csv", index=False)

    def _map(self, work, texts):
        return [work(text) if work is convert else self._survey(work, text) for text in texts]

    def _survey(self, work, url):
        """It is the slowest step, and most files are last night's."""
        if (key := (url, Path(url).read_bytes())) not in self.surveys:
            self.surveys[key] = work(url)
        return self.surveys[key]

    def night(self, train):
        """Return why it was held, or None if it has pushed a model."""
        output = self.folder / "examples"
        shutil.rmtree(output, ignore_errors=True)
        load = functools.partial(read_rows, str(output))
        try:
            reader = Reader(str(self.folder / "data"), self.options, self._map)
            manifest = reader.read_into(str(output), lambda _: None)
            if served := self.served:
                history = SpanHistory(manifest.root)
                check_fit(
                    manifest, history, served.exposure, load, served.score, served.score.reads
                )
        except InputError as error:
            return " ".join(
                line for line in str(error).splitlines() if not line.startswith("If it")
            )
        trees = train(frame_of(load([each for each in manifest.shards if each.split == "train"])))
        new = Model(trees, manifest.exposure, served.version + 1 if served else 1)
        if served:
            verdict = judge(manifest, load, trees.reads, new, served, self.anchor, Gate().tolerance)
            if verdict.refusals:
                return "\n".join(verdict.lines())
            known = {each.version: each for each in (served, self.anchor) if each}
            self.anchor = known.get(verdict.anchor)
        self.served = new
        return None


class Stock:
    """The stock Evaluator's rule: a point value on a hashed split of the window, with a margin."""

    def __init__(self, stream, served=None):
        self.stream, self.served = stream, served

    def refuses(self, window, train):
        rows = pd.concat(window[-WINDOW:], ignore_index=True)
        for_eval = pd.util.hash_pandas_object(rows, index=False) % EVAL_ONE_IN == 0
        new = train(rows[~for_eval])
        if self.served:
            margin = new.spread / 50 if self.stream.task == "regression" else 0.01
            now, then = (self.metric(each.scores(rows[for_eval])) for each in (new, self.served))
            if now < then - margin:
                return True
        self.served = new
        return False

    def metric(self, scores):
        if self.stream.task == "regression":
            return -metrics.root_mean_squared_error(scores.truth, scores.outputs)
        if self.stream.task == "binary":
            return metrics.roc_auc_score(scores.truth[:, 1], scores.outputs[:, 1])
        return metrics.accuracy_score(scores.truth.argmax(1), scores.outputs.argmax(1))


def harms(bad, good, later, stream):
    inside = faults.segment(later, stream).to_numpy()
    losses = [each.scores(later).losses() for each in (bad, good)]
    whole, part = (losses[0][rows].mean() / losses[1][rows].mean() - 1 for rows in (..., inside))
    return bool(whole > HARM or (whole > 0 and part > HARM_IN_THE_SEGMENT))


def simulate(stream, folder, seed=0):
    """Yield each clean night's outcome, and that of each fault on a copy of some night."""
    spans, chance = stream.read(), np.random.default_rng(seed)
    names, frames = zip(
        *(
            (name, rows.astype(dict.fromkeys(rows.select_dtypes("category"), object)))
            for name, rows in spans
        ),
        strict=True,
    )
    classes = (
        None if stream.task == "regression" else sorted(pd.concat(frames)[stream.label].unique())
    )
    ours, stock = Pipeline(folder / "main", stream, pd.concat(frames)), Stock(stream)
    trials = [(name, each) for name, (_, some) in faults.IN_DATA.items() for each in some]
    trials += [(name, each) for name, some in faults.IN_TRAINING.items() for each in some]
    nights = itertools.cycle(chance.permutation(range(FIRST_SPANS, len(spans) - 3)))
    planned = list(zip(nights, trials, strict=False))

    def trial(night, name, strength, train):
        branch, other = ours.branch(), Stock(stream, stock.served)
        window, later = (
            frames[max(0, night - WINDOW) : night],
            pd.concat(frames[night + 1 : night + 4]),
        )
        good = train(pd.concat(window))
        if name in faults.IN_TRAINING:
            faulty = functools.partial(train, fault=name, strength=strength)
            branch.deliver(names[night], frames[night])
            is_harmful = harms(faulty(pd.concat(window)), good, later, stream)
            refused = other.refuses(frames[: night + 1], faulty)
            return Outcome(name, strength, is_harmful, branch.night(faulty), refused)

        def spoil(rows):
            return faults.IN_DATA[name][0](rows, stream, strength, chance)

        # A fault that passes becomes the norm, so its harm is that of a whole window with it.
        is_harmful = harms(train(pd.concat(map(spoil, window))), good, later, stream)
        first, second = map(spoil, frames[night : night + 2])
        branch.deliver(names[night], first)
        if not (reason := branch.night(train)):  # that span is trained on in the next night
            branch.deliver(names[night + 1], second)
            reason = branch.night(train)
        refused = other.refuses([*frames[:night], first], train)
        return Outcome(name, strength, is_harmful, reason, refused)

    for night, (name, rows) in enumerate(zip(names, frames, strict=True)):
        train = functools.partial(Trees, stream=stream, classes=classes, seed=night)
        yield from (trial(night, *fault, train) for at, fault in planned if at == night)
        ours.deliver(name, rows)
        if night >= FIRST_SPANS - 1:
            if (reason := ours.night(train)) and reason.startswith("span"):
                # That counts against the gate, and then a person does as the message says.
                SpanHistory(ours.options.pipeline_root).decide(
                    "accept", re.findall(r"span (\S+) is held", reason)
                )
                ours.night(train)
            yield Outcome(None, 0, False, reason, stock.refuses(frames[: night + 1], train))
