"""Trains on this machine's TPU cores.

The model and its variables stay on the host, which parses, keeps the metrics and exports. The
cores get copies of the variables, and run the same traced step as any other device.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfx_convoy.config.placement import Placement
from tfx_convoy.config.spec import JobSpec
from tfx_convoy.data.feed import demand_dense_numbers
from tfx_convoy.errors import InputError
from tfx_convoy.training import graphs
from tfx_convoy.training.reduce.reducer import Alone
from tfx_convoy.training.step.devices import FLAG, INDEX, Devices, Drive, ReplicaStep
from tfx_convoy.training.step.objective import Forward, Predicted


def connect(job: JobSpec) -> Devices:
    # With any other name the resolver would ask Google Cloud's metadata host.
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu="local")
    try:
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
    except tf.errors.NotFoundError:
        raise InputError(
            "strategy tpu found no TPU on this machine; run on a TPU VM, with libtpu loaded into "
            "TensorFlow, or choose another strategy"
        ) from None
    cores = tf.distribute.TPUStrategy(resolver)
    count, batch_size = cores.num_replicas_in_sync, job.training.global_batch_size
    if job.distribution.devices_per_worker not in (None, count):
        raise InputError(f"strategy tpu uses all {count} cores; leave out --devices-per-worker")
    if batch_size % count:
        raise InputError(
            f"the {count} TPU cores run one program, so they need equal shares of the global batch "
            f"of {batch_size}; make --global-batch-size a multiple of {count}"
        )
    return Tpu(cores)


class Tpu(Devices):
    def __init__(self, cores: tf.distribute.Strategy) -> None:
        self._cores = cores
        count = cores.num_replicas_in_sync
        placement = Placement(strategy="tpu", devices_per_worker=count, device_type="TPU")
        super().__init__(placement, 0, Alone())

    def sum(self, tensor: Any, key: int | None = None) -> Any:
        if self.replicas == 1:
            return tensor
        return tf.raw_ops.CrossReplicaSum(input=tensor, group_assignment=[list(self.own_replicas)])

    def clocked(self, tensor: Any) -> tuple[Any, Any]:
        """A core has no clock, so its exchange counts as computing."""
        return tensor, tf.constant(0.0)

    def check_batch(self, batch_spec: Any) -> None:
        demand_dense_numbers(batch_spec, "a TPU")

    def trace_steps(self, steps: Sequence[ReplicaStep], drive: Drive) -> Callable[..., Any]:
        step = self._trace(steps[0].run, steps[0].batch_spec, INDEX, INDEX, FLAG, FLAG)

        def run(iterators: Sequence[Any], *rest: Any) -> Any:
            def advance(number: Any, *flags: Any) -> Any:
                arguments, waited = [], 0.0
                for index, iterator in enumerate(iterators):
                    replica = tf.constant(index, tf.int64)
                    batch, seconds = steps[0].fetch(iterator, replica, number)
                    arguments.append((batch, replica, number, *flags))
                    waited += seconds
                loss, *rest = self._on_cores(step, arguments)[0]
                return waited, self._counted(loss), *rest

            return drive(advance, *rest)

        iterators = [each.iterator_spec for each in steps]
        traced = graphs.trace(run, iterators, INDEX, INDEX, FLAG)

        def run_and_fetch_counters(*arguments: Any) -> Any:
            result = traced(*arguments)
            self._fetch(scalars_only=True)  # the summaries' learning rate follows from them
            return result

        return run_and_fetch_counters

    def trace_evaluation(
        self, evaluate: Callable[[Any, Any], Any], rows: int
    ) -> Callable[[Any], NDArray[Any]]:
        def on_cores(forward: Forward, inputs: Any) -> Predicted:
            return self._padded(forward, inputs, rows // self.replicas)

        def run(records: Any) -> Any:
            return evaluate(records, on_cores)

        traced = graphs.trace(run, tf.TensorSpec([None], tf.string))
        return lambda some: np.asarray(traced(tf.constant(some)))

    def pull_state(self) -> None:
        self._fetch(scalars_only=False)

    def values_of(self, variable: Any) -> list[NDArray[Any]]:
        copies = self._cores.experimental_local_results(self.mirrors.copies_of(variable))
        return [each.numpy() for each in tf.nest.flatten([variable, copies])]

    def _padded(self, forward: Forward, inputs: Any, core_rows: int) -> Predicted:
        """Repeat rows until every core has its fixed share, then mask out what the repeats gave.

        Zero weights would not do: Keras's unweighted metrics ignore them.
        """
        real = tf.shape(tf.nest.flatten(inputs)[0])[0]
        places = tf.range(core_rows * self.replicas)
        shares = [
            tf.nest.map_structure(lambda tensor, rows=rows: tf.gather(tensor, rows), inputs)
            for rows in tf.split(places % real, self.replicas)
        ]
        with tf.init_scope():
            specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, shares[0])
            traced = self._trace(forward, specs)
        results = self._on_cores(traced, [(share,) for share in shares])

        def real_rows(*parts: Any) -> Any:
            return None if parts[0] is None else tf.concat(parts, 0)[:real]

        outputs, masks = tf.nest.map_structure(real_rows, *(each[:2] for each in results))
        counts = tf.clip_by_value(real - tf.range(self.replicas) * core_rows, 0, core_rows)
        losses = tf.stack([each.added_loss for each in results])
        added_loss = tf.reduce_sum(losses * tf.cast(counts / real, losses.dtype))
        return Predicted(outputs, masks, added_loss)

    def _make_copies(self, variable: Any) -> list[Any]:
        with self._cores.scope():
            return [tf.Variable(variable.numpy(), dtype=variable.dtype, trainable=False)]

    def _fetch(self, *, scalars_only: bool) -> None:
        for original, (copy,) in self.mirrors.pairs:
            if not (scalars_only and original.shape.rank):
                original.assign(self._cores.experimental_local_results(copy)[0])

    def _on_cores(self, function: Any, arguments: list[Any]) -> list[Any]:
        """Run a traced function on each core's arguments, and return each core's result."""
        spread = self._cores.experimental_distribute_values_from_function(
            lambda context: graphs.tensors_in(arguments[context.replica_id_in_sync_group])
        )

        # TPUStrategy names ops after the functions around them, so none may be a lambda.
        def on_core(tensors: list[Any]) -> list[Any]:
            return graphs.tensors_in(self.mirrors.call(function, 0, tensors))

        flat = self._cores.run(on_core, (spread,))
        return [
            graphs.shaped_like(function.structured_outputs, tensors)
            for tensors in self._cores.experimental_local_results(flat)
        ]
