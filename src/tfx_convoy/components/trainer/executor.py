"""Turns the Trainer's artifacts into a job, runs it, and publishes the result."""

import posixpath

from tfx.dsl.components.base import base_executor
from tfx.types import artifact_utils
from tfx.utils import path_utils

from tfx_convoy.components import lineage
from tfx_convoy.components.shared import (
    Artifacts,
    Properties,
    options_in,
    without_absent,
)
from tfx_convoy.components.trainer import cleanup
from tfx_convoy.components.trainer.job import job_of, runs_root
from tfx_convoy.components.trainer.options import TrainerOptions
from tfx_convoy.run import identity, rundir
from tfx_convoy.storage import Store
from tfx_convoy.supervisor import report
from tfx_convoy.supervisor.supervise import supervise
from tfx_convoy.training.diagnostics import audit


class Executor(base_executor.BaseExecutor):  # type: ignore[misc]
    """This class's path is stored in compiled pipelines, so it must not move."""

    def Do(  # noqa: N802
        self, input_dict: Artifacts, output_dict: Artifacts, exec_properties: Properties
    ) -> None:
        options = options_in(exec_properties, TrainerOptions)
        model = artifact_utils.get_single_instance(output_dict["model"])
        model_run = Store(artifact_utils.get_single_uri(output_dict["model_run"]))
        job = job_of(
            without_absent(input_dict), exec_properties, options, runs_root(options, model)
        )
        job = job.model_copy(update={"run_dir": f"{job.run_dir}/{identity.run_key(job)}"})

        status = supervise(job, show_paths=False)

        run = rundir.RunDirectory(job.run_dir)
        parent, folder = posixpath.split(path_utils.serving_model_dir(model.uri))
        rundir.publish_model(run, rundir.MODEL, Store(parent), folder)
        if run.exists(rundir.KERAS_FILE):
            Store(model.uri).copy_from(run, rundir.KERAS_FILE, f"Format-Keras/{rundir.KERAS_FILE}")
        for name in run.files(rundir.BESIDE_MODEL):
            Store(model.uri).copy_from(run, f"{rundir.BESIDE_MODEL}/{name}", name)
        for name in run.files(rundir.TENSORBOARD):
            model_run.copy_from(run, f"{rundir.TENSORBOARD}/{name}", name)
        run.at_once(lambda log: model_run.write(log[0], run.read_log(log[1])), run.logs().items())
        model_run.write(report.REPORT, report.render(run))
        if job.diagnostics.audit_steps and any(run.log_lines("-audit-")):
            model_run.write(
                "audit.txt", "".join(f"{line}\n" for line in audit.describe(run, [])).encode()
            )
        lineage.record_training(model, job, status, input_dict)
        if options.run_storage.after_success == "delete":
            cleanup.delete_once_recorded(job.run_dir, model)
