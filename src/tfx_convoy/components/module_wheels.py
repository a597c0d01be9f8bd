"""Changes how TFX packages a module as a wheel, and how it installs that.

TFX takes every Python file in the module's folder, and runs a component again when any has changed.
"""

import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from tfx.components.util import udf_utils
from tfx.dsl.components.base.base_node import BaseNode

from tfx_convoy import storage
from tfx_convoy.config.module_sources import read_module_file
from tfx_convoy.training import patching

# With these, a module may load files that no import statement names.
_DYNAMIC = re.compile(r"\b(importlib|import_module|__import__|runpy|pkgutil|exec|__file__)\b")


class _OnlyImports(udf_utils.UserModuleFilePipDependency):  # type: ignore[misc]
    def resolve(self, pipeline_root: str) -> object:
        properties = self.component.spec.exec_properties
        file = properties[self.module_file_key]
        if not (isinstance(file, str) and pipeline_root and storage.is_local(file)):
            return super().resolve(pipeline_root)
        sources = read_module_file(file)
        if any(map(_DYNAMIC.search, sources.code().values())):
            return super().resolve(pipeline_root)
        with tempfile.TemporaryDirectory() as folder:
            for name in (name for name in sources.files if "/" not in name):
                # Like TFX, this takes no package.
                shutil.copy(Path(sources.folder, name), folder)
            properties[self.module_file_key] = str(Path(folder, sources.main))
            return super().resolve(pipeline_root)


def package_only_imports(component: BaseNode) -> None:
    dependencies = getattr(component, "_pip_dependencies", [])
    for place, each in enumerate(dependencies):
        if type(each) is udf_utils.UserModuleFilePipDependency:
            dependencies[place] = _OnlyImports(
                component, each.module_file_key, each.module_path_key
            )


def unpacked_without_pip() -> AbstractContextManager[None]:
    """Transform alone installs its module three times, and pip needs over a second for each."""

    def install(
        with_pip: Callable[..., str], pip_dependency: str, temp_dir: str | None = None
    ) -> str:
        wheel = Path(pip_dependency)
        if not (wheel.name.lower().startswith("tfx_user_code_") and wheel.is_file()):
            return with_pip(pip_dependency, temp_dir)
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder := temp_dir or tempfile.mkdtemp())
        return folder

    return patching.wrapping(udf_utils, "install_to_temp_directory", install)
