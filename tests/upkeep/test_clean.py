import json
import os
import time

import pytest
from tfx import v1 as tfx
from tfx.dsl.component.experimental.annotations import OutputArtifact, Parameter
from tfx.dsl.component.experimental.decorators import component
from tfx.types import standard_artifacts

from tests.support.modules import write_module
from tests.support.pipelines import artifacts
from tests.support.runs import STOPPED, Run, cli
from tests.support.serving import dummy_model
from tfx_convoy.components import Promotion, Pusher
from tfx_convoy.pipelines import runner

ALL_OLD = ("--older-than", 0, "--keep", 1)


def files(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_only_what_old_finished_runs_no_longer_need_is_freed(data, tmp_path):
    common = {"workers": 1, "cache_dir": tmp_path / "cache", "eval": None}
    quick = common | {"module": write_module(tmp_path), "steps": 2}
    stop = [{"at": "step", "step": 30, "do": "SIGTERM supervisor"}]
    stopped = Run(tmp_path / "stopped", data, stop, **common)
    stopped.train(expect=STOPPED)
    old = Run(tmp_path / "old", data, **quick | {"train": data.folder / "eval.gz"})
    new = Run(tmp_path / "new", data, **quick)
    for run in (old, new):
        run.train()
    (tmp_path / "job.json").write_text("another program's")
    (tmp_path / "metadata.db").write_text("likewise")
    before = files(tmp_path)

    assert "There is nothing to free." in cli("clean", tmp_path, "--keep", 1, "--yes")
    shown = cli("clean", tmp_path, *ALL_OLD)
    assert f"stays   {stopped.dir}: it has not finished" in shown
    assert f"old     {old.dir}: checkpoints and data" in shown
    assert shown.count(": packed data") == 1
    assert files(tmp_path) == before

    assert "Freed" in cli("clean", tmp_path, *ALL_OLD, "--yes")
    gone = {"/".join(name.split("/")[:3]) for name in before - files(tmp_path)}
    assert {name for name in gone if not name.startswith("cache/")} == {
        "old/run/checkpoints",
        "old/run/data",
    }
    assert len(list(tmp_path.glob("cache/packs/*"))) == 3
    assert "already finished" in old.train()
    assert "clean has freed the checkpoints" in old.train(expect=2, steps=9)
    assert "The cache had" not in stopped.train()  # so it packed nothing anew


@component
def make_model(model: OutputArtifact[standard_artifacts.Model], text: Parameter[str]):
    dummy_model(os.path.join(model.uri, "Format-Serving"), text.encode())


@component
def make_constant(schema: OutputArtifact[standard_artifacts.Schema]):
    dummy_model(schema.uri)


def test_a_pipeline_keeps_its_newest_and_its_labelled_runs_and_makes_the_rest_again(tmp_path):
    def run(text, label):
        model = make_model(text=text)
        place = tfx.proto.PushDestination(filesystem={"base_directory": str(tmp_path / "serving")})
        promotion = Promotion(label=label, config_poll_seconds=0)
        pusher = Pusher(model.outputs["model"], push_destination=place, promotion=promotion)
        record = tfx.orchestration.metadata.sqlite_metadata_connection_config
        pipeline = tfx.dsl.Pipeline(
            "p",
            str(tmp_path / "artifacts"),
            record(str(tmp_path / "metadata.db")),
            [make_constant(), model, pusher],
            enable_cache=True,
        )
        runner.run_locally(pipeline, tmp_path / "pipeline.py", tmp_path / "no log")
        time.sleep(0.01)

    def models():
        found = tmp_path.glob("artifacts/make_model/model/*/*/variables/*")
        return sorted(file.read_text() for file in found)

    for text, label in (("a", "stable"), ("b", "stable"), ("c", "canary"), ("d", "canary")):
        run(text, label)
    served = files(tmp_path / "serving")
    first = min(tmp_path.glob("artifacts/make_model/model/*"), key=lambda each: int(each.name))
    (note := first / "notes.txt").touch()
    assert "has a label" in cli("clean", tmp_path, *ALL_OLD, "--yes")
    assert (models(), files(note.parent)) == (["b", "d"], {note.name})
    assert (len(artifacts(tmp_path, "Model")), len(artifacts(tmp_path, "Schema"))) == (2, 1)
    assert files(tmp_path / "serving") == served
    assert len(json.loads(cli("versions", tmp_path / "serving", "--json"))) == 4
    run("a", "canary")
    assert models() == ["a", "b", "d"]


@pytest.mark.parametrize(
    ("words", "message"), [(["absent"], "is not a folder"), ([".", "--keep", 0], "keep is 0")]
)
def test_a_mistake_is_named(tmp_path, words, message):
    assert message in cli("clean", *words, cwd=tmp_path, expect=2)
