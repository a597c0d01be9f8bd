"""Brings a checkpoint's manifest from each format version to the next."""

from typing import Any

from tfx_convoy.documents import Migration

Fields = dict[str, Any]
ARCHIVE = "state.npz"


def _to_version_2(old: Fields) -> Fields:
    """Version 1 kept all but the sharded variables in a NumPy archive, with one checksum.

    It had neither the metrics nor the variables outside the model, which come last.
    """
    size, digest = old["state_bytes"], old["state_sha256"]
    archive = {"name": ARCHIVE, "size": size, "header_size": size, "header_sha256": digest}
    notes: Fields = {"attributes": old["callbacks"], "changes": {"list": []}, "stop_at": None}
    return {
        "step": old["step"],
        "variables": old["variables"],
        "lists_all_variables": False,
        "callbacks": _tree(notes),
        "callback_arrays": [],
        "files": [archive],
        "slices": old.get("pieces", []),
    }


def _to_version_3(old: Fields) -> Fields:
    """A program's fit gets a fingerprint, of the two parts that were known of it."""
    notes = dict(old["callbacks"].get("dict", ()))
    if "settings" not in notes:
        return old
    parts = {"settings": notes.pop("settings"), "first batch": notes.pop("first_checksum")}
    notes["fingerprint"] = _tree({name: part for name, part in parts.items() if part is not None})
    notes["is_noisy"] = parts["first batch"] is None
    notes["began_at"] = {"float": "inf"}
    notes["effects"] = _tree({"files": _tree({}), "paths": None, "are_lost": False})
    return old | {"callbacks": _tree(notes)}


def _tree(entries: Fields) -> Fields:
    """A dict as `plain_data` encodes it."""
    return {"dict": [[name, value] for name, value in entries.items()]}


MANIFEST_MIGRATIONS: tuple[Migration, ...] = (_to_version_2, _to_version_3)
