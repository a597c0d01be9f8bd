"""Compiles a TFX pipeline to the spec that Kubeflow Pipelines and Vertex AI both run.

TFX's own compiler writes for Vertex AI alone, drops settings without a word, and builds wheels into
the root. The spec is plain dicts, which tests check against kfp's protos. Building it from those
would need as many lines, and would make `compile` need kfp.
"""

import importlib.metadata
import re
import sys
from types import SimpleNamespace
from typing import Any

import yaml
from tfx import v1 as tfx
from tfx.dsl.components.base.base_node import BaseNode

from tfx_convoy import alerts
from tfx_convoy.components.logbook.component import Logbook
from tfx_convoy.config.deployment import DESCRIPTION, Deployment
from tfx_convoy.errors import InputError
from tfx_convoy.pipelines.parameters import RuntimeParameter, parameters_of
from tfx_convoy.pipelines.remote import containers, nodes
from tfx_convoy.pipelines.remote.step import FOUND, HAS_NEWS, RemoteStep
from tfx_convoy.pipelines.remote.views import VIEWS
from tfx_convoy.run.status import WARNING

Spec = dict[str, Any]

COMMAND = ["python3", "-P", "-m", "tfx_convoy.pipelines.remote.task"]
_PARAMETER_TYPES = {int: "NUMBER_INTEGER", float: "NUMBER_DOUBLE", str: "STRING", None: "STRING"}
_SCHEMAS = {"Model": "system.Model", "PushedModel": "system.Model", "Examples": "system.Dataset"}
_NEWS, _IF_NEWS, _END = "check-news", "if-news", "end-of-run"
_BARE = SimpleNamespace(id=_END, exec_properties={}, node_execution_options=None)
"""It stands for the component of a task that has none."""
_LONGEST_ON_OLD_ARGO = 50_000  # It puts two escaped copies into one variable of 131,072 bytes.
_TEXT = {"parameterType": "STRING"}


def compile_pipeline(pipeline: tfx.dsl.Pipeline, deployment: Deployment) -> str:
    return _Compiler(pipeline, deployment).text()


def _name(text: str) -> str:
    """Spell it as Kubernetes wants it: CsvSpans becomes csv-spans."""
    return re.sub("[^a-z0-9]+", "-", re.sub("(?<=[a-z0-9])(?=[A-Z])", "-", text).lower()).strip("-")


def _artifact_type(schema: str) -> Spec:
    return {"artifactType": {"schemaTitle": schema, "schemaVersion": "0.0.1"}}


def _typed(channels: Spec) -> Spec:
    return {
        k: _artifact_type(_SCHEMAS.get(c.type_name, "system.Artifact")) for k, c in channels.items()
    }


def _from_task(task: str, key: str) -> Spec:
    return {"taskOutputParameter": {"producerTask": task, "outputParameterKey": key}}


def _filled(**parts: object) -> Spec:
    return {key: value for key, value in parts.items() if value}


class _Compiler:
    def __init__(self, pipeline: tfx.dsl.Pipeline, deployment: Deployment) -> None:
        self._pipeline = pipeline
        self._deployment = deployment
        self._components: Spec = {}
        self._executors: Spec = {}
        self._kubernetes: Spec = {}
        self._logbook = next((n for n in pipeline.components if isinstance(n, Logbook)), None)
        has_alerts = {alerts.WEBHOOK, alerts.COMMAND} & {*deployment.env, *deployment.secrets}
        self._keeps_nights = bool(self._logbook or has_alerts)

    def text(self) -> str:
        pipeline, deployment = self._pipeline, self._deployment
        self._check()
        tasks: Spec = {}
        for node in pipeline.components:
            tasks |= self._tasks(nodes.runnable(node, pipeline), node)
        parameters = self._parameters()
        if self._keeps_nights:
            tasks = self._as_a_night(tasks, parameters)
        name = pipeline.pipeline_info.pipeline_name
        spec = {
            "pipelineInfo": {
                "name": _name(name),
                "description": DESCRIPTION.format(deployment.target),
            },
            "schemaVersion": "2.1.0",
            "sdkVersion": f"convoy-{importlib.metadata.version('tfx-convoy')}",
            "defaultPipelineRoot": deployment.root,
            "root": _filled(inputDefinitions=_filled(parameters=parameters), dag={"tasks": tasks}),
            "components": self._components,
            "deploymentSpec": {"executors": self._executors},
        }
        platforms = {
            "platforms": {"kubernetes": {"deploymentSpec": {"executors": self._kubernetes}}}
        }
        documents = [spec, platforms] if self._kubernetes else [spec]
        return str(yaml.dump_all(documents, Dumper=_PlainDumper, sort_keys=False))

    def _check(self) -> None:
        pipeline, ids = self._pipeline, [node.id for node in self._pipeline.components]
        if unknown := self._deployment.resources.keys() - set(ids):
            raise InputError(f"there is no component {min(unknown)}; there are: {', '.join(ids)}")
        if pipeline.platform_config or pipeline.execution_mode.name != "SYNC":
            raise InputError(
                "a whole pipeline's platform_config or ASYNC mode cannot be compiled; remove it"
            )
        has_pusher = any(isinstance(node, tfx.components.Pusher) for node in pipeline.components)
        if self._deployment.fails_on_refusal and not has_pusher:
            raise InputError("it is the Pusher that fails on a refusal, and there is none; add one")
        if not _name(pipeline.pipeline_info.pipeline_name):
            raise InputError("the pipeline's name needs a Latin letter or a digit to be compiled")

    def _parameters(self) -> Spec:
        found: Spec = {}
        for parameter in parameters_of(self._pipeline):
            spec: Spec = {"parameterType": _PARAMETER_TYPES[parameter.ptype]}
            if parameter.default is not None:
                spec |= {"defaultValue": parameter.default, "isOptional": True}
            spec |= _filled(description=parameter.description)
            if found.setdefault(parameter.name, spec) != spec:
                raise InputError(f"two runtime parameters are named {parameter.name}; rename one")
        return found

    def _noting(self, step: RemoteStep, **changes: object) -> RemoteStep:
        if not self._keeps_nights:
            return step
        name = self._pipeline.pipeline_info.pipeline_name
        return step.model_copy(
            update={"nights_root": self._deployment.own_root, "pipeline": name} | changes
        )

    def _tasks(self, node: BaseNode, original: BaseNode) -> Spec:
        name, step = _name(node.id), nodes.step_of(node, self._pipeline, self._deployment)
        step = self._noting(step, is_last=not original.downstream_nodes)
        after = sorted(_name(other.id) for other in original.upstream_nodes)
        tasks: Spec = {}
        if look := nodes.look_of(node, step):
            tasks[f"{name}-look"] = self._task(f"{name}-look", node, look, after, result=FOUND)
            after = [f"{name}-look", *after]
        task = tasks[name] = self._task(name, node, step, after)
        # Its entry may have been overwritten since, so the logbook always writes it.
        if self._pipeline.enable_cache and not isinstance(node, Logbook):
            task["cachingOptions"] = {"enableCache": True}
        if look:
            task.setdefault("inputs", {}).setdefault("parameters", {})[FOUND] = _from_task(
                after[0], FOUND
            )
            inputs = self._components[f"comp-{name}"].setdefault("inputDefinitions", {})
            inputs.setdefault("parameters", {})[FOUND] = _TEXT
        return tasks

    def _task(
        self,
        name: str,
        node: BaseNode,
        step: RemoteStep,
        after: list[str],
        result: str | None = None,
    ) -> Spec:
        """A task with a `result` gives that one parameter, and touches no artifacts."""
        if f"comp-{name}" in self._components:
            raise InputError(f"two tasks would be named {name}; give {node.id} another id")
        parameters = {
            k: v for k, v in node.exec_properties.items() if isinstance(v, RuntimeParameter)
        }
        inputs = {} if result else nodes.channels_of(node)
        outputs = (
            {}
            if result
            else _typed(node.outputs) | {v: _artifact_type(VIEWS[v].schema) for v in step.views}
        )
        kinds = {key: {"parameterType": _PARAMETER_TYPES[p.ptype]} for key, p in parameters.items()}
        self._components[f"comp-{name}"] = _filled(
            executorLabel=f"exec-{name}",
            inputDefinitions=_filled(artifacts=_typed(inputs), parameters=kinds),
            outputDefinitions=_filled(artifacts=outputs, parameters=result and {result: _TEXT}),
        )
        arguments = ["--step", step.as_argument(), "--executor-input", "{{$}}"]
        if self._deployment.target == "kubeflow" and len(arguments[1]) > _LONGEST_ON_OLD_ARGO:
            print(
                f"{WARNING}The code and settings of {node.id} take {len(arguments[1]):,} bytes. "
                f"Kubeflow up to 2.5 has room for {_LONGEST_ON_OLD_ARGO:,}; for that, install "
                "most of the code in the image.",
                file=sys.stderr,
            )
        for side, keys in (("inputs", inputs), ("outputs", outputs)):
            for key in keys:
                arguments += ["--path", key, "{{" + f"$.{side}.artifacts['{key}'].path" + "}}"]
        container = containers.container(node, self._deployment, is_light=bool(result))
        self._executors[f"exec-{name}"] = {
            "container": container | {"command": COMMAND, "args": arguments}
        }
        if settings := containers.kubernetes_settings(node, self._deployment):
            self._kubernetes[f"exec-{name}"] = settings
        artifacts = {
            key: {
                "taskOutputArtifact": {
                    "producerTask": _name(c.producer_component_id),
                    "outputArtifactKey": c.output_key,
                }
            }
            for key, c in inputs.items()
        }
        values = {key: {"componentInputParameter": p.name} for key, p in parameters.items()}
        task = _filled(
            taskInfo={"name": name},
            componentRef={"name": f"comp-{name}"},
            dependentTasks=after,
            inputs=_filled(artifacts=artifacts, parameters=values),
        )
        # Vertex AI caches a task that says nothing about it.
        return task | {"cachingOptions": {}} | containers.retry_policy(node, self._deployment)

    def _as_a_night(self, tasks: Spec, parameters: Spec) -> Spec:
        """The tasks run only if something is new, and an exit handler then ends the run's record.

        They are a group, since Kubeflow fails a task whose inputs come from a skipped one.
        """
        bare = self._noting(
            RemoteStep(component=_NEWS, action="check news", class_path="", properties={})
        )
        step = (
            nodes.step_of(self._logbook, self._pipeline, self._deployment)
            if self._logbook
            else bare
        )
        check = self._task(
            _NEWS, self._logbook or _BARE, self._noting(step, action="check news"), [], HAS_NEWS
        )
        end = self._task(
            _END, _BARE, self._noting(bare, action="end the night"), [_IF_NEWS], "outcome"
        )
        end["triggerPolicy"] = {"strategy": "ALL_UPSTREAM_TASKS_COMPLETED"}
        kinds = {
            name: {"parameterType": spec["parameterType"]} for name, spec in parameters.items()
        }
        self._components[f"comp-{_IF_NEWS}"] = {
            "inputDefinitions": {"parameters": kinds | {HAS_NEWS: _TEXT}},
            "dag": {"tasks": tasks},
        }
        values = {name: {"componentInputParameter": name} for name in parameters}
        group = {
            "taskInfo": {"name": _IF_NEWS},
            "componentRef": {"name": f"comp-{_IF_NEWS}"},
            "dependentTasks": [_NEWS],
            "inputs": {"parameters": values | {HAS_NEWS: _from_task(_NEWS, HAS_NEWS)}},
            "triggerPolicy": {"condition": f"inputs.parameter_values['{HAS_NEWS}'] == 'yes'"},
        }
        return {_NEWS: check, _IF_NEWS: group, _END: end}


class _PlainDumper(yaml.SafeDumper):  # type: ignore[misc]
    def ignore_aliases(self, data: object) -> bool:
        return True
