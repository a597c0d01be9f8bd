import contextlib
from types import SimpleNamespace

import numpy as np
import pytest

from tests.serving.platforms.contract import PlatformContract
from tests.support.data import example
from tests.support.servers import free_port, mlflow_server
from tfx_convoy.serving.platforms.options import MlflowRegistry

NAME = "churn's model"


class TestMlflow(PlatformContract):
    @pytest.fixture
    def platform(self, tmp_path, monkeypatch):
        from mlflow import MlflowClient

        with mlflow_server(tmp_path) as address:
            monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
            monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
            client = MlflowClient()

            def labels():
                found = (client.get_model_version_by_alias(NAME, n) for n in ("stable", "canary"))
                return dict(
                    zip(
                        ("stable", "canary"),
                        (int(e.tags["tfx_convoy.version"]) for e in found),
                        strict=True,
                    )
                )

            @contextlib.contextmanager
            def failing():
                with monkeypatch.context() as patch:
                    patch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
                    yield

            options = {"platform": MlflowRegistry(name=NAME)}
            yield SimpleNamespace(options=options, labels=labels, failing=failing, client=client)

    def check_further(self, platform, base, first, last):
        import mlflow

        assert len(platform.client.search_model_versions()) == 2
        model = mlflow.pyfunc.load_model(f"models:/{NAME}@stable")
        assert model.predict({"examples": [example(x=np.ones(4))]})["outputs"].tolist() == [16]
