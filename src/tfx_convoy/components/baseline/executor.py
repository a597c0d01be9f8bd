"""Copies the newest version that has a label, which a rolled-back one has not."""

import posixpath
from typing import Any

from tfx.dsl.components.base import base_executor
from tfx.types import artifact_utils
from tfx.utils import path_utils

from tfx_convoy.components.shared import ABSENT, FOUND_KEY, Artifacts, LookingDriver
from tfx_convoy.run import rundir
from tfx_convoy.serving.registry import Registry
from tfx_convoy.storage import Store

_NONE = "none"


class Driver(LookingDriver):
    """This class's path is stored in compiled pipelines, so it must not move."""

    def find(self, exec_properties: dict[str, Any]) -> str:
        return str(max(Registry(exec_properties["serving_dir"]).labels().values(), default=_NONE))


class Executor(base_executor.BaseExecutor):  # type: ignore[misc]
    """This class's path is stored in compiled pipelines, so it must not move."""

    def Do(  # noqa: N802
        self, input_dict: Artifacts, output_dict: Artifacts, exec_properties: dict[str, Any]
    ) -> None:
        model, version = (
            artifact_utils.get_single_instance(output_dict["model"]),
            exec_properties[FOUND_KEY],
        )
        output = Store(model.uri)
        output.write("version", version.encode())
        if version == _NONE:
            model.set_int_custom_property(ABSENT, 1)
            return
        folder = posixpath.basename(path_utils.serving_model_dir(model.uri))
        rundir.publish_model(Store(exec_properties["serving_dir"]), version, output, folder)
        model.set_string_custom_property("pushed_version", version)
