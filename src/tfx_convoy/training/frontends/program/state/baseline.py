"""What a program's hooks have changed since a moment that each attempt passes through."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any, TypedDict

import keras
import tensorflow as tf

from tfx_convoy.training import keras_internals
from tfx_convoy.training.frontends.program.state.coding import Decoder, Encoder, LostError
from tfx_convoy.training.frontends.program.state.holders import Holder, Walk, is_equal, is_same

Scalars = dict[str, dict[str, Any]]
"""By a holder's path, it has some of that one's entries."""


class Changes(TypedDict):
    contents: dict[str, Any]
    """By path, it has the new content. For a dict that is the changed entries and the lost keys."""
    made: list[Any]
    lost: str | None
    """It names a change that cannot be brought back, if there is one."""
    replayed: list[str]
    """These are the paths of the data's own changes that only reading it again brings back."""


def named(path: str) -> str:
    """Return the end of a path, as the program would write it."""
    return re.sub(r"^.*:|(\.\*|=)$", "", path)


class Baseline:
    def __init__(self, walk: Walk, of_the_data: set[str]) -> None:
        self._walk, self.of_the_data = walk, of_the_data
        self._before = {path: _look(holder) for path, holder in walk.holders.items()}

    def changed(self, saved: list[tf.Variable]) -> Iterator[tuple[str, Holder]]:
        """The `saved` variables are left out, since a checkpoint has them anyway."""
        handles = {keras_internals.key_of(each) for each in saved}

        def is_saved(thing: Any) -> bool:
            is_variable = isinstance(thing, keras.Variable | tf.Variable)
            return is_variable and keras_internals.key_of(thing) in handles

        for path, holder in self._walk.holders.items():
            if is_saved(self._walk.things.get(path)):
                continue
            before, now = self._before[path], _look(holder)
            if path.endswith("*"):  # It lists a layer's variables, which the step may have built.
                before, now = ([x for x in some if not is_saved(x)] for some in (before, now))
            if before != now if holder.mark else not is_same(before, now):
                yield path, holder

    def changes(self, saved: list[tf.Variable]) -> Changes:
        encoder = Encoder(self._walk)
        found = Changes(contents={}, made=encoder.made, lost=None, replayed=[])
        for path, holder in self.changed(saved):
            try:
                found["contents"][path] = self._encoded(path, holder, encoder)
            except LostError as error:
                if path not in self.of_the_data:
                    return Changes(
                        contents={}, made=[], lost=f"{named(path)} ({error})", replayed=[]
                    )
                found["replayed"].append(path)
        return found

    def _encoded(self, path: str, holder: Holder, encoder: Encoder) -> Any:
        if not holder.write:
            raise LostError(f"a {type(self._walk.things[path.removesuffix('.*')]).__name__}")
        if holder.mark or not isinstance(now := holder.read(), dict):
            return encoder.content(holder)
        before = self._before[path]
        kept = [key for key in before if key in now]
        # An entry that has not changed stays this attempt's, as a path with a time in it must.
        same = {key for key in kept if is_equal(before[key], now[key])}
        same = same if is_same(kept, [*now][: len(kept)]) else set()
        new = {key: value for key, value in now.items() if key not in same}
        gone = [key for key in before if key not in now or not same]
        return [encoder.content(Holder(lambda x=x: x, None)) for x in (new, gone)]  # type: ignore[misc]

    def restore(self, changes: Changes, saved: list[tf.Variable], *, is_chief: bool) -> None:
        """Undo what this attempt has changed, and make the stored changes, or raise LostError."""
        if changes["lost"]:
            raise LostError(changes["lost"])
        contents, decoder = changes["contents"], Decoder(self._walk, changes["made"])
        for path, holder in [x for x in self.changed(saved) if x[0] not in changes["replayed"]]:
            if path not in contents and (holder.mark or not holder.write):
                raise LostError(named(path))
            if path not in contents and holder.write:
                holder.write(self._before[path])
        for path, content in contents.items():
            try:
                self._write(path, content, decoder)
            except LostError:
                # A program may give only the chief a callback, and so only it has those things.
                if is_chief or path in self._walk.holders or path in self.of_the_data:
                    raise

    def _write(self, path: str, content: Any, decoder: Decoder) -> None:
        if not ((holder := self._walk.holders.get(path)) and holder.write):
            raise LostError(named(path))
        if holder.mark or not isinstance(before := self._before[path], dict):
            holder.write(decoder.content(holder, content))
            return
        new, gone = (
            decoder.content(holder, content[0]),
            decoder.content(Holder(list, None), content[1]),
        )
        gone = {*gone}
        holder.write({key: value for key, value in before.items() if key not in gone} | new)

    def scalars(self) -> Scalars:
        """Return the changed numbers and texts, which a trace would take for constants."""
        found: Scalars = {}
        for path, before, now in self._dicts():
            plain = (k for k, v in now.items() if isinstance(k, str) and _is_plain(v))
            if new := {key: now[key] for key in plain if not is_equal(before.get(key), now[key])}:
                found[path] = new
        return found

    @contextlib.contextmanager
    def having(self, scalars: Scalars) -> Iterator[None]:
        """Let the numbers and texts be as they were, for a while."""
        undo = []
        for path, before, now in self._dicts():
            then = {k: v for k, v in before.items() if _is_plain(v)} | scalars.get(path, {})
            then = {key: then[key] for key in then if key in now and _is_plain(now[key])}
            if (write := self._walk.holders[path].write) and not is_same(now, now | then):
                write(now | then)
                undo.append((write, now))
        try:
            yield
        finally:
            for write, now in undo:
                write(now)

    def _dicts(self) -> Iterator[tuple[str, dict[Any, Any], dict[Any, Any]]]:
        for path, holder in self._walk.holders.items():
            if not holder.mark and isinstance(self._before[path], dict):
                yield path, self._before[path], holder.read()


def _look(holder: Holder) -> Any:
    return holder.mark() if holder.mark else holder.read()


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, bool | int | float | str)
