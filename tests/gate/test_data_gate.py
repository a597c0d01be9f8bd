"""A new span against the accepted ones, and against what the served model expects of it."""

import os
import re

import numpy as np
import pandas as pd
import pytest

from tests.gate.days import Root, day, flipped_segment, model, name_of
from tests.support.runs import cli
from tests.support.serving import dummy_model
from tfx_convoy.data.tables.options import CsvFormat
from tfx_convoy.errors import InputError
from tfx_convoy.gate.history import SpanHistory
from tfx_convoy.gate.models.fit import check_fit
from tfx_convoy.serving import promotion
from tfx_convoy.serving.options import Promotion
from tfx_convoy.serving.registry import Lineage

FAULTS = {
    "churned: it is '0' in 100% of the rows, and in 7\\d%": lambda rows: rows.assign(churned=0),
    "it has 3 rows, and 2026-03-0. has 1,200": lambda rows: rows[:3],
    "spend: a typical value is .* (9\\d|10\\d).* times": lambda rows: rows.assign(
        spend=rows.spend * 100
    ),
    "refund: a typical value is .* times": lambda rows: rows.assign(refund=rows.refund * 100),
    "spend: it is empty in 100%": lambda rows: rows.assign(spend=np.nan),
    "tenure: it is '0' in 100%": lambda rows: rows.assign(tenure=0),
    "'public' was in .% of the rows and is gone, and 'state' is new": lambda rows: rows.replace(
        "public", "state"
    ),
    "it has a new column: zone": lambda rows: rows.assign(zone="north"),
    "it has the same rows as 2026-03-01": lambda rows: day(1).assign(date=rows.date),
    "50% of its rows repeat others": lambda rows: pd.concat([rows[:600]] * 2),
}


@pytest.mark.parametrize("days", [1, 4])
@pytest.mark.parametrize("message", FAULTS, ids=range(len(FAULTS)))
def test_a_fault_holds_the_run_and_is_named_with_its_size(tmp_path, days, message):
    columns = dict.fromkeys(day(1), "number") | {"date": "date", "segment": "text"}
    root = Root(tmp_path, days, csv_format=CsvFormat(required=["churned"], columns=columns))
    root.deliver(days + 1, FAULTS[message](day(days + 1)))
    with pytest.raises(InputError, match=f"(?s)span {name_of(days + 1)} is held.*{message}"):
        root.read()
    root.deliver(days + 1)
    assert root.read().newest == name_of(days + 1)


def test_missing_days_and_a_date_that_stands_still_are_held_and_a_weekend_is_not(tmp_path):
    root = Root(tmp_path, 3)
    root.deliver(6)
    root.read()
    root.deliver(7, day(7).assign(date=name_of(6)))
    with pytest.raises(InputError, match="date: it has always moved on"):
        root.read()
    root.deliver(7)
    root.deliver(35)
    with pytest.raises(InputError, match="about 27 spans are missing since 2026-03-07"):
        root.read()


def test_weekdays_seasons_and_columns_that_are_time_itself_are_ordinary(tmp_path):
    root = Root(tmp_path)
    for number in range(1, 41):
        moment = pd.Timestamp(name_of(number))
        rows = day(number, 150 if moment.weekday() > 4 else 350)
        season = 1.6 ** np.sin(number / 4)
        counter = 1000 * number + np.arange(len(rows))
        times = {"counter": counter, "month": moment.month_name(), "day": moment.day}
        root.deliver(number, rows.assign(spend=rows.spend * season, **times))
        assert root.read(newest=2).newest == name_of(number)
    root.deliver(41, (rows := day(41, 350)).assign(spend=rows.spend * 20, **times))
    with pytest.raises(InputError, match="spend: a typical value"):
        root.read(newest=2)


def test_a_held_span_is_no_yardstick_and_is_left_out_once_a_newer_one_has_come(tmp_path):
    root = Root(tmp_path, 2)
    root.deliver(3, day(3)[:3])
    for _ in range(2):
        with pytest.raises(InputError, match="span 2026-03-03 is held"):
            root.read()
    root.deliver(4, FAULTS["tenure: it is '0' in 100%"](day(4)))
    with pytest.raises(InputError, match=r"^span 2026-03-04 is held"):
        root.read()
    root.deliver(5)
    assert [*root.read().readings] == [*map(name_of, (1, 2, 5))]
    assert "2026-03-03 is set aside, since it is still held (it has 3 rows" in root.said[-4]
    root.deliver(3)
    assert [*root.read().readings] == [*map(name_of, (1, 2, 3, 5))]


def test_the_commands_in_the_message_accept_those_very_rows_or_skip_the_span(tmp_path):
    root = Root(tmp_path / "my project", 2)
    root.deliver(3, (rows := day(3)).assign(spend=rows.spend * 100))
    with pytest.raises(InputError) as held:
        root.read()
    skip, accept = re.findall(r"tfx-convoy (\w+) '(.*)' (\S+)", str(held.value))
    cli(*skip)
    assert root.read().newest == name_of(2)
    cli(*accept)
    assert root.read().turn == name_of(3)
    for number, factor in ((4, 100), (5, 1)):  # the change may last, or be undone
        root.deliver(number, day(number).assign(spend=day(number).spend * factor))
        assert root.read().newest == name_of(number)
    root.deliver(3, rows.assign(churned=0))
    with pytest.raises(InputError, match="span 2026-03-03 is held"):
        root.read()
    assert "no run has met a span 2026-3-3" in cli("skip", root.path, "2026-3-3", expect=2)
    assert "no run with spans has been started" in cli("accept", tmp_path, "1", expect=2)


def test_a_first_run_learns_from_spans_before_its_window_and_needs_no_root(tmp_path):
    root = Root(tmp_path, 4, pipeline_root=None, test_split=False)
    root.deliver(3, day(3)[:3])
    assert [*root.read(newest=1).readings] == [name_of(4)]
    root.deliver(4, day(4).assign(churned=0))
    with pytest.raises(InputError, match=r"Spans\(accepted=\['2026-03-04'\]\)"):
        root.read(newest=1)
    assert root.read(newest=1, accepted=["2026-03-04"])


def test_the_history_is_as_private_as_the_data(tmp_path):
    root = Root(tmp_path, 2)
    (tmp_path / f"data/{name_of(1)}.csv").chmod(0o600)
    root.read()
    assert os.stat(f"{root.path}/spans").st_mode & 0o077 == 0


def shuffled(rows):
    return rows.assign(churned=np.random.default_rng(0).permutation(rows.churned))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (
            flipped_segment,
            "where segment=public, the served model's outputs have a correlation of -",
        ),
        (shuffled, r"in all rows, the served model's outputs have a correlation of -?0\.0"),
        (lambda rows: rows.assign(spend=rows.spend[::-1].to_numpy()), "a correlation"),
        (
            lambda rows: rows[(rows.churned == 0) | (rows.index % 5 == 0)],
            r"in all rows, the mean label is 0\.0\d+, and the served model expects 0\.[12]",
        ),
    ],
    ids=range(4),
)
def test_labels_that_the_served_model_does_not_expect_hold_the_run(tmp_path, fault, message):
    root = Root(tmp_path, 3)
    served, history = root.read().exposure, SpanHistory(root.path)

    def night():
        manifest = root.read(may_drift=["churned"])
        check_fit(manifest, history, served, root.load, model(), lambda name: name != "churned")

    for number in (4, 5):
        root.deliver(number)
        night()
    root.deliver(6, fault(day(6)))
    with pytest.raises(InputError, match=f"(?s)span 2026-03-06 is held.*{message}"):
        night()
    history.decide("accept", [name_of(6)])
    night()
    root.deliver(7, fault(day(7)))  # a change that was accepted goes on
    night()


def test_the_span_that_tested_a_first_model_is_checked_before_it_is_trained_on(tmp_path):
    root = Root(tmp_path, 3)
    root.deliver(4, flipped_segment(day(4)))
    served = root.read().exposure
    root.deliver(5)
    with pytest.raises(InputError, match=r"^span 2026-03-04 is held(?!(?s:.*)2026-03-05)"):
        check_fit(
            root.read(),
            SpanHistory(root.path),
            served,
            root.load,
            model(),
            lambda n: n != "churned",
        )


def push(root, label="stable", **lineage):
    folder = dummy_model(root.folder / f"model-{len(root.said)}")
    options = Promotion(config_poll_seconds=0, keep=1, label=label)
    base = str(root.folder / "serving")
    return promotion.push(str(folder), base, options, print, lineage=Lineage(**lineage)).version


def pushed_night(root):
    manifest = root.read()
    return push(root, spans=[*manifest.readings], exposure=manifest.exposure)


@pytest.mark.parametrize("way_out", ["mend", "accept"])
def test_what_was_new_in_a_rolled_back_version_stays_aside(tmp_path, way_out):
    root = Root(tmp_path, 3, serving_dir=str(tmp_path / "serving"))
    pushed_night(root)
    root.deliver(4)
    bad = pushed_night(root)
    promotion.roll_back(str(tmp_path / "serving"), "stable", None, print)
    for number in (5, 6, 7):  # which prunes the bad version
        root.deliver(number)
        pushed_night(root)
    assert not (tmp_path / f"serving/{bad}").exists()
    root.deliver(3, day(3)[::-1])  # written again, and not mended
    assert [*root.read().readings] == [*map(name_of, (1, 2, 5, 6, 7))]
    assert f"Span 2026-03-03 is set aside, since it was new in version {bad}" in root.said[-4]
    if way_out == "mend":
        root.deliver(3, day(3)[1:])
    else:
        SpanHistory(root.path).decide("accept", [name_of(3)])
    assert [*root.read().readings] == [*map(name_of, (1, 2, 3, 5, 6, 7))]


def test_a_version_with_no_record_of_its_rows_sets_its_new_span_aside_too(tmp_path):
    root = Root(tmp_path, 4, serving_dir=str(tmp_path / "serving"))
    for last in (2, 3):
        root.said.append(push(root, spans=[*map(name_of, range(1, last + 1))]))
    promotion.roll_back(str(tmp_path / "serving"), "stable", None, print)
    assert [*root.read().readings] == [*map(name_of, (1, 2, 4))]
