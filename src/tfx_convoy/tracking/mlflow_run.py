"""The process that keeps an MLflow run up to date with a run directory, until its input ends.

It sends only what the directory holds, so after an outage or a kill it catches up.
"""

import contextlib
import hashlib
import json
import os
import posixpath
import re
import secrets
import select
import sys
from collections.abc import Callable

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from tfx_convoy import storage
from tfx_convoy.config.spec import JobSpec
from tfx_convoy.run import rundir
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.run.status import FINAL_STATES, Status, newest_status
from tfx_convoy.storage import Store
from tfx_convoy.system import linux
from tfx_convoy.system.scratch import scratch_folder
from tfx_convoy.tracking import records
from tfx_convoy.tracking.tracker import TIMEOUT, UPLOAD_SECONDS, Link

_ROUND_SECONDS = 5
_KEY_TAG = "tfx_convoy.key"
_STATES = {"finished": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}


class MlflowRun:
    def __init__(self, run_dir: str) -> None:
        self._run = RunDirectory(run_dir)
        link = self._run.read_document(rundir.TRACKING, Link, replaceable=True)
        self._link = link or Link(token=secrets.token_hex(16))
        self._is_open = False
        self._tags: dict[str, str] = {}

    def update(self, *, is_last: bool) -> None:
        job, status = self._run.read_document(rundir.JOB, JobSpec), newest_status(self._run)
        if not (job and status):
            return
        client = MlflowClient()
        if not self._is_open:
            self._open(client, job)
        run_id, tags = self._link.run_id, records.tags(job, status)
        client.log_batch(
            run_id,
            [Metric(*point) for point in records.gauges(status)],
            tags=[RunTag(*pair) for pair in tags.items() if pair not in self._tags.items()],
        )
        self._tags = tags
        self._send_curves(client)
        if is_last:
            state = status.state if status.state in FINAL_STATES else "stopped"
            # First, so that a failed upload does not leave the run RUNNING.
            client.set_terminated(run_id, _STATES.get(state, "KILLED"))
            # A server in front of an object store answers only once it has passed a file on.
            os.environ[TIMEOUT] = str(max(UPLOAD_SECONDS, int(os.environ.get(TIMEOUT, 0))))
            self._send_model(client, status)

    def _open(self, client: MlflowClient, job: JobSpec) -> None:
        """Found again by a tag, since a kill may come before the run's id is noted."""
        self._save()
        parameters, experiment = records.parameters(job), _experiment(client)
        key = hashlib.sha256(json.dumps([self._link.token, parameters]).encode()).hexdigest()
        found = client.search_runs([experiment], f"tags.`{_KEY_TAG}` = '{key}'", max_results=1)
        name = self._run.root.split("/")[-3 if "/trials/" in self._run.root else -1 :]
        tags = {_KEY_TAG: key}
        if parent := os.environ.get("MLFLOW_RUN_ID"):  # Kubeflow's plug-in gives one to each task.
            tags["mlflow.parentRunId"] = parent
        run = (
            found[0]
            if found
            else client.create_run(experiment, tags=tags, run_name=posixpath.join(*name))
        )
        if (run_id := run.info.run_id) != self._link.run_id:
            self._link = Link(token=self._link.token, run_id=run_id)
            self._save()
        client.update_run(run_id, status="RUNNING")
        client.log_batch(run_id, params=[Param(*pair) for pair in parameters.items()])
        self._is_open = True
        print(f"The MLflow run is {run_id}.", flush=True)

    def _send_curves(self, client: MlflowClient) -> None:
        sent = self._link.sent_bytes
        for name, pieces in self._run.logs().items():
            content = self._run.read_log(pieces, sent.get(name, 0)) if "-events." in name else b""
            if whole_lines := content[: content.rfind(b"\n") + 1]:
                points = records.curves(rundir.json_lines(whole_lines))
                client.log_batch(self._link.run_id, [Metric(*point) for point in points])
                sent[name] = sent.get(name, 0) + len(whole_lines)
                self._save()

    def _send_model(self, client: MlflowClient, status: Status) -> None:
        run, link = self._run, self._link
        if status.state != "finished" or not run.exists(f"{rundir.MODEL}/{rundir.SAVED_MODEL}"):
            return
        if (result := storage.file_digest(run.url(rundir.RESULT))) == link.sent_result:
            return
        with storage.local_copy(run.url(rundir.MODEL)) as folder:
            client.log_artifacts(link.run_id, folder, rundir.MODEL)
        if run.exists(rundir.KERAS_FILE):
            with scratch_folder() as (folder, _):
                Store(folder).copy_from(run, rundir.KERAS_FILE, rundir.KERAS_FILE)
                client.log_artifacts(link.run_id, folder)
        link.sent_result = result
        self._save()

    def _save(self) -> None:
        self._run.write(rundir.TRACKING, self._link.to_bytes())


def _experiment(client: MlflowClient) -> str:
    if given := os.environ.get("MLFLOW_EXPERIMENT_ID"):
        return given
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "Default"
    if not client.get_experiment_by_name(name):
        with contextlib.suppress(MlflowException):  # Another trial may have been quicker.
            return str(client.create_experiment(name))
    if not (experiment := client.get_experiment_by_name(name)):
        raise MlflowException(f"the experiment {name} cannot be created")
    return str(experiment.experiment_id)


def _problem_in(work: Callable[[], None]) -> str | None:
    try:
        work()
    except Exception as error:  # None of them is worth a run.
        # This removes a URL's password.
        text = re.sub(r"//[^/@\s]*@", "//", " ".join(str(error).split()))
        return f"{text:.200}"
    return None


def _follow(run_dir: str) -> None:
    run, has_warned = MlflowRun(run_dir), False
    while not select.select([sys.stdin], [], [], 0)[0]:
        if (problem := _problem_in(lambda: run.update(is_last=False))) and not has_warned:
            print(f"Training goes on, but MLflow is not up to date: {problem}", flush=True)
            has_warned = True
        select.select([sys.stdin], [], [], _ROUND_SECONDS)
    if problem := _problem_in(lambda: run.update(is_last=True)):
        print(f"MLflow lacks some of this run: {problem}")


def _tag(run_id: str, tags: str) -> None:
    pairs = [RunTag(*pair) for pair in json.loads(tags).items()]
    if problem := _problem_in(lambda: MlflowClient().log_batch(run_id, tags=pairs)):
        print(f"MLflow lacks this verdict: {problem}")


def main() -> None:
    parent, run_dir, *to_tag = sys.argv[1:]
    linux.die_with_parent(int(parent))
    _tag(*to_tag) if to_tag else _follow(run_dir)
    sys.stdout.flush()
    os._exit(0)  # A store's client may have threads that never end.


if __name__ == "__main__":
    main()
