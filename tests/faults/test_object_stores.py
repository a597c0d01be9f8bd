import threading
import time

import pytest

from tests.support.runs import Run
from tfx_convoy.errors import StorageError, SupersededError
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.storage import Store, find_files


def test_a_run_on_an_object_store_survives_kills(bucket, undisturbed, data, tmp_path):
    inputs = Store(f"{bucket}/inputs")
    for file in data.folder.iterdir():
        inputs.write(file.name, file.read_bytes())
    faults = [
        {"at": "commit", "step": 80, "do": "kill"},
        {"at": "step", "step": 150, "rank": 1, "do": "SIGKILL supervisor"},
        {"at": "export", "do": "kill"},
    ]
    run = Run(tmp_path, data, faults, run_dir=f"{bucket}/run", train=inputs.url("train-*"))
    first = run.train(expect=-9)
    run.train()

    assert "ports are open" not in first
    assert run.faults_fired() == 3
    assert run.model_bits() == undisturbed.model_bits()
    status = run.status()
    assert status["restart_log"][-1]["resumed_step"] == 200
    assert [checkpoint["step"] for checkpoint in status["checkpoints"]] == [160, 180, 200]
    assert status["checkpoints"][0]["path"].startswith(f"{bucket}/run/checkpoints/")
    assert {"term-2-rank-1.log", "term-2-events.jsonl"} <= set(Store(run.dir).files("logs"))
    assert Store(run.dir).files("tensorboard/train")
    assert "had already finished" in run.train()


def test_a_write_that_fails_or_is_superseded_leaves_the_old_object(bucket):
    run = RunDirectory(f"{bucket}/fenced", term=1)
    run.write("file", b"old")

    def write_half():
        with run.writer("file") as stream:
            stream.write(b"half")
            raise OSError("the source broke")

    with pytest.raises(StorageError, match="the source broke"):
        write_half()
    assert run.create("terms/000002.claim")
    with pytest.raises(SupersededError):
        run.write("file", b"new")
    assert run.read("file") == b"old"


def test_large_objects_stream_in_parts(bucket):
    content = bytes(range(256)) * 80_000
    store = Store(f"{bucket}/large")
    with store.writer("file") as stream:
        for start in range(0, len(content), 1 << 20):
            stream.write(content[start : start + (1 << 20)])
    assert store.read("file") == content
    assert store.read_ranges([("file", 3, 5), ("file", 256, 258)]) == [b"\3\4", b"\0\1"]
    assert [size for _, size, _ in find_files(store.root)] == [len(content)]


def test_only_one_claim_wins(bucket):
    if bucket.startswith("gs"):
        pytest.xfail("the emulator ignores create-only preconditions")
    store = Store(f"{bucket}/claims")
    assert [store.create("claim"), store.create("claim")] == [True, False]


def test_a_missing_bucket_is_named(bucket, data, tmp_path):
    run = Run(tmp_path, data, run_dir=f"{bucket}-absent/run")
    output = run.train(expect=1)
    assert f"{bucket}-absent/run" in output.splitlines()[-1]
    assert "Traceback" not in output


@pytest.mark.soak
def test_a_store_that_falls_silent_in_a_run_is_reported_within_two_minutes(
    bucket, proxy, undisturbed, data, tmp_path
):
    run = Run(
        tmp_path, data, [{"at": "step", "step": 30, "do": "gate"}], run_dir=f"{bucket}/silent"
    )
    is_back = threading.Event()
    with run.start() as process:
        run.wait_at_gate()
        proxy.intercept, started = lambda _, forward: is_back.wait() and forward(), time.monotonic()
        run.open_gate()
        line = next(line for line in process.stdout if line.startswith("Restart"))
        seconds = time.monotonic() - started
        is_back.set()
        process.communicate()
    assert ("check the store" in line, seconds < 120, process.returncode) == (True, True, 0)
    assert run.model_bits() == undisturbed.model_bits()
