import json
import re
import socket

import pytest
import yaml

from tests.support.runs import CHECKOUT, Run
from tfx_convoy.agent.node import free_ports
from tfx_convoy.cli.flags.launcher import cluster_from
from tfx_convoy.errors import InputError, RelaunchError
from tfx_convoy.launchers.kubernetes_objects import LASTING_EXIT_CODES
from tfx_convoy.launchers.platform import merged

VERTEX = "image=i project=p region=r"
TPU = {"strategy": "tpu"}


@pytest.mark.parametrize(
    ("launcher", "settings", "options", "message"),
    [
        ("local", "image=i", {}, "give --launcher"),
        ("local", "", {"detach": True}, "give --detach a --launcher"),
        ("slurm", "partition", {}, "has no value"),
        ("slurm", "queue=x", {}, "Slurm has no setting queue; it has workers_per_node"),
        ("slurm", "resources.cpus=many", {}, "cpus is 'many'"),
        ("slurm", "resources.spot=true", {}, "name their partition"),
        ("slurm", "resources.time_limit_minutes=2", {}, "requeue as it starts"),
        ("slurm", "workers_per_node=3", {}, "2 workers do not fill nodes of 3"),
        ("slurm", "native=--job-name=x", {}, "found again by its name"),
        ("slurm", "env.HF_TOKEN=x", {}, "HF_TOKEN looks like a secret; export it"),
        ("slurm", "env.DATABASE=postgres://me:word@db", {}, "looks like a secret"),
        ("slurm", "env.A;B=x", {}, "cannot name an environment variable"),
        ("slurm", "resources.gpus=2", {"strategy": "mpi"}, "get 2 GPUs and train on 1"),
        ("kubernetes", "", {}, "image is required"),
        ("kubernetes", "image=i", {}, "the Pods would not see the run directory"),
        ("kubernetes", "image=i", {"strategy": "mpi"}, "no MPI launcher"),
        ("kubernetes", "image=i native={oops", {}, "starts like JSON"),
        ("ray", "address=ray://head:10001", {}, "give its dashboard's"),
        ("ray", "address=http://me:word@head", {}, "use RAY_AUTH_TOKEN"),
        ("vertex", f"{VERTEX} resources.tpus=4", {}, "strategy tpu and resources.tpus"),
        ("vertex", f"{VERTEX} resources.gpus=1", {}, "needs the GPUs' accelerator_type"),
        (
            "vertex",
            f"{VERTEX} resources.gpus=1 resources.accelerator_type=nvidia-l4",
            {},
            "give its machine_type",
        ),
        ("vertex", f"{VERTEX} resources.cpus=200", {}, "no N1 machine has 200 CPUs"),
        ("vertex", VERTEX, {}, "would not see the run directory"),
        ("vertex", f"{VERTEX} resources.tpus=4 tpu_topology=4x4", TPU, "16 chips, .* has 2 x 4"),
        ("kubernetes", "image=i resources.tpus=4", TPU, "give its tpu_topology"),
        ("kubernetes", "image=i resources.tpus=4", TPU | {"workers": 1}, "give its tpu_topology"),
        ("kubernetes", "image=i resources.tpus=4 tpu_topology=2x4", TPU, "accelerator_type"),
        ("kubernetes", "image=i resources.tpus=4 tfjob=true", TPU, "leave out tfjob"),
        ("kubernetes", "image=i tpu_topology=2x2", {}, "without resources.tpus"),
        ("kubernetes", "image=i runtime=r tfjob=true", {}, "leave one of them out"),
        ("kubernetes", "image=i runtime=r secrets=keys", {}, "add them as envFrom"),
        ("ray", "resources.tpus=4", TPU, "hosts of one TPU slice"),
        ("manual", "workers_per_node=2", TPU, "one worker drives all TPU chips"),
        ("local", "", TPU, "one worker on each host"),
        ("manual", "resources.gpus=1", {}, "your scheduler gives"),
    ],
)
def test_mistakes_are_refused_and_leave_nothing(
    data, tmp_path, launcher, settings, options, message
):
    run = Run(tmp_path, data, launcher=launcher, set=settings.split(), **options)
    with pytest.raises(InputError, match=message):
        run.call()
    assert not run.dir.exists()


@pytest.mark.parametrize("launcher", ["slurm", "kubernetes", "ray", "vertex"])
def test_each_example_renders(launcher, data, tmp_path, capsys):
    file = CHECKOUT / "infra" / launcher / "launcher.toml"
    run = Run(tmp_path, data, launcher=launcher, launcher_file=file, workers=4, dry_run=True)
    run.call(run_dir="/gcs/runs/example" if launcher == "vertex" else "/mnt/runs/example")
    assert re.search("gpu|acceleratorCount", capsys.readouterr().out, re.IGNORECASE)


def test_the_shipped_runtime_knows_our_exit_statuses():
    runtime = yaml.safe_load((CHECKOUT / "infra/kubernetes/training-runtime.yaml").read_text())
    (job,) = runtime["spec"]["template"]["spec"]["replicatedJobs"]
    rules = job["template"]["spec"]["podFailurePolicy"]["rules"]
    codes = {
        each["action"]: each["onExitCodes"]["values"] for each in rules if "onExitCodes" in each
    }
    assert codes == {"Ignore": [RelaunchError.exit_code], "FailJob": LASTING_EXIT_CODES}


def test_a_tpu_slice_on_gke(data, tmp_path, capsys):
    file = CHECKOUT / "infra/kubernetes/tpu-slice.toml"
    run = Run(tmp_path, data, launcher="kubernetes", launcher_file=file, workers=4, **TPU)
    run.call(run_dir="/mnt/runs/example", dry_run=True)
    job = list(yaml.safe_load_all(capsys.readouterr().out))[-1]["spec"]
    pod = job["template"]["spec"]
    assert pod["nodeSelector"] == {
        "cloud.google.com/gke-tpu-accelerator": "tpu-v5-lite-podslice",
        "cloud.google.com/gke-tpu-topology": "4x4",
    }
    # GKE tells the hosts of each other only if all of these hold.
    assert (job["completionMode"], job["parallelism"]) == ("Indexed", 4)
    assert pod["subdomain"]
    assert pod["containers"][0]["resources"]["limits"] == {"google.com/tpu": "4"}


def test_flags_override_a_file_as_notepad_saves_it(tmp_path):
    file = tmp_path / "slurm.toml"
    file.write_bytes('partition = "a"\r\n[resources]\r\ncpus = 2\r\n'.encode("utf-8-sig"))
    settings = cluster_from("slurm", file, None, ["resources.memory-gb=4", "env.A={1}=2"])
    assert (settings.resources.cpus, settings.resources.memory_gb) == (2, 4)
    assert (settings.partition, settings.env) == ("a", {"A": "{1}=2"})


def test_a_local_dry_run_prints_the_job_spec(data, tmp_path, capsys):
    Run(tmp_path, data).call(dry_run=True)
    assert json.loads(capsys.readouterr().out)["distribution"]["workers"] == 2


def test_native_settings_merge_by_name():
    ours = {"items": [{"name": "a", "x": 1}, {"key": 1}], "words": ["a"]}
    native = {"items": [{"name": "b"}, {"name": "a", "y": 2}, {"key": 2}], "words": ["b"]}
    items = [{"name": "a", "x": 1, "y": 2}, {"key": 1}, {"name": "b"}, {"key": 2}]
    assert merged(ours, native) == {"items": items, "words": ["b"]}


def test_a_platform_that_is_not_there_does_not_bar_the_next_try(data, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    run = Run(tmp_path, data, detach=True)
    with pytest.raises(InputError, match="run this on a Slurm login node"):
        run.call(launcher="slurm")
    run.call(launcher="manual")


def test_ports_are_free_and_agents_on_one_machine_never_pick_the_same():
    with socket.create_server(("", free_ports(1, 0, 1000)[0])) as other_job:
        first, second = (set(free_ports(15, agent, 1000)) for agent in (0, 1))
        assert other_job.getsockname()[1] not in first
    assert first
    assert first.isdisjoint(second)
