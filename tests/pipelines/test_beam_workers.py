"""Our steps on Beam workers that have interpreters of their own, as on a remote runner."""

import runpy
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.support.pipelines import artifacts
from tests.support.runs import CHECKOUT, Run
from tfx_convoy.components import BulkInferrer, CsvSpans
from tfx_convoy.data.sources.tfrecord import read_records
from tfx_convoy.pipelines import runner

pytestmark = [pytest.mark.soak, pytest.mark.locked]

IN_PROCESSES = [
    "--runner=FnApiRunner",
    "--direct_running_mode=multi_processing",
    "--direct_num_workers=2",
    "--sdk_container_image=unused",
]


def test_packing_gives_the_same_model(tmp_path, data, undisturbed):
    run = Run(tmp_path, data, beam_arg=IN_PROCESSES)
    assert "Beam has packed 4 of the 4 files." in run.train()
    assert run.model_bits() == undisturbed.model_bits()


def test_reading_and_scoring_give_what_they_do_in_one_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = CHECKOUT / "components/trainer/example.py"
    training = runpy.run_path(str(example))
    (rows := tmp_path / "rows").mkdir()
    for file in range(3):
        lines = "".join(f"{file}-{row},{row / 40},{file / 3}\n" for row in range(40))
        (rows / f"{file}.csv").write_text(f"order,a,b\n{lines}")

    def results(name, beam_args):
        *_, trainer = nodes = training["training_components"]()
        steps = (
            CsvSpans(rows),
            BulkInferrer(model=trainer.outputs["model"], data=rows, keys=["order"]),
        )
        for step in steps:
            step.with_id(f"{name}{type(step).__name__}").with_beam_pipeline_args(beam_args)
        runner.run_locally(training["pipeline_of"]([*nodes, *steps]), example, Path("no log"))
        files = sorted(training["ROOT"].glob(f"artifacts/{name}CsvSpans/examples/*/Split-*/*"))
        scores = pq.read_table(artifacts(training["ROOT"], "InferenceResult")[-1].uri)
        return [record for file in files for record in read_records(str(file))], scores.to_pydict()

    records, scores = results("Apart", IN_PROCESSES)
    assert len(records) == len(scores["order"]) == 120
    assert (records, scores) == results("Here", [IN_PROCESSES[0], IN_PROCESSES[-1]])
