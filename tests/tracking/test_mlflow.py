import contextlib
import http.server
import socket
import time

import pytest
import urllib3

from tests.support.runs import STEPS, STOPPED, Run
from tests.support.servers import free_port, mlflow_server, repeating


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with mlflow_server(tmp_path_factory.mktemp("mlflow")) as address:
        yield address


def runs_in(server, experiment):
    from mlflow import MlflowClient

    client = MlflowClient(server)
    return client, client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


def test_a_run_is_one_run_through_a_kill_an_outage_and_a_stop(
    server, data, undisturbed, tmp_path, monkeypatch
):
    faults = [{"at": "step", "step": 30, "do": "kill"}]
    faults.append({"at": "step", "step": 90, "do": "SIGTERM supervisor"})
    run = Run(tmp_path, data, faults, custom_config='{"a/b?": 3}')
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "churn")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server)
    run.train(expect=STOPPED)
    client, (first,) = runs_in(server, "churn")
    assert (first.info.status, first.data.tags["state"]) == ("KILLED", "stopped")

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{free_port()}")
    assert "MLflow lacks some of this run" in run.train()
    assert "secret" not in run.output
    assert run.model_bits() == undisturbed.model_bits()

    monkeypatch.setenv("MLFLOW_TRACKING_URI", server)
    assert "already finished" in run.train()
    _, (last,) = runs_in(server, "churn")
    status, run_id = run.status(), last.info.run_id
    assert (run_id, last.info.status) == (first.info.run_id, "FINISHED")
    assert (
        last.data.params.items() >= {"global_batch_size": "15", "custom_config.a_b_": "3"}.items()
    )
    assert last.data.metrics["val_accuracy"] == status["metrics"]["accuracy"]
    assert last.data.metrics["restarts"] == status["restarts"] == 2
    assert "SIGKILL" in last.data.tags["restart_log"]
    curve = [(point.timestamp, point.step) for point in client.get_metric_history(run_id, "loss")]
    assert len(set(curve)) == len(curve) > 1
    assert max(curve)[1] == STEPS
    (tmp_path / "copy").mkdir()
    client.download_artifacts(run_id, "model", str(tmp_path / "copy"))
    weights = tmp_path / "copy/model/variables/variables.data-00000-of-00001"
    assert weights.read_bytes() == run.model_bits()


def test_a_slow_upload_arrives_and_the_run_is_nested_under_the_tasks(
    server, data, tmp_path, monkeypatch
):
    from mlflow import MlflowClient

    class Slow(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            time.sleep(3 if self.path.endswith("saved_model.pb") else 0)
            headers = {"Content-Type": self.headers.get("Content-Type", "")}
            answer = urllib3.request(self.command, server + self.path, body=body, headers=headers)
            self.send_response_only(answer.status)
            self.end_headers()
            self.wfile.write(answer.data)

        do_POST = do_PUT = do_GET  # noqa: N815

    parent = MlflowClient(server).create_run("0").info.run_id
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Slow) as proxy,
        repeating(proxy.handle_request),
    ):
        proxy.timeout = 0.1
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{proxy.server_port}")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "2")
        monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "slow")
        monkeypatch.setenv("MLFLOW_RUN_ID", parent)
        assert "MLflow lacks" not in Run(tmp_path, data, steps=5, workers=1).train()
    client, (run,) = runs_in(server, "slow")
    assert (run.info.status, run.data.tags["mlflow.parentRunId"]) == ("FINISHED", parent)
    assert "model/saved_model.pb" in [
        each.path for each in client.list_artifacts(run.info.run_id, "model")
    ]


def test_a_server_that_never_answers_does_not_hold_up_training(data, tmp_path, monkeypatch):
    with contextlib.closing(socket.create_server(("127.0.0.1", 0))) as mute:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{mute.getsockname()[1]}")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "3000")
        run = Run(tmp_path, data, steps=5, workers=1)
        with run.start() as process:
            run.wait_for_status(lambda status: status.state == "finished")
            time.sleep(0.5)
            assert process.poll() is None  # so the tracker was waiting all along
            process.kill()


@pytest.mark.soak
def test_a_pipeline_adds_its_verdict(server, tmp_path, monkeypatch):
    import runpy

    from tfx import v1 as tfx

    from tests.support.runs import CHECKOUT
    from tfx_convoy.components import Pusher
    from tfx_convoy.pipelines import runner

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "pipeline")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server)
    file = CHECKOUT / "components/evaluator/example.py"
    nodes = {node.id: node for node in runner.load_pipeline(file).components}
    pusher = Pusher(
        model=nodes["Trainer"].outputs["model"],
        model_blessing=nodes["Evaluator"].outputs["blessing"],
        push_destination=tfx.proto.PushDestination(filesystem={"base_directory": "pushed"}),
    )
    pipeline_of = runpy.run_path(str(CHECKOUT / "components/trainer/example.py"))["pipeline_of"]
    runner.run_locally(pipeline_of([*nodes.values(), pusher]), file, tmp_path / "no log")
    _, (run,) = runs_in(server, "pipeline")
    assert run.data.tags["verdict"] == "blessed"
    assert run.data.tags["pushed_to"] == str(next(tmp_path.glob("pushed/[0-9]*")))
