import zipfile
from pathlib import Path

import pytest
from tfx import v1 as tfx
from tfx.components.util import udf_utils

from tests.support.pipelines import channel
from tfx_convoy.components.module_wheels import package_only_imports, unpacked_without_pip


@pytest.mark.parametrize(
    ("code", "packaged"),
    [
        ("import helper", ["helper.py", "main.py"]),
        ("import importlib", ["helper.py", "main.py", "notes.py"]),
    ],
)
def test_a_file_that_the_module_cannot_import_is_left_out(tmp_path, code, packaged):
    for name, text in {"main.py": code, "helper.py": "", "notes.py": ""}.items():
        (tmp_path / name).write_text(text)
    given = {"examples": channel("Examples"), "schema": channel("Schema")}
    transform = tfx.components.Transform(**given, module_file=str(tmp_path / "main.py"))
    package_only_imports(transform)
    transform._resolve_pip_dependencies(str(tmp_path / "root"))
    name, _, wheel = transform.exec_properties["module_path"].partition("@")
    files = sorted(each for each in zipfile.ZipFile(wheel).namelist() if each.endswith(".py"))
    assert (name, files) == ("main", packaged)
    with unpacked_without_pip():
        unpacked = udf_utils.install_to_temp_directory(wheel)
    assert sorted(file.name for file in Path(unpacked).glob("*.py")) == packaged
    assert not list(Path(unpacked).glob("*/INSTALLER"))  # which pip would write
