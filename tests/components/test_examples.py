"""The components' examples share their training, which TFX's cache runs once."""

import json
import runpy
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from tfx import v1 as tfx

from tests.support.pipelines import artifacts, channel
from tests.support.runs import CHECKOUT, cli
from tests.support.serving import push, save_model
from tfx_convoy import components
from tfx_convoy.components import Demands, Pusher, ServingCheck
from tfx_convoy.data.sources.tfrecord import read_records
from tfx_convoy.errors import ConvoyError, InputError, NotBlessedError
from tfx_convoy.pipelines import runner
from tfx_convoy.serving.registry import WARMUP


def example(name):
    return CHECKOUT / "components" / name / "example.py"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    assert "The pipeline has finished." in cli("run", example("trainer"), cwd=folder)
    return folder


@pytest.fixture
def root(trained, monkeypatch):
    monkeypatch.chdir(trained)
    return trained / "runs/trainer-example"


def run_here(name):
    runner.run_locally(runner.load_pipeline(example(name)), example(name), Path("no log"))


def test_the_trainer_learns(root):
    assert artifacts(root, "Model")[0].custom_properties["eval_mae"].double_value < 0.05


def test_the_stock_pusher_takes_the_checked_model_with_its_warm_up(root):
    run_here("serving_check")
    (version,) = (root / "checked").iterdir()
    assert (version / WARMUP).exists()
    assert (version / "saved_model.pb").exists()


def test_our_pusher_has_the_stock_outputs_and_records_the_lineage(root):
    run_here("pusher")
    (listed,) = json.loads(cli("versions", root / "products", "--json"))
    pushed = artifacts(root, "PushedModel")[-1]
    assert pushed.custom_properties["pushed"].int_value == 1
    assert pushed.custom_properties["pushed_version"].string_value == str(listed["version"])
    folder = Path(pushed.custom_properties["pushed_destination"].string_value)
    assert (folder / WARMUP).read_bytes() == Path(pushed.uri, WARMUP).read_bytes()
    assert listed["data"] == artifacts(root, "Examples")[0].uri
    assert listed["metrics"]["mae"] < 0.05
    assert listed["run"]
    assert (sum(listed["rows"].values()), len(listed["code"])) == (21 * 21, 16)


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("baseline", "Warm start: loaded 4 of 4 weights"),
        ("csv_spans", "Spans 2026-03-02, 2026-03-03: 48 rows"),
        ("evaluator", "The model is blessed."),
        ("judge", "promote: It is no worse than stable."),
        ("schema_check", "SchemaCheck"),
    ],
)
def test_an_example_prints_what_its_page_says(root, capsys, name, printed):
    run_here("pusher")
    run_here(name)
    assert printed in capsys.readouterr().out
    assert printed in example(name).with_name("README.md").read_text()


def test_the_data_gate_holds_shuffled_labels_until_they_are_accepted(root, capsys):
    with pytest.raises(InputError, match=r"span 3 is held.*\n  in all rows, the served model's"):
        run_here("data_gate")
    cli("accept", "runs/data-gate-example", "3")
    run_here("data_gate")
    assert "The pipeline has finished." in capsys.readouterr().out
    runs = json.loads(cli("status", "runs/data-gate-example", "--json"))["runs"]
    assert [each["outcome"] for each in runs] == ["bad data", "nothing new"]
    assert "span 3 is held" in runs[0]["reason"]


def test_each_public_component_has_a_page_and_an_example():
    public = [getattr(components, name) for name in components.__all__]
    folders = {each.__module__.split(".")[2] for each in public if hasattr(each, "SPEC_CLASS")}
    for file in ("README.md", "example.py"):
        assert {path.parent.name for path in CHECKOUT.glob(f"components/*/{file}")} == folders


def checked(then=lambda model, blessing: [], **options):
    """Run the training, a ServingCheck with these options, and the components that follow it."""
    training = runpy.run_path(str(example("trainer")))
    example_gen, *_, trainer = nodes = training["training_components"]()
    model, examples = trainer.outputs["model"], example_gen.outputs["examples"]
    check = ServingCheck(model=model, examples=examples, **options)
    pipeline = training["pipeline_of"]([*nodes, check, *then(model, check.outputs["blessing"])])
    runner.run_locally(pipeline, example("trainer"), Path("no log"))


def test_a_cached_check_is_repeated_once_another_model_is_served(root, tmp_path):
    checked(serving_dir=tmp_path / "serving")
    push(save_model(tmp_path / "other"), tmp_path / "serving")
    with pytest.raises(NotBlessedError, match="the signature named is gone"):
        checked(serving_dir=tmp_path / "serving")


def test_a_refused_model_is_pushed_by_neither_and_ends_the_run_with_its_reason(root):
    destination = tfx.proto.PushDestination(filesystem={"base_directory": str(root / "never")})

    def pushers(model, blessing):
        kinds = {"Ours": Pusher, "Stock": tfx.components.Pusher}
        return [kind(model, None, blessing, destination).with_id(n) for n, kind in kinds.items()]

    with pytest.raises(NotBlessedError, match=r"not pushed:\n  its size is .* over the limit"):
        checked(pushers, demands=Demands(max_size_mb=0.001))
    assert not (root / "never").exists()


def test_the_pusher_is_a_stock_one_and_the_class_paths_are_fixed():
    assert issubclass(Pusher, tfx.components.Pusher)
    assert Pusher.SPEC_CLASS.INPUTS == tfx.components.Pusher.SPEC_CLASS.INPUTS
    for name, component in (("pusher", Pusher), ("serving_check", ServingCheck)):
        assert (
            component.EXECUTOR_SPEC.class_path == f"tfx_convoy.components.{name}.executor.Executor"
        )


def test_the_tuners_best_values_reach_the_trainer(root, capsys):
    run_here("tuner")
    assert "Searching 4 trials for the lowest mae" in capsys.readouterr().out
    trained = artifacts(root, "Model")[-1].custom_properties
    assert json.loads(trained["hyperparameters"].string_value) == {"units": 32, "rate": 0.01}
    results = Path(artifacts(root, "TunerResults")[-1].uri)
    best, *others = json.loads((results / "tuner_results.json").read_text())
    assert (best["score"], len(others)) == (
        pytest.approx(trained["eval_mae"].double_value, abs=1e-6),
        3,
    )
    assert (results / "report.html").exists()
    assert not list(root.glob("artifacts/Tuner/runs/search-*"))


STOCK_TUNING = """
import keras, keras_tuner, numpy as np
from tfx import v1 as tfx

def tuner_fn(fn_args):
    def build(hp):
        model = keras.Sequential([keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(hp.Choice("rate", [0.0, 0.5])), "mse")
        return model

    x = np.linspace(-1, 1, 32)[:, None]
    tuner = keras_tuner.GridSearch(build, "loss", directory=fn_args.working_dir)
    given = {"x": x, "y": x * float(fn_args.custom_config["slope"]), "epochs": 5, "verbose": 0}
    return tfx.components.TunerFnResult(tuner, given)

def run_fn(fn_args):
    chosen = keras_tuner.HyperParameters.from_config(fn_args.hyperparameters)
    tfx.dsl.io.fileio.makedirs(f"{fn_args.serving_model_dir}/rate-{chosen.get('rate')}")
"""


def test_a_stock_tuner_fn_runs_and_fails_if_all_its_trials_do(root, tmp_path):
    (module := tmp_path / "stock_tuning.py").write_text(STOCK_TUNING)
    training = runpy.run_path(str(example("trainer")))

    def run(slope):
        example_gen, *_ = training["training_components"]()
        given = {"examples": example_gen.outputs["examples"], "module_file": str(module)}
        tuner = components.Tuner(**given, custom_config={"slope": slope}).with_id("StockTuner")
        best = tuner.outputs["best_hyperparameters"]
        trainer = tfx.components.Trainer(**given, hyperparameters=best).with_id("StockTrainer")
        pipeline = training["pipeline_of"]([example_gen, tuner, trainer])
        runner.run_locally(pipeline, module, Path("no log"))

    with pytest.raises(ConvoyError, match="all 2 trials have failed"):
        run("nan")
    run("9")
    assert list(root.glob("artifacts/StockTrainer/model/*/Format-Serving/rate-0.5"))
    with pytest.raises(InputError, match="which would ignore workers"):
        components.Tuner(channel("Examples"), module_file=module, workers=2)


def test_the_bulk_inferrer_scores_files_with_their_keys_and_again_when_they_change(root, capsys):
    def scored():
        run_here("bulk_inferrer")
        return pq.read_table(artifacts(root, "InferenceResult")[-1].uri).to_pydict()

    assert scored() == {"order": ["001", "002"], "outputs": pytest.approx([0.4, -0.2], abs=0.1)}
    assert "Scored 2 rows into" in capsys.readouterr().out
    (root / "to-score/more.csv").write_text("B;A;Order\n1;0;003\n")
    assert scored()["order"] == ["003", "001", "002"]
    (root / "to-score/more.csv").write_text("a,b,order\n1,x,003\n")
    with pytest.raises(InputError, match=r"line 2 of .*more.csv has 'x' for b"):
        scored()


def test_the_bulk_inferrer_scores_examples_as_the_stock_one_does(root):
    training = runpy.run_path(str(example("trainer")))
    example_gen, *_, trainer = nodes = training["training_components"]()
    given = example_gen.outputs["examples"], trainer.outputs["model"]
    inferrer = components.BulkInferrer(*given).with_id("OfExamples")
    runner.run_locally(training["pipeline_of"]([*nodes, inferrer]), Path(), Path("no log"))
    (logs,) = Path(artifacts(root, "InferenceResult")[-1].uri).glob("prediction_logs*")
    assert len(list(read_records(str(logs)))) == 21 * 21
