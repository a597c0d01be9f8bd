"""Tables as people save them: amounts, titles, quotes and two spellings of a letter."""

import csv
import io
import unicodedata

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

from tests.data.tables import examples_in, released_hash
from tests.support.data import customers
from tfx_convoy.data.tables.blocks import Block
from tfx_convoy.data.tables.csv import parsing
from tfx_convoy.data.tables.hashes import row_hashes
from tfx_convoy.data.tables.options import CsvFormat
from tfx_convoy.errors import InputError
from tfx_convoy.serving.rows import read_rows

CLEAN = customers(40)


def column_of(folder, cells, **settings):
    text = "id;fee\n" + "".join(f"{n};{cell}\n" for n, cell in enumerate(cells))
    return [value for _, row in examples_in(folder, text, **settings) for value in row["fee"]]


@pytest.mark.parametrize(
    "cells",
    [
        ["1,425.16", "-3.50", "1,000"],
        ["1.425,16", "-3,50", "1.000"],
        ["$1425.16", "-$3.50", "$1,000"],
        ["$1,425.16", "($3.50)", "$ 1000"],
        ["1 425,16 €", "\N{MINUS SIGN}3,5 €", "1\N{NO-BREAK SPACE}000 €"],
        ["1'425.16", "-3.5", "1'000"],
    ],
)
def test_amounts_are_numbers_where_the_column_leaves_no_doubt(tmp_path, cells):
    assert column_of(tmp_path, cells) == pytest.approx([1425.16, -3.5, 1000])
    assert examples_in(tmp_path, "fee;x\n" + ";a\n".join([*cells, ""])) == examples_in(
        tmp_path, "fee,x\n1425.16,a\n-3.5,a\n1000,a"
    )


def test_groups_with_spaces_are_numbers_beside_a_small_one(tmp_path):
    assert column_of(tmp_path, ["1 425", "7"]) == [1425, 7]


def test_one_cell_far_down_settles_the_mark_for_those_above(tmp_path, monkeypatch):
    monkeypatch.setattr(parsing, "_CHARACTERS_FOR_A_COLUMN", 1)
    monkeypatch.setattr(parsing, "_BLOCK_CHARACTERS", 200)
    assert column_of(tmp_path, ["1.425"] * 200 + ["0,5"]) == [1425] * 200 + [0.5]
    assert column_of(tmp_path, ["1,425"] * 200 + ["0.5"]) == [1425] * 200 + [0.5]


def test_a_mark_in_doubt_is_asked_for(tmp_path):
    with pytest.raises(InputError, match=r"'1,425' in .*line 2; if that is a decimal comma"):
        column_of(tmp_path, ["1,425", "2,500"])
    assert column_of(tmp_path, ["1,425", "2,500"], decimal=".") == [1425, 2500]
    assert column_of(tmp_path, ["1,425", "2,500"], decimal=",") == pytest.approx([1.425, 2.5])
    with pytest.raises(InputError, match=r"fee holds numbers, but '2,5' in .*line 3"):
        column_of(tmp_path, ["1.5", "2,5"])
    with pytest.raises(InputError, match=r"'2,5' in .*line 2; if that is a decimal comma"):
        column_of(tmp_path, ["2,5"], decimal=".")


@pytest.mark.parametrize(
    "cells", [["$5", "€5"], ["030 123 456", "170 123 456"], ["10.0.0.1", "192.168.100.200"]]
)
def test_what_only_looks_like_amounts_stays_text(tmp_path, cells):
    assert column_of(tmp_path, cells) == [cell.encode() for cell in cells]


@pytest.mark.parametrize(
    "text",
    [
        f"Customers in May\n{CLEAN}",
        f"Customers,,,,\nExported by accounts,,,,\n,,,,\n{CLEAN}",
        f'"Customers, May 2026"\n\n{CLEAN}',
        f"Customers, May 2026\n{CLEAN}",
        f"sep=,\n{CLEAN}",
        "sep=:\r\n" + CLEAN.replace(",", ":"),
        "sep=;\nCustomers, May 2026\n" + CLEAN.replace(",", ";").replace(".", ","),
        "Customers, May 2026\n" + CLEAN.replace(",", ";").replace(".", ","),
    ],
    ids=range(8),
)
def test_what_stands_above_the_header_is_passed_over(tmp_path, text):
    assert examples_in(tmp_path, text) == examples_in(tmp_path, CLEAN)


def test_a_row_is_one_of_totals_only_if_it_shows_that(tmp_path):
    assert len(examples_in(tmp_path, "op,n,note\nmean,1,a\nmax,2,b\nsum,3,\n")) == 3
    rows = "".join(f"op {n},{n},a\n" for n in range(9))
    assert len(examples_in(tmp_path, f"op,n,note\n{rows}sum,3,\n")) == 10
    with pytest.raises(InputError, match="line 11, looks like a row of totals"):
        examples_in(tmp_path, f"op,n,note\n{rows}sum,36,\n")


def test_a_separator_that_is_given_holds_though_another_would_fit_too(tmp_path):
    ((_, row),) = examples_in(tmp_path, "a;b;c,d\n1;2;3,4\n", separator=",")
    assert row == {"a;b;c": [b"1;2;3"], "d": [4]}
    ((_, row),) = examples_in(tmp_path, "a;b\n1;2\n", separator=",")
    assert row == {"a;b": [b"1;2"]}


def test_two_spellings_of_a_letter_are_one(tmp_path):
    composed = "city,n\nZürich,1\n서울,2\n"
    found = examples_in(tmp_path, unicodedata.normalize("NFD", composed), required=["city"])
    assert found == examples_in(tmp_path, composed)
    assert found[0][1]["city"] == ["Zürich".encode()]
    assert examples_in(tmp_path, "cafe\u0301\n1\n", columns={"caf\u00e9": "integer"})[0][1] == {
        "caf\u00e9": [1]
    }


def test_a_message_counts_the_lines_inside_quotes_and_in_earlier_blocks(tmp_path):
    text = "note,n\n" + '"one\ntwo",1\n\n' * 100_000
    with pytest.raises(InputError, match=r"'many' in .*line 300002"):
        examples_in(tmp_path, f"{text}x,many\n")
    with pytest.raises(InputError, match="line 300002, has 3 cells"):
        examples_in(tmp_path, f"{text}x,1,2\n")
    with pytest.raises(InputError, match="line 300002, has a quote that is never closed"):
        examples_in(tmp_path, f'{text}"x,1\ny,2\n')


CELLS = st.text('ab,;"\n =5', max_size=6).map(lambda text: f"x{text}x")


@hypothesis.given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=60), st.integers(1, 99))
def test_cells_are_those_of_pythons_reader_wherever_the_blocks_end(tmp_path_factory, rows, size):
    file, text = tmp_path_factory.mktemp("cells") / "a.csv", io.StringIO()
    csv.writer(text).writerows([("a", "b"), *rows])
    file.write_text(text.getvalue(), newline="")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parsing, "_CHARACTERS_FOR_A_COLUMN", 1)
        patch.setattr(parsing, "_BLOCK_CHARACTERS", size)
        found = read_rows(str(file), CsvFormat(separator=","), ["a", "b"])
        assert [(row.keys["a"], row.keys["b"]) for row in found] == rows


VALUES = st.one_of(
    st.floats(allow_nan=False, allow_infinity=False).map(repr),
    st.decimals(-1000, 1000, places=5).map(str),
    st.integers(-(10**20), 10**20).map(str),
    st.datetimes().map(str),
    st.text(max_size=5),
    st.sampled_from(["", "NA", "TRUE", "+07", "-0", "-0.0", "1e999", "2026-19-39", "Straße"]),
)


@hypothesis.given(st.lists(st.tuples(VALUES, VALUES, VALUES), min_size=1, max_size=20))
def test_a_rows_hash_is_the_released_one(cells):
    keys = ["z", 'é"', "a"]
    rows = [dict(zip(keys, row, strict=True)) for row in cells]
    assert row_hashes(Block.of_rows(keys, rows)).tolist() == [*map(released_hash, rows)]


def test_numbers_of_every_size_are_rounded_as_in_the_released_hash():
    chance = np.random.default_rng(0)
    numbers = chance.normal(size=30_000) * 10.0 ** chance.integers(-7, 9, 30_000)
    rows = [{"a": f"{number:.{1 + n % 12}g}"} for n, number in enumerate(numbers)]
    assert row_hashes(Block.of_rows(["a"], rows)).tolist() == [*map(released_hash, rows)]
