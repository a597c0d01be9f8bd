"""The first release had these modules in a package `core`, and programs may import them by it."""

import importlib
import sys

from tfx_convoy.config.data_files import find_data_files

_MOVED = {
    "errors": "errors",
    "records": "documents",
    "sources": "config.module_sources",
    "storage": "storage",
    "tfrecord": "data.sources.tfrecord",
}
for _package, _names in {
    "config": "clusters deployment options placement run_fn spec",
    "run": "admission diagnosis events identity launch node_identity rundir schedule status "
    "training_record",
    "storage": "lease lock",
    "system": "imports linux mpi_launch",
}.items():
    _MOVED |= {name: f"{_package}.{name}" for name in _names.split()}

for _old, _new in _MOVED.items():
    _module = importlib.import_module(f"tfx_convoy.{_new}")
    globals()[_old] = sys.modules[f"{__name__}.{_old}"] = _module

globals()["spec"].find_data_files = find_data_files
