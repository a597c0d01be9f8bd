"""Keeps the versions loaded that a model config asks for, by TF Serving's rules."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

import grpc
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef
from tensorflow_serving.apis import get_model_metadata_pb2, get_model_status_pb2, model_pb2
from tensorflow_serving.config.model_server_config_pb2 import ModelConfig, ModelServerConfig

from tfx_convoy import storage
from tfx_convoy.errors import ConvoyError
from tfx_convoy.run.training_record import DEFAULT_SIGNATURE
from tfx_convoy.serving import graph, requests
from tfx_convoy.serving.requests import Arrays
from tfx_convoy.serving.session import SessionModel
from tfx_convoy.storage import Store

_POLL_SECONDS = 1.0


class RequestError(Exception):
    def __init__(
        self, message: str, code: grpc.StatusCode = grpc.StatusCode.INVALID_ARGUMENT
    ) -> None:
        super().__init__(message)
        self.code = code


@dataclass
class _Version:
    state: str = "LOADING"
    error: str = ""
    model: SessionModel | None = None
    wanted: bool = True
    is_leaving: bool = False
    """It has lost its place in the config, and is AVAILABLE until the next poll."""


@dataclass(frozen=True)
class Servable:
    spec: model_pb2.ModelSpec
    model: SessionModel

    def signature(self, name: str) -> SignatureDef:
        try:
            return self.model.signature(name or DEFAULT_SIGNATURE)
        except ConvoyError as error:
            raise RequestError(str(error), grpc.StatusCode.FAILED_PRECONDITION) from None

    def run(self, inputs: Arrays, signature: str) -> Arrays:
        try:
            return self.model.run(inputs, signature or DEFAULT_SIGNATURE)
        except Exception as error:  # It has loaded and warmed up, so the request is to blame.
            raise RequestError(requests.cause_of(error)) from None

    def signatures(self) -> get_model_metadata_pb2.SignatureDefMap:
        found = self.model.meta_graph.signature_def
        return get_model_metadata_pb2.SignatureDefMap(signature_def=found)


class Models:
    def __init__(
        self, read_config: Callable[[], ModelServerConfig], say: Callable[[str], None]
    ) -> None:
        self._read_config = read_config
        self._say = say
        self._entries: dict[str, ModelConfig] = {}
        # Replaced whole, and never changed in place, so that requests need no lock.
        self._versions: dict[tuple[str, int], _Version] = {}
        self._problem = ""

    def keep_polling(self, stop: threading.Event) -> None:
        while not stop.wait(_POLL_SECONDS):
            self.poll()

    def poll(self) -> None:
        problem = ""
        for step in (self._unload, self._take_config, self._follow_config):
            try:
                step()
            except ConvoyError as error:
                problem = str(error)
        if problem and problem != self._problem:
            self._say(problem)
        self._problem = problem

    def find(self, spec: model_pb2.ModelSpec) -> Servable:
        name, number = spec.name, spec.version.value if spec.HasField("version") else None
        if not name:
            raise RequestError("the request names no model")
        if spec.version_label:
            labels = self._entries[name].version_labels if name in self._entries else {}
            if spec.version_label not in labels:
                raise RequestError(f"the model {name} has no label {spec.version_label}")
            number = labels[spec.version_label]
        loaded = {key: model for key, each in self._versions.items() if (model := each.model)}
        fitting = [key for key in loaded if key[0] == name and number in (None, key[1])]
        if not fitting:
            wanted = name if number is None else f"{name}/{number}"
            there = ", ".join(f"{n}/{v}" for n, v in loaded) or "nothing"
            raise RequestError(f"{wanted} is not loaded; {there} is", grpc.StatusCode.NOT_FOUND)
        found = model_pb2.ModelSpec(name=name, version={"value": max(fitting)[1]})
        return Servable(found, loaded[max(fitting)])

    def status(self, spec: model_pb2.ModelSpec) -> get_model_status_pb2.GetModelStatusResponse:
        """Like TF Serving, it goes by the version and not by a label."""
        response = get_model_status_pb2.GetModelStatusResponse()
        for (name, number), each in sorted(self._versions.items(), reverse=True):
            if name == spec.name and (not spec.HasField("version") or number == spec.version.value):
                status = {
                    "error_code": "UNKNOWN" if each.error else "OK",
                    "error_message": each.error,
                }
                response.model_version_status.add(version=number, state=each.state, status=status)
        if not response.model_version_status:
            raise RequestError(
                f"no such version of {spec.name} is known", grpc.StatusCode.NOT_FOUND
            )
        return response

    def failures(self) -> list[str]:
        return [
            f"{name}/{n}: {each.error}" for (name, n), each in self._versions.items() if each.error
        ]

    def _unload(self) -> None:
        """The lowest goes first, so that a canary never outlives the stand-in above it."""
        for (name, number), version in sorted(self._versions.items()):
            if version.is_leaving:
                version.state, version.model = "END", None
                version.wanted = version.is_leaving = False
                self._say(f"{name}/{number}: unloaded")

    def _take_config(self) -> None:
        entries = {entry.name: entry for entry in self._read_config().model_config_list.config}
        for name, entry in entries.items():
            old = self._entries[name].version_labels if name in self._entries else {}
            for label, number in entry.version_labels.items():
                moved = label in old and old[label] != number
                if moved and not self._versions.get((name, number), _Version()).model:
                    raise ConvoyError(
                        f"The config is refused for now: it moves {label} to version {number} of "
                        f"{name}, which is not loaded."
                    )
        self._entries = entries

    def _follow_config(self) -> None:
        wanted = {
            (name, number): f"{entry.base_path}/{folder}"
            for name, entry in self._entries.items()
            for number, folder in _wanted_versions(entry).items()
        }
        for key, folder in sorted(wanted.items(), reverse=True):
            if key not in self._versions or not self._versions[key].wanted:
                self._versions = self._versions | {key: (version := _Version())}
                self._load(version, folder)
                self._say(f"{key[0]}/{key[1]}: {version.error or version.state}")
        loaded = {name for name, number in wanted if self._versions[name, number].model}
        for (name, number), version in self._versions.items():
            # A version that failed to load does not push out the last one that works.
            replaced = name in loaded or all(other != name for other, _ in wanted)
            if version.wanted and (name, number) not in wanted and (replaced or not version.model):
                version.is_leaving = True

    def _load(self, version: _Version, folder: str) -> None:
        try:
            with storage.local_copy(folder) as copy:
                model = SessionModel(copy)
                names = list(model.meta_graph.signature_def)
                for problem in graph.unservable_parts(model.meta_graph, names, allow_xla=False):
                    raise ConvoyError(problem)
                model.warm_up(Store(copy))
        except Exception as error:
            version.state, version.error = "END", requests.cause_of(error)
        else:
            version.model, version.state = model, "AVAILABLE"


def _wanted_versions(entry: ModelConfig) -> dict[int, str]:
    """Any folder with a number for a name counts, whole or not."""
    folders = {int(name): name for name in Store(entry.base_path).children("") if name.isdecimal()}
    policy, numbers = entry.model_version_policy, sorted(folders)
    if policy.HasField("specific"):
        numbers = [number for number in numbers if number in policy.specific.versions]
    elif not policy.HasField("all"):
        numbers = numbers[-max(1, policy.latest.num_versions) :]
    return {number: folders[number] for number in numbers}
