"""Buckets and the sliced update, on two workers, against Keras's own `fit` on one."""

import os

import numpy as np
import pytest

from tests.support.modules import write_module
from tests.support.nodes import Nodes
from tests.support.parity import Pair
from tests.support.runs import MODELS, Run, assert_close_states
from tests.training import hosts
from tfx_convoy.config.options import Distribution
from tfx_convoy.training import function_internals
from tfx_convoy.training.collectives.shared_memory import SharedMemory

pytestmark = pytest.mark.skipif(os.cpu_count() < 2, reason="each worker blocks a thread of ops")

MODEL = """
from keras.optimizers import *

def model_fn(context):
    x = keras.Input((4,), name="x")
    hidden = keras.layers.Dense(401, "tanh")(x)
    for name in "abc":
        options = OPTIONS if name == "b" else {}
        hidden = keras.layers.Dense(401 + (name == "c"), "tanh", name=name, **options)(hidden)
    model = keras.Model(x, keras.layers.Dense(1, "sigmoid")(hidden))
    model.compile(OPTIMIZER(), "binary_crossentropy", metrics=["accuracy"], **COMPILING)
    return model
"""
ALL = "Adadelta Adagrad Adamax Lion Nadam RMSprop SGD".split()  # noqa: SIM905


def changes(optimizer, options="{}", compiling="{}"):
    return f"{MODEL}\nOPTIMIZER, OPTIONS, COMPILING = lambda: {optimizer}, {options}, {compiling}"


def pair(tmp_path, data, code, carrier=hosts.in_memory, **options):
    given = {"hosts": carrier(tmp_path, 2), "distribution": Distribution(workers=2, **options)}
    return Pair(tmp_path, data, code, **given)


def assert_equal(both, tolerance=2e-5):
    """The optimizers too, and on both workers."""
    both.assert_equal_training(tolerance)
    first, second = (stepper.program.state.variables for stepper in both.steppers)
    for ours, theirs in zip(first, second, strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy(), strict=True)
    for ours, theirs in zip(
        both.ours.optimizer.variables, both.theirs.optimizer.variables, strict=True
    ):
        np.testing.assert_allclose(ours, theirs, 1e-3, tolerance, err_msg=ours.path)


def sliced_names(both):
    return [weight.path for weight in both.stepper.program.sliced.weights]


@pytest.mark.parametrize(
    "optimizer",
    [
        "AdamW(1e-4, 0.5, amsgrad=True, epsilon=1e-4, clipvalue=0.01, use_ema=True, "
        "ema_overwrite_frequency=2)",
        "SGD(schedules.CosineDecay(0.1, 9), 0.9, gradient_accumulation_steps=2)",
        pytest.param(
            "Ftrl(0.01)", marks=pytest.mark.soak
        ),  # it divides rounding errors by its rate
        *(pytest.param(f"{name}(1e-5)", marks=pytest.mark.soak) for name in ALL),
    ],
)
def test_a_sliced_update_is_keras_own(tmp_path, data, optimizer):
    both = pair(tmp_path, data, changes(optimizer), update="sliced")
    assert sliced_names(both) == ["a/kernel", "b/kernel", "c/kernel"]
    assert_equal(both)


@pytest.mark.parametrize(
    ("code", "sliced", "reason"),
    [
        (changes("SGD(0.1)", "{'kernel_constraint': 'unit_norm'}"), ["c/kernel"], None),
        (changes("SGD(0.1, global_clipnorm=0.1)"), [], "clipping by a norm"),
        pytest.param(
            changes("Lamb(1e-4, epsilon=1e-3)"), [], "Lamb is not", marks=pytest.mark.soak
        ),
    ],
    ids=["constraint", "norm", "lamb"],
)
def test_what_mixes_a_weights_elements_stays_whole(tmp_path, data, code, sliced, reason):
    both = pair(tmp_path, data, code, hosts.over_sockets, update="sliced")
    assert sliced_names(both) == sliced
    assert [reason in notice for notice in both.notices] == [True] * (2 if reason else 0)
    assert_equal(both)


def test_unasked_each_worker_computes_every_weight_so_that_they_can_be_compared(tmp_path, data):
    assert sliced_names(pair(tmp_path, data, changes("Adam()"))) == []


class Watched(SharedMemory):
    """Shows what is in memory while the gradients are summed."""

    def reduce_scatter(self, array):
        self.look()
        return super().reduce_scatter(array)


def test_a_worker_holds_only_its_slices_during_a_call(tmp_path, data):
    members, held = [Watched(tmp_path, rank, 2) for rank in range(2)], []
    both = pair(tmp_path, data, changes("Adam()"), lambda *_: members, update="sliced")
    slots = [each.value for each in both.ours.optimizer.variables if "a_kernel" in each.path]
    members[0].look = lambda: held.append([slot.numpy().size for slot in slots])
    members[1].look = lambda: None
    both.run(0, 1)
    members[0].look()
    assert held == [[0, 0]] * 3 + [[401 * 401] * 2]


def test_a_gradient_that_is_not_finite_in_one_slice_stops_all(tmp_path, data):
    spoil = "lambda w: tf.sqrt(w[-1, -1] - tf.stop_gradient(w[-1, -1]))"
    both = pair(
        tmp_path, data, changes("Lion()", f"{{'kernel_regularizer': {spoil}}}"), update="sliced"
    )
    for result in both.run(0, 5):
        assert (result.step, result.finite, np.isfinite(result.mean_loss)) == (1, False, True)


def test_over_a_network_each_bucket_leaves_while_the_backward_pass_goes_on(tmp_path, data):
    """The products that come after a bucket's start in the graph cannot run before it."""
    members, sent = hosts.over_sockets(tmp_path, 2), []
    both = pair(tmp_path, data, changes("SGD(0.1)"), lambda *_: members)
    add = members[0].reduce_scatter
    members[0].reduce_scatter = lambda array: sent.append(array.size) or add(array)
    both.run(0, 1)
    assert len(sent) == 3
    runner = both.stepper.program
    (loop,) = runner._trace_loops().values()
    (op,) = (op for op in loop.graph.get_operations() if op.type == "While")
    products = function_internals.called_graph(op, "body").get_operations()
    held = [{x.name for x in op.control_inputs} for op in products if op.type == "MatMul"]
    assert len(set().union(*held)) == 3


def test_bfloat16_rounds_the_gradients_and_halves_the_traffic(tmp_path, data):
    members, kinds = hosts.over_sockets(tmp_path, 2), set()
    add = members[0].all_reduce
    members[0].all_reduce = lambda array: (
        kinds.add((array.dtype.name, array.size > 100)) or add(array)
    )
    both = pair(tmp_path, data, changes("SGD(0.1)"), lambda *_: members, compression="bfloat16")
    both.assert_equal_training(5e-3)
    assert kinds == {("bfloat16", True), ("float32", False)}


FAULTY = """
class Probe(keras.Layer):
    def call(self, inputs):
        if not (tf.executing_eagerly() or "serve" in tf.compat.v1.get_default_graph().name):
            tf.numpy_function(reach, [ADAM.iterations.value], [])
        return inputs
def reach(step):
    faults.reach("step", step)
plain, ADAM = model_fn, Adam(1e-4, epsilon=1e-4)
def model_fn(context):
    inner = plain(context)
    model = keras.Model(inner.input, Probe()(inner.output))
    model.compile(ADAM, "binary_crossentropy")
    return model
"""


@pytest.mark.soak
@pytest.mark.parametrize(
    "options",
    [
        {"update": "sliced"},
        {"strategy": "mpi", "update": "sliced"},
        {"no_shared_memory": True},
        {"no_shared_memory": True, "update": "sliced"},
    ],
    ids=str,
)
def test_a_kill_costs_no_bit_and_the_checkpoint_fits_another_count(tmp_path, data, options):
    module = write_module(tmp_path, "import faults" + changes("Adam()") + FAULTY)
    (tmp_path / "faults.py").write_text((MODELS / "faults.py").read_text())
    common = {"module": module, "steps": 30, "workers": 3, "eval": None}
    calm = Run(tmp_path / "calm", data, **common | options)
    calm.train()
    kill = {"at": "step", "step": 25, "rank": 2, "do": "kill"}
    hit = Run(tmp_path / "hit", data, [kill], **common | options)
    hit.train()
    assert hit.status()["restarts"] == 1
    assert hit.model_bits() == calm.model_bits()
    if options == {"update": "sliced"}:
        hit.train(steps=40, workers=2)
        alone = Run(tmp_path / "alone", data, **common | {"steps": 40, "workers": 1})
        alone.train()
        assert_close_states(hit.last_state()[:30], alone.last_state()[:30])


@pytest.mark.soak
def test_two_nodes_of_two_workers_give_the_model_of_one(tmp_path, data):
    common = {"module": write_module(tmp_path, changes("SGD(0.1)")), "steps": 20, "eval": None}
    alone = Run(tmp_path / "alone", data, **common, workers=1)
    alone.train()
    run = Run(tmp_path / "nodes", data, **common, workers=4)
    run.train(launcher="manual", set="workers_per_node=2", detach=True)
    with Nodes(run) as nodes:
        nodes.start(0, 1)
        assert nodes.exit_codes() == {0: 0, 1: 0}
    assert_close_states(run.last_state()[:10], alone.last_state()[:10])
