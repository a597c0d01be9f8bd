"""A worker that calls a stock module's `run_fn`. It is here because FnArgs needs TFX."""

import os
import tempfile

from tfx.components.trainer import fn_args_utils
from tfx.components.util import tfxio_utils
from tfx.types import standard_artifacts
from tfx.utils import json_utils, path_utils

from tfx_convoy.config.run_fn import RunFn
from tfx_convoy.errors import InputError
from tfx_convoy.run import ledger, rundir
from tfx_convoy.run.build import Build
from tfx_convoy.run.events import Assignment
from tfx_convoy.run.rundir import Result, RunDirectory
from tfx_convoy.storage import Store
from tfx_convoy.training.frontends.program.driver import run_program
from tfx_convoy.training.model.module import blaming_module, prepare_module
from tfx_convoy.training.process.agent_client import AgentClient
from tfx_convoy.training.process.reads import watching_reads

_MOST_FILES = 10_000  # A run_fn may open a file for each record.


def work(assignment: Assignment, agent: AgentClient) -> None:
    job, run_fn = assignment.job, assignment.job.run_fn
    assert run_fn
    unused = [*run_fn.unused_settings, "epochs"] if job.epochs else run_fn.unused_settings
    importer, module = prepare_module(job.module)
    files_read: set[str] = set()

    def note(path: str) -> None:
        if len(files_read) < _MOST_FILES:
            files_read.add(path)

    with tempfile.TemporaryDirectory(dir=assignment.scratch_folder) as outputs:

        def call_run_fn() -> None:
            problem = "the module cannot be imported"
            with blaming_module(job.module, problem, offline=assignment.private_network):
                importer.exec_module(module)
            if not callable(function := getattr(module, run_fn.name, None)):
                raise InputError(
                    f"{job.module.folder}/{job.module.main} has no function {run_fn.name}; define "
                    "it, or define model_fn and give the global batch size"
                )
            function(_fn_args(assignment, run_fn, outputs))

        with watching_reads(assignment, note):
            result = run_program(assignment, agent, module, call_run_fn, unused)
        if assignment.rank == 0:
            agent.enter("exporting")
            serving = os.path.basename(path_utils.serving_model_dir(outputs))
            run = RunDirectory(job.run_dir, assignment.term)
            run.write(rundir.BUILD, Build.of(files_read, {}).to_bytes())
            _publish(Store(outputs), serving, run, result)


def _fn_args(assignment: Assignment, run_fn: RunFn, outputs: str) -> fn_args_utils.FnArgs:
    job = assignment.job
    files = {
        split: run_fn.patterns.get(split) or [file.url for file in found]
        for split, found in job.splits.items()
    }
    urls = {name: pinned and pinned.url for name, pinned in job.pinned_inputs.items()}
    arguments = fn_args_utils.FnArgs(
        working_dir=f"{job.run_dir}/{rundir.WORK}",
        train_files=files["train"],
        eval_files=files["eval"],
        train_steps=job.steps,
        eval_steps=job.eval_steps,
        schema_path=urls["schema"],
        schema_file=urls["schema"],
        transform_graph_path=urls["transform_graph"],
        transform_output=urls["transform_graph"],
        data_accessor=_data_accessor(run_fn),
        serving_model_dir=path_utils.serving_model_dir(outputs),
        eval_model_dir=path_utils.eval_model_dir(outputs),
        model_run_dir=f"{assignment.local_folder}/{rundir.TENSORBOARD}",
        base_model=urls["base_model"],
        hyperparameters=run_fn.hyperparameters,
        custom_config=json_utils.loads(run_fn.custom_config),
    )
    if run_fn.num_examples is not None:
        arguments.num_examples = run_fn.num_examples
    os.makedirs(arguments.model_run_dir, exist_ok=True)
    if Store(job.run_dir).is_local:
        os.makedirs(arguments.working_dir, exist_ok=True)
    return arguments


def _data_accessor(run_fn: RunFn) -> fn_args_utils.DataAccessor:
    examples = []
    for properties in run_fn.examples_properties or [{}]:
        examples.append(artifact := standard_artifacts.Examples())
        for name, value in properties.items():
            if isinstance(value, str):
                artifact.set_string_custom_property(name, value)
            else:
                artifact.set_int_custom_property(name, value)
    telemetry = ["Trainer"]
    return fn_args_utils.DataAccessor(
        tfxio_utils.get_tf_dataset_factory_from_artifact(examples, telemetry),
        tfxio_utils.get_record_batch_factory_from_artifact(examples, telemetry),
        tfxio_utils.get_data_view_decode_fn_from_artifact(examples, telemetry),
    )


def _publish(outputs: Store, serving: str, run: RunDirectory, result: Result) -> None:
    if not outputs.files(serving):
        raise InputError("run_fn wrote no model on rank 0; save it to fn_args.serving_model_dir")
    run.withdraw_model()
    files = rundir.publish_model(outputs, serving, run, rundir.MODEL)
    earlier = ledger.written_files(run)
    run.delete_files("", [name for name in earlier if name.startswith(f"{rundir.BESIDE_MODEL}/")])
    for name in outputs.files(""):
        if not name.startswith(f"{serving}/"):
            run.copy_from(outputs, name, f"{rundir.BESIDE_MODEL}/{name}")
    result.files = files
    run.write(rundir.RESULT, result.to_bytes())
