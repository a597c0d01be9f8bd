"""Turns one TFX component into a step, or says why no task could do what it does."""

import json
import sys

from tfx import types
from tfx import v1 as tfx
from tfx.components.pusher import executor as pusher
from tfx.dsl.components.base import base_component, base_driver, executor_spec
from tfx.dsl.components.base.base_node import BaseNode
from tfx.dsl.placeholder import placeholder
from tfx.orchestration.portable import base_driver as portable
from tfx.types import BaseChannel, value_artifact

from tfx_convoy import storage
from tfx_convoy.components import Baseline, RunStorage, Trainer, Tuner
from tfx_convoy.components.shared import OPTIONS_KEY, LookingDriver, Properties, options_in
from tfx_convoy.components.trainer.options import TrainerOptions
from tfx_convoy.config.deployment import Deployment, beam_runner
from tfx_convoy.config.module_sources import read_module_file
from tfx_convoy.errors import InputError
from tfx_convoy.pipelines.parameters import RuntimeParameter, with_defaults
from tfx_convoy.pipelines.remote.step import RemoteStep, packed
from tfx_convoy.pipelines.remote.views import views_of

_LOCAL_RUNNERS = ("fnapirunner", "directrunner", "bundlebaseddirectrunner", "prismrunner")
_PLACES = (
    "input_base",
    "data",
    "schema_file",
    "serving_dir",
    "base_directory",
    "pipeline_root",
    "requests",
    "labels",
)
_ALTERNATIVES = {
    tfx.components.InfraValidator: "use ServingCheck",
    tfx.dsl.Importer: "use ImportSchemaGen for a schema, or Baseline for a model",
    tfx.dsl.Resolver: "only a resolver of the latest blessed model has a stand-in",
}


def refuse(node: BaseNode, what: str, remedy: str) -> InputError:
    return InputError(f"{node.id} cannot be compiled, because of {what}; {remedy}")


def runnable(node: BaseNode, pipeline: tfx.dsl.Pipeline) -> BaseNode:
    """Return the node, or a component that does its work without ML Metadata."""
    if isinstance(node, tfx.dsl.Resolver) and _finds_last_blessed(node):
        found = (_constants(n).get("push_destination") for n in pipeline.components)
        folders = [place for text in found if text for _, place in _places(json.loads(text))]
        if len(folders) != 1:
            remedy = "give the pipeline one Pusher with a fixed filesystem destination"
            raise refuse(node, "a baseline that is then looked for among the pushed models", remedy)
        return Baseline(folders[0]).with_id(node.id)
    for kind, remedy in _ALTERNATIVES.items():
        if isinstance(node, kind):
            raise refuse(node, f"its kind, {kind.__name__}", remedy)
    is_component = isinstance(node, base_component.BaseComponent)
    if not (is_component and isinstance(node.executor_spec, executor_spec.ExecutorClassSpec)):
        raise refuse(
            node, f"its kind, {type(node).__name__}", "use components with Python executors"
        )
    if pipeline.dsl_context_registry.get_contexts(node):
        raise refuse(node, "the Cond or ForEach around it", "move that logic into the component")
    return node


def _finds_last_blessed(resolver: BaseNode) -> bool:
    strategy = tfx.dsl.experimental.LatestBlessedModelStrategy
    return getattr(resolver, "_strategy_class", None) is strategy


def _constants(node: BaseNode) -> Properties:
    return {k: v for k, v in node.exec_properties.items() if not isinstance(v, RuntimeParameter)}


def _places(value: object, name: str = "") -> list[tuple[str, str]]:
    if isinstance(value, dict):
        return [place for key, item in value.items() for place in _places(item, key)]
    return [(name, value)] if name in _PLACES and isinstance(value, str) and value else []


def _class_path(node: BaseNode, kind: type) -> str:
    module = sys.modules.get(kind.__module__)
    if kind.__module__ == "__main__" or getattr(module, kind.__qualname__, None) is not kind:
        remedy = "define it in a package that the image has installed"
        raise refuse(node, f"the class {kind.__name__}, which a task could not import", remedy)
    return f"{kind.__module__}.{kind.__qualname__}"


def channels_of(node: BaseNode) -> dict[str, BaseChannel]:
    inputs = {key: channel for key, channel in node.inputs.items() if channel is not None}
    for key, channel in inputs.items():
        if not isinstance(channel, types.OutputChannel):
            raise refuse(node, f"its input {key}", "pass one output of another component")
    if both := inputs.keys() & node.outputs.keys():
        raise refuse(node, f"an input and an output that are both named {min(both)}", "rename one")
    return inputs


def step_of(node: BaseNode, pipeline: tfx.dsl.Pipeline, deployment: Deployment) -> RemoteStep:
    executor = node.executor_spec.executor_class
    channels = channels_of(node) | dict(node.outputs)
    for key, channel in channels.items():
        if issubclass(channel.type, value_artifact.ValueArtifact):
            raise refuse(node, f"the value artifact {key}", "write the value to a file")
    properties = _properties(node, deployment)
    module = None
    if (file := properties.get("module_file")) and storage.is_local(file):
        module = packed(read_module_file(properties.pop("module_file")))
    beam_args = _beam_args(node, pipeline)
    runner = beam_runner(beam_args) or _LOCAL_RUNNERS[0]
    if runner not in _LOCAL_RUNNERS and deployment.target == "kubeflow":
        remedy = "on Kubeflow let Beam run in the task, with --direct_num_workers for speed"
        raise refuse(node, f"the Beam runner {runner}, which would not see its artifacts", remedy)
    # TFX's pushers for Google Cloud hand their artifacts' paths on to a service.
    hands_urls_on = issubclass(executor, pusher.Executor) and any(
        each.__module__.startswith("tfx.extensions.google_cloud") for each in executor.__mro__
    )
    if hands_urls_on and not deployment.root.startswith("gs://"):
        raise refuse(node, "a service that reads models only from gs://", "give such a --root")
    parameters = {k: v for k, v in node.exec_properties.items() if isinstance(v, RuntimeParameter)}
    return RemoteStep(
        component=node.id,
        action="work",
        class_path=_class_path(node, executor),
        properties=properties,
        integers=[key for key, parameter in parameters.items() if parameter.ptype is int],
        types={key: _class_path(node, channel.type) for key, channel in channels.items()},
        views=views_of(executor),
        beam_args=beam_args,
        uses_urls=hands_urls_on or runner not in _LOCAL_RUNNERS,
        module=module,
        fails_on_refusal=deployment.fails_on_refusal and issubclass(executor, pusher.Executor),
    )


def look_of(node: BaseNode, step: RemoteStep) -> RemoteStep | None:
    """A driver runs before the cache is asked. Kubeflow has no such hook, so it gets a task."""
    if node.driver_class is base_driver.BaseDriver:
        return None
    needs_inputs = channels_of(node) and not issubclass(node.driver_class, LookingDriver)
    if not issubclass(node.driver_class, portable.BaseDriver) or needs_inputs:
        raise refuse(node, "a driver that needs ML Metadata", "move its work into the executor")
    driver = _class_path(node, node.driver_class)
    return step.model_copy(update={"action": "look", "class_path": driver, "module": None})


def _properties(node: BaseNode, deployment: Deployment) -> Properties:
    properties = {key: value for key, value in _constants(node).items() if value is not None}
    for key, value in properties.items():
        if isinstance(value, placeholder.Placeholder) or not isinstance(
            value, str | int | float | list
        ):
            raise refuse(
                node, f"{key}, which is no plain value", "give a constant or a RuntimeParameter"
            )
        if isinstance(value, str) and '"__class__": "RuntimeParameter"' in value:
            raise refuse(
                node, f"a runtime parameter inside {key}", f"make all of {key} one parameter"
            )
    described = with_defaults(node.exec_properties)
    described |= {
        k: json.loads(properties[k]) for k in ("push_destination", OPTIONS_KEY) if k in properties
    }
    places = _places(described)
    if isinstance(node, Trainer | Tuner):
        options = options_in(properties, TrainerOptions)
        root = options.run_storage.root or f"{deployment.own_root}/runs"
        lasting = RunStorage(root=root, after_success=options.run_storage.after_success)
        properties[OPTIONS_KEY] = options.model_copy(
            update={"run_storage": lasting}
        ).model_dump_json()
        places.append(("RunStorage.root", root))
        places.append(("Packing.cache_dir", options.packing.cache_dir or root))
    for name, place in places:
        if not deployment.reaches(place):
            parameter = node.exec_properties.get(name)
            how = (
                f", as in --param {parameter.name}=URL"
                if isinstance(parameter, RuntimeParameter)
                else ""
            )
            raise refuse(node, f"{name} {place}, which only this machine has", f"give a URL{how}")
    return properties


def _beam_args(node: BaseNode, pipeline: tfx.dsl.Pipeline) -> list[str]:
    if not isinstance(node.executor_spec, executor_spec.BeamExecutorSpec):
        return []
    # Building the pipeline has put its own arguments before the component's.
    arguments = list(node.executor_spec.beam_pipeline_args or pipeline.beam_pipeline_args)
    if not all(isinstance(argument, str) for argument in arguments):
        raise refuse(node, "a placeholder among its Beam arguments", "give plain text")
    return arguments
