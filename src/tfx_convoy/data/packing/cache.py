"""Packed files under a name that follows from their content, for any number of runs at once.

An entry is written under a lock and counts once its manifest is there. A run notes that it uses an
entry before it looks for the manifest, and eviction reads those notes before it removes one.

`packs/KEY/` has one file's parts and manifest. Each user has their own copy of a file that not
everyone may read. `users/KEY/` has the notes, and `locks/` the locks. `digests/` has each file's
checksum by its name, size and time, which spares the next run from reading it.
"""

import contextlib
import hashlib
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator

from tfx_convoy.documents import Document
from tfx_convoy.errors import ConvoyError, InputError, SupersededError
from tfx_convoy.run.rundir import IN_PACK, MANIFEST, PackManifest, RunDirectory
from tfx_convoy.run.status import newest_status
from tfx_convoy.storage import Store
from tfx_convoy.storage.lock import locked

_PACKS, _USERS, _DIGESTS, _LOCKS = "packs", "users", "digests", "locks"
_KEY = re.compile("[0-9a-f]{40}")
_MEMO = re.compile(rf"{_DIGESTS}/{_KEY.pattern}\.json")
_LOCK_DIGITS = 3  # Entries share locks, since a lock's folder can never be deleted.
_ABANDONED_SECONDS = 30 * 86_400  # A run that died on another machine never says so.
_FREE, _RESUMABLE, _IN_USE = range(3)


def key_for(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:40]


class _Digest(Document):
    sha256: str


class _Use(Document):
    run_dir: str
    source_url: str
    memo: str
    time: float


def whole_manifest(folder: Store) -> PackManifest | None:
    manifest = folder.read_document(MANIFEST, PackManifest, replaceable=True)
    return manifest if manifest and manifest.is_whole else None


class CacheEntry:
    def __init__(self, cache: Store, key: str) -> None:
        self.url = cache.url(f"{_PACKS}/{key}")
        self._cache, self._key = cache, key
        self._users = f"{_USERS}/{key}"

    def manifest(self) -> PackManifest | None:
        return whole_manifest(Store(self.url))

    def _locked(self, busy: ConvoyError | None = None) -> contextlib.AbstractContextManager[Store]:
        return locked(self._cache.url(f"{_LOCKS}/{self._key[:_LOCK_DIGITS]}"), self.url, busy)

    def filled_by(self, pack: Callable[[Store], PackManifest]) -> tuple[PackManifest, bool]:
        """Return the manifest, and whether someone else has done the work."""
        while not (manifest := self.manifest()):
            with contextlib.suppress(SupersededError), self._locked() as folder:
                if not self.manifest():
                    folder.write(MANIFEST, (manifest := pack(folder)).to_bytes())
                    return manifest, False
        return manifest, True

    def note(self, use: _Use) -> None:
        self._cache.write(f"{self._users}/{key_for(use.run_dir)}.json", use.to_bytes())

    def uses(self) -> list[_Use]:
        names = [f"{self._users}/{name}" for name in self._cache.files(self._users)]
        found = (self._cache.read_document(name, _Use, replaceable=True) for name in names)
        return [use for use in found if use]

    def evict(self, judged: list[_Use]) -> bool:
        """Remove it, unless it is being written or has gained a user since those were judged."""
        if self._cache.is_linked(f"{_PACKS}/{self._key}"):
            return False
        with contextlib.suppress(ConvoyError), self._locked(InputError("it is busy")) as folder:
            manifest = self.manifest()
            folder.delete_file(MANIFEST)
            if self.uses() != judged:
                if manifest:
                    folder.write(MANIFEST, manifest.to_bytes())
                return False
            folder.delete_like("", IN_PACK)
            for use in (use for use in judged if _MEMO.fullmatch(use.memo)):
                self._cache.delete_file(use.memo)
            self._cache.delete_files(
                self._users, [f"{key_for(use.run_dir)}.json" for use in judged]
            )
            return True
        return False


class Cache:
    def __init__(self, url: str) -> None:
        self._store = Store(url)
        self._needs: dict[str, int] = {}

    def memo_for(self, facts: object) -> str:
        """Return where a file's digest is noted, which spares the next run reading it."""
        return f"{_DIGESTS}/{key_for(facts)}.json"

    def recall(self, memo: str) -> str | None:
        found = self._store.read_document(memo, _Digest, replaceable=True)
        return found.sha256 if found else None

    def remember(self, memo: str, digest: str) -> None:
        self._store.write(memo, _Digest(sha256=digest).to_bytes())

    def enter(self, facts: object, run_dir: str, source_url: str, memo: str) -> CacheEntry:
        entry = CacheEntry(self._store, key_for([PackManifest.newest_version(), facts]))
        entry.note(_Use(run_dir=run_dir, source_url=source_url, memo=memo, time=time.time()))
        return entry

    def trim(self, limit: float) -> int:
        """Evict what was used longest ago, down to `limit` bytes. Return how many are left."""
        sizes: dict[str, int] = {}
        for name, size in self._store.files(_PACKS).items():
            if _KEY.fullmatch(key := name.partition("/")[0]):
                sizes[key] = sizes.get(key, 0) + size
        total = sum(sizes.values())
        if total <= limit:
            return total
        entries = {key: CacheEntry(self._store, key) for key in sizes}
        uses = dict(
            zip(entries, self._store.at_once(CacheEntry.uses, entries.values()), strict=True)
        )
        needs = {key: max(map(self._need_of, some), default=_FREE) for key, some in uses.items()}
        last = {key: max((use.time for use in some), default=0) for key, some in uses.items()}
        for key in sorted(entries, key=lambda key: (needs[key], last[key])):
            if total > limit and needs[key] != _IN_USE and entries[key].evict(uses[key]):
                total -= sizes[key]
        return total

    def unused_since(self, moment: float) -> Iterator[tuple[CacheEntry, list[_Use]]]:
        """Yield the entries that no unfinished run needs either, each with what `evict` takes."""
        for key in filter(_KEY.fullmatch, self._store.children(_PACKS)):
            uses = (entry := CacheEntry(self._store, key)).uses()
            if uses and all(use.time < moment and self._need_of(use) == _FREE for use in uses):
                yield entry, uses

    @staticmethod
    def places_among(files: Iterable[str]) -> list[str]:
        found = (re.fullmatch(f"(.*)/{_USERS}/{_KEY.pattern}/[^/]+", url) for url in files)
        return sorted({match[1] for match in found if match})

    def _need_of(self, use: _Use) -> int:
        try:
            if use.run_dir not in self._needs:
                status = newest_status(RunDirectory(use.run_dir))
                need = _RESUMABLE if status and status.has_ended() else _IN_USE
                self._needs[use.run_dir] = need if status and status.state != "finished" else _FREE
            need = self._needs[use.run_dir]
            if need == _IN_USE and time.time() - use.time > _ABANDONED_SECONDS:
                need = _RESUMABLE
            is_only_copy = need == _RESUMABLE and not Store(use.source_url).exists("")
        except ConvoyError:  # It may be another user's run.
            return _IN_USE if time.time() - use.time < _ABANDONED_SECONDS else _RESUMABLE
        return _IN_USE if is_only_copy else need
