"""GPUs are only named here: TensorFlow's calls are checked against their real signatures."""

import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import keras
import pytest
import tensorflow as tf

from tests.support.modules import make_job, write_module
from tests.support.runs import Run
from tfx_convoy.agent.standby import worker_environment
from tfx_convoy.config.deployment import ASKED_FOR_GPUS
from tfx_convoy.config.options import Distribution
from tfx_convoy.config.placement import Placement
from tfx_convoy.errors import InputError
from tfx_convoy.training import graphs
from tfx_convoy.training.collectives.collective import Collective
from tfx_convoy.training.process import cuda, failures, hardware
from tfx_convoy.training.step.devices import Devices


@pytest.mark.parametrize(
    ("gpus", "options", "expected"),
    [
        (0, {}, "1 worker (single)"),
        (0, {"workers": 3}, "3 workers (multi-worker)"),
        (0, {"devices_per_worker": 4}, "1 worker with 4 CPU devices (mirrored)"),
        (1, {}, "1 worker with 1 GPU device (single)"),
        (4, {}, "1 worker with 4 GPU devices (mirrored)"),
        (4, {"strategy": "single"}, "1 worker with 1 GPU device (single)"),
        (5, {"workers": 2}, "2 workers with 2 GPU devices each (multi-worker)"),
        (4, {"devices_per_worker": 2}, "1 worker with 2 GPU devices (mirrored)"),
        (16, {}, "1 worker with 8 GPU devices (mirrored)"),  # the batch has 8 rows
    ],
)
def test_what_is_picked(gpus, options, expected):
    notices = []
    assert str(Placement.choose(Distribution(**options), gpus, 8, notices.append)) == expected
    assert notices == []


def test_one_worker_on_each_of_many_nodes_is_still_multi_worker():
    placement = Placement.choose(Distribution(workers=3), 4, 64, print, neighbours=1)
    assert str(placement) == "3 workers with 4 GPU devices each (multi-worker)"


def test_too_few_gpus():
    notices = []
    assert Placement.choose(Distribution(workers=2), 1, 8, notices.append).device_type == "CPU"
    assert "there are GPUs for only 1" in notices[0]
    with pytest.raises(InputError, match=r"2 x 2 devices are asked for, .* GPU count is 3"):
        Placement.choose(Distribution(workers=2, devices_per_worker=2), 3, 8, notices.append)


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": "mirrored", "workers": 2},
        {"strategy": "single", "devices_per_worker": 2},
    ],
)
def test_a_strategy_that_does_not_fit_the_counts(options):
    with pytest.raises(InputError, match=f"strategy {options['strategy']} runs one"):
        Distribution(**options)


def test_a_worker_takes_only_its_own_gpus(tmp_path, data):
    gpus = [tf.config.PhysicalDevice(f"/physical_device:GPU:{n}", "GPU") for n in range(4)]
    distribution = Distribution(workers=2)
    job = make_job(tmp_path, data).model_copy(update={"distribution": distribution})
    config, experimental = tf.config, tf.config.experimental
    with (
        mock.patch.object(config, "list_physical_devices", autospec=True, return_value=gpus),
        mock.patch.object(config, "set_visible_devices", autospec=True) as visible,
        mock.patch.object(experimental, "set_memory_growth", autospec=True) as growth,
    ):
        hardware.claim_devices(SimpleNamespace(job=job, rank=1, neighbours=range(2)), print)
    visible.assert_called_once_with(gpus[2:], "GPU")
    assert [call.args for call in growth.call_args_list] == [(gpu, True) for gpu in gpus[2:]]


@pytest.mark.parametrize(
    ("device_type", "xla", "compiles"),
    [("GPU", True, True), ("GPU", False, False), ("CPU", True, False)],
)
def test_keras_compiles_by_itself_only_on_gpus_and_if_allowed(
    tmp_path, data, monkeypatch, device_type, xla, compiles
):
    gpu = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda *_: [gpu])
    job = make_job(tmp_path, data).model_copy(update={"distribution": Distribution(xla=xla)})
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    with hardware.compiling_as_asked(job, Placement(device_type=device_type)):
        model.compile("sgd", "mse")
        assert model.jit_compile == compiles
        model.compile("sgd", "mse", jit_compile=True)
        assert model.jit_compile


@pytest.mark.parametrize(("status", "notices"), [(0, 1), (100, 0)], ids=["GPUs", "none visible"])
def test_gpus_that_tensorflow_cannot_use_are_pointed_out(tmp_path, data, status, notices):
    def count(pointer):
        pointer.contents.value = 2
        return 0

    driver, said = SimpleNamespace(cuInit=lambda _: status, cuDeviceGetCount=count), []
    assignment = SimpleNamespace(job=make_job(tmp_path, data), rank=0, neighbours=range(1))
    with (
        mock.patch.object(cuda.ctypes, "CDLL", return_value=driver),
        mock.patch.object(tf.config, "list_physical_devices", return_value=[]),
        mock.patch.object(tf.config, "set_visible_devices"),
    ):
        assert hardware.claim_devices(assignment, said.append).device_type == "CPU"
    assert ["install tensorflow[and-cuda]" in text for text in said] == [True] * notices


def test_pips_cusolver_is_found_by_the_name_that_tensorflow_asks_for(tmp_path):
    (folder := tmp_path / "nvidia/cusolver/lib").mkdir(parents=True)
    name = "libcusolver.so.11"
    build = ["gcc", "-shared", "-x", "c", "-", f"-Wl,-soname,{name}", "-o", folder / name]
    subprocess.run(build, input=b"int stub;", check=True)

    def loads(before):
        code = f"import ctypes, {cuda.__name__} as cuda; {before}; ctypes.CDLL({name!r})"
        return not subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode

    assert (loads("pass"), loads("cuda.load_cusolver()")) == (False, True)


@pytest.mark.parametrize(
    ("gpus", "message"), [(0, "no GPU can be used"), (1, "has 1 for 2 workers")]
)
def test_a_task_that_has_asked_for_gpus_never_trains_on_the_cpu(
    tmp_path, data, monkeypatch, gpus, message
):
    job = make_job(tmp_path, data).model_copy(update={"distribution": Distribution(workers=2)})
    assignment = SimpleNamespace(job=job, rank=0, neighbours=range(2))
    assert hardware.choose_placement(assignment, gpus, print).device_type == "CPU"
    monkeypatch.setenv(ASKED_FOR_GPUS, "1")
    with pytest.raises(InputError, match=message):
        hardware.choose_placement(assignment, gpus, print)


def test_on_a_mesh_deterministic_ops_join_the_users_xla_flags(tmp_path, data, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--own")
    distribution = Distribution(strategy="keras-distribution", deterministic_ops=True)
    job = make_job(tmp_path, data).model_copy(update={"distribution": distribution})
    assert worker_environment(job)["XLA_FLAGS"] == "--own --xla_gpu_deterministic_ops=true"


def test_jax_running_out_of_memory_is_not_retried(tmp_path, data):
    # As an H100 words it.
    error = RuntimeError("RESOURCE_EXHAUSTED: Failed to get configs \nOut of memory while trying")
    assignment = SimpleNamespace(job=make_job(tmp_path, data), rank=0, term=1)
    failure = failures.describe(error, assignment, Placement(device_type="GPU"))
    assert "ran out of GPU memory with a batch of 8" in failure.message
    assert not failure.restartable


@pytest.mark.parametrize(("device_type", "hint"), [("CPU", b"ring"), ("GPU", b"nccl")])
def test_gpus_sum_with_nccl(device_type, hint):
    placement = Placement(workers=2, device_type=device_type)
    devices = Devices(placement, 0, Collective.of_replicas(placement, 0))
    operations = graphs.trace(devices.all_reduce, tf.TensorSpec([3])).graph.get_operations()
    (collective,) = (op for op in operations if op.type == "CollectiveReduceV2")
    assert collective.get_attr("communication_hint") == hint


def test_the_standby_leaves_cuda_alone(undisturbed):
    """A forked process cannot use a CUDA driver that its parent has started."""
    logs = undisturbed.dir / "logs"
    assert "cuInit" not in (logs / "term-1-standby.log").read_text()
    assert "cuInit" in (logs / "term-1-rank-0.log").read_text()


@pytest.mark.soak
def test_running_out_of_memory_names_the_batch_per_replica(tmp_path, data):
    changes = """
        class Greedy(keras.Layer):
            def call(self, x, training=False):
                if not training:
                    return x
                size = 2**47 + tf.cast(tf.reduce_sum(x) > 0, tf.int64)
                return x + tf.reduce_sum(tf.fill([size], x[0, 0]))
        model_fn = lambda _: compiled(keras.Sequential([keras.Input((4,)), Greedy(), network()]))
    """
    run = Run(tmp_path, data, module=write_module(tmp_path, changes), workers=1)
    output = run.train(expect=2, devices_per_worker=2)
    assert "ran out of CPU memory with a batch of 8 per replica" in output
    assert "gradient_accumulation_steps" in output
    assert run.status()["restarts"] == 0
