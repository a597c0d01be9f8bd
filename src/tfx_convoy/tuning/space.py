"""Calls a module's `hyperparameters_fn`, in the process that runs the search."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tfx_convoy.config.module_sources import ModuleSources
from tfx_convoy.errors import InputError
from tfx_convoy.training.model.module import blaming_module, import_module
from tfx_convoy.tuning.oracle import Declare

if TYPE_CHECKING:
    from keras_tuner import HyperParameters


@contextlib.contextmanager
def declared_by(sources: ModuleSources) -> Iterator[Declare]:
    with _imports_undone(sources), blaming_module(sources, "the search space is faulty"):
        module = import_module(sources)

        def declare(space: "HyperParameters") -> None:
            module.hyperparameters_fn(space)
            if not space.space:
                raise InputError(
                    "hyperparameters_fn declares nothing on its argument; "
                    'call it, as in hp.Choice("units", [32, 64])'
                )

        yield declare


@contextlib.contextmanager
def _imports_undone(sources: ModuleSources) -> Iterator[None]:
    """A later component may have a module of the same name."""
    finders, paths, names = list(sys.meta_path), list(sys.path), set(sys.modules)
    try:
        yield
    finally:
        ours = [each for each in sys.meta_path if each.__module__ == import_module.__module__]
        sys.meta_path[:] = [each for each in sys.meta_path if each in finders or each not in ours]
        sys.path[:] = [each for each in sys.path if each in paths or each != sources.folder]
        for name in set(sys.modules) - names:
            if getattr(sys.modules[name], "__dict__", {}).get("__file__") in sources.paths:
                del sys.modules[name]
