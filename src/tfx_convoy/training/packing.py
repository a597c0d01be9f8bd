"""A worker's share in making the run's seekable copy of the data."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from pydantic import TypeAdapter

from tfx_convoy.config.spec import DataFile, JobSpec, Split
from tfx_convoy.data.packed import PackedSplit, pack_file
from tfx_convoy.run.events import Packed
from tfx_convoy.run.rundir import PackManifest, RunDirectory
from tfx_convoy.training.model.features import Features
from tfx_convoy.training.reduce.reducer import Reducer, broadcast_bytes

_THREADS = 4


def pack_share(
    job: JobSpec, run: RunDirectory, features: Features, rank: int, report: Callable[[Packed], None]
) -> None:
    def pack(item: tuple[Split, int, DataFile]) -> None:
        split, index, file = item
        manifest = pack_file(run, split, index, file, features.source, features.check_records)
        report(Packed(file=file.url, records=sum(manifest.part_records)))

    items = [(split, *item) for split, files in job.splits.items() for item in enumerate(files)]
    items.sort(key=lambda item: -item[2].size)  # dealt out in turn, the shares are about equal
    own = items[rank :: job.distribution.workers]
    packed = run.at_once(lambda item: run.pack_manifest(*item[:2]), own)
    pool = ThreadPoolExecutor(min(_THREADS, len(os.sched_getaffinity(0))), "convoy_pack")
    try:
        list(pool.map(pack, [item for item, done in zip(own, packed, strict=True) if not done]))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def open_splits(job: JobSpec, run: RunDirectory, workers: Reducer) -> dict[Split, PackedSplit]:
    """The chief alone reads the manifests, of which there may be thousands."""
    listing, splits = TypeAdapter(list[PackManifest | None]), {}
    for name, files in job.splits.items():
        if files:
            found = [] if workers.rank else run.pack_manifests(name, len(files))
            manifests = listing.validate_json(broadcast_bytes(workers, listing.dump_json(found)))
            splits[name] = PackedSplit(run, name, files, manifests)
    return splits
