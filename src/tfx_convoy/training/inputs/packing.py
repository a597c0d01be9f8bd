"""The workers' part in packing: each sees to some of the files, and checks their records."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from pydantic import TypeAdapter

from tfx_convoy import storage
from tfx_convoy.config.data_files import DataFile, Split
from tfx_convoy.config.options import CACHE_SIZE_GB
from tfx_convoy.config.spec import JobSpec
from tfx_convoy.data.layout import layout_for
from tfx_convoy.data.packed import PackedFile, PackedSplit
from tfx_convoy.data.packing.cache import Cache, key_for, whole_manifest
from tfx_convoy.data.packing.helpers import in_another_process
from tfx_convoy.data.packing.orders import Outcome, PackOrder, carry_out, look_up
from tfx_convoy.errors import InputError
from tfx_convoy.run import rundir
from tfx_convoy.run.events import Assignment, Packed
from tfx_convoy.run.rundir import PackManifest, RunDirectory
from tfx_convoy.run.status import WARNING
from tfx_convoy.storage import Store
from tfx_convoy.training.collectives.reducer import Reducer, broadcast_bytes
from tfx_convoy.training.model.features import Features
from tfx_convoy.training.process.agent_client import AgentClient

_FILES_AT_ONCE = 16
_WORTH_A_PROCESS = 32 << 20  # bytes of a file; one takes half a second to start


class _Task(NamedTuple):
    split: Split
    place: int
    file: DataFile
    before: PackManifest | None
    """Of a copy that has been damaged or evicted since."""

    @property
    def folder(self) -> str:
        return rundir.pack_folder(self.split, self.place)


class SplitPacker:
    def __init__(
        self, given: Assignment, features: Features, workers: Reducer, agent: AgentClient
    ) -> None:
        self._job = given.job
        self._run = RunDirectory(given.job.run_dir, given.term)
        self._is_first_attempt = given.attempt == 1
        self._is_resuming = bool(given.checkpoints)
        self._features, self._layout = features, layout_for(features.spec)
        self._workers = workers
        self._agent = agent

    def splits(self) -> dict[Split, PackedSplit]:
        """Every worker must call this."""
        job, workers = self._job, self._workers
        self._agent.enter("packing")
        reused = self._pack(self._own_tasks())
        self._agent.enter("waiting")
        counts = workers.all_reduce(np.array([len(reused), sum(reused)], np.int64))
        self._agent.enter("restoring")
        if job.packing.cache_dir and workers.rank == 0 and (counts[0] or self._is_first_attempt):
            self._tend_cache(job.packing.cache_dir, *counts)
        if workers.rank == 0 and self._is_first_attempt and self._is_resuming:
            self._tell_of_gone_files()
        return {name: self._open(name, files) for name, files in job.splits.items() if files}

    def _own_tasks(self) -> list[_Task]:
        """Beam gets all of them in one job, from the chief."""
        job, rank = self._job, self._workers.rank
        tasks = [
            _Task(split, place, file, None)
            for split, files in job.splits.items()
            for place, file in enumerate(files)
        ]
        tasks.sort(key=lambda task: -task.file.size)  # dealt out in turn, the shares are alike
        if job.packing.beam_args:
            tasks = [] if rank else tasks
        else:
            tasks = tasks[rank :: self._workers.size]
        return [task for task in self._run.at_once(self._unless_packed, tasks) if task]

    def _unless_packed(self, task: _Task) -> _Task | None:
        manifest = self._run.pack_manifest(task.split, task.place)
        is_whole = manifest is not None and manifest.is_whole
        if manifest and is_whole and (place := manifest.cached_at):
            # A cache that this command does not name may be out of the workers' reach.
            is_in_reach = storage.is_local(place) or not self._job.is_local
            is_whole = is_in_reach and whole_manifest(Store(place)) is not None
        return None if is_whole else task._replace(before=manifest)

    def _pack(self, tasks: list[_Task]) -> list[bool]:
        """For each, whether the cache had it."""
        if not tasks:
            return []
        job = self._job
        stored = self._run.read_document(rundir.JOB, JobSpec) or job
        orders = {task.folder: self._order(task, stored) for task in tasks}
        workers_here = -(-job.distribution.workers // job.agents)
        cores = min(len(os.sched_getaffinity(0)), (os.cpu_count() or 1) // workers_here)
        threads = max(1, min(_FILES_AT_ONCE, cores, len(tasks)))
        from_beam = self._on_beam(tasks, orders) if job.packing.beam_args else {}

        def pack(task: _Task) -> bool:
            order, is_checked = orders[task.folder], False
            if not (outcome := from_beam.get(task.folder) or self._look_up(task, order)):
                if threads > 1 and task.file.size >= _WORTH_A_PROCESS:
                    (outcome,) = in_another_process([order])
                else:
                    outcome = carry_out(order, self._features.check_records)
                    is_checked = not outcome.is_reused
            self._commit(task, outcome.result(), is_checked=is_checked)
            return outcome.is_reused

        # Waiting for a store takes no core.
        pool = ThreadPoolExecutor(threads if job.is_local else max(threads, 4), "convoy_pack")
        try:
            return list(pool.map(pack, tasks))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _order(self, task: _Task, stored: JobSpec) -> PackOrder:
        keys = stored.mix_keys.get(task.split)
        return PackOrder(
            file=task.file,
            wanted=self._features.wanted,
            mix_key=keys[task.place] if keys else 0,
            run_dir=self._run.root,
            term=self._run.term,
            folder=task.folder,
            cache_dir=self._job.packing.cache_dir,
            # Evaluation parses records inside its own step.
            layout=self._layout if task.split == "train" else None,
        )

    def _look_up(self, task: _Task, order: PackOrder) -> Outcome | None:
        if not Store(task.file.url).exists(""):
            raise InputError(
                f"{task.file.url} is gone, and the run has no whole packed copy of it; "
                "restore the file, then run again"
            )
        return look_up(order)

    def _on_beam(self, tasks: list[_Task], orders: dict[str, PackOrder]) -> dict[str, Outcome]:
        known = self._run.at_once(lambda task: self._look_up(task, orders[task.folder]), tasks)
        outcomes = {outcome.folder: outcome for outcome in known if outcome}
        if rest := [order for folder, order in orders.items() if folder not in outcomes]:
            found = in_another_process(rest, self._job.packing.beam_args)
            outcomes |= {outcome.folder: outcome for outcome in found}
            self._agent.notice(f"Beam has packed {len(found)} of the {len(tasks)} files.")
        if len(outcomes) < len(orders):
            raise InputError(
                f"Beam's workers do not see the run directory {self._run.root}; "
                "put it on an object store"
            )
        return outcomes

    def _commit(self, task: _Task, manifest: PackManifest, *, is_checked: bool) -> None:
        if task.before and task.before.source_sha256 != manifest.source_sha256:
            raise InputError(
                f"{task.file.url} has changed since this run first read it, and its packed copy "
                "is lost; restore the file, or use a new run directory"
            )
        packed = PackedFile(self._run, task.split, task.place, manifest)
        folder, mark = Store(packed.folder), f"checked-{key_for(self._features.demands)}"
        if not (manifest.layout or (manifest.cached_at and folder.exists(mark))):
            before = 0
            for records in () if is_checked else packed.parts_in_order():
                self._features.check_records(records, task.file.url, before)
                before += len(records)
            if manifest.cached_at:
                folder.write(mark, b"")
        self._run.write(f"{task.folder}/{rundir.MANIFEST}", manifest.to_bytes())
        if not task.before:  # or a copy that is damaged again and again would count as progress
            self._agent.send(Packed(file=task.file.url, records=sum(manifest.part_records)))

    def _tell_of_gone_files(self) -> None:
        urls = [file.url for files in self._job.splits.values() for file in files]
        with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            found = pool.map(lambda url: Store(url).exists(""), urls)
        if gone := [url for url, is_there in zip(urls, found, strict=True) if not is_there]:
            self._agent.notice(
                f"{len(gone)} of the data files are gone, such as {gone[0]}. "
                "The run goes on with its packed copy of them."
            )

    def _tend_cache(self, url: str, files: int, reused: int) -> None:
        if files:
            self._agent.notice(f"The cache had {reused} of the {files} data files.")
        limit = self._job.packing.cache_size_gb or CACHE_SIZE_GB
        if (left := Cache(url).trim(limit * 1e9) / 1e9) > limit:
            self._agent.notice(
                f"{WARNING}The cache holds {left:.3g} GB, over its limit of {limit:g}, and runs "
                "need all of it. Raise --cache-size-gb."
            )

    def _open(self, split: Split, files: list[DataFile]) -> PackedSplit:
        """The chief alone reads the manifests, of which there may be thousands."""
        workers, listing = self._workers, TypeAdapter(list[PackManifest | None])
        found = [] if workers.rank else self._run.pack_manifests(split, len(files))
        manifests = listing.validate_json(broadcast_bytes(workers, listing.dump_json(found)))
        for manifest in manifests if self._job.agents > 1 and self._is_first_attempt else ():
            place = manifest and manifest.cached_at
            if place and storage.is_local(place) and not Store(place).exists(rundir.MANIFEST):
                raise InputError(
                    f"rank {workers.rank} does not see {place}; give a --cache-dir that all nodes "
                    "share, or one on an object store"
                )
        return PackedSplit(self._run, split, files, manifests)
