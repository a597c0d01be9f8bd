import datetime
import gzip
import itertools

import pytest

from tests.data.tables import examples_in
from tests.support.data import customers
from tfx_convoy.data.tables.csv.dates import format_of
from tfx_convoy.data.tables.kinds import columns_of
from tfx_convoy.data.tables.options import CsvFormat, Spans
from tfx_convoy.data.tables.profile import profile
from tfx_convoy.data.tables.spans import find_window
from tfx_convoy.data.tables.survey import sample_of, survey_file
from tfx_convoy.errors import InputError
from tfx_convoy.gate.spans.drift import changes
from tfx_convoy.gate.spans.series import Past
from tfx_convoy.gate.spans.summary import summarize

CLEAN = customers()
HEADER, BODY = CLEAN.split("\n", 1)


def read(folder, *texts, spans=None, **settings):
    """The columns and the last file's rows, after the checks that a run makes."""
    layout, surveys = CsvFormat(**settings), []
    for number, text in enumerate(texts, 1):
        (file := folder / f"{number}.csv").write_bytes(
            text.encode() if isinstance(text, str) else text
        )
        surveys.append(survey_file(str(file), layout))
    columns = columns_of(surveys, layout)
    history, options = [], Spans(pattern="{SPAN}.csv", **spans or {})
    for name, survey in zip("12345678", surveys, strict=False):
        summary = summarize([survey], columns)
        if found := changes(name, summary, history, options):
            raise InputError(f"span {name}: {found}")
        history.append(Past(name, summary))
    return columns, sample_of(surveys[-1:], columns)


def with_column(name, change, text=CLEAN):
    header, *rows = (line.split(",") for line in text.splitlines())
    place = header.index(name)
    rows = [[*row[:place], change(row[place]), *row[place + 1 :]] for row in rows]
    return "\n".join(map(",".join, [header, *rows]))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n"),
        f"{HEADER.upper()}\n{BODY}",
        f"\n{HEADER}\n\n,,,,\n{BODY}\n\n",
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",\n"),
        f"{CLEAN}{HEADER}\n",
        "\n".join(",".join(line.split(",")[::-1]) for line in CLEAN.splitlines()),
        *(CLEAN.replace(",", separator) for separator in ";\t|"),
        "\n".join(";".join(f'"{c}"' for c in line.split(",")) for line in CLEAN.splitlines()),
    ],
    ids=range(12),
)
def test_what_gives_the_clean_files_result(tmp_path, text):
    other = customers(seed=1)
    assert read(tmp_path, other, text) == read(tmp_path, other, CLEAN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.encode("utf-16"), r"2\.csv is not UTF-8"),
        (CLEAN.replace(".", ","), r"2\.csv, line 2, has 6 cells"),
        (f"{CLEAN}c,old,pro,1,no", r"Age \(years\) holds numbers, but 'old' in .*2\.csv, line 602"),
        (CLEAN.replace("plan", "tariff"), r"2\.csv lacks plan, and has tariff"),
        (CLEAN.replace("plan", "FEE"), "names the column fee twice"),
        (f"{CLEAN}Total,,,99.5,", r"2\.csv, line 602, looks like a row of totals"),
        ("", r"2\.csv is empty"),
        (HEADER, "span 2: .*it has no rows"),
        (
            with_column("fee", lambda cell: str(float(cell) * 100)),
            r"fee: a typical value is 5\d\d.*, which is 100 times",
        ),
        (
            with_column("plan", str.upper),
            "plan: 'free' was in 3.% of the rows and is gone",
        ),
        (with_column("fee", lambda cell: ""), "fee: it is empty in 100% of the rows, and in 0%"),
    ],
    ids=range(11),
)
def test_what_is_refused_with_its_file_and_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, CLEAN, text)


def test_each_remedy_works(tmp_path):
    kinds = {key: column.kind for key, column in read(tmp_path, CLEAN)[0].items()}
    assert (kinds["age (years)"], kinds["fee"], kinds["plan"]) == ("integer", "number", "text")
    german = f"{CLEAN}c,old,pro,1,no".replace(",", ";").replace(".", ",")
    columns, _ = read(tmp_path, german, separator=";", decimal=",", missing=["old"])
    assert {key: column.kind for key, column in columns.items()} == kinds
    columns, _ = read(tmp_path, CLEAN, columns={"FEE": "text"})
    assert [(column.name, column.kind) for column in columns.values()] == [("FEE", "text")]
    for spans in ({"may_drift": ["Plan"]}, {"max_drift": 0.9}):
        assert read(tmp_path, CLEAN, with_column("plan", str.upper), spans=spans)
    dearer = with_column("fee", lambda cell: str(float(cell) + 1.5))
    assert read(tmp_path, CLEAN, dearer)
    with pytest.raises(InputError, match=r"fee: it is at most [\d.]+ in"):
        read(tmp_path, CLEAN, dearer, spans={"max_drift": 0.15})


@pytest.mark.parametrize("rows", [10, 40, 5000])
def test_chance_and_a_few_new_values_are_no_drift(tmp_path, rows):
    spans = [customers(rows, seed, ["free", "pro"] * 10 + [f"trial {seed}"]) for seed in range(8)]
    assert read(tmp_path, *spans)


@pytest.mark.parametrize(
    "word", ["NA", "N/A", "#N/A", "null", "NULL", "NaN", "None", "?", "-", "\\N"]
)
def test_a_word_for_no_number_is_an_empty_cell_and_among_texts_a_text(tmp_path, word):
    text = "region,fee\nEU,1.5\n{0},{1}\nEU,{1}\n"
    found = examples_in(tmp_path, text.format(word, word))
    assert found == examples_in(tmp_path, text.format(word, ""))
    assert found[1][1] == {"region": [word.encode()], "fee": []}
    with pytest.raises(InputError, match="fee is empty in 2 rows"):
        read(tmp_path, text.format(word, word), required=["fee"])


def test_a_separator_that_hides_a_needed_column_is_named(tmp_path):
    with pytest.raises(InputError, match=r"separated by semicolons.*separator=';'"):
        read(tmp_path, CLEAN.replace(",", ";"), separator="|", required=["churned"])


@pytest.mark.parametrize("form", ["%d.%m.%Y", "%m/%d/%y", "%d/%m/%Y", "%Y/%m/%d", "%d-%b-%Y"])
def test_dates_in_a_usual_form_give_what_iso_dates_do(tmp_path, form):
    days = [datetime.date(2026, 1, 5), datetime.date(2024, 2, 29)]
    cells = [day.strftime(form) for day in days]
    assert format_of("day", cells) == form
    written = examples_in(tmp_path, "\n".join(["day", *cells]), date_formats={"Day": form})
    assert written == examples_in(tmp_path, "day\n2026-01-05\n2024-02-29")
    with pytest.raises(InputError, match="line 2: 'soon' is no date of the form"):
        read(tmp_path, "day\nsoon", date_formats={"day": form})


def test_dates_that_can_be_read_two_ways_are_not_guessed():
    with pytest.raises(InputError, match="'day=%d/%m/%Y' or 'day=%m/%d/%Y'"):
        format_of("day", ["01/02/2026", "03/04/2026"])
    assert format_of("version", ["1.2.3", "1.10"]) is None


def test_dates_do_not_count_as_drift(tmp_path):
    columns, _ = read(tmp_path, *("day\n" + f"2026-01-0{day}\n" * 500 for day in (1, 2)))
    assert columns["day"].kind == "date"


def test_a_long_integer_stays_one_wherever_it_stands_in_its_column(tmp_path):
    (tmp_path / "a.csv").write_text("n\n1\n16777217\n")
    columns = columns_of([survey_file(f"{tmp_path}/a.csv", CsvFormat())], CsvFormat(), lasting=True)
    assert columns["n"].kind == "integer"


def test_a_gzipped_file(tmp_path):
    (tmp_path / "rows.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    assert survey_file(str(tmp_path / "rows.csv.gz"), CsvFormat()).rows == 600


@pytest.mark.parametrize(
    ("files", "settings", "expected"),
    [
        (
            "span-2/a span-10/a span-10/b span-9/a other/a",
            {"pattern": "span-{SPAN}/*"},
            ["9", "10"],
        ),
        ("s1/a s2/a s2/.a s3/_SUCCESS", {"pattern": "s{SPAN}"}, ["1", "2"]),
        ("1/c=x/a 1/done 2/c=x/a", {"pattern": "{SPAN}", "marker": "done"}, ["1"]),
        ("day=1/c=x/a day=2/c=x/a", {"pattern": "day={SPAN}"}, ["1", "2"]),
        ("1/a 1/done 2/a", {"pattern": "{SPAN}/*", "marker": "done"}, ["1"]),
        ("1/a 2/a 3/a", {"pattern": "{SPAN}/a", "skipped": ["3"]}, ["1", "2"]),
        (
            "31.12.2025.csv 01.01.2026.csv",
            {"pattern": "{DD}.{MM}.{YYYY}.csv"},
            ["2025-12-31", "2026-01-01"],
        ),
    ],
)
def test_the_newest_spans_are_found(tmp_path, files, settings, expected):
    folder = tmp_path / "data [1]"
    for name in files.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    window = find_window(str(folder), Spans(newest=2, **settings))
    assert [span.name for span in window] == expected


def test_a_pattern_that_finds_nothing_is_named(tmp_path):
    with pytest.raises(InputError, match="needs either"):
        Spans(pattern="{YYYY}-{MM}")
    with pytest.raises(InputError, match=r"no span in .* matches day-"):
        find_window(str(tmp_path), Spans(pattern="day-{SPAN}"))
    with pytest.raises(InputError, match="absent is not a folder with files"):
        find_window(str(tmp_path / "absent"), None)


def test_init_says_why_it_leaves_out_quantities_with_a_unit(tmp_path):
    serial = itertools.count(1000)
    columns, rows = read(tmp_path, with_column("fee", lambda _: f"{next(serial)} kg"))
    left_out = profile(rows, columns, "churned", None).left_out
    assert "write it as plain numbers of one unit" in left_out["fee"]
    assert left_out["Customer ID"] == "nearly every row has its own value"
