import gzip
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

from tests.data.packing import order_for
from tests.support.data import write_records
from tfx_convoy.config.data_files import find_data_files
from tfx_convoy.config.options import split_evenly
from tfx_convoy.data.feed import RecordFeed
from tfx_convoy.data.order import DataOrder
from tfx_convoy.data.packed import PackedSplit
from tfx_convoy.data.packing import parts
from tfx_convoy.data.packing.orders import carry_out
from tfx_convoy.data.sources.tfrecord import read_records
from tfx_convoy.errors import InputError, StorageError
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.storage import Store

RECORDS = [b"", b"\0", b"ends with zeros\0\0", bytes(range(256)) * 9]


def packed(folder, records):
    run = RunDirectory(str(folder / "run"))
    files = find_data_files("train", [str(write_records(folder / "source", records))])
    manifest = carry_out(order_for(files[0].url, run.root)).result()
    return run, PackedSplit(run, "train", files, [manifest])


@pytest.mark.parametrize("compression", ["GZIP", ""])
def test_files_are_told_apart_by_content_not_by_name(tmp_path, compression):
    path = write_records(tmp_path / "data.gz", RECORDS, compression)
    assert list(read_records(str(path))) == RECORDS


def test_a_plain_file_that_begins_like_gzip(tmp_path):
    path = write_records(tmp_path / "data", [bytes(0x088B1F)], "")
    assert path.read_bytes().startswith(b"\x1f\x8b\x08")
    assert list(read_records(str(path))) == [bytes(0x088B1F)]


def test_gzip_files_that_were_concatenated(tmp_path):
    path = write_records(tmp_path / "data", RECORDS)
    path.write_bytes(path.read_bytes() * 2)
    assert list(read_records(str(path))) == RECORDS * 2


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:-9], "damaged at record 4 .the file is cut short"),
        (lambda data: data[:-9] + b"?" + data[-8:], "damaged at record 4 .a wrong checksum"),
        (lambda data: data[:17] + b"?" + data[18:], "damaged at record 2 .a bad header"),
        (lambda data: gzip.compress(data)[:-4], "damaged at record .* .GZIP"),
        (lambda _: b"fare,tips\n1,2\n", "is not a TFRecord file.*fare,tips"),
        (lambda _: gzip.compress(b"fare,tips\n1,2\n"), "is not a TFRecord file.*fare,tips"),
    ],
)
def test_damage_is_named_with_its_file(tmp_path, spoil, message):
    path = write_records(tmp_path / "data", RECORDS, "")
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(InputError, match=f"{path} .*{message}"):
        list(read_records(str(path)))


def test_records_reach_the_graph_byte_for_byte(tmp_path):
    _, data = packed(tmp_path, RECORDS)
    order = DataOrder.for_data(data.records, data.record_bytes, 4, seed=0)
    spec = {"text": tf.io.FixedLenFeature([], tf.string)}
    features = SimpleNamespace(
        spec=spec,
        read=tf.identity,
        for_training=lambda x: (x, x),
        with_rows_told=lambda batch, _: batch,
    )
    iterator = RecordFeed(features, range(4)).start(data, order, 0)
    for _ in range(3):
        assert sorted(next(iterator)[1].numpy()) == sorted(RECORDS)


@pytest.mark.parametrize("count", [600, 30_000])
def test_each_worker_reads_its_share_of_one_file(tmp_path, count, monkeypatch):
    records = [number.to_bytes(4) * 250 for number in range(count)]
    _, data = packed(tmp_path, records)
    order = DataOrder.for_data(data.records, data.record_bytes, 30, seed=0)
    read_ranges, seen = Store.read_ranges, []
    for slots in split_evenly(30, 3):
        sizes = []

        def counting(store, ranges, sizes=sizes):
            sizes.append(sum(stop - start for _, start, stop in ranges))
            return read_ranges(store, ranges)

        monkeypatch.setattr(Store, "read_ranges", counting)
        stream, own = order.record_ids(0, slots), []
        while len(own) < count // 3:
            own += list(data.read(next(stream)))
        seen += own
        assert sum(sizes) == pytest.approx(data.record_bytes / 3, rel=0.02)
        assert max(sizes) < 6 << 20  # a third of a span, however large the file
    assert sorted(seen) == records


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: data[:-1] + b"?",
        lambda data: data[:20],
        lambda data: bytes(len(data)),
        lambda data: b"\xff" * len(data),
    ],
)
def test_damage_to_the_packed_copy_is_caught(tmp_path, spoil):
    run, data = packed(tmp_path, [b"first", b"second", b"third"])
    (part,) = tmp_path.glob("run/data/train/*/part-*")
    part.write_bytes(spoil(part.read_bytes()))
    with pytest.raises(StorageError, match=r"run/data.* is damaged; the next start packs it"):
        data.read(np.arange(3))
    assert not run.pack_manifest("train", 0).is_whole


def test_a_change_to_any_byte_names_its_record(tmp_path):
    records, path = [b"first", b"", b"the third", b"4th.."], tmp_path / "records"
    with tf.io.TFRecordWriter(str(path)) as writer:
        for record in records:
            writer.write(record)
    whole = path.read_bytes()
    owners = [number for number, each in enumerate(records, 1) for _ in range(len(each) + 16)]
    for place, (byte, number) in enumerate(zip(whole, owners, strict=True)):
        path.write_bytes(whole[:place] + bytes([byte ^ 1]) + whole[place + 1 :])
        with pytest.raises(InputError, match=f"damaged at record {number} "):
            list(read_records(str(path)))


def test_the_failed_write_of_a_last_part_is_not_lost(tmp_path):
    (tmp_path / parts.name_of(0)).mkdir()
    writer = parts.PartWriter(Store(str(tmp_path)), 0)
    with pytest.raises(InputError, match="Is a directory"), writer:
        writer.add([b"record"], 1, 6)
