"""The components' examples share their training, which TFX's cache runs once."""

import json
import runpy
from pathlib import Path

import pytest
from tfx import v1 as tfx

from tests.support.pipelines import artifacts
from tests.support.runs import CHECKOUT, cli
from tests.support.serving import push, save_model
from tfx_convoy import components
from tfx_convoy.components import Demands, Pusher, ServingCheck
from tfx_convoy.errors import NotBlessedError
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


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("baseline", "Warm start: loaded 4 of 4 weights"),
        ("csv_spans", "Spans 2026-03-02, 2026-03-03: 48 rows"),
        ("evaluator", "The model is blessed."),
        ("schema_check", "SchemaCheck"),
    ],
)
def test_an_example_prints_what_its_page_says(root, capsys, name, printed):
    run_here("pusher")
    run_here(name)
    assert printed in capsys.readouterr().out
    assert printed in example(name).with_name("README.md").read_text()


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
