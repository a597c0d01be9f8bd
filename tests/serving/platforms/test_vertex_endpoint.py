"""The official clients against a loopback server with the documented rules of both services."""

import contextlib
import itertools
import re
from types import SimpleNamespace

import grpc
import pytest
from google.cloud.aiplatform_v1 import types
from google.longrunning.operations_pb2 import Operation
from google.protobuf.empty_pb2 import Empty

from tests.serving.platforms.contract import PlatformContract
from tests.support.clusters.vertex import PARENT, grpc_server
from tfx_convoy.serving.platforms.options import VertexEndpoint

MODEL = f"{PARENT}/models/churn"


def done(response):
    operation = Operation(name="operation", done=True)
    operation.response.Pack(
        response if isinstance(response, Empty) else type(response).pb(response)
    )
    return operation


def demand(holds, rule, context, code=grpc.StatusCode.INVALID_ARGUMENT):
    if not holds:
        context.abort(code, rule)


class Service:
    def __init__(self):
        self.versions, self.endpoint, self.is_failing = {}, None, False
        self._numbers = itertools.count(1)

    def get_model(self, request, context):
        model, _, name = request.name.partition("@")
        found = [
            v
            for v in self.versions.values()
            if (name or "default") in (v.version_id, *v.version_aliases)
        ]
        demand(found and model == MODEL, "no such model", context, grpc.StatusCode.NOT_FOUND)
        return found[0]

    def upload_model(self, request, context):
        model = request.model
        demand(model.artifact_uri.startswith("gs://"), "artifact_uri must be on gs://", context)
        demand(
            bool(request.parent_model) == bool(self.versions), "the model exists, or not", context
        )
        for alias in model.version_aliases:
            demand(re.fullmatch("[a-z][a-zA-Z0-9-]{0,126}[a-z0-9]", alias), "a bad alias", context)
        model.version_aliases.extend([] if self.versions else ["default"])
        model.name, model.version_id = MODEL, str(next(self._numbers))
        self.versions[model.version_id] = model
        return done(types.UploadModelResponse(model=MODEL, model_version_id=model.version_id))

    def merge_version_aliases(self, request, context):
        model, moved = self.get_model(request, context), [*request.version_aliases]
        for each in self.versions.values():
            each.version_aliases = [name for name in each.version_aliases if name not in moved]
        model.version_aliases.extend(moved)
        return model

    def delete_model_version(self, request, context):
        model = self.get_model(request, context)
        is_used = any(each.model == request.name for each in self.endpoint.deployed_models)
        demand(not is_used and "default" not in model.version_aliases, "it is in use", context)
        del self.versions[model.version_id]
        return done(Empty())

    def get_endpoint(self, request, context):
        demand(self.endpoint, "no such endpoint", context, grpc.StatusCode.NOT_FOUND)
        return self.endpoint

    def create_endpoint(self, request, context):
        self.endpoint = request.endpoint
        self.endpoint.name = f"{request.parent}/endpoints/{request.endpoint_id}"
        return done(self.endpoint)

    def deploy_model(self, request, context):
        deployed = request.deployed_model
        self.get_model(types.GetModelRequest(name=deployed.model), context)
        demand(deployed.dedicated_resources.min_replica_count > 0, "it needs a replica", context)
        if self.is_failing:
            return Operation(
                name="operation", done=True, error={"code": 9, "message": "it crashed"}
            )
        deployed.id = str(next(self._numbers))
        self.endpoint.deployed_models.append(deployed)
        return done(types.DeployModelResponse(deployed_model=deployed))

    def update_endpoint(self, request, context):
        split, ids = (
            dict(request.endpoint.traffic_split),
            {e.id for e in self.endpoint.deployed_models},
        )
        demand(sum(split.values()) == 100 and split.keys() <= ids, "a bad split", context)
        self.endpoint.traffic_split.clear()
        self.endpoint.traffic_split.update(split)
        return self.endpoint

    def undeploy_model(self, request, context):
        number, endpoint = request.deployed_model_id, self.endpoint
        demand(not endpoint.traffic_split.get(number), "it has traffic", context)
        endpoint.deployed_models = [each for each in endpoint.deployed_models if each.id != number]
        return done(types.UndeployModelResponse())

    def labels(self):
        """By the traffic. The registry's aliases must agree."""
        endpoint = self.endpoint
        shares = {
            endpoint.traffic_split[e.id]: e.model.rpartition("@")[2]
            for e in endpoint.deployed_models
        }
        assert sorted(shares) in ([100], [10, 90])
        found = {
            "stable": self.versions[shares[max(shares)]],
            "canary": self.versions[shares[min(shares)]],
        }
        assert all(label in model.version_aliases for label, model in found.items())
        assert "default" in found["stable"].version_aliases
        return {label: int(model.artifact_uri.rpartition("/")[2]) for label, model in found.items()}

    @contextlib.contextmanager
    def failing(self):
        self.is_failing = True
        yield
        self.is_failing = False

    def methods(self, names):
        named = {name: re.sub("(?<=.)(?=[A-Z])", "_", name).lower() for name in names.split()}
        return {n: (getattr(self, own), getattr(types, f"{n}Request")) for n, own in named.items()}


class TestVertex(PlatformContract):
    @pytest.fixture
    def platform(self):
        service = Service()
        services = {
            "ModelService": "GetModel UploadModel MergeVersionAliases DeleteModelVersion",
            "EndpointService": "GetEndpoint CreateEndpoint UpdateEndpoint "
            "DeployModel UndeployModel",
        }
        with grpc_server({name: service.methods(each) for name, each in services.items()}) as port:
            place = {"project": "tests", "region": "us-central1", "emulator": f"127.0.0.1:{port}"}
            settings = VertexEndpoint(
                name="churn", image="example.invalid/s", canary_percent=10, **place
            )
            options = {"platform": settings, "served_from": "gs://bucket/base"}
            yield SimpleNamespace(
                options=options, labels=service.labels, failing=service.failing, service=service
            )

    def check_further(self, platform, base, first, last):
        *_, newest = versions = platform.service.versions.values()
        assert len(versions) == 2
        folder = base / newest.artifact_uri.removeprefix("gs://bucket/base/")
        assert [*folder.glob("*/saved_model.pb")] == [folder / f"{last}/saved_model.pb"]
