import json

import pytest

from tfx_convoy.documents import Document, NewerFormatError, unchanged


class Trip(Document):
    migrations = (unchanged, lambda old: {"metres": 1000 * old["kilometres"]})

    metres: int


class Day(Document):
    trips: list[Trip]


def stored(version, **fields):
    return {"format_version": version, **fields}


def read(kind, fields):
    return kind.from_bytes(json.dumps(fields).encode(), "the file")


def test_each_kind_has_its_own_version_and_older_ones_are_migrated_also_inside_another():
    trips = [stored(1, kilometres=1), stored(2, kilometres=2), stored(3, metres=3)]
    assert json.loads(read(Day, stored(1, trips=trips)).to_bytes()) == stored(
        1, trips=[stored(3, metres=metres) for metres in (1000, 2000, 3)]
    )
    assert Trip(metres=1).format_version == 3


@pytest.mark.parametrize("fields", [stored(2, trips=[]), stored(1, trips=[stored(4, feet=1)])])
def test_a_later_version_asks_for_an_upgrade(fields):
    with pytest.raises(NewerFormatError, match=r"reads up to \d; upgrade tfx-convoy"):
        read(Day, fields)


@pytest.mark.parametrize("fields", [stored(1, miles=1), stored(0, metres=1), {"metres": 1}, []])
def test_a_damaged_document_is_not_migrated(fields):
    with pytest.raises(ValueError, match="version"):
        read(Trip, fields)
