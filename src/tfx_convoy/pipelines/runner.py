"""Runs a pipeline file on this machine, with a line for each component."""

import contextlib
import copy
import runpy
import sys
import sysconfig
import time
import traceback
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path

from tfx import v1 as tfx
from tfx.dsl.compiler import constants
from tfx.orchestration.portable import runtime_parameter_utils
from tfx.proto.orchestration import pipeline_pb2

from tfx_convoy import storage
from tfx_convoy.components import ServingCheck
from tfx_convoy.components.logbook.component import Logbook
from tfx_convoy.components.module_wheels import package_only_imports, unpacked_without_pip
from tfx_convoy.config.module_sources import describe_user_error
from tfx_convoy.errors import ConvoyError, InputError
from tfx_convoy.nights.record import FOLDER as NIGHTS
from tfx_convoy.nights.record import Night, Nights
from tfx_convoy.pipelines.noting import note_artifacts, note_error, note_success, rests
from tfx_convoy.pipelines.outcome import newest_artifacts, raise_if_unservable, report_outcome
from tfx_convoy.pipelines.parameters import parameters_of, set_defaults, with_defaults
from tfx_convoy.serving import check
from tfx_convoy.storage import lock, permissions
from tfx_convoy.supervisor import terminal, wording
from tfx_convoy.system.linux import ProcessIdentity


def load_pipeline(file: Path, parameters: Mapping[str, str] | None = None) -> tfx.dsl.Pipeline:
    file = file.absolute()
    sys.path.insert(0, str(file.parent))
    try:
        create = runpy.run_path(str(file)).get("create_pipeline")
        pipeline = create() if callable(create) else None
    except ConvoyError:
        raise
    except Exception as error:
        details = describe_user_error(error, {str(file)})
        details = details or "".join(traceback.format_exception_only(error)).rstrip()
        raise InputError(f"the pipeline file raised an error:\n{details}") from error
    finally:
        sys.path.remove(str(file.parent))  # It would shadow the modules that TFX packages.
    if not isinstance(pipeline, tfx.dsl.Pipeline):
        raise InputError(f"{file} must define create_pipeline(), which returns a tfx.dsl.Pipeline")
    set_defaults(pipeline, parameters or {})
    return pipeline


def log_path(pipeline: tfx.dsl.Pipeline) -> Path:
    root = pipeline.pipeline_info.pipeline_root
    folder = Path(storage.absolute(root)) if storage.is_local(root) else Path.cwd()
    return folder / "logs" / time.strftime("pipeline-%Y%m%d-%H%M%S.log")


class _AnnouncingRunner(tfx.orchestration.LocalDagRunner):  # type: ignore[misc]
    """The stock runner has no hooks, so it is handed one node at a time."""

    def __init__(self, seconds: dict[str, float]) -> None:
        """`seconds` gets the time of each component that finishes."""
        super().__init__()
        self.seconds, self.current = seconds, "the pipeline's set-up"

    def run_with_ir(
        self, pipeline: pipeline_pb2.Pipeline, run_options: pipeline_pb2.RunOptions | None = None
    ) -> None:
        run_id = {constants.PIPELINE_RUN_ID_PARAMETER_NAME: datetime.now().isoformat()}
        runtime_parameter_utils.substitute_runtime_parameter(pipeline, run_id)
        for node in pipeline.nodes:
            alone = copy.deepcopy(pipeline)
            del alone.nodes[:]
            alone.nodes.append(node)
            self.current, started = node.pipeline_node.node_info.id, time.monotonic()
            super().run_with_ir(alone, run_options)
            seconds = self.seconds[self.current] = time.monotonic() - started
            terminal.console().print(f"{self.current:<19} done in {wording.duration(seconds)}")


def run_locally(pipeline: tfx.dsl.Pipeline, file: Path, log: Path) -> None:
    if pipeline.metadata_connection_config is None:
        raise InputError(f"the pipeline in {file} has no metadata_connection_config; give it one")
    for name in (each.name for each in parameters_of(pipeline) if each.default is None):
        raise InputError(f"the parameter {name} has no default; give --param {name}=…")
    root = storage.absolute(pipeline.pipeline_info.pipeline_root)
    busy = InputError(f"another run of this pipeline is under way in {root}; wait for its end")
    with lock.locked(f"{root}/{storage.HIDDEN}/lock", root, busy):
        _keep_artifacts_private(pipeline)
        nights, name = Nights(root), pipeline.pipeline_info.pipeline_name
        night = nights.begin(Night(pipeline=name, owner=ProcessIdentity.own()))
        try:
            if not _rests(pipeline, night):
                _run_and_note(pipeline, file, log, night, nights)
        finally:
            nights.end(night)


def _rests(pipeline: tfx.dsl.Pipeline, night: Night) -> bool:
    for node in (node for node in pipeline.components if isinstance(node, Logbook)):
        if rests(with_defaults(node.exec_properties), night):
            terminal.console().print(night.reason)
            return True
    return False


def _run_and_note(
    pipeline: tfx.dsl.Pipeline, file: Path, log: Path, night: Night, nights: Nights
) -> None:
    runner, problem = _AnnouncingRunner(night.seconds), None
    try:
        _run(runner, pipeline, file, log)
    except BaseException as error:
        problem = error
    if night.seconds:
        note_artifacts(night, nights, newest_artifacts(pipeline))
    if problem:
        node = next((node for node in pipeline.components if node.id == runner.current), None)
        executor = getattr(getattr(node, "executor_spec", None), "executor_class", None)
        note_error(night, problem, executor)
        raise problem
    note_success(night)


def _run(runner: _AnnouncingRunner, pipeline: tfx.dsl.Pipeline, file: Path, log: Path) -> None:
    terminal.console().print(f"Running {pipeline.pipeline_info.pipeline_name}; the log is {log}")
    for component in pipeline.components:
        package_only_imports(component)
    will_check = any(isinstance(component, ServingCheck) for component in pipeline.components)
    try:
        with unpacked_without_pip(), check.warmed_up() if will_check else contextlib.nullcontext():
            runner.run(pipeline)
    except ConvoyError:
        raise
    except Exception as error:
        traceback.print_exc()
        if runner.seconds:
            raise_if_unservable(pipeline)
        if details := describe_user_error(error, _user_files(error, file)):
            raise InputError(f"{runner.current} failed in your code:\n{details}") from error
        cause = f"{type(error).__name__}: {str(error).strip()[-1500:]}"
        raise ConvoyError(f"{runner.current} failed: {cause}\nThe log is {log}") from error
    report_outcome(pipeline)


def _keep_artifacts_private(pipeline: tfx.dsl.Pipeline) -> None:
    """Stock components copy rows as well, so each one's folder gets the rights of the data."""
    root = storage.absolute(pipeline.pipeline_info.pipeline_root)
    bases = [with_defaults(node.exec_properties).get("input_base") for node in pipeline.components]
    folders = [storage.Store(base) for base in bases if isinstance(base, str)]
    sources = [folder.root for folder in folders if not folder.is_local]
    sources += [
        each.url(name) for each in folders if each.is_local for name in each.files("") or [""]
    ]
    mode = storage.mode_for_copy(sources, root)
    for name in (NIGHTS, *(node.id for node in pipeline.components)):
        with storage.reporting("write", folder := f"{root}/{name}"):
            permissions.restrict_folder(folder, mode)


def _user_files(error: Exception, pipeline_file: Path) -> set[str]:
    """TFX runs copies of the user's modules from a temporary folder, so they go by name."""
    names = {sibling.name for sibling in pipeline_file.parent.glob("*.py")}
    installed = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib"))
    files = (frame.filename for frame in traceback.extract_tb(error.__traceback__))
    return {f for f in files if Path(f).name in names and not f.startswith(installed)}
