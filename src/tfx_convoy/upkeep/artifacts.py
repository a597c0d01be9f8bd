"""A pipeline's artifacts, judged by the runs that ML Metadata has on record."""

import functools
import os
import posixpath
from collections.abc import Iterator
from typing import TYPE_CHECKING

import ml_metadata
from ml_metadata.proto import metadata_store_pb2

from tfx_convoy import storage
from tfx_convoy.errors import InputError
from tfx_convoy.serving.registry import Registry
from tfx_convoy.storage import Store, lock
from tfx_convoy.upkeep.rule import Rule, Sizes, Spared, Waste, size_below
from tfx_convoy.upkeep.runs import Run

if TYPE_CHECKING:
    from ml_metadata import MetadataStore
    from ml_metadata.proto.metadata_store_pb2 import Artifact, Context

_Artifact = metadata_store_pb2.Artifact


def _opened(file: str, mode: str) -> "MetadataStore":
    config = metadata_store_pb2.ConnectionConfig(
        sqlite={"filename_uri": file, "connection_mode": mode}
    )
    return ml_metadata.MetadataStore(config)


def judge_artifacts(
    file: str, runs: list[Run], sizes: Sizes, rule: Rule
) -> Iterator[Waste | Spared]:
    """An artifact stays if any run that stays has made it or used it."""
    try:
        store = _opened(file, "READONLY")
        contexts = store.get_contexts_by_type("pipeline_run")
    except (RuntimeError, ml_metadata.errors.StatusError):
        yield Spared(file, "it cannot be read as ML Metadata, so no artifact is judged by it")
        return
    touched = {each.id: _artifacts_of(store, each) for each in contexts}
    old = {each.id for each in _old_runs(store, contexts, rule)}
    needed = {a.id for run, some in touched.items() if run not in old for a in some}
    for run, reason in _still_wanted(store, touched):
        if new := {artifact.id for artifact in touched[run]} - needed:
            needed |= new
            name = next(each.name for each in contexts if each.id == run)
            yield Spared(f"the pipeline run {name}", reason)
    inputs = [url for run in runs if run.state != "finished" for url in run.job.input_urls]
    candidates = {a.id: a for run in old for a in touched[run] if a.id not in needed}
    # An importer's artifact may be another's folder under a second id.
    taken = inputs + [a.uri for some in touched.values() for a in some if a.id in needed]
    for artifact in candidates.values():
        place = storage.absolute(artifact.uri)
        is_taken = any(f"{url}/".startswith(f"{place}/") for url in taken)
        if is_taken or not (_is_an_output(artifact) and size_below(sizes, place)):
            continue
        names = _files_of(store, artifact)
        if size := sum(sizes.get(f"{place}/{name}", 0) for name in names):
            free = functools.partial(_free, file, artifact, names, len(contexts))
            yield Waste("artifact", place, size, free)


def _artifacts_of(store: "MetadataStore", run: "Context") -> list["Artifact"]:
    executions = [each.id for each in store.get_executions_by_context(run.id)]
    events = store.get_events_by_execution_ids(executions) if executions else []
    return list(store.get_artifacts_by_id(list({event.artifact_id for event in events})))


def _old_runs(store: "MetadataStore", runs: list["Context"], rule: Rule) -> Iterator["Context"]:
    """Pipelines that share a store each keep their own newest."""
    by_pipeline: dict[str, list[Context]] = {}
    kind = store.get_context_type("pipeline").id if runs else None
    for run in runs:
        firsts = store.get_executions_by_context(run.id)[:1]
        contexts = [each for first in firsts for each in store.get_contexts_by_execution(first.id)]
        name = next((each.name for each in contexts if each.type_id == kind), "")
        by_pipeline.setdefault(name, []).append(run)
    for some in by_pipeline.values():
        yield from rule.old_among(some, lambda run: run.create_time_since_epoch / 1000)


def _still_wanted(
    store: "MetadataStore", touched: dict[int, list["Artifact"]]
) -> Iterator[tuple[int, str]]:
    names = {kind.id: kind.name for kind in store.get_artifact_types()}
    blessed = []
    for run, artifacts in touched.items():
        for artifact in artifacts:
            properties = artifact.custom_properties
            if "pushed_destination" in properties:
                base, version = posixpath.split(properties["pushed_destination"].string_value)
                registry = Registry(base)
                pushes = registry.history.all_pushes
                if version in map(str, registry.labels().values()):
                    yield run, f"its version {version} has a label"
                elif version in (
                    str(number) for number, each in pushes.items() if each.rolled_back
                ):
                    yield run, f"its version {version} was rolled back, and may need a post-mortem"
            elif names[artifact.type_id] == "ModelBlessing" and "blessed" in properties:
                blessed += [run] if properties["blessed"].int_value else []
    if blessed:
        yield max(blessed), "it has the last blessed model"


def _is_an_output(artifact: "Artifact") -> bool:
    """Those are at <pipeline root>/<component>/<key>/<execution>, unlike a user's own files."""
    mark = artifact.custom_properties.get("is_external")
    is_external = (mark and mark.int_value) or artifact.external_id
    return posixpath.basename(artifact.uri).isdecimal() and not is_external


def _files_of(store: "MetadataStore", artifact: "Artifact") -> list[str]:
    """Return those that were there when its component ended. Any later one is someone else's."""
    events = store.get_events_by_artifact_ids([artifact.id])
    number = int(posixpath.basename(artifact.uri))
    made = [e for e in events if e.type == e.OUTPUT and e.execution_id == number]
    ended = min((event.milliseconds_since_epoch for event in made), default=0) + 1
    folder = Store(artifact.uri)
    return [name for name in folder.files("") if 1000 * os.path.getmtime(folder.url(name)) <= ended]


def _free(file: str, artifact: "Artifact", names: list[str], runs_seen: int) -> bool:
    """Put it on record first, so that no cache or resolver hands out what is half deleted."""
    root = storage.absolute(artifact.uri).rsplit("/", 3)[0]
    busy = InputError(f"a run of the pipeline is under way in {root}; wait for its end")
    with lock.locked(f"{root}/{storage.HIDDEN}/lock", root, busy):
        store = _opened(file, "READWRITE")
        if len(store.get_contexts_by_type("pipeline_run")) != runs_seen:
            return False
        artifact.state = _Artifact.DELETED
        store.put_artifacts([artifact])
        Store(artifact.uri).delete_files("", names)
    return True
