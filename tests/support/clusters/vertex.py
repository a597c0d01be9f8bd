"""Vertex AI's JobService on loopback: enforces its documented rules, and starts the replicas."""

import contextlib
import http.server
import json
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
from google.cloud.aiplatform_v1 import types
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message

from tests.support.clusters.containers import command_and_environment
from tests.support.servers import kill_tree, repeating

IMAGE = "example.invalid/trainer:1"
PARENT = "projects/tests/locations/us-central1"
GPU_COUNTS = {"NVIDIA_TESLA_T4": (1, 2, 4), "NVIDIA_TESLA_V100": (1, 2, 4, 8)}
State = types.JobState
LIVE = (State.JOB_STATE_QUEUED, State.JOB_STATE_RUNNING)


def broken_rules(job):
    spec, pools = job.job_spec, job.job_spec.worker_pool_specs
    rules = {
        "display_name is required, of at most 128 characters": 0 < len(job.display_name) <= 128,
        "the first worker pool must have exactly one replica": pools
        and pools[0].replica_count == 1,
        "there are at most four worker pools": len(pools) <= 4,
        "network must be projects/NUMBER/global/networks/NAME": re.fullmatch(
            r"(projects/\d+/global/networks/[-\w]+)?", spec.network
        ),
        "service_account must be an email address": re.fullmatch("(.+@.+)?", spec.service_account),
    }
    yield from (rule for rule, holds in rules.items() if not holds)
    for pool in pools:
        machine, kind = pool.machine_spec, pool.machine_spec.accelerator_type.name
        is_old_tpu, is_new_tpu = (
            machine.machine_type == "cloud-tpu",
            machine.machine_type.startswith("ct"),
        )
        rules = {
            "machine_type is required": machine.machine_type,
            "image_uri is required": pool.container_spec.image_uri,
            "replica_count must be positive": pool.replica_count > 0,
            "env values must not be empty": all(entry.value for entry in pool.container_spec.env),
            "accelerator_type and accelerator_count go together": bool(machine.accelerator_type)
            == bool(machine.accelerator_count),
            f"{kind} comes in other counts": machine.accelerator_count
            in GPU_COUNTS.get(kind, [machine.accelerator_count]),
            "a TPU job has one pool": len(pools) == 1 or not (is_old_tpu or is_new_tpu),
            "cloud-tpu takes TPU_V2 or TPU_V3": is_old_tpu == (kind in ("TPU_V2", "TPU_V3")),
            "tpu_topology is for ct machines, which need it": is_new_tpu
            == bool(machine.tpu_topology),
        }
        yield from (rule for rule, holds in rules.items() if not holds)


@contextlib.contextmanager
def grpc_server(services):
    """`services` maps a service's name to {method: (function, request type)}. Yields the port."""

    def serialize(message):
        return (
            message.SerializeToString()
            if isinstance(message, Message)
            else type(message).serialize(message)
        )

    server = grpc.server(ThreadPoolExecutor(4))
    for service, methods in services.items():
        handlers = {
            name: grpc.unary_unary_rpc_method_handler(function, request.deserialize, serialize)
            for name, (function, request) in methods.items()
        }
        name = f"google.cloud.aiplatform.v1.{service}"
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield port
    finally:
        server.stop(0).wait()


class VertexCluster:
    launcher = "vertex"
    refused = (["network=default"], "Vertex AI refused the request: network must be projects/")
    unschedulable = (
        [
            "resources.gpus=1",
            "resources.accelerator_type=nvidia-tesla-t4",
        ],
        "has not started in 0.1 s: .*quota",
    )

    def __init__(self, folder):
        self.primary = "chief"
        self.received = {}
        self._folder = folder
        self._replicas = {}
        self._lock = threading.RLock()
        self._lost_answers = 0

    def jobs(self, *, live=False):
        return [j.display_name for j in self.received.values() if not live or j.state in LIVE]

    def replace_node(self, agents):
        """As when a spot VM is taken away: no warning, and a new one under the same name."""
        with self._lock:
            job = next(job for job in self.received.values() if job.state in LIVE)
            replicas = self._replicas[job.name]
            kill_tree(replicas[1].pid)
            replicas[1].wait()
            replicas[1] = self._start(job, 1)

    def fail_next_requests(self):
        self._lost_answers = 1

    def create(self, request, context):
        job = request.custom_job
        if request.parent != PARENT:
            context.abort(
                grpc.StatusCode.PERMISSION_DENIED, f"Permission denied on {request.parent}"
            )
        for rule in broken_rules(job):
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, rule)
        with self._lock:
            job.name = f"{PARENT}/customJobs/{len(self.received) + 1}"
            job.state = State.JOB_STATE_QUEUED
            self.received[job.name] = job
        if self._lost_answers:
            self._lost_answers -= 1
            context.abort(grpc.StatusCode.UNAVAILABLE, "the connection was reset")
        return job

    def get(self, request, context):
        return self.received[request.name]

    def list(self, request, context):
        name = re.fullmatch('display_name="(.+)"', request.filter)[1]
        jobs = [job for job in self.received.values() if job.display_name == name]
        return types.ListCustomJobsResponse(custom_jobs=jobs)

    def cancel(self, request, context):
        with self._lock:
            if self.received[request.name].state not in LIVE:
                context.abort(grpc.StatusCode.FAILED_PRECONDITION, "the job has ended")
            self._end(self.received[request.name], State.JOB_STATE_CANCELLED, "CANCELED")
        return Empty()

    def tick(self):
        with self._lock:
            for job in self.received.values():
                if job.state == State.JOB_STATE_QUEUED:
                    self._schedule(job)
                elif job.state == State.JOB_STATE_RUNNING:
                    codes = [replica.poll() for replica in self._replicas[job.name]]
                    if code := next(filter(None, codes), None):
                        status = 128 - code if code < 0 else code
                        words = (
                            f"The replica workerpool0-0 exited with a non-zero status of {status}."
                        )
                        self._end(job, State.JOB_STATE_FAILED, words)
                    elif codes[0] == 0:
                        self._end(job, State.JOB_STATE_SUCCEEDED, "")

    def close(self):
        for job in self.received.values():
            self._end(job, job.state, "")

    def _schedule(self, job):
        pools = job.job_spec.worker_pool_specs
        if pools[0].container_spec.image_uri != IMAGE:
            self._end(
                job,
                State.JOB_STATE_FAILED,
                f"The image {pools[0].container_spec.image_uri} cannot be found.",
            )
        elif pools[0].machine_spec.machine_type == "ct-tests-2t":  # one replica, on each host
            self._replicas[job.name] = [self._start(job, number) for number in range(2)]
            job.state = State.JOB_STATE_RUNNING
        elif (
            pools[0].machine_spec.machine_type.startswith("n1-")
            and not pools[0].machine_spec.accelerator_count
        ):
            count = sum(pool.replica_count for pool in pools)  # the project has no other quota
            self._replicas[job.name] = [self._start(job, number) for number in range(count)]
            job.state = State.JOB_STATE_RUNNING

    def _start(self, job, number):
        pools = job.job_spec.worker_pool_specs
        container = pools[min(number, len(pools) - 1)].container_spec
        entries = [(entry.name, entry.value) for entry in container.env]
        if pools[0].machine_spec.tpu_topology:
            entries.append(("GCE_METADATA_IP", f"127.0.0.1:{self.metadata_port}/{number}"))
        if len(pools) > 1:
            workers = [f"127.0.0.{3 + index}:2222" for index in range(pools[1].replica_count)]
            task = (
                {"type": "worker", "index": number - 1}
                if number
                else {"type": self.primary, "index": 0}
            )
            config = {
                "cluster": {self.primary: ["127.0.0.2:2222"], "worker": workers},
                "task": task,
            }
            entries.append(("TF_CONFIG", json.dumps(config | {"environment": "cloud"})))
        command, environment = command_and_environment(
            [*container.command, *container.args], entries
        )
        with open(self._folder / f"{job.display_name}-{number}.log", "a") as log:
            return subprocess.Popen(command, env=environment, stdout=log, stderr=log, cwd="/")

    def _end(self, job, state, message):
        for replica in self._replicas.pop(job.name, []):
            if replica.poll() is None:
                kill_tree(replica.pid)
                replica.wait()
        job.error, job.state = {"message": message}, state


class _Metadata(http.server.BaseHTTPRequestHandler):
    """Of a TPU slice's two hosts. The path begins with the number of the one that asks."""

    def do_GET(self):
        assert self.headers["Metadata-Flavor"] == "Google"
        _, number, *_, attribute = self.path.split("/")
        endpoints = "unknown:unknown:127.0.0.1,unknown:unknown:127.0.0.2"
        known = {"agent-worker-number": number, "worker-network-endpoints": endpoints}
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(known[attribute].encode())


@contextlib.contextmanager
def vertex_cluster(folder, python):
    cluster = VertexCluster(folder)
    methods = {
        "CreateCustomJob": (cluster.create, types.CreateCustomJobRequest),
        "GetCustomJob": (cluster.get, types.GetCustomJobRequest),
        "ListCustomJobs": (cluster.list, types.ListCustomJobsRequest),
        "CancelCustomJob": (cluster.cancel, types.CancelCustomJobRequest),
    }
    with (
        contextlib.closing(cluster),
        grpc_server({"JobService": methods}) as port,
        repeating(cluster.tick),
        http.server.HTTPServer(("127.0.0.1", 0), _Metadata) as metadata,
        repeating(metadata.handle_request),
    ):
        metadata.timeout, cluster.metadata_port = 0.1, metadata.server_port
        cluster.settings = [f"python={python}", f"image={IMAGE}", f"endpoint=127.0.0.1:{port}"]
        cluster.settings += ["project=tests", "region=us-central1"]
        yield cluster
