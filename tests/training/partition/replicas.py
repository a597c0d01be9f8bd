"""Runs a function on a whole batch, and partitioned over this process's devices."""

import numpy as np
import tensorflow as tf

from tests.support.modules import cpu_devices
from tfx_convoy.training import graphs
from tfx_convoy.training.step.emitter import Emitter, Options, Stages
from tfx_convoy.training.step.partition.planning import partition


def with_gradients(function):
    """Return its outputs, and then the gradient of each input of real numbers."""

    def both(*inputs):
        real = [each for each in inputs if each.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(real)
            outputs = tf.nest.flatten(function(*inputs))
            total = sum(tf.reduce_sum(tf.sin(x)) for x in outputs if x.dtype == tf.float32)
        gradients = tape.gradient(total, real) if tf.is_tensor(total) else []
        return [*outputs, *(tf.convert_to_tensor(each) for each in gradients if each is not None)]

    return both


def assert_same_when_split(function, arrays, replicas, specs=None):
    """Each array that is as long as the first has rows. Return the plan."""
    rows, tensors = len(arrays[0]), [*map(tf.constant, arrays)]
    specs = specs or [*map(tf.TensorSpec.from_tensor, tensors)]
    traced = graphs.trace(lambda *given: tf.nest.flatten(function(*given)), *specs)
    has_rows = [np.shape(each)[:1] == (rows,) for each in arrays]
    plan, devices = partition(traced, has_rows, rows, replicas, "all"), cpu_devices(replicas)
    stages, slots = Stages(plan, devices, Options()), devices.placement.slots(rows)

    def emitting(lane):
        def emit(replica, *given):
            emitter = Emitter(devices, slots, lane, replica if lane.start % 2 else lane.start)
            inputs = [*given, *traced.captured_inputs]
            return emitter.emit(stages, inputs, first_row=0, in_turn=False)

        return emit

    lanes = {lane: emitting(lane) for lane in devices.lanes(side_by_side=True)}
    found = devices.trace_each(lanes, *specs)(*tensors)
    for ours, expected in zip(found, traced(*tensors), strict=True):
        assert (ours.shape, ours.dtype) == (expected.shape, expected.dtype)
        if expected.dtype.is_floating or expected.dtype.is_complex:
            scale = np.nan_to_num(np.abs(expected), posinf=0).max(initial=1)
            np.testing.assert_allclose(ours, expected, 1e-4, 2e-5 * scale)
        else:
            np.testing.assert_array_equal(ours, expected)
    return plan


def split_ops(plan):
    inside = (split_ops(nested) for each in plan.instructions for nested in each.nested)
    return {each.kind for each in plan.instructions if each.is_local}.union(*inside)
