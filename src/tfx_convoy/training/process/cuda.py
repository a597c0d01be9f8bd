"""Asks NVIDIA's driver itself, since TensorFlow and JAX each see GPUs only with their libraries."""

import ctypes


def count_gpus() -> int:
    """Those that CUDA_VISIBLE_DEVICES leaves. A process that has asked must not fork a worker."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.pointer(count))
    return 0 if failed else count.value
