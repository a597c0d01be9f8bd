import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tfx_convoy.config.data_files import find_data_files
from tfx_convoy.errors import InputError, StorageError
from tfx_convoy.run.rundir import Result
from tfx_convoy.storage import Store


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    store = Store(str(tmp_path))
    store.write("file", b"old")

    def write_half():
        with store.writer("file") as stream:
            stream.write(b"half")
            raise PermissionError(13, "Permission denied")

    with pytest.raises(StorageError, match=r"cannot write .*file: Permission denied"):
        write_half()
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"old"}


def test_only_one_of_several_creators_at_the_same_moment_wins(tmp_path):
    store, together = Store(str(tmp_path)), threading.Barrier(4)

    def create(number):
        together.wait()
        return store.create(f"a/{number}")

    with ThreadPoolExecutor(4) as pool:
        winners = {sum(pool.map(create, [number] * 4)) for number in range(300)}
    assert winners == {1}


def test_odd_characters_in_a_path_stay_text(tmp_path):
    store, neighbour = Store(f"{tmp_path}/run [1] *::x"), Store(f"{tmp_path}/run 1 a::x")
    for folder in (store, neighbour):
        folder.write("data/file", b"content")
    assert store.files("data") == {"file": 7}
    assert len(find_data_files("train", [store.url("data")])) == 1
    store.delete_folder("")
    assert (store.exists(""), neighbour.read("data/file")) == (False, b"content")


def test_files_are_found_by_name_folder_pattern_or_link_and_each_once(tmp_path):
    (tmp_path / "nested").mkdir()
    for name in ("b", "a", ".DS_Store", "nested/c"):
        (tmp_path / name).write_bytes(b"123")
    (tmp_path / "link").symlink_to(tmp_path / "nested/c")
    for patterns in (["."], ["*"], ["b", "?", "link"]):
        found = find_data_files("train", [f"{tmp_path}/{pattern}" for pattern in patterns])
        assert [(f.url, f.size) for f in found] == [
            (f"{tmp_path}/{n}", 3) for n in ("a", "b", "link")
        ]


@pytest.mark.parametrize("pattern", [".", "part-*", "part-1"])
def test_a_broken_link_among_the_data_files_is_named(tmp_path, pattern):
    (tmp_path / "part-0").write_bytes(b"123")
    (tmp_path / "part-1").symlink_to("moved")
    with pytest.raises(InputError, match=f"{tmp_path}/part-1 is a broken link to 'moved'"):
        find_data_files("train", [f"{tmp_path}/{pattern}"])


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "result.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(InputError, match=r"format version 2.*upgrade tfx-convoy"):
        Store(str(tmp_path)).read_document("result.json", Result, replaceable=True)


def test_an_unknown_store_is_refused():
    with pytest.raises(InputError, match="use a path, s3:// or gs://"):
        Store("ftp://host/run")


def test_a_folder_that_cannot_be_listed_is_not_taken_for_empty(tmp_path):
    (tmp_path / "checkpoints").symlink_to("checkpoints")
    with pytest.raises(StorageError, match="cannot list"):
        Store(str(tmp_path)).files("checkpoints")
