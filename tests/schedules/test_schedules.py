"""The real clients, against loopback servers that keep the documented rules."""

import contextlib
import functools
import http.server
import itertools
import json
import tempfile
import threading
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import grpc
import pytest
import yaml
from google.cloud.aiplatform_v1 import types
from google.longrunning.operations_pb2 import Operation
from google.protobuf import json_format
from google.protobuf.empty_pb2 import Empty
from kfp.pipeline_spec import pipeline_spec_pb2

from tests.support.clusters.vertex import PARENT, grpc_server
from tests.support.runs import CHECKOUT, call
from tests.support.servers import LOCKED, free_port
from tfx_convoy.cli.main import app
from tfx_convoy.errors import ConvoyError, InputError


class KubeflowServer:
    def __init__(self):
        self.tables = {"experiments": {}, "runs": {}, "recurringruns": {}}
        self._numbers = itertools.count()

    def answer(self, method, path, query, body):
        table, _, rest = path.removeprefix("/apis/v2beta1/").partition("/")
        if table == "healthz":
            return {"multi_user": False}
        rows, (key, _, verb) = self.tables[table], rest.partition(":")
        if verb:
            rows[key]["status"] = f"{verb.upper()}D"
        elif key:
            return rows.pop(key) and {} if method == "DELETE" else rows[key]
        elif method == "POST":
            return self._create(table, body)
        else:
            tests = json.loads(query.get("filter", ["{}"])[0]).get("predicates", [])
            found = [
                r for r in rows.values() if all(r.get(t["key"]) == t["stringValue"] for t in tests)
            ]
            start = int(query.get("page_token", ["0"])[0])  # a page holds one
            more = {"next_page_token": str(start + 1)} if found[start + 1 :] else {}
            return {table.replace("gruns", "gRuns"): found[start : start + 1]} | more
        return {}

    def _create(self, table, body):
        if table != "experiments":
            spec = body["pipeline_spec"].get("pipeline_spec", body["pipeline_spec"])
            assert (
                json_format.ParseDict(spec, pipeline_spec_pb2.PipelineSpec()).schema_version
                == "2.1.0"
            )
            # The backend takes a run's root from here alone, or else the cluster's default.
            assert body["runtime_config"]["pipeline_root"] == spec["defaultPipelineRoot"]
            assert body["experiment_id"] in self.tables["experiments"]
        if table == "recurringruns":
            assert len(body["trigger"]["cron_schedule"]["cron"].split()) == 6
            body["status"] = f"{body.pop('mode')}D"
        key = f"id-{next(self._numbers)}"
        self.tables[table][key] = body | {f"{table[:-1].replace('grun', 'g_run')}_id": key}
        return self.tables[table][key]

    def runs(self):
        return [run["runtime_config"]["parameters"] for run in self.tables["runs"].values()]

    def schedules(self):
        return [
            (each["runtime_config"]["parameters"]["steps"], each["max_concurrency"] == 1)
            for each in self.tables["recurringruns"].values()
        ]

    @contextlib.contextmanager
    def serving(self):
        backend = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def respond(self):
                url, text = (
                    urlsplit(self.path),
                    self.rfile.read(int(self.headers["Content-Length"] or 0)),
                )
                answer = backend.answer(
                    self.command, url.path, parse_qs(url.query), json.loads(text or "{}")
                )
                self.send_response(200)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps(answer).encode())

            do_GET = do_POST = do_DELETE = respond  # noqa: N815

        with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=[0.05]).start()
            yield ["--host", f"http://127.0.0.1:{server.server_port}"]
            server.shutdown()


class VertexServer:
    def __init__(self):
        self._jobs, self._schedules = [], {}

    def _check(self, creation, context):
        job = creation.pipeline_job
        if creation.parent != PARENT or not job.runtime_config.gcs_output_directory.startswith(
            "gs://"
        ):
            context.abort(grpc.StatusCode.PERMISSION_DENIED, "no such project, or no root")
        spec = json_format.MessageToDict(types.PipelineJob.pb(job).pipeline_spec)
        json_format.ParseDict(spec, pipeline_spec_pb2.PipelineSpec())
        return job

    def _create_job(self, request, context):
        self._jobs.append(self._check(request, context))
        return request.pipeline_job

    def _create(self, request, context):
        schedule = request.schedule
        self._check(schedule.create_pipeline_job_request, context)
        assert (len(schedule.cron.split()), schedule.max_concurrent_run_count) == (5, 1)
        schedule.name, schedule.state = f"{PARENT}/schedules/{len(self._schedules)}", "ACTIVE"
        return self._schedules.setdefault(schedule.name, schedule)

    def _update(self, request, context):
        for field in request.update_mask.paths:
            setattr(self._schedules[request.schedule.name], field, getattr(request.schedule, field))
        return self._schedules[request.schedule.name]

    def _switch(self, state):
        def switch(request, context):
            if self._schedules[request.name].state.name == state:
                context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"it is {state} already")
            self._schedules[request.name].state = state
            return Empty()

        return switch

    def _delete(self, request, context):
        del self._schedules[request.name]
        (operation := Operation(name="deletion", done=True)).response.Pack(Empty())
        return operation

    def runs(self):
        return [dict(job.runtime_config.parameter_values) for job in self._jobs]

    def schedules(self):
        return [
            (
                each.create_pipeline_job_request.pipeline_job.runtime_config.parameter_values[
                    "steps"
                ],
                each.max_concurrent_active_run_count == 1,
            )
            for each in self._schedules.values()
        ]

    @contextlib.contextmanager
    def serving(self):
        methods = {
            "CreateSchedule": self._create,
            "UpdateSchedule": self._update,
            "ListSchedules": lambda *_: types.ListSchedulesResponse(
                schedules=[*self._schedules.values()]
            ),
            "PauseSchedule": self._switch("PAUSED"),
            "ResumeSchedule": self._switch("ACTIVE"),
            "DeleteSchedule": self._delete,
        }
        services = {
            "PipelineService": {
                "CreatePipelineJob": (self._create_job, types.CreatePipelineJobRequest)
            },
            "ScheduleService": {n: (m, getattr(types, f"{n}Request")) for n, m in methods.items()},
        }
        with grpc_server(services) as port:
            yield [
                "--project",
                "tests",
                "--region",
                "us-central1",
                "--endpoint",
                f"127.0.0.1:{port}",
            ]


@functools.cache
def compiled(target):
    """By the environment that has TFX, which the one under test need not be."""
    with tempfile.NamedTemporaryFile(suffix=".yaml") as file:
        command = [LOCKED / "bin/python", "-m", "tfx_convoy.cli", "compile", "--target", target]
        command += [CHECKOUT / "pipelines/retraining/pipeline.py", "--output", file.name]
        command += ["--image=example.invalid/i", "--root=gs://bucket/r"]
        status, output = call([*command, "--param=data_dir=gs://bucket/data"])
        assert not status, output
        return Path(file.name).read_text()


@pytest.fixture(params=["kubeflow", "vertex"])
def server(request, tmp_path, capsys):
    server = {"kubeflow": KubeflowServer, "vertex": VertexServer}[request.param]()
    server.file = tmp_path / "pipeline.yaml"
    server.file.write_text(compiled(request.param))
    with server.serving() as flags:

        def call(*words):
            app([*map(str, words), *flags], standalone_mode=False)
            return capsys.readouterr().out

        server.call = call
        yield server


def test_one_run_with_typed_parameters(server):
    assert "Submitted retraining: http" in server.call("submit", server.file, "--param", "steps=7")
    assert server.runs() == [{"data_dir": "gs://bucket/data", "steps": 7, "workers": 1}]


def test_the_account_and_the_namespace_reach_the_server(server):
    if isinstance(server, VertexServer):
        server.call("submit", server.file, "--service-account", "runner@example.invalid")
        assert server._jobs[0].service_account == "runner@example.invalid"
        return
    server.call("submit", server.file, "--service-account", "runner", "--namespace", "team")
    (run,), (experiment,) = (server.tables[name].values() for name in ("runs", "experiments"))
    assert (run["service_account"], experiment["namespace"]) == ("runner", "team")


def test_a_schedule_is_created_updated_paused_and_deleted(server):
    def apply(cron, *more):
        return server.call("schedule", "apply", server.file, "--cron", cron, *more)

    assert "Created" in apply("0 1 * * MON", "--name", "weekly")
    assert "Created" in apply("30 2 * * *")
    listing = server.call("schedule", "list")
    assert "Updated" in apply("30 2 * * *")
    assert server.call("schedule", "list") == listing
    server.call("schedule", "pause", "retraining")
    server.call("schedule", "pause", "retraining")
    assert "It is paused." in apply("*/15 3 * * *", "--param", "steps=9")
    assert server.schedules() == [(60, True), (9, True)]
    assert server.call("schedule", "list").splitlines()[1].split()[:7] == [
        "retraining",
        "*/15",
        "3",
        "*",
        "*",
        "*",
        "paused",
    ]
    server.call("schedule", "resume", "retraining")
    apply("0 4 * * *")
    assert "paused" not in server.call("schedule", "list")
    server.call("schedule", "delete", "weekly")
    assert server.schedules() == [(60, True)]


@pytest.mark.parametrize("server", ["kubeflow"], indirect=True)
def test_kubeflow_keeps_a_schedule_whose_run_is_under_way(server):
    server.call("schedule", "apply", server.file, "--cron", "0 1 * * *")
    (key,) = server.tables["recurringruns"]
    server.tables["runs"]["r"] = {"recurring_run_id": key, "state": "RUNNING"}
    for words in (["apply", server.file, "--cron", "0 2 * * *"], ["delete", key]):
        with pytest.raises(InputError, match="is under way"):
            server.call("schedule", *words)
    assert list(server.tables["recurringruns"]) == [key]


def test_mistakes_are_named(server, tmp_path):
    spec = yaml.safe_load(server.file.read_text())
    spec["pipelineInfo"]["description"] = "Compiled by tfx-convoy for another."
    (other := tmp_path / "other.yaml").write_text(yaml.safe_dump(spec))
    mistakes = {
        "give five fields": ["schedule", "apply", server.file, "--cron", "nightly"],
        "the hour in --cron is 24": ["schedule", "apply", server.file, "--cron", "0 24 * * *"],
        "no parameter step; it has": ["submit", server.file, "--param", "step=1"],
        "steps is '1.5'": ["submit", server.file, "--param", "steps=1.5"],
        "not a compiled pipeline": ["submit", __file__],
        "compile it with --target": ["submit", other],
        "there is no schedule x": ["schedule", "pause", "x"],
    }
    for message, words in mistakes.items():
        with pytest.raises(InputError, match=message):
            server.call(*words)
    assert not server.runs()


def test_a_kubeflow_that_is_not_there():
    with pytest.raises(ConvoyError, match="does not answer at"):
        app(
            ["schedule", "list", "--host", f"http://127.0.0.1:{free_port()}"], standalone_mode=False
        )
