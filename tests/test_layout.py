import collections

from tests.support.runs import CHECKOUT


def test_no_folder_holds_more_than_16_python_files():
    files = [file for top in ("src", "tests") for file in (CHECKOUT / top).rglob("*.py")]
    ((folder, count),) = collections.Counter(file.parent for file in files).most_common(1)
    assert count <= 16, f"split {folder} by subject"
