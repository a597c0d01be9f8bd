"""Runs a search, and writes its result as the stock Tuner does."""

import hashlib
import json

from tfx.components.tuner import executor as stock
from tfx.dsl.components.base import base_executor
from tfx.types import artifact_utils

from tfx_convoy import storage
from tfx_convoy.components.shared import (
    Artifacts,
    Properties,
    options_in,
    stored_url,
    without_absent,
)
from tfx_convoy.components.trainer import cleanup
from tfx_convoy.components.trainer.job import job_of, runs_root
from tfx_convoy.components.trainer.options import TrainerOptions
from tfx_convoy.config.tuning import Tuning
from tfx_convoy.documents import Document, Settings
from tfx_convoy.errors import ConvoyError
from tfx_convoy.run import deletion, identity, ledger
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.run.search import BEST, Search
from tfx_convoy.storage import Store
from tfx_convoy.supervisor import report
from tfx_convoy.tuning.search import tune

TUNING_KEY = "convoy_tuning"
_BEST_FILE, _RESULTS_FILE = "best_hyperparameters.txt", "tuner_results.json"


class TunerOptions(Settings, Document):
    tuning: Tuning | None
    """It is None for a tuner_fn."""


class Executor(base_executor.BaseExecutor):  # type: ignore[misc]
    """This class's path is stored in compiled pipelines, so it must not move."""

    def Do(  # noqa: N802
        self, input_dict: Artifacts, output_dict: Artifacts, exec_properties: Properties
    ) -> None:
        options, inputs = options_in(exec_properties, TrainerOptions), without_absent(input_dict)
        tuning = TunerOptions.from_bytes(exec_properties[TUNING_KEY].encode(), TUNING_KEY).tuning
        best = artifact_utils.get_single_instance(output_dict["best_hyperparameters"])
        root = runs_root(options, best)
        if tuning:
            job = job_of(inputs, exec_properties, options, root)
            facts = [identity.run_key(job), job.eval_steps, tuning.model_dump(exclude={"parallel"})]
            folder = f"{job.run_dir}/{_name_for(facts)}"
            with ledger.recording(Store(folder), [""]):
                search = tune(job.model_copy(update={"run_dir": folder}), tuning)
            _write(search, output_dict)
        else:
            data = {key: [stored_url(a.uri, inputs) for a in some] for key, some in inputs.items()}
            folder = storage.absolute(f"{root}/{_name_for([data, exec_properties])}")
            self._run_tuner_fn(inputs, output_dict, exec_properties, folder)
        if options.run_storage.after_success == "delete":
            cleanup.delete_once_recorded(folder, best)

    def _run_tuner_fn(
        self, inputs: Artifacts, outputs: Artifacts, properties: Properties, folder: str
    ) -> None:
        """KerasTuner resumes from its working directory, so it gets one that outlives a retry."""
        place = self._get_tmp_dir() if folder.startswith("s3://") else folder  # TensorFlow has none
        try:
            with ledger.recording(Store(place), [""]):
                tuner = stock.search(inputs, properties, place)
            trials = list(tuner.oracle.trials.values())
            if not any(trial.status == "COMPLETED" for trial in trials):
                cause = (trials[0].message or "its objective is NaN") if trials else "none was made"
                raise ConvoyError(f"all {len(trials)} trials have failed. The first: {cause}")
        except (ConvoyError, RuntimeError):
            # A retry would otherwise resume with the same failures.
            deletion.delete_run(RunDirectory(place))
            raise
        tuner.oracle.max_trials = len(trials)  # A grid search has None, on which TFX fails.
        stock.write_best_hyperparameters(tuner, outputs)


def _name_for(facts: object) -> str:
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()
    return f"search-{digest[:20]}"


def _write(search: Search, outputs: Artifacts) -> None:
    folder = RunDirectory(search.job.run_dir)
    best, results = (
        Store(artifact_utils.get_single_uri(outputs[key]))
        for key in ("best_hyperparameters", "tuner_results")
    )
    best.copy_from(folder, BEST, _BEST_FILE)  # A Trainer wants no other file there.
    rows = [
        {"trial_id": str(trial.number), "score": trial.scores[-1].value, **trial.values}
        for trial in search.ranking()
        if not trial.error
    ]
    results.write(_RESULTS_FILE, json.dumps(rows).encode())
    results.write(report.REPORT, report.render(folder))
