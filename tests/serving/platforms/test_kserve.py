"""A real API server, and a controller that keeps revisions as KServe's does.

KSERVE_CRD may name KServe's own definition of an InferenceService, for the server to enforce.
"""

import contextlib
import os
from types import SimpleNamespace

import pytest

from tests.serving.platforms.contract import PlatformContract
from tests.support.clusters.kubernetes import kubernetes_cluster
from tests.support.servers import repeating
from tfx_convoy.serving.platforms.options import KServe

SERVICES = "/apis/serving.kserve.io/v1beta1/namespaces/training/inferenceservices"


class Controller:
    def __init__(self, api):
        self._api, self._revisions, self._state, self._is_failing = api, [], {}, False

    def tick(self):
        if not (service := self._api("GET", f"{SERVICES}/churn")).get("spec"):
            return
        predictor, state = service["spec"]["predictor"], self._state
        template = predictor["model"]["storageUri"], service["metadata"]["annotations"]
        stage = "InProgress"
        if self._revisions[-1:] != [template]:
            self._revisions.append(template)
            state["latestCreatedRevision"] = str(len(self._revisions))
        elif self._is_failing and self.version("Created") > self.version("Rolledout"):
            stage = "BlockedByFailedLoad"
        else:
            state["latestReadyRevision"], stage = state["latestCreatedRevision"], "UpToDate"
            if "canaryTrafficPercent" not in predictor or "latestRolledoutRevision" not in state:
                state["latestRolledoutRevision"] = state["latestReadyRevision"]
            else:
                assert predictor["canaryTrafficPercent"] == 0
        status = {"components": {"predictor": state}, "modelStatus": {"transitionStatus": stage}}
        self._api("PATCH", f"{SERVICES}/churn/status", {"status": status})

    def version(self, which):
        uri, _ = self._revisions[int(self._state[f"latest{which}Revision"]) - 1]
        return int(uri.removeprefix("pvc://models/base/.tfx-convoy/alone/"))

    def labels(self):
        return {"stable": self.version("Rolledout"), "canary": self.version("Ready")}

    @contextlib.contextmanager
    def failing(self):
        self._is_failing = True
        yield
        self._is_failing = False


class TestKServe(PlatformContract):
    @pytest.fixture
    def platform(self, tmp_path, base_python):
        (tmp_path / "cluster").mkdir()
        with kubernetes_cluster(tmp_path / "cluster", base_python) as cluster:
            cluster.define(
                "serving.kserve.io/v1beta1", "InferenceService", file=os.getenv("KSERVE_CRD")
            )
            controller = Controller(cluster.api)
            settings = KServe(name="churn", service_account="reader", timeout_seconds=60)
            options = {"platform": settings, "served_from": "pvc://models/base"}
            with repeating(controller.tick):
                yield SimpleNamespace(
                    options=options, labels=controller.labels, failing=controller.failing
                )

    def check_further(self, platform, base, first, last):
        folders = sorted(each.parent for each in base.glob(".tfx-convoy/alone/*/*/saved_model.pb"))
        assert folders == [base / f".tfx-convoy/alone/{n}/{n}" for n in (first, last)]
