"""Runs the check, and writes its verdict as TFX's InfraValidator would."""

import posixpath
from pathlib import Path

from tfx.dsl.components.base import base_executor
from tfx.types import artifact_utils
from tfx.utils import path_utils

from tfx_convoy.components import lineage
from tfx_convoy.components.shared import Artifacts, LookingDriver, Properties, options_in
from tfx_convoy.config.data_files import find_data_files
from tfx_convoy.config.options import Name
from tfx_convoy.documents import Document, Settings, unchanged
from tfx_convoy.errors import InputError
from tfx_convoy.run import rundir
from tfx_convoy.serving.check import VERDICT, check_model
from tfx_convoy.serving.options import Demands
from tfx_convoy.serving.registry import WARMUP, Registry
from tfx_convoy.storage import Store
from tfx_convoy.system.scratch import scratch_folder


class CheckOptions(Settings, Document):
    migrations = (unchanged,)  # 2 has the server's version

    label_keys: list[Name]
    split: Name
    serving_dir: Name | None
    demands: Demands


class Driver(LookingDriver):
    """This class's path is stored in compiled pipelines, so it must not move."""

    def find(self, exec_properties: Properties) -> str:
        folder = options_in(exec_properties, CheckOptions).serving_dir
        return str(folder and Registry(folder).served_folder())


class Executor(base_executor.BaseExecutor):  # type: ignore[misc]
    """This class's path is stored in compiled pipelines, so it must not move."""

    def Do(  # noqa: N802
        self, input_dict: Artifacts, output_dict: Artifacts, exec_properties: Properties
    ) -> None:
        options = options_in(exec_properties, CheckOptions)
        model = artifact_utils.get_single_instance(input_dict["model"])
        folder = path_utils.serving_model_path(model.uri, path_utils.is_old_model_artifact(model))
        splits = artifact_utils.decode_split_names(input_dict["examples"][0].split_names)
        if options.split not in splits:
            raise InputError(f"the examples have no split {options.split}; give one of {splits}")
        data = artifact_utils.get_split_uris(input_dict["examples"], options.split)
        blessing = artifact_utils.get_single_instance(output_dict["blessing"])
        output = Store(blessing.uri)

        with scratch_folder() as (scratch, _):
            warmup = Path(scratch, "warmup")
            verdict = check_model(
                folder,
                [file.url for file in find_data_files("eval", data)],
                label_keys=options.label_keys,
                served=options.serving_dir,
                demands=options.demands,
                warmup_file=str(warmup),
            )
            blessed = not verdict.refusals
            if blessed:  # A Pusher takes this copy when it is given no model.
                stamped = posixpath.basename(path_utils.stamped_model_path(blessing.uri))
                rundir.publish_model(
                    Store(folder), "", output, stamped, {WARMUP: warmup.read_bytes()}
                )
        output.write(VERDICT, verdict.to_bytes())
        output.write("INFRA_BLESSED" if blessed else "INFRA_NOT_BLESSED", b"")
        blessing.set_int_custom_property("blessed", int(blessed))
        blessing.set_int_custom_property("has_model", int(blessed))
        blessing.set_string_custom_property("checked_model", model.uri)
        blessing.set_string_custom_property("refusals", "\n".join(verdict.refusals))
        blessing.set_string_custom_property(lineage.SPANS, lineage.spans_of(input_dict["examples"]))
        said = "passed" if blessed else f"refused: {verdict.refusals[0]}"
        lineage.track_verdict(input_dict, serving_check=said)
