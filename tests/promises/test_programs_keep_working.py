"""What each release offered, as record.py noted it, is still there."""

import importlib
import json
import re
from pathlib import Path

import pytest
import tf_keras
import yaml

from tests.promises.surface import surface
from tfx_convoy.pipelines.remote.step import RemoteStep, unpacked

RELEASES = sorted(Path(__file__).with_name("released").iterdir())
OPTIONS = {"csv_spans": "DataOptions", "logbook": "LogbookOptions", "pusher": "PusherOptions"}
OPTIONS |= {"serving_check": "CheckOptions", "trainer": "TrainerOptions"}
# CHANGELOG.md has the upgrade steps.
CHANGED = {"argument Spans.max_drift: default 0.25"}
CHANGED |= {"argument CsvFormat.decimal: default '.'", "argument CsvFormat.separator: default ','"}
CHANGED |= {
    f"flag tfx-convoy {command} {flag}"
    for command in ("init", "predict")
    for flag in ("--decimal: default .", "--separator: default ,")
}
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def imported(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def test_no_name_argument_command_or_flag_is_lost_and_none_is_newly_required(release):
    then, now = set(json.loads((release / "surface.json").read_text())), set(surface())
    demands = {line for line in then if line.startswith("required: ")}
    assert then - demands - now == CHANGED

    def owner_of(line):
        return line.rpartition(" --")[0] or line.rpartition(" #")[0] or line.rpartition(".")[0]

    old_owners = set(map(owner_of, then))
    for line in now - then:
        demand = line.removeprefix("required: ")
        assert demand == line or owner_of(demand) not in old_owners, line


def test_a_compiled_pipeline_still_finds_its_program_classes_and_code(release):
    text = (release / "pipeline.yaml").read_text()
    for executor in next(yaml.safe_load_all(text))["deploymentSpec"]["executors"].values():
        command, arguments = executor["container"]["command"], executor["container"]["args"]
        assert callable(importlib.import_module(command[-1]).main)
        step = RemoteStep.from_bytes(arguments[1].encode(), "the step")
        assert all(isinstance(imported(p), type) for p in [step.class_path, *step.types.values()])
        if text_of_options := step.properties.get("convoy_options"):
            component = step.class_path.split(".")[2]
            imported(f"tfx_convoy.components.{component}.executor.{OPTIONS[component]}").from_bytes(
                text_of_options.encode(), "its options"
            )
        assert step.module is None or "def model_fn" in unpacked(step.module).files["model.py"]
    assert set(re.findall(r"tfx_convoy\.pipelines\.\w+", text)) >= {"tfx_convoy.pipelines.guards"}


@pytest.mark.parametrize("name", ["NotFinite", "NotProbabilities", "NotDistributions"])
def test_the_metric_classes_that_an_eval_config_names(release, name):
    assert issubclass(imported(f"tfx_convoy.pipelines.guards.{name}"), tf_keras.metrics.Metric)


def test_the_documented_error_is_the_one_that_is_raised(release):
    with pytest.raises(imported("tfx_convoy.errors.InputError")):
        imported("tfx_convoy.components.Distribution")(workers=0)
