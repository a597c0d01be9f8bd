import gzip

import pytest

from tests.support.data import customers
from tfx_convoy.data.csv.drift import check_drift
from tfx_convoy.data.csv.options import CsvFormat, Spans
from tfx_convoy.data.csv.spans import find_window
from tfx_convoy.data.csv.survey import columns_of, sample_of, survey_file
from tfx_convoy.errors import InputError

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
    samples = {str(number): sample_of([survey]) for number, survey in enumerate(surveys, 1)}
    check_drift(samples, columns, Spans(pattern="{SPAN}.csv", **spans or {}), layout.decimal)
    return columns, sample_of(surveys[-1:])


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
    ],
    ids=range(8),
)
def test_what_gives_the_clean_files_result(tmp_path, text):
    assert read(tmp_path, CLEAN, text) == read(tmp_path, CLEAN, CLEAN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace(",", ";"), r"2\.csv is separated by semicolons.*separator=';'"),
        (CLEAN.replace(",", "\t"), r"2\.csv is separated by tabs"),
        (f"Customers in May\n{CLEAN}", r"2\.csv, line 2.* if 'Customers in May' is a title"),
        (f"Customers,,,,\n{CLEAN}", r"2\.csv has a column with no name in line 1.* title"),
        (CLEAN.encode("utf-16"), r"2\.csv is not UTF-8"),
        (
            with_column("fee", lambda cell: f'"{cell}"'.replace(".", ",")),
            r"fee .*2\.csv, line 2.* decimal comma",
        ),
        (CLEAN.replace(".", ","), r"2\.csv, line 2, has 6 cells"),
        (f"{CLEAN}c,n/a,pro,1,no", r"Age \(years\) holds numbers, but 'n/a' in .*2\.csv, line 602"),
        (CLEAN.replace("plan", "tariff"), r"2\.csv lacks plan, and has tariff"),
        (CLEAN.replace("plan", "FEE"), "names the column fee twice"),
        (f"{CLEAN}Total,,,99.5,", r"2\.csv, line 602, looks like a row of totals"),
        ("", r"2\.csv is empty"),
        (HEADER, "span 2 has no rows"),
        (
            with_column("fee", lambda cell: str(float(cell) * 100)),
            r"fee: at most 8\.\d+ in 100% of the rows, now 0%",
        ),
        (
            with_column("plan", str.upper),
            "span 2 has drifted from span 1:\n  plan: a usual value in 6",
        ),
        (with_column("fee", lambda cell: ""), "fee: empty in 0% of the rows, now 100%"),
    ],
    ids=range(16),
)
def test_what_is_refused_with_its_file_and_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, CLEAN, text)


def test_each_remedy_works(tmp_path):
    kinds = {key: column.kind for key, column in read(tmp_path, CLEAN)[0].items()}
    assert (kinds["age (years)"], kinds["fee"], kinds["plan"]) == ("integer", "number", "text")
    german = f"{CLEAN}c,n/a,pro,1,no".replace(",", ";").replace(".", ",")
    columns, _ = read(tmp_path, german, separator=";", decimal=",", missing=["n/a"])
    assert {key: column.kind for key, column in columns.items()} == kinds
    columns, _ = read(tmp_path, CLEAN, CLEAN.replace("plan", "tariff"), columns={"FEE": "text"})
    assert [(column.name, column.kind) for column in columns.values()] == [("FEE", "text")]
    for spans in ({"accepted": ["2"]}, {"may_drift": ["Plan"]}, {"max_drift": 0.9}):
        assert read(tmp_path, CLEAN, with_column("plan", str.upper), spans=spans)


@pytest.mark.parametrize("rows", [10, 40, 5000])
def test_chance_and_a_few_new_values_are_no_drift(tmp_path, rows):
    spans = [customers(rows, seed, ["free", "pro"] * 10 + [f"trial {seed}"]) for seed in range(8)]
    assert read(tmp_path, *spans)


def test_a_gzipped_file(tmp_path):
    (tmp_path / "rows.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    assert survey_file(str(tmp_path / "rows.csv.gz"), CsvFormat()).rows == 600


@pytest.mark.parametrize(
    ("files", "settings", "expected"),
    [
        (
            "span-2/a span-10/a span-10/b span-9/a other/a",
            {"pattern": "span-{SPAN}/*"},
            ["2", "9", "10"],
        ),
        ("s1/a s2/a s2/.a s3/_SUCCESS", {"pattern": "s{SPAN}"}, [None, "1", "2"]),
        ("1/a 1/done 2/a", {"pattern": "{SPAN}/*", "marker": "done"}, [None, "1"]),
        ("1/a 2/a 3/a", {"pattern": "{SPAN}/a", "skipped": ["3"]}, [None, "1", "2"]),
        (
            "31.12.2025.csv 01.01.2026.csv",
            {"pattern": "{DD}.{MM}.{YYYY}.csv"},
            [None, "2025-12-31", "2026-01-01"],
        ),
    ],
)
def test_the_newest_spans_are_found(tmp_path, files, settings, expected):
    folder = tmp_path / "data [1]"
    for name in files.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    window = find_window(str(folder), Spans(newest=2, **settings))
    assert [window.before and window.before.name, *(span.name for span in window.spans)] == expected


def test_a_pattern_that_finds_nothing_is_named(tmp_path):
    with pytest.raises(InputError, match="needs either"):
        Spans(pattern="{YYYY}-{MM}")
    with pytest.raises(InputError, match=r"no span in .* matches day-"):
        find_window(str(tmp_path), Spans(pattern="day-{SPAN}"))
    with pytest.raises(InputError, match="absent is not a folder with files"):
        find_window(str(tmp_path / "absent"), None)
