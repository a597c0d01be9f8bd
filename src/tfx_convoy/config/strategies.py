"""The strategies, and all that the code outside `training` needs to know of each."""

from typing import Literal, NamedTuple

StrategyName = Literal[
    "auto", "single", "mirrored", "multi-worker", "tpu", "mpi", "keras-distribution"
]


class Strategy(NamedTuple):
    is_on_mesh: bool = False
    """It tells whether JAX drives the devices."""
    extra: tuple[str, str] | None = None
    """It names the extra that is needed, and a module by which to tell that it is installed."""
    has_one_worker: bool = False
    has_one_device_each: bool = False


STRATEGIES: dict[StrategyName, Strategy] = {
    "auto": Strategy(),
    "single": Strategy(has_one_worker=True, has_one_device_each=True),
    "mirrored": Strategy(has_one_worker=True),
    "multi-worker": Strategy(),
    "tpu": Strategy(is_on_mesh=True, extra=("jax", "jax")),
    "mpi": Strategy(extra=("mpi", "mpi4py"), has_one_device_each=True),
    "keras-distribution": Strategy(is_on_mesh=True, extra=("jax", "jax")),
}
