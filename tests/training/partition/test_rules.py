"""Each rule, forward and backward, against the same op on the whole batch."""

import inspect

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st

from tests.training.partition.replicas import assert_same_when_split, split_ops, with_gradients
from tfx_convoy.training.step.partition.plan import ALL_REDUCE, WHOLE_INPUT
from tfx_convoy.training.step.partition.rules import RULES
from tfx_convoy.training.step.partition.rules.arithmetic import _elementwise

raw, nn = tf.raw_ops, tf.nn


def rows_of(x):
    return tf.shape(x)[0]


def ids(x, limit=3):
    return tf.cast(tf.abs(x) * 50, tf.int32) % limit


def text(x):
    return tf.strings.as_string(ids(x, 99))


def images(x):
    """They are 4 by 4, with 3 channels."""
    return tf.reshape(
        tf.tanh(tf.concat([x[:, :4]] * 4, 1) + tf.range(16.0)[:, None] / 7), [-1, 4, 4, 3]
    )


def volumes(x):
    return tf.reshape(images(x), [-1, 2, 2, 4, 3])


def kernel(w, *shape):
    return tf.reshape(tf.tile(tf.reshape(w, [-1]), [99])[: np.prod(shape)], shape)


def fused(x, w, **options):
    ones = tf.ones(x.shape[1 if "data_format" in options else -1]) * w[0, 0]
    moving = {"mean": ones, "variance": ones**2} if "is_training" in options else {}
    return tf.compat.v1.nn.fused_batch_norm(x, ones, ones, **moving, **options)[0]


def recur(x, w):
    def cell(state, row):
        return tf.tanh(state @ w[:, :3] + row)

    return tf.scan(cell, tf.transpose(x, [1, 0, 2]), tf.zeros([rows_of(x), 3]))


def parse(x):
    record = tf.train.Example(features={"feature": {"a": {"int64_list": {"value": [7, 8]}}}})
    records = tf.where(x[:, 0, 0] > 0, record.SerializeToString(), b"")
    return tf.io.parse_example(records, {"a": tf.io.FixedLenFeature([2], tf.int64, [0, 1])})


def look_up(x):
    with tf.init_scope():
        entries = tf.lookup.KeyValueTensorInitializer(["0", "1"], [5, 6])
        look_up.table = tf.lookup.StaticHashTable(entries, -1)
    return look_up.table.lookup(tf.strings.as_string(ids(x)))


def variable(x):
    with tf.init_scope():
        variable.kept = getattr(variable, "kept", None) or (tf.Variable([[1.0], [2.0], [4.0]]),)
    return variable.kept[0].sparse_read(ids(x))


def squares(x):
    return x[:, :3] * 0.2 + 2 * tf.eye(3)


def listed(x):
    stack = raw.TensorListFromTensor(tensor=tf.transpose(x, [1, 0, 2]), element_shape=[-1, 3])
    shorter = raw.TensorListResize(input_handle=stack, size=2)
    return raw.TensorListStack(input_handle=shorter, element_shape=[-1, 3], element_dtype=x.dtype)


# `x` has the shape [rows, 5, 3], and `w` has [3, 4]. No case may gather anything.
CASES = {
    "bias": lambda x, w: nn.bias_add(x, w[:, 0]) * w[:, 1],
    "products": lambda x, w: [
        x[:, 0] @ w,
        x @ w,
        tf.matmul(x, x, adjoint_b=True),
        raw.BatchMatMulV3(x=x, y=w, Tout=x.dtype),
    ],
    "einsum": lambda x, w: [
        tf.einsum("btd,de->teb", x, w),
        tf.einsum("...d,...d->...", x, x),
        tf.einsum("btd,bte->de", x, x),
        tf.tensordot(x, w, 1),
    ],
    "sums": lambda x, w: [
        f(x, axes, keeps)
        for f in (tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_min)
        for axes, keeps in ((0, True), ([1, 2], False), (None, False))
    ],
    "other reductions": lambda x, w: [
        tf.reduce_prod(ids(x) + 1, 0),
        tf.reduce_all(x > -1, 0),
        tf.reduce_any(x > 1, [0, 1]),
        tf.argmax(x, 1),
        tf.argmin(x, -1),
        nn.l2_loss(x),
        tf.reduce_sum(ids(x) - 2**30, 0),
    ],
    "softmax": lambda x, w: [
        nn.softmax(x),
        nn.log_softmax(x),
        *nn.top_k(tf.stop_gradient(x), 2),
        nn.softmax_cross_entropy_with_logits(nn.softmax(x[:, 1]), x[:, 0]),
        nn.sparse_softmax_cross_entropy_with_logits(ids(x[:, :, 0]), x),
        tf.math.in_top_k(ids(x[:, 0, 0]), x[:, 1], 2),
    ],
    "axes": lambda x, w: [
        tf.transpose(x, [2, 0, 1]),
        x[None],
        tf.squeeze(x[:, :1], 1),
        tf.stack([x, x], 0),
        *tf.unstack(x, axis=2),
        tf.squeeze(x[:, 0, :1, None]),
        tf.bitcast(tf.stop_gradient(x), tf.int32),
    ],
    "reshapes": lambda x, w: [
        tf.reshape(x, [-1, 3]) @ w,
        tf.reshape(x, [rows_of(x), -1]),
        tf.reshape(x, [1, rows_of(x), -1, 3]),
    ],
    "a check": lambda x, w: tf.ensure_shape(x[:, : tf.reduce_max(ids(w)) + 9], [x.shape[0], 5, 3]),
    "along axes": lambda x, w: [
        tf.cumsum(x, 1),
        tf.math.cumprod(x, 2),
        tf.math.cumulative_logsumexp(x, 1),
        tf.reverse(x, [1]),
        tf.roll(x, 1, 2),
        tf.reverse_sequence(x, ids(x[:, 0, 0]), 1, 0),
    ],
    "pads": lambda x, w: [
        tf.pad(x, [[0, 0], [1, 2], [0, 1]], *rest)
        for rest in (["CONSTANT"], ["CONSTANT", 2], ["REFLECT"])
    ],
    "parts": lambda x, w: [
        *tf.split(x, 3, 2),
        *tf.split(x, [1, 2], 2),
        tf.slice(x, [0, 1, 0], [-1, 2, 2]),
        x[..., ::-1],
        x[:, None, 1],
        tf.concat([x, x * 2], 1),
    ],
    "two passes": lambda x, w: [
        *tf.split(y := tf.concat([x, x**2], 0) @ w, 2),
        y[: rows_of(x)],
        y[rows_of(x) :],
        tf.tile(x, [3, 1, 2]),
    ],
    "repeats": lambda x, w: [
        x + tf.broadcast_to(w[:, 0], tf.shape(x)),
        x * tf.fill(tf.shape(x), w[0, 0]),
        tf.one_hot(ids(x), 4),
        tf.one_hot(ids(x), 4, axis=0),
    ],
    "gathers": lambda x, w: [
        tf.gather(w, ids(x)),
        tf.gather_nd(w, ids(x[..., :2])),
        tf.gather(tf.stop_gradient(x), [2, 0], axis=2),
        tf.gather(tf.stop_gradient(x), ids(x[:, 0]), batch_dims=1),
        variable(x),
        tf.math.bincount(ids(x[:, 0]), minlength=3, maxlength=3, axis=-1),
    ],
    "convolutions": lambda x, w: [
        nn.conv2d(y := images(x), kernel(w, 2, 2, 3, 2), 1, "SAME"),
        nn.depthwise_conv2d(y, kernel(w, 2, 2, 3, 1), [1] * 4, "SAME"),
        nn.atrous_conv2d(y, kernel(w, 2, 2, 3, 2), 2, "SAME"),
        nn.conv3d(volumes(x), kernel(w, 1, 2, 2, 3, 2), [1] * 5, "SAME"),
    ],
    "pools": lambda x, w: [
        *(f(images(x), 2, 2, "SAME") for f in (nn.max_pool2d, nn.avg_pool2d)),
        *(f(volumes(x), 2, 2, "SAME") for f in (nn.max_pool3d, nn.avg_pool3d)),
        nn.lrn(images(x)),
        nn.depth_to_space(nn.space_to_depth(images(x), 2) ** 2, 2),
    ],
    "resizes": lambda x, w: [
        tf.image.resize(images(x), [3, 5], way)
        for way in ("bilinear", "nearest", "bicubic", "lanczos3")
    ],
    "pictures": lambda x, w: [
        tf.image.resize(y := tf.stop_gradient(tf.abs(images(x))), [2, 2], "area"),
        tf.image.adjust_contrast(y, 2),
        tf.image.adjust_hue(y, 0.1),
        tf.image.adjust_saturation(y, 2),
        tf.image.hsv_to_rgb(tf.image.rgb_to_hsv(y)),
        tf.image.extract_patches(y, [1, 2, 2, 1], [1] * 4, [1] * 4, "SAME"),
        raw.ImageProjectiveTransformV3(
            images=y,
            transforms=tf.pad(y[:, 0, 0], [[0, 0], [0, 5]]),
            output_shape=[4, 4],
            fill_value=0.0,
            interpolation="BILINEAR",
        ),
    ],
    "fused BatchNorm": lambda x, w: [
        fused(images(x), w),
        fused(images(x), w, is_training=False),
        fused(tf.reshape(x[:, :4], [1, -1, 12, 1]), w, data_format="NCHW"),
    ],
    "matrices": lambda x, w: [
        tf.linalg.cholesky(y := tf.stop_gradient(squares(x))),
        tf.linalg.inv(y),
        tf.linalg.det(y),
        tf.linalg.band_part(y, 1, 0),
        tf.linalg.diag_part(y),
    ],
    "spectra": lambda x, w: [
        tf.signal.irfft(tf.signal.rfft(y := tf.stop_gradient(x))),
        *(
            f(tf.complex(y, y**2))
            for f in (tf.signal.fft, tf.signal.ifft, tf.signal.fft2d, tf.signal.ifft2d)
        ),
    ],
    "noise": lambda x, w: [
        x[:, :4] * f([rows_of(x), 4, 3], [1, 2])
        for f in (tf.random.stateless_uniform, tf.random.stateless_normal)
    ],
    "text": lambda x, w: [
        look_up(x),
        parse(x),
        tf.io.decode_raw(tf.strings.as_string(ids(x)), tf.uint8),
    ],
    "a loop": lambda x, w: [recur(x, w), listed(tf.stop_gradient(x))],
    "a branch": lambda x, w: [
        tf.cond(tf.reduce_mean(x) > limit, lambda: tf.tanh(x @ w), lambda: tf.exp(tf.tanh(x)) @ w)
        for limit in (-9, 9)
    ],
}
CAN_VARY = {*CASES} - {"parts", "two passes", "along axes", "reshapes", "fused BatchNorm"}
CAN_VARY -= {"convolutions", "pools", "resizes", "pictures", "matrices", "noise", "gathers", "text"}
CAN_VARY -= {"einsum"}  # Only a run could tell which axes the gradient of an ellipsis sums over.


def arrays(rows, number=0):
    chance = np.random.default_rng(number)
    return [chance.normal(size=shape).astype("f") for shape in ((rows, 5, 3), (3, 4))]


def check(case, rows, replicas, is_static=True):
    specs = [tf.TensorSpec([rows, 5 if is_static else None, 3]), tf.TensorSpec([3, 4])]
    plan = assert_same_when_split(with_gradients(CASES[case]), arrays(rows), replicas, specs)
    assert plan.unsplit == []
    assert not any(each.inputs[0].shape[0] == rows for each in plan.of_kind(WHOLE_INPUT))
    return plan


def by_element(x, w):
    """Apply every op that has the elementwise rule, to the first kind of input that it takes."""
    real, whole = tf.sigmoid(x), ids(x) + 1
    kinds = [(real, w[:, 0]), (whole, tf.constant([1, 2, 3])), (x > 0, w[:, 0] > 0)]
    kinds += [(tf.complex(real, x),) * 2, (text(x),) * 2]
    special = {
        "Acosh": {"x": real + 1},
        "AddN": {"inputs": [x, real]},
        "Bucketize": {"input": x, "boundaries": [0.0]},
        "Cast": {"x": x, "DstT": tf.float64},
        "CheckNumerics": {"tensor": x, "message": "x"},
        "ClipByValue": {"t": x, "clip_value_min": -0.5, "clip_value_max": 0.5},
        "Complex": {"real": x, "imag": real},
        "RegexFullMatch": {"input": text(x), "pattern": "1."},
        "Select": {"condition": x > 0, "x": x, "y": real},
        "SelectV2": {"condition": x[:, :1] > 0, "t": w[:, 0], "e": real},
        "StaticRegexFullMatch": {"input": text(x), "pattern": "1."},
        "StaticRegexReplace": {"input": text(x), "pattern": "1", "rewrite": "77"},
        "StringJoin": {"inputs": [text(x), text(x)]},
        "StringToHashBucket": {"string_tensor": text(x), "num_buckets": 9},
        "StringToHashBucketFast": {"input": text(x), "num_buckets": 9},
        "StringToHashBucketStrong": {"input": text(x), "num_buckets": 9, "key": [1, 2]},
    }
    for name in (name for name, rule in RULES.items() if rule is _elementwise):
        function = getattr(raw, name)
        names = [
            p.name for p in inspect.signature(function).parameters.values() if p.default is p.empty
        ]
        tried = [
            dict(zip(names, (a, a if name.endswith("Grad") else b), strict=False)) for a, b in kinds
        ]
        for arguments in [special[name]] if name in special else tried:
            try:
                result = function(**arguments)
            except (TypeError, ValueError):
                continue
            yield (
                tf.strings.to_hash_bucket_fast(result, 999) if result.dtype == tf.string else result
            )
            break


@pytest.fixture(scope="module")
def plans():
    made = {case: check(case, 7, 3) for case in CASES}
    function = lambda x, w: [*by_element(x, w)]  # noqa: E731
    return made | {"by element": assert_same_when_split(function, arrays(7), 3)}


def test_every_rule_gives_what_the_op_gives_on_the_whole_batch(plans):
    assert RULES.keys() - set().union(*map(split_ops, plans.values())) == set()


@pytest.mark.parametrize("case", sorted(CAN_VARY))
def test_so_it_does_where_only_a_run_can_tell_a_length(case):
    check(case, 7, 2, is_static=False)


@pytest.mark.soak
@pytest.mark.parametrize(("rows", "replicas"), [(2, 2), (6, 4), (9, 2), (12, 3)])
@pytest.mark.parametrize("case", CASES)
def test_so_it_does_for_any_number_of_rows(case, rows, replicas):
    assert_same_when_split(with_gradients(CASES[case]), arrays(rows, rows), replicas)


@st.composite
def moves(draw, shape):
    """Draw one op for a tensor of this shape. Half of them take the rows' axis for another."""
    rank = len(shape)
    axis = draw(st.integers(0, rank - 1))
    length, order = shape[axis], draw(st.permutations(range(rank)))
    first, last = sorted(
        draw(st.lists(st.integers(0, length), min_size=2, max_size=2, unique=True))
    )
    factor = draw(st.sampled_from([n for n in range(1, length + 1) if length % n == 0]))
    before, margins = [slice(None)] * axis, [[int(n == axis), 0] for n in range(rank)]
    options = [
        lambda x: tf.transpose(x, order),
        lambda x: tf.reshape(x, [*shape[:axis], factor, -1, *shape[axis + 1 :]]),
        lambda x: tf.reshape(x, [*shape[: max(0, axis - 1)], -1, *shape[axis + 1 :]]),
        lambda x: tf.concat([x, tf.cos(x)], axis),
        lambda x: tf.concat([x, tf.ones_like(x)[(*before, slice(first, last))]], axis),
        lambda x: tf.stack([x, x * x], axis),
        lambda x: x[(*before, slice(first, last))],
        lambda x: x[(*before, slice(-factor, None))],
        lambda x: x[(*before, first, None)],
        lambda x: tf.split(x, factor, axis)[-1],
        lambda x: tf.tile(x, [1 + (n == axis) for n in range(rank)]),
        lambda x: tf.pad(x, margins),
        lambda x: x - tf.reduce_mean(x, axis, keepdims=True),
        lambda x: (
            x
            * tf.reduce_max(
                tf.sin(x + tf.reshape(tf.range(np.prod(shape), dtype="float32"), shape)), axis, True
            )
        ),
        lambda x: tf.reduce_sum(x, axis)[None],
        lambda x: tf.cumsum(x, axis) / length,
        lambda x: tf.reverse(x, [axis]) + 2 * x,
        lambda x: tf.gather(x, [first, 0, last - 1], axis=axis),
        lambda x: tf.nn.softmax(x, axis),
        lambda x: tf.tensordot(x, tf.cos(x), [[axis], [axis]]) / length if rank < 3 else x,
        lambda x: x / tf.cast(tf.shape(x)[axis], x.dtype) + tf.cast(tf.size(x), x.dtype) / 999,
    ]
    return draw(st.sampled_from(options))


@pytest.mark.parametrize("number", [0, *(pytest.param(n, marks=pytest.mark.soak) for n in (1, 2))])
def test_any_chain_of_ops_along_any_axes(number):
    @seed(number)
    @settings(max_examples=300 if number else 25, phases=[Phase.generate])
    @given(st.data(), st.integers(2, 4), st.integers(0, 4), st.booleans())
    def each(data, replicas, more, is_static):
        x, chain = arrays(replicas + more)[0][:, :2], []
        now = tf.constant(x)
        while len(chain) < 6 and now.shape.rank < 6 and now.shape.num_elements() < 3000:
            chain.append(data.draw(moves(now.shape.as_list())))
            now = chain[-1](now)

        def function(x):
            for move in chain:
                x = move(x)
            return x

        specs = [tf.TensorSpec([len(x), 2 if is_static else None, 3])]
        assert_same_when_split(with_gradients(function), [x], replicas, specs)

    each()


def test_text_that_an_op_needs_whole_is_read_whole():
    function = lambda x, w: tf.unique(tf.reshape(text(x), [-1]))[1]  # noqa: E731
    plan = assert_same_when_split(function, arrays(7), 2)
    assert plan.unsplit == ["AsString (AsString)"]


def test_a_loop_may_mix_rows_inside():
    def function(x, w):
        cell = lambda state, row: tf.tanh(state - tf.reduce_mean(state, 0) + row @ w[:, :3])  # noqa: E731
        return tf.scan(cell, tf.transpose(x, [1, 0, 2]), tf.ones([rows_of(x), 3]))

    plan = assert_same_when_split(with_gradients(function), arrays(7), 3)
    assert [each.exchanges for each in plan.of_kind("StatelessWhile", "While")] == [True] * 2


def test_a_draw_with_no_seed_is_the_same_on_all_replicas():
    def function(x, w):
        scaled = tf.ones_like(x) * tf.random.gamma([], 2.0)
        return tf.reduce_max(scaled) - tf.reduce_min(scaled)

    assert any(assert_same_when_split(function, arrays(7), 3).of_kind(ALL_REDUCE))
