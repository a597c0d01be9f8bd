"""Tells whether two jobs are the same run, and if not, how they differ."""

import difflib
import hashlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tfx_convoy import storage
from tfx_convoy.config import secrecy
from tfx_convoy.config.data_files import DataFile, Split, partition_of
from tfx_convoy.config.module_sources import ModuleSources
from tfx_convoy.config.spec import JobSpec
from tfx_convoy.run.rundir import RunDirectory

_DIFF_LINES = 20
_STRING = re.compile(r"'[^']*'|\"[^\"]*\"")


def _fixed_values(job: JobSpec) -> dict[str, object]:
    values: dict[str, object] = (
        job.recipe.model_dump(mode="json") if job.recipe else job.program.fixed_values
    )
    for name, pinned in job.pinned_inputs.items():
        values[f"{name}_digest"] = pinned and pinned.digest
    if job.distribution.shards:  # A setting at its default stays out of a run's name.
        values["shards"] = job.distribution.shards
    return values


def run_key(job: JobSpec) -> str:
    """Name the run after its inputs, code and settings, but not after its workers."""
    files = [[file.model_dump() for file in files] for files in job.splits.values()]
    facts = [_fixed_values(job), job.module.code(), files, job.steps, job.epochs]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:20]


def differences(run: RunDirectory, old: JobSpec, new: JobSpec) -> list[str]:
    """Return each reason why `new` cannot carry on from what `old` did, with both values."""
    before, now = ({"seed": 0, "shards": None} | _fixed_values(job) for job in (old, new))
    found = [
        f"{name.replace('_', ' ')}: was {_shown(name, before)}, now {_shown(name, now)}"
        for name in before
        if not secrecy.is_same(before[name], now.get(name))
    ]
    if old.module.code() != new.module.code():
        found.append(_code_difference(old.module, new.module))
    for split, files in new.splits.items():
        if difference := _data_difference(
            run, split, old.splits[split], files, packs=not old.run_fn
        ):
            found.append(f"{split} data: {difference}")
    return found


def _shown(name: str, values: dict[str, Any]) -> str:
    mask = secrecy.masked_words if name == "arguments" else secrecy.masked
    return json.dumps(mask(values[name]) if name in values else None)


def _masked_line(line: str) -> str:
    """A line of code may set a secret, as a value or as a default."""
    names = re.findall(r"\w+", line)
    is_named = any(secrecy.is_secret(name, "value", is_variable=name.isupper()) for name in names)
    return _STRING.sub(secrecy.MASK, line) if is_named or secrecy.is_secret("", line) else line


def _code_difference(old: ModuleSources, new: ModuleSources) -> str:
    was, now = ("\n".join(module.code().values()).splitlines() for module in (old, new))
    changes = list(difflib.unified_diff(was, now, n=0, lineterm=""))[2:]
    lines = [_masked_line(line) for line in changes if not line.startswith("@@")][:_DIFF_LINES]
    title = f"model code: was (-) {old.folder}/{old.main}, now (+) {new.folder}/{new.main}"
    return "\n    ".join([title, *lines])


def _data_difference(
    run: RunDirectory, split: Split, old: list[DataFile], new: list[DataFile], *, packs: bool
) -> str | None:
    """A run that `packs` its data has checksums. Any other goes by the files' names and times."""
    if [file.size for file in old] != [file.size for file in new]:
        return f"was {_describe(old)}, now {_describe(new)}"

    def content_difference(index: int) -> str | None:
        packed, file = run.pack_manifest(split, index), new[index]
        if packed is None and not packs and file != old[index]:
            return f"was {old[index].url} as of then, now {file.url} as written since"
        if packed is None or file == old[index]:
            return None
        if packed.source_ranges and partition_of(file.url) != partition_of(old[index].url):
            return f"was {old[index].url}, now {file.url}, which is in another partition"
        # A moved or copied file has a new stamp, and is still the same data.
        digest = storage.file_digest(file.url, packed.source_ranges)
        if digest == packed.source_sha256:
            return None
        was = f"{packed.source_url} (sha256 {packed.source_sha256[:12]})"
        return f"was {was}, now {file.url} (sha256 {digest[:12]})"

    with ThreadPoolExecutor() as pool:
        return next(filter(None, pool.map(content_difference, range(len(new)))), None)


def _describe(files: list[DataFile]) -> str:
    if not files:
        return "none"
    others = f" and {len(files) - 1} more" if len(files) > 1 else ""
    return f"{files[0].url}{others} ({sum(file.size for file in files):,} bytes)"
