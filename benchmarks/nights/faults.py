"""What goes wrong in a span, or in the training. Each takes a strength from 0 to 1, or a factor."""

import numpy as np
import pandas as pd


def some(rows, share, chance):
    return chance.random(len(rows)) < share


def segment(rows, stream):
    counts = rows[stream.category].value_counts()
    return rows[stream.category] == counts.index[min(1, len(counts) - 1)]


def opposite(labels, stream):
    """Each class becomes the next, and each number its mirror image."""
    if stream.task == "regression":
        return 2 * labels.mean() - labels
    classes = sorted(labels.unique())
    return labels.map(dict(zip(classes, np.roll(classes, 1), strict=True)))


def changed(rows, column, where, values):
    return rows.assign(**{column: rows[column].mask(where, values)})


def lost_labels(rows, stream, share, chance):
    filler = 0 if stream.task == "regression" else rows[stream.label].mode()[0]
    return changed(rows, stream.label, some(rows, share, chance), filler)


def flipped_labels(rows, stream, share, chance):
    flipped = opposite(rows[stream.label], stream)
    return changed(rows, stream.label, some(rows, share, chance), flipped)


def flipped_segment(rows, stream, share, chance):
    where = segment(rows, stream) & some(rows, share, chance)
    return changed(rows, stream.label, where, opposite(rows[stream.label], stream))


def shuffled(column_of):
    def fault(rows, stream, share, chance):
        column = column_of(stream)
        mixed = chance.permutation(rows[column].to_numpy())
        return changed(rows, column, some(rows, share, chance), mixed)

    return fault


def scaled_labels(rows, stream, factor, chance):
    """For classes, the rows of all but the commonest become rarer by that factor."""
    labels = rows[stream.label]
    if stream.task == "regression":
        return rows.assign(**{stream.label: labels * factor})
    return rows[(labels == labels.mode()[0]) | some(rows, 1 / factor, chance)]


def scaled_number(rows, stream, factor, chance):
    return rows.assign(**{stream.number: rows[stream.number] * factor})


def filled_with(value):
    return lambda rows, stream, share, chance: changed(
        rows, stream.number, some(rows, share, chance), value
    )


def mixed_units(rows, stream, share, chance):
    return changed(rows, stream.number, some(rows, share, chance), rows[stream.number] * 100)


def renamed_category(rows, stream, share, chance):
    where = segment(rows, stream) if share < 1 else np.ones(len(rows), bool)
    names = rows[stream.category]
    return changed(rows, stream.category, where, names + ("2" if names.dtype == object else 100))


def cut_short(rows, stream, share, chance):
    return rows[: max(3, int(len(rows) * (1 - share)))]


def repeated_rows(rows, stream, share, chance):
    return pd.concat([rows, *[rows[some(rows, share, chance)]] * 3])


IN_DATA = {
    "labels lost in a join": (lost_labels, (1, 0.6)),
    "labels flipped": (flipped_labels, (1, 0.4, 0.2)),
    "one segment's labels flipped": (flipped_segment, (1, 0.7)),
    "labels shuffled": (shuffled(lambda stream: stream.label), (1, 0.6)),
    "labels in another unit, or rarer": (scaled_labels, (100, 4)),
    "a column shuffled": (shuffled(lambda stream: stream.number), (1, 0.7)),
    "a column in another unit": (scaled_number, (100, 0.01, 10, -1)),
    "a column in two units": (mixed_units, (0.5, 0.25)),
    "a column empty": (filled_with(np.nan), (1, 0.6)),
    "a column filled with 0": (filled_with(0), (1, 0.6)),
    "categories renamed": (renamed_category, (1, 0.5)),
    "a file cut short": (cut_short, (1, 0.9)),
    "rows repeated": (repeated_rows, (1, 0.3)),
}

IN_TRAINING = {
    "too few steps": (0.97, 0.85),
    "a feature dropped": (1,),
    "outputs shifted": (1, 0.5),
    "wrong labels in the code": (0.5, 0.25),
}
"""The stand-in model in simulation.py has these faults."""
