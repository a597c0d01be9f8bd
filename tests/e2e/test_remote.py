"""Compiled pipelines, executed task by task."""

import json
import shutil

import pytest

from tests.support.data import customers
from tests.support.orchestrator import Orchestrator, TaskFailedError
from tests.support.runs import CHECKOUT, MODELS, cli
from tfx_convoy.config.deployment import readable
from tfx_convoy.serving.registry import Registry
from tfx_convoy.storage import Store

STOCK = """
from tfx import v1 as tfx
from tfx_convoy.components import Pusher, Trainer
from tfx_convoy.pipelines import Threshold, eval_config

def create_pipeline():
    spans = tfx.proto.Input(splits=[{"name": "all", "pattern": "span-{SPAN}/*"}])
    examples = tfx.components.CsvExampleGen(VOLUME + "/data", spans)
    trainer = Trainer(
        examples=examples.outputs["examples"], module_file=VOLUME + "/model.py", label_key="old",
        train_args=tfx.proto.TrainArgs(num_steps=5), global_batch_size=8,
        custom_config={"note": "{{$}} $(HOME)"},
    )
    baseline = tfx.dsl.Resolver(
        strategy_class=tfx.dsl.experimental.LatestBlessedModelStrategy,
        model=tfx.dsl.Channel(type=tfx.types.standard_artifacts.Model),
        model_blessing=tfx.dsl.Channel(type=tfx.types.standard_artifacts.ModelBlessing),
    ).with_id("Blessed")
    threshold = Threshold(metric="BinaryAccuracy", at_least=0, max_regression=1)
    evaluator = tfx.components.Evaluator(
        examples.outputs["examples"], trainer.outputs["model"], baseline.outputs["model"],
        eval_config=eval_config("old", thresholds=[threshold], transform=False),
    )
    destination = tfx.proto.PushDestination(filesystem={"base_directory": VOLUME + "/serving"})
    pusher = Pusher(trainer.outputs["model"], evaluator.outputs["blessing"], None, destination)
    components = [examples, trainer, baseline, evaluator, pusher]
    return tfx.dsl.Pipeline("stock", "local", components=components, enable_cache=True)
"""
STOCK_MODULE = """
import keras
import tensorflow as tf

def feature_spec_fn():
    kinds = {"age": tf.float32, "old": tf.int64}
    return {name: tf.io.FixedLenFeature([1], kind) for name, kind in kinds.items()}

def model_fn(context):
    assert context.custom_config == {"note": "{{" + "$}} $" + "(HOME)"}
    age = keras.Input((1,), name="age")
    model = keras.Model(age, keras.layers.Dense(1, "sigmoid")(age))
    model.compile("adam", "binary_crossentropy")
    return model
"""


def compiled(folder, target, root, *flags):
    arguments = ["--target", target, "--image", "example.invalid/tfx", "--root", root, *flags]
    cli("compile", "project/pipeline.py", "--output", "out.yaml", *arguments, cwd=folder)
    return folder / "out.yaml"


@pytest.mark.parametrize(
    ("bucket", "target", "forks"),
    [
        pytest.param("s3", "kubeflow", True, marks=pytest.mark.soak),
        ("gs", "vertex", True),
        pytest.param("s3", "kubeflow", False, marks=pytest.mark.soak),
        pytest.param("gs", "vertex", False, marks=pytest.mark.soak),
    ],
    indirect=["bucket"],
)
def test_the_standard_pipeline_pushes_after_its_trainer_is_killed(bucket, target, forks, tmp_path):
    base = f"{bucket}/{target}-{forks}"
    for place in (str(tmp_path), base):
        Store(place).write("data/2026-01-31.csv", customers().encode())
    spans = ["--spans", "{YYYY}-{MM}-{DD}.csv"]
    cli("init", "project", "--data", "data", "--label", "churned", *spans, cwd=tmp_path)
    shutil.copy(MODELS / "faults.py", tmp_path / "project")
    module = tmp_path / "project/model.py"
    text = module.read_text().replace("    inputs, parts", "    import faults\n    inputs, parts")
    module.write_text(f'{text}DEFAULTS["rate"] = 0.01\n')  # since the run is cut to 150 steps
    Store(str(tmp_path)).write(
        "faults/plan.json", b'[{"at": "export", "do": "SIGKILL supervisor"}]'
    )
    flags = ["--param", f"data_dir={base}/data", "--env", f"FAULT_PLAN={tmp_path}/faults"]
    flags += ["--retries", "1", "--env", "AWS_ENDPOINT_URL=http://127.0.0.1:1"]  # FSSPEC_S3 wins
    (temporary := tmp_path / "tmp").mkdir()
    flags += ["--env", f"TMPDIR={temporary}", "--fail-on-refusal"]
    flags += [
        "--env",
        f"TFX_CONVOY_ALERT_COMMAND=sh -c 'cat >> {tmp_path}/told; echo >> {tmp_path}/told'",
    ]
    file = compiled(tmp_path, target, f"{base}/root".replace("s3:", "minio:"), *flags)
    shutil.rmtree(tmp_path / "project")

    backend = Orchestrator(file, target, tmp_path, forks=forks)
    backend.run(steps=150)
    assert "Resuming from step 150." in backend.logs["trainer"][-1]
    assert list(temporary.glob("tfx-convoy-*")) == []
    assert {name.split("/")[0] for name in Store(f"{base}/root").files("runs")} == {"cache"}
    (version,) = (registry := Registry(f"{base}/root/serving")).versions()
    assert registry.history.pushes[version].lineage.data.startswith(f"{base}/root/run/transform/")
    shown = backend.outputs["trainer"] | backend.outputs["evaluator"]
    assert shown["training_metrics"]["metadata"]["restarts"] == 1
    assert shown["evaluation_metrics"]["metadata"]["auc"] > 0.9
    assert shown["report"]["type"]["schemaTitle"] == "system.HTML"
    assert b"Finished at step 150" in Store(readable(shown["report"]["uri"])).read("")
    assert b"blessed" in Store(readable(shown["verdict"]["uri"])).read("")

    backend.run(steps=150)
    assert list(backend.logs) == ["check-news", "end-of-run"]
    Store(base).write("data/2026-02-01.csv", f"{customers(seed=1)}Total,,,99.5,".encode())
    with pytest.raises(TaskFailedError, match=r"2026-02-01\.csv.* a row of totals"):
        backend.run(steps=150)
    outcomes = ["pushed", "nothing new", "bad data"]
    if (target, forks) == ("kubeflow", True):
        Store(base).write("data/2026-02-01.csv", customers(seed=1).encode())
        backend.run(steps=150)
        assert (
            "served"
            in Store(readable(backend.outputs["evaluator"]["verdict"]["uri"])).read("").decode()
        )
        outcomes.append("pushed")
    else:
        assert Registry(f"{base}/root/serving").versions() == [version]
    runs = json.loads(cli("status", f"{base}/root", "--json"))["runs"]
    assert [each["outcome"] for each in runs] == outcomes
    assert (runs[0]["version"], runs[0]["spans"]) == (version, ["2026-01-31"])
    (told,) = map(json.loads, (tmp_path / "told").read_text().splitlines())
    assert (told["event"], "a row of totals" in told["text"]) == ("bad data", True)


@pytest.mark.parametrize("bucket", ["s3"], indirect=True)
@pytest.mark.soak
def test_stock_components_on_kubeflow_see_spans_new_data_and_a_baseline(bucket, tmp_path):
    def arrive(span):
        rows = [f"{age + span / 10},{int(age > 50)}" for age in range(20, 80)]
        Store(str(tmp_path)).write(
            f"data/span-{span}/rows.csv", "\n".join(["age,old", *rows]).encode()
        )

    Store(str(tmp_path)).write("project/pipeline.py", f"VOLUME = {str(tmp_path)!r}{STOCK}".encode())
    (tmp_path / "model.py").write_text(STOCK_MODULE)
    file = compiled(
        tmp_path, "kubeflow", f"{bucket}/stock", "--volume", f"shared={tmp_path}", "--retries", "0"
    )
    backend = Orchestrator(file, "kubeflow", tmp_path)
    arrive(1)
    backend.run()
    assert "baseline_model" not in backend.outputs["evaluator"]["blessing"]["metadata"]

    arrive(2)
    backend.run()
    examples = backend.outputs["csv-example-gen"]["examples"]["metadata"]
    assert json.loads(examples["tfx_properties"])["customProperties"]["span"] == {"intValue": "2"}
    assert "/blessed/" in backend.outputs["evaluator"]["blessing"]["metadata"]["baseline_model"]
    assert len(Registry(str(tmp_path / "serving")).versions()) == 2

    backend.run()
    assert not {"csv-example-gen", "trainer"} & backend.logs.keys()
    assert len(Registry(str(tmp_path / "serving")).versions()) == 2


SCORING = """
from tfx_convoy.components import BulkInferrer, CsvSpans, Trainer, Tuner
from tfx import v1 as tfx

def create_pipeline():
    rows = CsvSpans(BASE + "/data")
    training = {"examples": rows.outputs["examples"], "module_file": MODULE, "steps": 300}
    training |= {"label_key": "product", "global_batch_size": 32}
    tuner = Tuner(**training, trials=4, objective="mae", parallel=2)
    trainer = Trainer(**training, hyperparameters=tuner.outputs["best_hyperparameters"])
    scores = BulkInferrer(
        model=trainer.outputs["model"], data=BASE + "/new", keys=["id"], output_format="jsonl"
    )
    return tfx.dsl.Pipeline("scoring", "local", components=[rows, tuner, trainer, scores])
"""
FEATURES = """
def feature_spec_fn():
    import tensorflow as tf
    return {name: tf.io.FixedLenFeature([1], tf.float32) for name in ("a", "b", "product")}
"""


@pytest.mark.soak
@pytest.mark.parametrize(
    ("bucket", "target"), [("s3", "kubeflow"), ("gs", "vertex")], indirect=["bucket"]
)
def test_a_compiled_pipeline_tunes_trains_and_scores(bucket, target, tmp_path):
    base, grid = f"{bucket}/scoring", [step / 10 for step in range(-10, 11)]
    rows = [f"{a},{b},{a * b}" for a in grid for b in grid]
    Store(base).write("data/rows.csv", "\n".join(["a,b,product", *rows]).encode())
    Store(base).write("new/rows.csv", b"id,a,b\n007,0.5,0.8\n")
    module = (CHECKOUT / "components/tuner/model.py").read_text() + FEATURES
    (project := Store(str(tmp_path / "project"))).write("model.py", module.encode())
    names = f"BASE, MODULE = {base!r}, {project.url('model.py')!r}"
    project.write("pipeline.py", (names + SCORING).encode())
    file = compiled(tmp_path, target, f"{base}/root", "--retries", "0")

    (backend := Orchestrator(file, target, tmp_path)).run()
    result = Store(readable(backend.outputs["bulk-inferrer"]["inference_result"]["uri"]))
    scored = json.loads(result.read("part-00000.jsonl"))
    assert scored == {"id": "007", "outputs": [pytest.approx(0.4, abs=0.1)]}
    assert {name.split("/")[0] for name in Store(f"{base}/root").files("runs")} <= {"cache"}
