"""A worker's share in making the run's seekable copy of the data."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from tfx_convoy.config.spec import DataFile, JobSpec, Split
from tfx_convoy.data.packed import pack_file
from tfx_convoy.run.events import Packed
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.training.model.features import Features

_THREADS = 4


def pack_share(
    job: JobSpec, run: RunDirectory, features: Features, rank: int, report: Callable[[Packed], None]
) -> None:
    def pack(item: tuple[Split, int, DataFile]) -> None:
        split, index, file = item
        if run.pack_manifest(split, index) is None:
            manifest = pack_file(run, split, index, file, features.source, features.check_records)
            report(Packed(file=file.url, records=sum(manifest.part_records)))

    items = [(split, *item) for split, files in job.splits.items() for item in enumerate(files)]
    items.sort(key=lambda item: -item[2].size)  # dealt out in turn, the shares are about equal
    pool = ThreadPoolExecutor(min(_THREADS, len(os.sched_getaffinity(0))), "convoy_pack")
    try:
        list(pool.map(pack, items[rank :: job.distribution.workers]))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
