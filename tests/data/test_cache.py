import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.data.packing import order_for
from tests.support.data import example, write_records
from tests.support.modules import write_module
from tests.support.runs import Run, wait_for
from tfx_convoy.data.packed import PackedFile
from tfx_convoy.data.packing.cache import Cache
from tfx_convoy.data.packing.helpers import in_another_process
from tfx_convoy.data.packing.orders import carry_out, look_up
from tfx_convoy.errors import InputError
from tfx_convoy.run import rundir
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.run.status import Status


def records_of(outcome):
    packed = PackedFile(None, "train", 0, outcome.result())
    return [record for part in packed.parts_in_order() for record in part]


def pack(folder, name, records=None, run="run"):
    if records:
        write_records(folder / name, records, "")
    return carry_out(order_for(folder / name, folder / run, folder / "cache"))


def test_content_decides_and_neither_name_nor_time(tmp_path):
    assert not pack(tmp_path, "a", [b"one"]).is_reused
    assert look_up(order_for(tmp_path / "a", tmp_path / "other", tmp_path / "cache")).is_reused
    assert pack(tmp_path, "copy", [b"one"]).is_reused
    before = (tmp_path / "a").stat()
    write_records(tmp_path / "a", [b"two"], "")
    os.utime(tmp_path / "a", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert records_of(pack(tmp_path, "a")) == [b"two"]


def test_a_killed_packer_leaves_nothing_that_counts_and_of_racers_one_does_the_work(tmp_path):
    records = [number.to_bytes(4) for number in range(400_000)]
    order = order_for(write_records(tmp_path / "a", records), tmp_path / "run", tmp_path / "cache")
    command = [sys.executable, "-m", "tfx_convoy.data.packing.helpers", str(os.getpid())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as packer:
        packer.stdin.write(order.model_dump_json())
        packer.stdin.close()
        wait_for(lambda: any(tmp_path.glob("cache/packs/*/part-00001")))
        packer.send_signal(signal.SIGKILL)
    assert look_up(order) is None
    with ThreadPoolExecutor() as pool:
        outcomes = [found for (found,) in pool.map(in_another_process, [[order]] * 3)]
    assert sorted(outcome.is_reused for outcome in outcomes) == [False, True, True]
    assert records_of(outcomes[0]) == records


def test_eviction_takes_what_is_least_needed_and_never_an_only_copy(tmp_path):
    states = {"live": "training", "only": "stopped", "stopped": "stopped", "old": "finished"}
    places = {}
    for name in [*states, "deleted"]:
        places[name] = Path(
            pack(tmp_path, name, [name.encode().ljust(9000)], f"{name}.run").result().cached_at
        )
        if name in states:
            status = Status(total_steps=1, state=states[name])
            RunDirectory(f"{tmp_path}/{name}.run").write(rundir.status_file(1), status.to_bytes())
    (tmp_path / "only").unlink()
    (tmp_path / "cache/packs/notes.txt").write_text("a user's")
    for entries in (5, 4, 3, 2, 1):
        left = Cache(f"{tmp_path}/cache").trim(entries * 10_000)
        kept = ["live", "only", "stopped", "deleted", "old"][: max(2, entries)]
        assert {name for name, place in places.items() if place.exists()} == set(kept)
        assert left // 9000 == len(kept)
    assert (tmp_path / "cache/packs/notes.txt").exists()
    assert len(list(tmp_path.glob("cache/digests/*"))) == len(list(tmp_path.glob("cache/users/*")))


@pytest.fixture(scope="module")
def spans(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("spans")
    for span in range(31):
        rows = data.train[8 * span : 8 * span + 8]
        write_records(folder / f"span-{span:02d}", [example(**row) for row in rows])
    return sorted(folder.iterdir())


def night(folder, data, files, changes="", **options):
    folder.mkdir()
    module = write_module(folder, changes)
    return Run(folder, data, module=module, train=files, eval=None, steps=20, **options)


def test_a_rolling_window_packs_only_its_new_span_and_trains_the_same_model(tmp_path, data, spans):
    cache = {"cache_dir": tmp_path / "cache"}
    assert "had 0 of the 30" in night(tmp_path / "1", data, spans[:30], **cache).train()
    written = {part: part.stat().st_mtime_ns for part in tmp_path.glob("cache/packs/*/part-*")}
    second = night(tmp_path / "2", data, spans[1:], **cache)
    assert "The cache had 29 of the 30 data files." in second.train()
    assert written == {part: part.stat().st_mtime_ns for part in written}
    assert not list(second.dir.glob("data/*/*/part-*"))
    uncached = night(tmp_path / "3", data, spans[1:])
    uncached.train()
    assert second.model_bits() == uncached.model_bits()


def test_cached_records_are_checked_again_for_another_spec(tmp_path, data):
    rows = [example(**row) for row in data.train[:50]] + [example(x=[0.0] * 4, label=1)]
    file, options = write_records(tmp_path / "a", rows), {"cache_dir": tmp_path / "c", "workers": 1}
    assert "over its limit of 1e-09" in night(tmp_path / "1", data, file, **options).train(
        cache_size_gb=1e-9
    )
    stricter = "SPEC['weight'] = tf.io.FixedLenFeature([], tf.float32)"
    second = night(tmp_path / "2", data, file, stricter, sample_weight_key="weight", **options)
    assert f"record 51 of {file} has no weight" in second.train(expect=2)


def test_a_run_heals_its_copy_and_resumes_without_its_source(tmp_path, data, undisturbed):
    source = shutil.copytree(data.folder, tmp_path / "source")
    files = {"train": source / "train-*", "eval": source / "eval.gz"}
    run = Run(tmp_path, data, cache_dir=tmp_path / "cache", **files)
    run.train(steps=40)
    part = Path(RunDirectory(str(run.dir)).pack_manifest("train", 1).cached_at, "part-00000")
    part.write_bytes(part.read_bytes()[:-1] + b"?")
    assert "is damaged; the next start packs it again" in run.train(steps=80)
    shutil.rmtree(source)
    assert "no train files match" in run.train(expect=2, train=source / "trian-*")
    assert "4 of the data files are gone" in run.train()
    assert run.model_bits() == undisturbed.model_bits()
    shutil.rmtree(tmp_path / "cache")
    assert "is gone, and the run has no whole packed copy" in run.train(expect=2, steps=201)


@pytest.mark.locked
def test_beam_packs_the_same_data(tmp_path, data, undisturbed):
    run = Run(tmp_path, data, beam_arg=["--runner=FnApiRunner", "--sdk_container_image=unused"])
    assert "Beam has packed 4 of the 4 files." in run.train()
    assert run.model_bits() == undisturbed.model_bits()
    with pytest.raises(InputError, match=r"Beam cannot pack the data: .*Nonesuch"):
        in_another_process([order_for(data.folder / "eval.gz", run.dir)], ["--runner=Nonesuch"])


def test_a_size_without_a_cache_is_refused(tmp_path, data):
    assert "give --cache-dir too" in Run(tmp_path, data, cache_size_gb=1).train(expect=2)
