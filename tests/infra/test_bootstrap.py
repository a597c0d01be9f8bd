"""`make test` has just run the real thing; these cover the paths that it did not take."""

import subprocess
import sys

import pytest

from infra import bootstrap


@pytest.fixture
def steps(monkeypatch):
    """What the bootstrap would have downloaded, which a test must not."""
    done = []
    monkeypatch.setattr(bootstrap, "fetch_tools", lambda tools, _: done.extend(tools))
    monkeypatch.setattr(bootstrap, "add_private_glibc", lambda *_: done.append("glibc"))
    monkeypatch.setattr(bootstrap, "install_packages", lambda *_, **__: done.append("packages"))
    return done


@pytest.mark.parametrize(
    ("glibc", "expected"),
    [
        ((2, 36), [bootstrap.INSTALLER, *bootstrap.GLIBC_TOOLS, "glibc", "packages"]),
        ((2, 39), [bootstrap.INSTALLER, "packages"]),
    ],
)
def test_only_an_old_glibc_gets_special_treatment(tmp_path, monkeypatch, steps, glibc, expected):
    monkeypatch.setattr(bootstrap, "system_glibc", lambda: glibc)
    for _ in range(2):  # the second time there is nothing to do
        bootstrap.bootstrap(tmp_path / "any folder", editable=True)
    assert steps == expected
    assert [path.name for path in tmp_path.iterdir()] == ["any folder"]
    assert not list(tmp_path.glob("*/scratch*"))


def test_a_folder_of_the_users_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").touch()
    command = [sys.executable, bootstrap.__file__, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert "name a new or empty folder" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_the_lock_pins_everything_and_holds_no_address():
    lines = bootstrap.LOCK.read_text().splitlines()
    assert [line for line in lines if "==" not in line.partition(";")[0] or "://" in line] == []
