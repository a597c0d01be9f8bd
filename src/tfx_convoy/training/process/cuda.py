"""Asks NVIDIA's driver itself, since TensorFlow and JAX each see GPUs only with their libraries."""

import contextlib
import ctypes
import importlib.util
from pathlib import Path


def count_gpus() -> int:
    """Those that CUDA_VISIBLE_DEVICES leaves. A process that has asked must not fork a worker."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.pointer(count))
    return 0 if failed else count.value


def load_cusolver() -> None:
    """TensorFlow 2.21 looks for each of pip's CUDA libraries but this one, and then uses no GPU."""
    found = importlib.util.find_spec("nvidia")
    for folder in (found and found.submodule_search_locations) or ():
        for file in Path(folder, "cusolver/lib").glob("libcusolver.so.*"):
            with contextlib.suppress(OSError):  # the run then says that no GPU can be used
                ctypes.CDLL(str(file))
