"""Executes a compiled pipeline as Kubeflow's or Vertex AI's backend would, one task at a time.

Kubeflow's side follows backend/src/v2 of kubeflow/pipelines 2.17. Each try gets an empty folder for
its Pod, and artifacts travel through the object store.
"""

import graphlib
import itertools
import json
import os
import re
import sys
from pathlib import Path

import yaml
from google.protobuf import json_format
from kfp.pipeline_spec import pipeline_spec_pb2

from tests.support.clusters.containers import command_and_environment
from tests.support.runs import call
from tfx_convoy.config.deployment import readable
from tfx_convoy.storage import Store

LOGS = {"artifactType": {"schemaTitle": "system.Artifact"}}


class TaskFailedError(Exception):
    pass


class Orchestrator:
    def __init__(self, file, target, folder, *, forks=True):
        self.spec = next(yaml.safe_load_all(file.read_text()))
        self._is_kubeflow = target == "kubeflow"
        self._folder = folder
        self._forks = forks
        self._cache = {}
        self._numbers = itertools.count(1)

    def run(self, **parameters):
        """Afterwards `outputs` has each task's, and `logs` those of each of its tries."""
        self.outputs, self.logs = {}, {}
        root = self.spec["root"]
        known = root.get("inputDefinitions", {}).get("parameters", {})
        self._dag(root, {name: form["defaultValue"] for name, form in known.items()} | parameters)

    def _dag(self, component, given):
        tasks = component["dag"]["tasks"]
        order = graphlib.TopologicalSorter(
            {n: t.get("dependentTasks", []) for n, t in tasks.items()}
        )
        failure = None
        for name in order.static_order():
            strategy = tasks[name].get("triggerPolicy", {}).get("strategy")
            if not failure or strategy == "ALL_UPSTREAM_TASKS_COMPLETED":
                try:
                    self._start(name, tasks[name], given)
                except TaskFailedError as error:
                    failure = failure or error
        if failure:
            raise failure

    def _start(self, name, task, given):
        inner, inputs = (
            self.spec["components"][task["componentRef"]["name"]],
            task.get("inputs", {}),
        )
        values = {
            key: self._value(source, given) for key, source in inputs.get("parameters", {}).items()
        }
        assert values.keys() == inner.get("inputDefinitions", {}).get("parameters", {}).keys()
        if condition := task.get("triggerPolicy", {}).get("condition"):
            key, wanted = re.fullmatch(
                r"inputs.parameter_values\['(.+)'\] == '(.+)'", condition
            ).groups()
            if values[key] != wanted:
                return
        if "dag" in inner:
            self._dag(inner, values)
        else:
            artifacts = {
                key: self._artifact(**source["taskOutputArtifact"])
                for key, source in inputs.get("artifacts", {}).items()
            }
            self._task(name, task, inner, values, artifacts)

    def _value(self, source, given):
        if "componentInputParameter" in source:
            value = given[source["componentInputParameter"]]
            return float(value) if isinstance(value, int) else value
        made = source["taskOutputParameter"]
        return self.outputs[made["producerTask"]][made["outputParameterKey"]]

    def _artifact(self, producerTask, outputArtifactKey):  # noqa: N803
        artifact = self.outputs[producerTask][outputArtifactKey]
        return {
            key: value
            for key, value in artifact.items()
            if not (key == "type" and self._is_kubeflow)
        }

    def _task(self, name, task, component, values, artifacts):
        container = self.spec["deploymentSpec"]["executors"][component["executorLabel"]][
            "container"
        ]
        key = json.dumps([container, values, {k: a["name"] for k, a in artifacts.items()}])
        if task["cachingOptions"].get("enableCache") and key in self._cache:
            self.outputs[name] = self._cache[key]
            return
        declared = component.get("outputDefinitions", {})
        kinds = declared.get("artifacts", {}) | (
            {"executor-logs": LOGS} if self._is_kubeflow else {}
        )
        home = f"{self.spec['defaultPipelineRoot']}/run/{name}/{next(self._numbers)}"
        outputs = {
            key: {"name": key, "uri": f"{home}/{key}", "type": kind["artifactType"]}
            for key, kind in kinds.items()
        }
        # Kubeflow has Argo retry only a Pod that was lost, and not one that has failed.
        retries = 0 if self._is_kubeflow else task.get("retryPolicy", {}).get("maxRetryCount", 0)
        for _ in range(1 + retries):
            if (result := self._try(name, container, values, artifacts, outputs)) is not None:
                break
        else:
            raise TaskFailedError(self.logs[name][-1])
        for output, artifact in outputs.items():
            (returned,) = result.get("artifacts", {}).get(output, {"artifacts": [{}]})["artifacts"]
            assert returned.get("uri", artifact["uri"]) == artifact["uri"]
            artifact |= {"name": str(next(self._numbers)), "metadata": returned.get("metadata", {})}
        found = {each: result["parameterValues"][each] for each in declared.get("parameters", {})}
        self.outputs[name] = self._cache[key] = outputs | found

    def _try(self, name, container, values, artifacts, outputs):
        pod = self._folder / f"pod-{next(self._numbers)}"
        pod.mkdir()

        def path_of(artifact):
            return pod / artifact["uri"].replace("://", "/")

        for artifact in artifacts.values():
            _copy(Store(readable(artifact["uri"])), Store(str(path_of(artifact))))
        for artifact in outputs.values():
            path_of(artifact).parent.mkdir(parents=True, exist_ok=True)
        sides = {"inputs": artifacts, "outputs": outputs}
        given = {
            side: {"artifacts": {k: {"artifacts": [a]} for k, a in some.items()}}
            for side, some in sides.items()
        }
        given["inputs"]["parameterValues"] = values
        given["outputs"]["outputFile"] = str(result := pod / "output_metadata.json")
        message = json_format.ParseDict(given, pipeline_spec_pb2.ExecutorInput())

        def filled(match):
            if match[1] == "$":
                return json_format.MessageToJson(message)
            side, key = re.fullmatch(r"\$\.(\w+)\.artifacts\['(.+)'\]\.path", match[1]).groups()
            return str(path_of(sides[side][key]))

        entries = [(entry["name"], entry["value"]) for entry in container.get("env", [])]
        entries += [("KFP_RETRY_INDEX", "0")] * self._is_kubeflow
        words, environment = command_and_environment(
            container["command"] + container["args"], entries
        )
        status, log = self._execute(
            [re.sub(r"\{\{(.+?)\}\}", filled, word) for word in words], pod, environment
        )
        self.logs.setdefault(name, []).append(log)
        if status:
            return None
        for artifact in outputs.values():
            path, (parent, _, base) = path_of(artifact), readable(artifact["uri"]).rpartition("/")
            if path.is_file():
                Store(parent).write(base, path.read_bytes())
            _copy(Store(str(path)), Store(f"{parent}/{base}"))
        return json_format.MessageToDict(
            json_format.Parse(result.read_text(), pipeline_spec_pb2.ExecutorOutput())
        )

    def _execute(self, command, pod, environment):
        environment = os.environ | environment | {"HOME": str(pod)}
        assert command[:3] == ["python3", "-P", "-m"]
        environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
        python = sys.executable if self._forks else command[0]
        return call([python, *command[1:]], cwd=pod, env=environment)


def _copy(source, target):
    for name in source.files(""):
        target.copy_from(source, name, name)
