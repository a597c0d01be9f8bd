"""The strategies, and all that the code outside `training` needs to know of each."""

from typing import Literal, NamedTuple

StrategyName = Literal[
    "auto", "single", "mirrored", "multi-worker", "tpu", "mpi", "keras-distribution"
]


class Strategy(NamedTuple):
    backend: str = "tensorflow"
    """The package in `training.frontends.module` whose `worker.work` each worker runs."""
    keras_backend: str = "tensorflow"
    extra: tuple[str, str] | None = None
    """The extra that it needs, and a module by which to tell that it is installed."""
    has_one_worker: bool = False
    has_one_device_each: bool = False
    takes_programs: bool = True


STRATEGIES: dict[StrategyName, Strategy] = {
    "auto": Strategy(),
    "single": Strategy(has_one_worker=True, has_one_device_each=True),
    "mirrored": Strategy(has_one_worker=True),
    "multi-worker": Strategy(),
    "tpu": Strategy("jax", "jax", ("jax", "jax"), takes_programs=False),
    "mpi": Strategy(extra=("mpi", "mpi4py"), has_one_device_each=True),
    "keras-distribution": Strategy("jax", "jax", ("jax", "jax"), takes_programs=False),
}
