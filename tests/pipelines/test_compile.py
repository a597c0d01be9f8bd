import contextlib
import json

import kfp
import pytest
import yaml
from kfp.pipeline_spec import pipeline_spec_pb2
from tfx import v1 as tfx
from tfx.dsl.experimental.node_execution_options.utils import NodeExecutionOptions

from tests.support.pipelines import DATA, channel, compiled_example, deployment
from tfx_convoy.components import Pusher
from tfx_convoy.errors import InputError, NotBlessedError
from tfx_convoy.pipelines.parameters import RuntimeParameter
from tfx_convoy.pipelines.remote.compiler import compile_pipeline
from tfx_convoy.pipelines.remote.step import RemoteStep
from tfx_convoy.pipelines.remote.task import TaskRunner


def around_example_gen(make, target="kubeflow", **options):
    source = tfx.components.CsvExampleGen("gs://bucket/data")
    nodes = [source, *(make(source) or [])]
    return compile_pipeline(
        tfx.dsl.Pipeline("p", "root", components=nodes, **options), deployment(target)
    )


@pytest.mark.parametrize("target", ["kubeflow", "vertex"])
@pytest.mark.parametrize("name", ["taxi", "retraining"])
def test_the_examples_load_in_the_kfp_sdk_with_their_parameters(name, target):
    loaded = kfp.components.load_component_from_text(compiled_example(name, target))
    defaults = {key: spec.default for key, spec in loaded.component_spec.inputs.items()}
    assert defaults == DATA | (
        {"steps": 600, "workers": 2} if name == "taxi" else {"steps": 60, "workers": 1}
    )


def test_the_digits_example_compiles_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # where it writes its images
    loaded = kfp.components.load_component_from_text(compiled_example("digits", "vertex"))
    assert set(loaded.component_spec.inputs) == {"data_dir", "workers"}


def test_retries_resources_caching_and_kubernetes_settings_reach_the_spec():
    resources = {"Trainer": {"cpus": 8, "memory_gb": 1.5, "gpus": 2, "time_limit_minutes": 3}}
    settings = {"secrets": {"KEY": {"secret": "s", "key": "k"}}, "volume_claims": {"c": "/mnt"}}
    spec, platform = yaml.safe_load_all(
        compiled_example("taxi", "kubeflow", retries=4, resources=resources, **settings)
    )
    tasks = spec["root"]["dag"]["tasks"]
    assert {task["retryPolicy"]["maxRetryCount"] for task in tasks.values()} == {4}
    assert {n for n, task in tasks.items() if not task["cachingOptions"]} == {
        "csv-spans-look",
        "baseline-look",
        "serving-check-look",
    }
    amounts = spec["deploymentSpec"]["executors"]["exec-trainer"]["container"]["resources"]
    assert (amounts["resourceCpuRequest"], amounts["resourceMemoryLimit"]) == ("8", "1.5G")
    assert amounts["accelerator"]["resourceCount"] == "2"
    executors = spec["deploymentSpec"]["executors"].items()
    assert [name for name, each in executors if "ASKED_FOR_GPUS" in str(each)] == ["exec-trainer"]
    assert platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"]["exec-trainer"] == {
        "activeDeadlineSeconds": 180,
        "secretAsEnv": [{"secretName": "s", "keyToEnv": [{"secretKey": "k", "envVar": "KEY"}]}],
        "pvcMount": [{"constant": "c", "mountPath": "/mnt"}],
    }


def test_a_stock_components_own_settings_reach_the_spec():
    def configure(source):
        container = pipeline_spec_pb2.PipelineDeploymentConfig.PipelineContainerSpec
        source.with_platform_config(container.ResourceSpec(resource_cpu_limit="3"))
        source.with_node_execution_options(NodeExecutionOptions(max_execution_retries=7))

    spec = yaml.safe_load(
        around_example_gen(configure, "vertex", beam_pipeline_args=["--runner=DataflowRunner"])
    )
    task = spec["root"]["dag"]["tasks"]["csv-example-gen"]
    assert (task["retryPolicy"]["maxRetryCount"], task["cachingOptions"]) == (7, {})
    container = spec["deploymentSpec"]["executors"]["exec-csv-example-gen"]["container"]
    assert container["resources"] == {"resourceCpuLimit": "3"}
    step = json.loads(container["args"][1])
    assert (step["beam_args"], step["uses_urls"]) == (["--runner=DataflowRunner"], True)


def conditional(source):
    with tfx.dsl.Cond(source.outputs["examples"].future()[0].uri != ""):
        return [tfx.components.StatisticsGen(source.outputs["examples"])]


def with_options(**options):
    return lambda source: (
        source.with_node_execution_options(NodeExecutionOptions(**options)) and None
    )


def stock_trainer(source):
    config = {"rate": RuntimeParameter("rate", float, 0.1)}
    return [
        tfx.components.Trainer(
            examples=source.outputs["examples"], run_fn="a.b", custom_config=config
        )
    ]


def unpushed_baseline(_):
    strategy = tfx.dsl.experimental.LatestBlessedModelStrategy
    return [
        tfx.dsl.Resolver(strategy, model=channel("Model"), model_blessing=channel("ModelBlessing"))
    ]


def local_function(source):
    namespace = {"__name__": "__main__", "tfx": tfx}
    exec("@tfx.dsl.components.component\ndef Note(): pass", namespace)
    return [namespace["Note"]()]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: deployment(root="/mnt/root"), "give a root on gs:// or s3:// or minio://"),
        (lambda: deployment("vertex", root="s3://b/r"), "give a root on gs://,"),
        (lambda: deployment(root="minio://b/r"), "--env AWS_ENDPOINT_URL"),
        (
            lambda: deployment("vertex", volume_claims={"a": "/a"}),
            "neither Kubernetes Secrets nor volumes",
        ),
        (lambda: deployment(env={"HF_TOKEN": "x"}), "give it as --secret"),
        (
            lambda: compiled_example("taxi", "vertex", {}),
            "only this machine has; .* --param data_dir=URL",
        ),
        (
            lambda: compiled_example("taxi", "vertex", {"epochs": "1"}),
            "no parameter epochs; it has: data_dir, steps",
        ),
        (lambda: compiled_example("taxi", "vertex", {"steps": "1k"}), "give a whole number"),
        (
            lambda: compiled_example("taxi", "vertex", resources={"trainer": {}}),
            "no component trainer; there are",
        ),
        (
            lambda: compiled_example("taxi", "vertex", resources={"Trainer": {"spot": True}}),
            "the Trainer's launcher",
        ),
        (
            lambda: around_example_gen(with_options(execution_timeout_sec=5), "vertex"),
            "a time limit",
        ),
        (
            lambda: around_example_gen(with_options(success_optional=True)),
            "option success_optional",
        ),
        (lambda: around_example_gen(conditional), "the Cond or ForEach around it"),
        (lambda: around_example_gen(stock_trainer), "a runtime parameter inside custom_config"),
        (lambda: around_example_gen(unpushed_baseline), "give the pipeline one Pusher"),
        (lambda: around_example_gen(local_function), "which a task could not import"),
        (
            lambda: around_example_gen(
                lambda _: [tfx.dsl.Importer("gs://b/s", channel("Schema").type)]
            ),
            "ImportSchemaGen",
        ),
        (
            lambda: around_example_gen(
                lambda _: None, beam_pipeline_args=["--runner", "FlinkRunner"]
            ),
            "let Beam run in the task",
        ),
    ],
)
def test_what_a_target_cannot_express_is_refused(build, message):
    with pytest.raises(InputError, match=message):
        build()


def test_argo_gets_no_deadline_for_a_long_trainer():
    """It counts backoffMaxDuration from the start of the first try."""
    spec = next(yaml.safe_load_all(compiled_example("taxi", "kubeflow")))
    longest = spec["root"]["dag"]["tasks"]["trainer"]["retryPolicy"]["backoffMaxDuration"]
    assert int(longest.removesuffix("s")) >= 90 * 24 * 3600


def test_code_that_is_too_long_for_an_old_kubeflow_is_pointed_out(capsys):
    note = {"note": "x" * 60_000}
    source = tfx.components.CsvExampleGen("gs://bucket/data")
    examples = source.outputs["examples"]
    trainer = tfx.components.Trainer(examples=examples, run_fn="a.b", custom_config=note)
    compile_pipeline(tfx.dsl.Pipeline("long", "root", components=[source, trainer]), deployment())
    assert "Kubeflow up to 2.5 has room for 50,000" in capsys.readouterr().err


def step_named(name, text):
    executors = next(yaml.safe_load_all(text))["deploymentSpec"]["executors"]
    return RemoteStep.from_bytes(executors[f"exec-{name}"]["container"]["args"][1].encode(), name)


def with_a_pusher(make, target="vertex", **changes):
    source = tfx.components.CsvExampleGen("gs://bucket/data")
    trainer = tfx.components.Trainer(
        examples=source.outputs["examples"], module_file="gs://bucket/model.py"
    )
    evaluator = tfx.components.Evaluator(source.outputs["examples"], trainer.outputs["model"])
    pusher = make(model=trainer.outputs["model"], model_blessing=evaluator.outputs["blessing"])
    pipeline = tfx.dsl.Pipeline("p", "root", components=[source, trainer, evaluator, pusher])
    return step_named("pusher", compile_pipeline(pipeline, deployment(target, **changes)))


@pytest.mark.parametrize("extension", ["google_cloud_ai_platform", "google_cloud_big_query"])
def test_tfxs_pushers_for_google_cloud_get_urls(extension):
    def make(**inputs):
        return getattr(tfx.extensions, extension).Pusher(**inputs, custom_config={})

    assert with_a_pusher(make).uses_urls
    with pytest.raises(InputError, match="reads models only from gs://"):
        with_a_pusher(make, "kubeflow", root="s3://bucket/r")


@pytest.mark.parametrize("fails", [False, True])
def test_a_refused_model_can_fail_the_run(tmp_path, fails):
    def make(**inputs):
        place = tfx.proto.PushDestination(filesystem={"base_directory": "gs://bucket/models"})
        return Pusher(**inputs, push_destination=place)

    def side(*keys):
        refused = {"tfx_properties": '{"customProperties": {"blessed": {"intValue": 0}}}'}
        return {"artifacts": {k: {"artifacts": [{"uri": k, "metadata": refused}]} for k in keys}}

    given = {"inputs": side("model", "model_blessing"), "outputs": side("pushed_model")}
    paths = {key: str(tmp_path / key) for key in ("model", "model_blessing", "pushed_model")}
    with pytest.raises(NotBlessedError) if fails else contextlib.nullcontext():
        TaskRunner(with_a_pusher(make, fails_on_refusal=fails), given, paths).run()


def test_an_alert_gives_any_pipeline_an_exit_handler_as_the_kfp_sdk_writes_one():
    @kfp.dsl.container_component
    def nothing():
        return kfp.dsl.ContainerSpec(image="i")

    @kfp.dsl.pipeline
    def theirs():
        with kfp.dsl.ExitHandler(nothing()):
            nothing()

    expected = theirs.pipeline_spec.root.dag.tasks["nothing"]
    text = compiled_example("taxi", "vertex", env={"TFX_CONVOY_ALERT_COMMAND": "true"})
    ours = kfp.components.load_component_from_text(text).pipeline_spec.root.dag.tasks["end-of-run"]
    assert (ours.trigger_policy, len(ours.dependent_tasks)) == (expected.trigger_policy, 1)
