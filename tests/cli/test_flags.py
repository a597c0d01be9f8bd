"""Real runs with the flags that no other test gives to a real command."""

import json
import re
import tomllib

import keras
import numpy as np
import pytest
import typer.main
import yaml

from tests.support.data import customers, example, write_records
from tests.support.modules import write_module
from tests.support.runs import CHECKOUT, Launch, Run, assert_close_states, cli, flags
from tests.support.serving import save_model
from tfx_convoy.cli.main import app
from tfx_convoy.config.clusters import CLUSTERS, Resources


def test_each_flag_and_launcher_setting_is_given_in_some_test():
    """A floor: that it is given to a real command, only a reader can tell."""
    text = "".join(file.read_text() for file in (CHECKOUT / "tests").rglob("*.py"))

    def spellings(command):
        for each in command.params:
            if each.param_type_name == "option":
                yield [*each.opts, *each.secondary_opts]
        for inner in getattr(command, "commands", {}).values():
            yield from spellings(inner)

    def is_given(flag):
        return re.search(rf'{flag}\b|\b{flag[2:].replace("-", "_")}(=|": )', text)

    found = spellings(typer.main.get_command(app))
    assert [some for some in found if not any(map(is_given, some))] == []
    settings = {name for kind in (*CLUSTERS.values(), Resources) for name in kind.model_fields}
    assert {name for name in settings - {"kind"} if not re.search(rf"\b{name}[=.]", text)} == set()


def test_deterministic_ops_and_no_xla_leave_the_model_as_it_is(tmp_path, data, undisturbed):
    run = Run(tmp_path, data, deterministic_ops=True, no_xla=True, node_timeout=5, eval_steps=1)
    run.train()
    assert run.status()["restarts"] == 0
    assert run.status()["seconds"]["compute"] > 0
    assert_close_states(run.last_state(), undisturbed.last_state())


@pytest.mark.soak
@pytest.mark.parametrize("xla", [True, False])
def test_no_xla_means_none(tmp_path, data, xla):
    changes = """
        layers = [keras.Input((4,)), *(keras.layers.Dense(64, "relu") for _ in range(16))]
        model_fn = lambda _: compiled(keras.Sequential([*layers, keras.layers.Dense(1, "sigmoid")]))
    """
    run = Run(tmp_path, data, module=write_module(tmp_path, changes), workers=1, steps=2)
    run.train(**{"xla" if xla else "no_xla": True})
    log = (run.dir / "logs/term-1-rank-0.log").read_text()
    assert ("Compiled cluster using XLA" in log) == xla


@pytest.mark.soak
def test_weights_rates_a_schema_and_a_base_model_give_numpys_step(tmp_path, data):
    rows = data.train[:6]
    records = write_records(tmp_path / "rows", [example(**row) for row in rows])
    features = {"x": ("FLOAT", 4), "weight": ("FLOAT", 1), "label": ("INT", 1)}
    (schema := tmp_path / "schema.pbtxt").write_text(
        "".join(
            f"feature {{ name: '{name}' type: {kind} shape {{ dim {{ size: {size} }} }} "
            "presence { min_fraction: 1 } }"
            for name, (kind, size) in features.items()
        )
    )
    changes = """
        del feature_spec_fn
        inputs_fn = lambda features: features["x"]
        model_fn = lambda _: compiled(network(), keras.optimizers.SGD(0.1))
    """
    options = {"module": write_module(tmp_path, changes), "train": records, "eval": None}
    options |= {"schema": schema, "steps": 1, "global_batch_size": 6, "rate_scaling": "linear"}
    first = Run(tmp_path / "first", data, sample_weight_key="weight", seed=3, **options)
    first.train()
    second = Run(tmp_path / "second", data, class_weight='{"0": 1, "1": 5}', **options)
    second.train(base_model=first.dir / "model")

    x, y = (np.array([row[key] for row in rows]) for key in ("x", "label"))
    kernel, bias = keras.saving.load_model(first.dir / "model.keras").get_weights()
    errors = (1 / (1 + np.exp(-(x @ kernel[:, 0] + bias))) - y) * np.where(y, 5, 1)
    trained, _ = keras.saving.load_model(second.dir / "model.keras").get_weights()
    np.testing.assert_allclose(trained[:, 0], kernel[:, 0] - 0.2 * x.T @ errors / 6, atol=1e-5)


SCRIPT = """
import keras, numpy as np, tensorflow as tf
rows = tf.data.Dataset.from_tensor_slices((np.eye(4, dtype="float32"), np.arange(4.0)))
layers = [keras.layers.GaussianNoise(1e-30), keras.layers.Dense(1, kernel_initializer="zeros")]
model = keras.Sequential(layers)
model.compile(keras.optimizers.SGD(0.5), "mse")
model.fit(rows.shuffle(4, SEED).batch(4), verbose=0)
print((model.get_weights()[0][:, 0].round(4) + 0).tolist())
model.fit(np.eye(4), np.zeros(4), epochs=2, batch_size=2, verbose=0)
"""


@pytest.mark.soak
@pytest.mark.parametrize(
    ("options", "seed"),
    [
        ({"deterministic_ops": True}, None),
        ({"devices_per_worker": 2, "no_xla": True}, None),
        ({"no_share_fit": True, "workers": 1}, 1),
    ],
)
def test_a_script_under_each_option(tmp_path, options, seed):
    (tmp_path / "script.py").write_text(SCRIPT.replace("SEED", str(seed)))
    output = Launch(tmp_path, "script.py", **options).train()
    assert "[0.0, 0.25, 0.5, 0.75]" in output
    assert ("runs as it is" in output) == ("no_share_fit" in options)


@pytest.mark.soak
def test_deterministic_ops_on_a_mesh(tmp_path, data):
    options = {"strategy": "keras-distribution", "workers": 1, "steps": 2, "eval": None}
    run = Run(tmp_path, data, module=write_module(tmp_path), deterministic_ops=True, **options)
    assert "Finished at step 2" in run.train()


def test_the_demands_of_verify(tmp_path, data):
    options = {"examples": data.folder / "eval.gz", "label_key": "label", "timeout": 300}
    options |= {"signature": "serving_default", "max_latency_ms": 1e-6, "max_size_mb": 9}
    output = cli("verify", save_model(tmp_path), *flags(**options, allow_xla=True), expect=3)
    assert re.search(r"(?s)ok +its size .*REFUSED.* ms", output)


@pytest.mark.soak
def test_init_and_compile(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/rows.csv").write_text(customers(plans=("1", "2", "none")))
    options = {"data": "data", "label": "churned", "text": "plan", "missing": "none"}
    cli("init", "project", *flags(**options), cwd=tmp_path)
    assert re.search(r"CATEGORICAL = [^=]*plan", (tmp_path / "project/model.py").read_text())
    assert "none" in (tmp_path / "project/pipeline.py").read_text()

    options = {"target": "kubeflow", "image": "i", "root": "gs://b/r", "output": "out.yaml"}
    options |= {"param": "data_dir=gs://b/d", "resources": "Trainer.cpus=8", "secret": "KEY=s:k"}
    cli("compile", "project/pipeline.py", *flags(**options), cwd=tmp_path)
    spec, platform = yaml.safe_load_all((tmp_path / "out.yaml").read_text())
    trainer = spec["deploymentSpec"]["executors"]["exec-trainer"]["container"]
    assert trainer["resources"]["resourceCpuRequest"] == "8"
    assert '"secretName": "s"' in json.dumps(platform)


def test_the_version_is_that_of_the_project():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    assert cli("--version") == f"tfx-convoy {project['version']}\n"
