"""Finds the model that a folder stands for."""

from tfx_convoy.errors import InputError, listed
from tfx_convoy.run import rundir
from tfx_convoy.serving.registry import Registry
from tfx_convoy.storage import Store

# They are a SavedModel, a run directory and a TFX artifact.
_PLACES = ("", rundir.MODEL, "Format-Serving")


def lone_model_in(folder: str) -> str | None:
    store = Store(folder)
    places = (Store(store.url(place)) for place in _PLACES)
    return next((place.root for place in places if place.exists(rundir.SAVED_MODEL)), None)


def model_in(folder: str, label: str | None, version: int | None) -> str:
    """Pick the stable one of the versions that a Pusher has put there, unless another is named."""
    if found := lone_model_in(folder):
        if label or version is not None:
            raise InputError(f"{folder} holds one model; leave out --label and --version")
        return found
    if Store(folder).exists(rundir.JOB):
        raise InputError(
            f"the run in {folder} has exported no model; let it finish, or for a script give the "
            "folder to which that has exported"
        )
    registry = Registry(folder)
    if not (versions := registry.versions()):
        raise InputError(
            f"{folder} holds no model; give a SavedModel's folder, a run directory, "
            "or the folder that Pusher pushes to"
        )
    labels = registry.labels()
    if version is None and (version := labels.get(label or "stable")) is None:
        raise InputError(f"{folder} has no label {label or 'stable'}; it has {listed(labels)}")
    if version not in versions:
        raise InputError(f"{folder} has no version {version}; it has {listed(map(str, versions))}")
    return registry.store.url(str(version))
