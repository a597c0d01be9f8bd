"""Runs in the images that infra/build_images.py has built, as their own user."""

import contextlib
import os
import shutil
import subprocess

import pytest

from tests.e2e.test_remote import compiled
from tests.support.data import customers
from tests.support.orchestrator import Orchestrator
from tests.support.runs import MODELS, Run, assert_close_states, call, cli
from tfx_convoy.serving.registry import Registry
from tfx_convoy.storage import Store

pytestmark = [pytest.mark.images, pytest.mark.parametrize("bucket", ["s3"], indirect=True)]


@contextlib.contextmanager
def container(target):
    """Yields a function that runs a command there. Its network is the tests' own loopback."""
    image = f"localhost/tfx-convoy:{target}"
    name = subprocess.check_output(["buildah", "from", "--pull=false", image], text=True).strip()

    def run(command, mounts=(), environment=()):
        variables = dict(environment) | {"FSSPEC_S3": os.environ["FSSPEC_S3"]}
        options = [f"--env={name}={value}" for name, value in variables.items()]
        options += [f"--volume={source}:{place}" for source, place in dict(mounts).items()]
        start = ["buildah", "run", "--runtime=runc", "--network=host", *options, name, "--"]
        return call([*start, *map(str, command)])

    try:
        assert run(["id", "-u"]) == (0, "1000\n")
        yield run
    finally:
        subprocess.run(["buildah", "rm", name], check=True, capture_output=True)


@pytest.mark.parametrize("target", ["cpu", "gpu", "jax"])
def test_a_node_trains_what_this_machine_does(bucket, data, tmp_path, target):
    inputs = Store(f"{bucket}/{target}/data")
    for file in data.folder.iterdir():
        inputs.write(file.name, file.read_bytes())
    (code := tmp_path / "code").mkdir(mode=0o755)
    source = (MODELS / "sharded.py").read_text().replace("import faults", "")
    (code / "model.py").write_text(source)
    options = {"module": code / "model.py", "steps": 20, "global_batch_size": 16}
    if target == "jax":
        options |= {"strategy": "tpu", "workers": 1, "mesh": "model=2"}
    on_cpus = {"JAX_PLATFORMS": "cpu"}
    here = Run(tmp_path / "here", data, **options)
    cli(*here.arguments(), env=os.environ | on_cpus)

    options |= {"module": "/code/model.py", "train": inputs.url("train-*")}
    options["eval"] = inputs.url("eval.gz")
    there = Run(tmp_path / "there", data, run_dir=f"{bucket}/{target}/run", **options)
    with container(target) as run:
        status, output = run(["tfx-convoy", *there.arguments()], {code: "/code"}, on_cpus)
    assert status == 0, output
    assert_close_states(there.last_state(), here.last_state())


def test_a_compiled_pipeline_runs_to_its_push(bucket, tmp_path):
    for place in (str(tmp_path), f"{bucket}/tfx"):
        Store(place).write("data/rows.csv", customers().encode())
    cli("init", "project", "--data", "data", "--label", "churned", cwd=tmp_path)
    flags = ["--param", f"data_dir={bucket}/tfx/data", "--retries", "0"]
    file = compiled(tmp_path, "kubeflow", f"{bucket}/tfx/root", *flags)
    shutil.rmtree(tmp_path / "project")

    with container("tfx") as run:

        class InImage(Orchestrator):
            def _execute(self, command, pod, environment):
                subprocess.run(["chown", "-R", "1000", pod], check=True)
                del environment["PATH"]
                command = [word.replace(str(pod), "/pod") for word in command]
                return run(command, {pod: "/pod"}, environment)

        InImage(file, "kubeflow", tmp_path).run(steps=150)
    assert len(Registry(f"{bucket}/tfx/root/serving").versions()) == 1
