"""The example modules of the installed tfx package, byte for byte, from records to a pushed model.

The package has the taxi trips. The penguins and the images are generated here.
"""

import importlib.util
import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tests.support.data import example, write_records
from tests.support.runs import CLI, MODELS, Background, cli, wait_for
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.run.status import newest_status

EXAMPLES = Path(importlib.util.find_spec("tfx").submodule_search_locations[0], "examples")
CLASSES = "SparseCategoricalAccuracy"


def blobs(folder, count, row):
    random = np.random.default_rng(0)
    folder.mkdir()
    write_records(folder / "rows.gz", [example(**row(random, n)) for n in range(count)])
    return folder


def penguin(folder):
    def row(random, number):
        names = ["culmen_length_mm", "culmen_depth_mm", "flipper_length_mm", "body_mass_g"]
        return {name: random.normal(2 * (number % 3)) for name in names} | {"species": number % 3}

    module = EXAMPLES / "penguin/penguin_utils_keras.py"
    return module, blobs(folder, 400, row), "species", CLASSES, {"label_key": "species"}


def mnist(folder):
    def row(random, number):
        pixels = random.normal(np.arange(784) % 10 == number % 10)
        return {"image_floats": pixels, "image_class": number % 10}

    module = EXAMPLES / "mnist/mnist_utils_native_keras.py"
    return module, blobs(folder, 900, row), "image_class", CLASSES, {"label_key": "image_class"}


def taxi(folder):
    home = EXAMPLES / "chicago_taxi_pipeline"
    folder.mkdir()
    lines = (home / "data/simple/data.csv").read_text().splitlines(keepends=True)
    (folder / "data.csv").write_text("".join(lines[:1] + lines[1::5]))
    spec = {"label_key": "tips_xf", "preprocessing_function_names": ["transform_features"]}
    return home / "taxi_utils_native_keras.py", folder, "tips", "BinaryAccuracy", spec


def weights_of(folder):
    (version,) = (each for each in folder.iterdir() if each.name.isdecimal())
    reader = tf.train.load_checkpoint(f"{version}/variables/variables")
    names = sorted(n for n, kind in reader.get_variable_to_dtype_map().items() if kind.is_floating)
    return np.concatenate([np.ravel(reader.get_tensor(name)) for name in names])


ALL_RUNS = ["one", "two", "tpu", "killed"]


@pytest.mark.parametrize(
    ("make", "legacy_keras", "runs"),
    [
        (penguin, True, ["two", "killed"]),
        *(
            pytest.param(*case, ALL_RUNS, marks=pytest.mark.soak)
            for case in [(penguin, True), (mnist, True), (taxi, True), (taxi, False)]
        ),
    ],
)
def test_one_worker_two_a_tpu_and_a_kill(tmp_path, make, legacy_keras, runs):
    names = "module", "data", "raw_label", "metric", "model_spec"
    given = dict(zip(names, make(tmp_path / "data"), strict=True))
    given |= {"legacy_keras": legacy_keras, "runs": runs}
    environment = os.environ | {"EXAMPLE": json.dumps(given, default=str), "JAX_PLATFORMS": "cpu"}
    command = [*CLI, "run", MODELS / "tfx_examples.py"]

    def folder_of(name):
        return next(tmp_path.glob(f"artifacts/{name}/runs/*"), None)

    def has_saved():
        assert process.poll() is None, process.stdout.read()
        status = folder_of("killed") and newest_status(RunDirectory(str(folder_of("killed"))))
        return status and status.saved and status

    with Background(command, cwd=tmp_path, env=environment) as process:
        os.kill(wait_for(has_saved, 600).workers[1].pid, signal.SIGKILL)
        output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output

    statuses = {name: json.loads(cli("status", folder_of(name), "--json")) for name in runs}
    loss = statuses[runs[0]]["metrics"]["loss"]
    assert statuses.pop("killed")["restart_log"][0]["resumed_step"] >= 100
    for status in statuses.values():
        assert (status["step"], status["warnings"]) == (600, [])
        assert status["metrics"]["loss"] == pytest.approx(loss, rel=0.02, abs=1e-3)
    pushed = {name: weights_of(tmp_path / name) for name in given["runs"]}
    assert pushed["killed"].tobytes() == pushed["two"].tobytes()
