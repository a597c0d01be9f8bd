"""Imports the user's model module from the job's copy of it, and reports its errors."""

import contextlib
import importlib.abc
import importlib.machinery
import importlib.util
import linecache
import re
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType

from tfx_convoy.config.module_sources import ModuleSources, describe_user_error, offline_note
from tfx_convoy.errors import ConvoyError, InputError
from tfx_convoy.storage import lack_of_space
from tfx_convoy.training.collectives.sockets import PeerLostError

CANNOT_TRAIN = "the model cannot train on this data"
CANNOT_EVALUATE = "the model cannot be evaluated on this data"

_TERMINAL_STYLE = re.compile(r"\x1b\[\d+m")


class _CopyImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, sources: ModuleSources) -> None:
        self._folder = sources.folder
        self._texts = {f"{sources.folder}/{name}": text for name, text in sources.files.items()}

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        stem = f"{self._folder}/{fullname.replace('.', '/')}"
        for file, locations in ((f"{stem}/__init__.py", [stem]), (f"{stem}.py", None)):
            if file in self._texts:
                return self.spec(fullname, file, locations)
        return None

    def spec(
        self, name: str, file: str, locations: list[str] | None = None
    ) -> importlib.machinery.ModuleSpec:
        spec = importlib.machinery.ModuleSpec(name, self, origin=file)
        spec.has_location, spec.submodule_search_locations = True, locations
        return spec

    def exec_module(self, module: ModuleType) -> None:
        file = str(module.__file__)
        text = self._texts[file]
        # An entry without a time is never refreshed, so tracebacks show the code that ran.
        linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
        exec(compile(text, file, "exec"), module.__dict__)


def import_module(sources: ModuleSources) -> ModuleType:
    importer, module = prepare_module(sources)
    importer.exec_module(module)
    return module


def prepare_module(sources: ModuleSources, name: str = "") -> tuple[_CopyImporter, ModuleType]:
    """The module, which has not run yet, and its loader."""
    importer = _CopyImporter(sources)
    sys.meta_path.insert(0, importer)
    sys.path.append(sources.folder)  # for imports that no statement names
    name = name or sources.main.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    module = importlib.util.module_from_spec(
        importer.spec(name, f"{sources.folder}/{sources.main}")
    )
    sys.modules.setdefault(name, module)
    return importer, module


def import_model_module(sources: ModuleSources) -> ModuleType:
    module = import_module(sources)
    file = module.__file__
    if not callable(getattr(module, "model_fn", None)):
        raise InputError(
            f"{file} has no model_fn; "
            "define model_fn(context), which returns a compiled Keras 3 model"
        )
    return module


@contextlib.contextmanager
def blaming_module(
    sources: ModuleSources, problem: str, *, offline: bool = False
) -> Iterator[None]:
    """Report any error in the block as the module's, with its own traceback if it has one."""
    try:
        yield
    except (ConvoyError, PeerLostError):
        raise
    except (Exception, SystemExit) as error:
        if lack_of_space(error):
            raise
        if trace := describe_user_error(error, sources.paths):
            message = f"the model module raised an error:\n{trace}"
        else:
            message = f"{problem}: {type(error).__name__}: {error}"
        message += offline_note(message) if offline else ""
        raise InputError(_TERMINAL_STYLE.sub("", message)) from error
