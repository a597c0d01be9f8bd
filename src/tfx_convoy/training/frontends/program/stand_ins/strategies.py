"""Takes the place of a program's own strategy and device set-up, since the run has made those.

A program that turns out to need its real strategy is started again with it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf

from tfx_convoy.training import keras_internals
from tfx_convoy.training.frontends.program.resume.fingerprint import digest_of_data
from tfx_convoy.training.frontends.program.session import Session
from tfx_convoy.training.patching import replacing

_ONLY_BEFORE_THE_FIRST_OP = {
    "config": "set_visible_devices set_logical_device_configuration",
    "config.experimental": "set_memory_growth set_visible_devices set_virtual_device_configuration",
    "config.threading": "set_inter_op_parallelism_threads set_intra_op_parallelism_threads",
}
_OWN_DISTRIBUTION = """
    run reduce gather distribute_datasets_from_function experimental_distribute_dataset
    experimental_distribute_datasets_from_function experimental_distribute_values_from_function
""".split()  # noqa: SIM905
_MARK = "tfx_convoy_strategy"


class _Strategy:
    """TensorFlow's default strategy, but for the replica count that the real one would have."""

    num_replicas_in_sync = 1
    give_way: Callable[..., NoReturn]

    def __init__(self, *_: Any, **__: Any) -> None:
        self.cluster_resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()

    def __getattr__(self, name: str) -> Any:
        return (
            self.give_way
            if name in _OWN_DISTRIBUTION
            else getattr(tf.distribute.get_strategy(), name)
        )

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        def mark(create: Callable[..., Any], **kwargs: Any) -> Any:
            setattr(variable := create(**kwargs), _MARK, self)
            return variable

        # Under a strategy Keras 3 takes a first look at the data, which moves a shuffle on.
        with (
            replacing(tf.distribute, "has_strategy", lambda: True),
            tf.variable_creator_scope(mark),
        ):
            yield


class _TpuStrategy(_Strategy):
    """Its datasets go to `fit`, which shares them out by itself."""

    def __init__(self, tpu_cluster_resolver: Any = None, *_: Any, **__: Any) -> None:
        self.cluster_resolver = tpu_cluster_resolver

    def experimental_distribute_dataset(self, dataset: Any, options: Any = None) -> Any:
        return dataset

    def distribute_datasets_from_function(self, dataset_fn: Any, options: Any = None) -> Any:
        """The function makes one replica's batches, and a step takes one for each."""
        replicas = self.num_replicas_in_sync
        dataset = dataset_fn(tf.distribute.InputContext(num_replicas_in_sync=replicas))
        rows = tf.nest.flatten(dataset.element_spec)[0].shape[0]
        if rows is None:
            rows = tf.nest.flatten(next(iter(dataset)))[0].shape[0]
        return dataset.rebatch(rows * replicas)

    experimental_distribute_datasets_from_function = distribute_datasets_from_function


def _strategy_of(model: Any) -> _Strategy | None:
    """Find the one in whose scope the model or its optimizer was made."""
    held = [each for each in vars(model).values() if isinstance(each, tf.Variable)]
    variables = [x for each in (model, model.optimizer) for x in keras_internals.variables_of(each)]
    variables += held
    return next(filter(None, (getattr(each, _MARK, None) for each in variables)), None)


def replicas_of(model: Any) -> int:
    """Return the count that the model's strategy has told the program."""
    return (_strategy_of(model) or _Strategy).num_replicas_in_sync


def shards_by_hand(session: Session, model: Any, given: dict[str, Any]) -> bool:
    """Call it if the first batches differ. Tell whether each worker has defined its own data.

    Keras 2 then gets its real strategy. Keras 3 cannot train under that, so it gets all the rows.
    """
    if type(_strategy_of(model)).__name__ != "MultiWorkerMirroredStrategy":
        return False
    own = np.frombuffer(digest_of_data(session, [given["x"], given["y"]]).encode(), np.uint8)
    differs = bool((session.workers.all_gather(own) != own).any())
    if differs and keras_internals.library_of(model) is not keras:
        session.give_way()
    return differs


@contextlib.contextmanager
def installed(session: Session) -> Iterator[None]:
    """The absent workers count, since a program may size its batch by the replicas."""
    placement, notice = session.devices.placement, session.agent.notice
    devices = (placement.workers + session.assignment.absent_workers) * placement.devices_per_worker
    counts = {
        "MultiWorkerMirroredStrategy": placement.shards or devices,
        "MirroredStrategy": placement.shards or placement.devices_per_worker,
        "CentralStorageStrategy": placement.shards or placement.devices_per_worker,
    }
    if placement.mesh:
        counts = dict.fromkeys(counts, placement.replicas)
    counts["OneDeviceStrategy"] = 1

    def give_way(*_: Any, **__: Any) -> NoReturn:
        session.give_way()

    def ignored(name: str, *_: Any, **__: Any) -> None:
        notice(f"tf.{name} has no effect: the run has chosen each worker's devices and threads.")

    kinds = {
        name: type(name, (_Strategy,), {"num_replicas_in_sync": count, "give_way": give_way})
        for name, count in counts.items()
    }
    kinds |= {
        name: type(name, (), {"__init__": give_way})
        for name in ("ParameterServerStrategy", "TPUStrategy")
    }
    if placement.strategy == "tpu":
        facts = {"num_replicas_in_sync": placement.replicas, "give_way": give_way}
        kinds["TPUStrategy"] = type("TPUStrategy", (_TpuStrategy,), facts)
    with contextlib.ExitStack() as stack:
        for api in (tf, tf.compat.v2):
            for owner in (api.distribute, api.distribute.experimental):
                for name in (name for name in kinds if hasattr(owner, name)):
                    stack.enter_context(replacing(owner, name, kinds[name]))
            for path, names in _ONLY_BEFORE_THE_FIRST_OP.items():
                owner = functools.reduce(getattr, path.split("."), api)
                for name in names.split():
                    function = functools.partial(ignored, f"{path}.{name}")
                    stack.enter_context(replacing(owner, name, function))
        yield
