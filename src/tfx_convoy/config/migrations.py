"""Brings a stored job spec from each format version to the next."""

from typing import Any

from tfx_convoy.config import secrecy
from tfx_convoy.config.script import READ_ON_IMPORT
from tfx_convoy.documents import Migration, unchanged

Fields = dict[str, Any]


def _to_version_3(fields: Fields) -> Fields:
    """Until now, a file's place in its split was the key of its shuffle."""
    return fields | {"mixes_by_place": True}


def _to_version_5(old: Fields) -> Fields:
    """The shuffles' keys are spelled out, and no variable that may be a secret is kept."""
    fields = dict(old)
    if fields.pop("mixes_by_place", False):
        counts = {split: len(fields.get(f"{split}_files", ())) for split in ("train", "eval")}
        fields["mix_keys"] = {split: [*range(count)] for split, count in counts.items()}
    if script := fields.get("script"):
        kept = {k: v for k, v in script["environment"].items() if k in READ_ON_IMPORT}
        fields["script"] = script | {"environment": kept}
    if cluster := fields.get("cluster"):  # Its platform has long been given them.
        pairs = cluster["env"].items()
        kept = {k: v for k, v in pairs if not secrecy.is_secret(k, v, is_variable=True)}
        fields["cluster"] = cluster | {"env": kept}
    return fields


# Version 2 makes the label optional, and adds scripts. Version 4 adds the sliced update.
JOB_MIGRATIONS: tuple[Migration, ...] = (unchanged, _to_version_3, unchanged, _to_version_5)
