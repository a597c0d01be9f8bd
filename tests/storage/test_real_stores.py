"""What S3, GCS and NFS do and their test servers do not. A proxy gives the documented answers."""

import errno
import json
import socket
import threading
import time

import fsspec
import pytest

from tests.support.runs import Run, cli
from tests.support.serving import dummy_model, push
from tests.support.store_proxy import Answer, s3_error
from tfx_convoy import storage
from tfx_convoy.errors import InputError, LastingStorageError, StorageError
from tfx_convoy.storage import Store, client_internals, lock, mounts

on_s3 = pytest.mark.parametrize("bucket", ["s3"], indirect=True)
on_gcs = pytest.mark.parametrize("bucket", ["gs"], indirect=True)


def gcs_error(status, message):
    return Answer(status, json.dumps({"error": {"code": status, "message": message}}).encode())


def answering_puts(proxy, *answers):
    """Each takes the way to pass the request on. Later writes are just passed on."""
    waiting = list(answers)
    proxy.intercept = lambda request, forward: (
        waiting.pop(0)(forward) if waiting and request.method == "PUT" else forward()
    )


@on_s3
def test_a_create_that_s3_refuses_in_a_race_is_tried_again(bucket, proxy):
    answering_puts(proxy, lambda _: s3_error(409, "ConditionalRequestConflict"))
    assert Store(bucket).create("raced")


@on_s3
def test_a_create_whose_answer_is_lost_does_not_lose_to_itself(bucket, proxy):
    answering_puts(proxy, lambda forward: forward() and s3_error(500, "InternalError"))
    assert Store(bucket).create("repeated")
    assert [request.method for request in proxy.requests] == ["PUT", "PUT", "GET"]


@on_s3
def test_a_412_that_names_no_condition_is_a_lost_race(bucket, proxy):
    assert Store(bucket).create("taken")
    answering_puts(proxy, lambda _: s3_error(412, "PreconditionFailed"))
    assert not Store(bucket).create("taken")


@on_s3
def test_a_create_that_keeps_failing_is_no_lost_race(bucket, proxy):
    answering_puts(proxy, *[lambda _: s3_error(409, "ConditionalRequestConflict")] * 9)
    with pytest.raises(StorageError, match="ConditionalRequestConflict"):
        Store(bucket).create("never")


@on_gcs
@pytest.mark.parametrize("status", [401, 403])
def test_gcs_denying_access_is_not_taken_for_an_outage(bucket, proxy, status):
    proxy.intercept = lambda *_: gcs_error(status, "Caller does not have storage.objects.get")
    with pytest.raises(LastingStorageError, match=r"objects\.get.*check the permissions"):
        Store(bucket).read("file")


@on_gcs
def test_a_zonal_bucket_is_refused(bucket, proxy):
    zonal = Answer(200, b'{"locationType": "zone", "storageClass": "RAPID"}')
    proxy.intercept = lambda request, forward: (
        zonal if request.path.endswith("/b/runs") else forward()
    )
    with pytest.raises(InputError, match="is a zonal bucket"):
        Store(f"{bucket}/zonal").create("claim")


@on_gcs
def test_a_lock_copes_with_one_write_a_second_to_an_object(bucket, proxy):
    written, refused = [-1.0], []

    def limit(request, forward):
        if request.method != "GET" and request.size > 100:  # the holder's note
            if time.monotonic() - written[-1] < 1:
                refused.append(request)
                return gcs_error(429, "The object exceeded the rate limit for mutation operations")
            written.append(time.monotonic())
        return forward()

    proxy.intercept = limit
    with lock.locked(f"{bucket}/limited/lock", bucket):
        time.sleep(0.3)
    assert refused
    assert json.loads(Store(bucket).read("limited/lock/1"))["released"]


def test_uploads_that_are_cut_short_leave_the_test_server_answering(bucket, proxy):
    for _ in range(5):
        with socket.create_connection(("127.0.0.1", proxy.server_port)) as killed:
            killed.sendall(b"PUT /runs/cut HTTP/1.1\r\nHost: s\r\nContent-Length: 9\r\n\r\n")
    time.sleep(0.2)
    assert Store(bucket).files("cut") == {}


@pytest.fixture
def silenced(proxy):
    """Set it to have the store answer again."""
    proxy.intercept = lambda _, forward: is_back.wait() and forward()
    yield (is_back := threading.Event())
    is_back.set()


def test_a_silent_store_is_given_up_and_used_again_once_it_answers(bucket, silenced, monkeypatch):
    monkeypatch.setattr(client_internals, "SILENCE_SECONDS", 1)
    monkeypatch.setattr(client_internals, "_LEAST_SECONDS", 0.2)
    store = Store(f"{bucket}/silent")
    for request in (store.files, store.exists, lambda name: store.write(name, bytes(9 << 20))):
        with pytest.raises(StorageError, match=r"no answer for \d+ s; check the store"):
            request("name")
    monkeypatch.undo()
    silenced.set()
    assert store.files("") == {}


@pytest.mark.soak
@pytest.mark.parametrize("command", ["status", "versions", "train"])
def test_a_command_reports_a_silent_store_within_two_minutes(
    bucket, silenced, data, tmp_path, command
):
    started, place = time.monotonic(), f"{bucket}/silent"
    words = (
        Run(tmp_path, data, run_dir=place).arguments() if command == "train" else [command, place]
    )
    assert "check the store" in cli(*words, expect=1)
    assert time.monotonic() - started < 120


def test_a_hierarchical_bucket_is_left_with_no_empty_folders(monkeypatch):
    """Like such a bucket, fsspec's store in memory keeps a folder that has lost its files."""
    memory = fsspec.filesystem("memory")
    monkeypatch.setattr(storage.store, "file_system", lambda url: (memory, f"/{url[5:]}"))
    memory.mkdir("/hierarchical/serving/7/variables")
    store = Store("gs://hierarchical/serving")
    memory.pipe_file("/hierarchical/serving/7/variables/data", b"weights")
    store.delete_folder("7")
    assert store.children("") == []
    store.delete_folder("")
    Store("gs://hierarchical").delete_folder("")
    assert memory.exists("/hierarchical")


def test_a_stale_nfs_handle_is_opened_again(tmp_path, monkeypatch):
    store = Store(str(tmp_path))
    store.write("status", b"new")
    errors, read = [OSError(errno.ESTALE, "Stale file handle")], store._fs.cat_file

    def as_nfs(path):
        if errors:
            raise errors.pop()
        return read(path)

    monkeypatch.setattr(store._fs, "cat_file", as_nfs)
    assert store.read("status") == b"new"


def test_a_mounted_bucket_is_told_from_a_disk(tmp_path, monkeypatch):
    table = tmp_path / "mounts"
    table.write_text(
        "/dev/sda1 / ext4 rw 0 0\n"
        f"models {tmp_path}/my\\040bucket fuse.gcsfuse rw 0 0\n"
        f"tmpfs {tmp_path}/my\\040bucket/scratch tmpfs rw 0 0\n"
        f"mountpoint-s3 {tmp_path}/s3 fuse rw 0 0\n"
    )
    monkeypatch.setattr(mounts, "MOUNTS", table)
    places = ["my bucket/run", "s3", "my bucket/scratch/run", "my bucket 2"]
    assert [storage.is_on_disk(f"{tmp_path}/{p}") for p in places] == [False, False, True, True]

    def refuse(*_):
        raise OSError(errno.EMFILE, "as gcsfuse answers the rename of a folder")

    monkeypatch.setattr("os.rename", refuse)
    version = push(dummy_model(tmp_path / "model"), tmp_path / "my bucket/serving")
    assert (tmp_path / f"my bucket/serving/{version}/saved_model.pb").exists()
